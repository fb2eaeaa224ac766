"""The JSON form of a `Step`. Its keys and operation names are part of the checkpoint format."""

import copyreg
import dataclasses
import hashlib
import json
from typing import Any

from seqmnist.compiler.ir import EquationError, Value, make_value
from seqmnist.compiler.step import State, Step, Weight, check_operation_count

_STORED_NAMES = {"input": "row", "broadcast": "stretch", "broadcast_batch": "repeat"}
_OPERATION_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}


def serialize_step(step: Step) -> dict[str, Any]:
    """Return JSON data in which a value is [operation, operand indices, attributes]."""
    indices = {value: index for index, value in enumerate(step.values)}

    def serialize_value(value: Value) -> list[Any]:
        attributes = value.attributes
        if value.operation == "uniform":  # its stream id depends on what the process traced before
            attributes = attributes._replace(stream=indices[value])
        operands = [indices[argument] for argument in value.arguments]
        return [_STORED_NAMES.get(value.operation, value.operation), operands, tuple(attributes)]

    return {
        "inputs": step.inputs,
        "weights": [
            [name, weight.shape, weight.trainable] for name, weight in step.weights.items()
        ],
        "values": list(map(serialize_value, step.values)),
        "states": [
            [name, indices[state.initial], indices[state.next]]
            for name, state in step.states.items()
        ],
        "output": indices[step.output],
        "signals": {name: indices[value] for name, value in step.signals.items()},
        "penalty": None if step.penalty is None else indices[step.penalty],
        "constraints": {name: indices[value] for name, value in step.constraints.items()},
        "obstacle": step.unsupported_operation,
    }


def deserialize_step(data: Any) -> Step:
    """Invert `serialize_step`. Raises EquationError unless `data` describes a valid step."""
    try:
        return _build_step(data)
    except EquationError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EquationError(f"the step is malformed ({error!r})") from error


def _build_step(data: Any) -> Step:
    check_operation_count(len(data["values"]))
    values: dict[int, Value] = {}  # not a list, so that a negative index is an error
    for index, (operation, operands, attributes) in enumerate(data["values"]):
        values[index] = make_value(
            _OPERATION_NAMES.get(operation, operation),
            *(values[operand] for operand in operands),
            attributes=tuple(tuple(item) if type(item) is list else item for item in attributes),
        )
    return Step(
        inputs=data["inputs"],
        weights={
            name: Weight(tuple(shape), bool(trainable))
            for name, shape, trainable in data["weights"]
        },
        states={
            name: State(values[initial], values[next_index])
            for name, initial, next_index in data["states"]
        },
        output=values[data["output"]],
        signals={name: values[index] for name, index in data["signals"].items()},
        penalty=None if data["penalty"] is None else values[data["penalty"]],
        constraints={name: values[index] for name, index in data["constraints"].items()},
        unsupported_operation=str(data["obstacle"]),
    )


def compute_step_digest(step: Step) -> str:
    """Return a hash of the equations. It does not depend on the names of local variables."""
    text = json.dumps(serialize_step(dataclasses.replace(step, signals={})))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


# Values are interned, so a copied or unpickled step must be rebuilt through `make_value`.
copyreg.pickle(Step, lambda step: (deserialize_step, (serialize_step(step),)))

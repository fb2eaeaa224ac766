"""Checkpoints with a modified description and a recomputed checksum."""

import json
import re

import safetensors.numpy

from seqmnist.storage import checkpoint

_REPLACEMENT_VALUES = ["0", "1", "7", "-1", "999999999", "null", '"x"', "[]", "1.5"]


def write_tampered_checkpoint(path, change, target="forged"):
    """Copy the checkpoint at `path` to `target`, with `change` applied to its description JSON."""
    version, text, tensors = checkpoint._read_verified(path)
    text = change(text)
    digest = checkpoint._compute_checksum(text, tensors)
    metadata = {"seqmnist_format": str(version), "description": text, "sha256": digest}
    safetensors.numpy.save_file(tensors, target, metadata)
    return target


def replace_random_number(text, rng):
    """Replace a random number in the step functions."""
    start = text.index('"cells"')
    end = text.index('"learnt"')
    number = rng.choice(list(re.compile(r"\d+").finditer(text, start, end)))
    return text[: number.start()] + rng.choice(_REPLACEMENT_VALUES) + text[number.end() :]


def _append_nodes(make_nodes):
    """Return a change that appends `make_nodes(first_index, output_index)` and uses the last."""

    def change(text):
        description = json.loads(text)
        step = description["cells"][0]
        step["values"] += make_nodes(len(step["values"]), step["output"])
        step["signals"]["added"] = len(step["values"]) - 1
        return json.dumps(description)

    return change


def _make_doubling_nodes(index, output, times):
    return [
        ["concat", [output, output], [1]],
        *(["concat", [index + i] * 2, [1]] for i in range(times)),
    ]


def _make_huge_matrix_nodes(index, output):
    one = ["constant", [], [1, 1, [1.0]]]
    sums = [["sum", [index + 1], [0]], ["sum", [index + 2], [1]]]
    return [one, ["stretch", [index], [10**6, 10**6]], *sums, ["add", [output, index + 3], []]]


INVALID_GRAPH_CHANGES = {
    "an unknown operation": _append_nodes(lambda index, output: [["system", [output], []]]),
    "a node that reads itself": _append_nodes(lambda index, output: [["tanh", [index], []]]),
    "a slice past the end": _append_nodes(
        lambda index, output: [["slice", [output], [1, 0, 10**6]]]
    ),
    "an undeclared state": _append_nodes(lambda index, output: [["row", [], ["state/other", 4]]]),
    "a sum over the batch": _append_nodes(
        lambda index, output: [["sum", [output], [0]], ["add", [output, index], []]]
    ),
    "100,000 operations": _append_nodes(lambda index, output: [["tanh", [output], []]] * 100_000),
    "a row doubled 60 times": _append_nodes(
        lambda index, output: _make_doubling_nodes(index, output, 59)
    ),
    "a matrix of 10^12 numbers": _append_nodes(_make_huge_matrix_nodes),
    "lists nested 100,000 deep": lambda text: text.replace('"cells": [', '"cells": ' + "[" * 10**5),
}

"""The training memory estimate, compared with the buffers that the fused engine allocates."""

import pytest

from seqmnist.backends.cpu.program import TAPE
from seqmnist.errors import InputError
from seqmnist.model import memory_estimate
from tests.engines.engine_fixtures import make_small_engine

BATCH_SHAPE = (100, 1000)


@pytest.mark.parametrize("cell", ["lstm", "ln-lstm"])
def test_training_memory_estimate_follows_the_compiled_tape(monkeypatch, cell):
    engine = make_small_engine("fused", cell=cell, hidden=(32,), layers=1)
    (executable,) = engine._train_step.stack.executables
    batch_size, step_count = BATCH_SHAPE
    tape_bytes = batch_size * step_count * executable.forward.program.row_strides[TAPE]

    def check_memory(available_bytes):
        monkeypatch.setattr(memory_estimate, "get_available_memory", lambda: available_bytes)
        memory_estimate.check_training_memory(
            engine.architecture, engine.config, BATCH_SHAPE, recomputes_activations=True
        )

    check_memory(1.5 * tape_bytes)
    with pytest.raises(InputError, match="Lower --batch-size"):
        check_memory(tape_bytes)

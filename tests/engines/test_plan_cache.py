import numpy as np
import pytest

from seqmnist.backends.cpu.runtime.thread_pool import ThreadPool
from seqmnist.config.presets import collect_settings
from seqmnist.engines.fused import train_step
from seqmnist.training.loop import TrainingLoop
from seqmnist.training.plan import make_plan


@pytest.mark.parametrize(("task", "thread_count"), [("text", 1), ("text", 2), ("tag", 2)])
def test_cached_plans_are_reused_and_change_no_bit(task, thread_count, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    sentences = [rng.integers(50, size=rng.integers(3, 7)).tolist() for _ in range(150)]
    if task == "text":
        rows = [f"c{words[0] % 2},w{' w'.join(map(str, words))}\n" for words in sentences]
        path = tmp_path / "texts.csv"
        path.write_text("label,text\n" + "".join(rows))
    else:
        blocks = ["".join(f"w{word}\tT{word % 3}\n" for word in words) for words in sentences]
        path = tmp_path / "sentences.conll"
        path.write_text("\n".join(blocks))
    options = {"task": task, "data": path, "hidden": 8, "batch_size": 7, "steps": 150}
    plan = make_plan(collect_settings(options | {"threads": thread_count}))
    # A plan depends on the active thread count, which follows the machine's load.
    monkeypatch.setattr(ThreadPool, "active_thread_count", thread_count)
    build_plan = train_step.TrainStep._build_plan

    def train_model():
        calls = []
        monkeypatch.setattr(
            train_step.TrainStep, "_build_plan", lambda *args: calls.append(1) or build_plan(*args)
        )
        loop = TrainingLoop(plan)
        losses = [loop.run_step().metric_sums["loss"] for _ in range(150)]
        weights = [weight.tobytes() for weight in loop.engine.get_weights().values()]
        return len(calls), (losses, weights)

    cached_build_count, actual = train_model()
    monkeypatch.setattr(train_step, "_MAX_CACHED_PLANS", 0)
    uncached_build_count, expected = train_model()
    assert actual == expected
    assert cached_build_count < 0.4 * uncached_build_count

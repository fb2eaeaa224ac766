"""Complete training programs to compare with `--preset quick`. Each prints its test accuracy.

python -m benchmarks.baseline_scripts classic|pytorch SEED
"""

import json
import sys

from benchmarks.common import THREAD_COUNT, Shape, disable_malloc_trim
from seqmnist.config.presets import collect_settings
from seqmnist.training.plan import make_plan


def train_classic_script(seed):
    """Run the tutorial: MultiRNNCell in a TensorFlow 1 session, for 2,000 steps of 128 images."""
    from benchmarks.baselines import build_tf1_graph

    plan = make_plan(collect_settings({"seed": seed}, "tutorial"))
    graph = build_tf1_graph(Shape(28, 2, 256, 128), THREAD_COUNT, keep_probability=0.5, clip=False)
    batches = plan.task.make_sampler(plan.splits["train"].examples)
    for step in range(2000):
        batch = batches[step]
        graph.session.run(graph.train_op, {graph.x: batch.inputs / 255, graph.y: batch.targets})
    test = plan.splits["test"].examples
    feed = {graph.x: test.inputs.reshape(-1, 28, 28) / 255, graph.keep_prob: 1.0}
    return (graph.session.run(graph.logits, feed).argmax(1) == test.targets).mean()


def train_pytorch_script(seed):
    """Run the `quick` preset's recipe in PyTorch."""
    from benchmarks.torch_tasks import compute_image_accuracy, train_model

    plan = make_plan(collect_settings({"seed": seed}, "quick"))
    return compute_image_accuracy(train_model(plan), plan, "test")


if __name__ == "__main__":
    disable_malloc_trim()
    train = {"classic": train_classic_script, "pytorch": train_pytorch_script}[sys.argv[1]]
    print(json.dumps({"test": {"accuracy": train(int(sys.argv[2]))}}))

"""Test scores of the defaults and presets, on seeds that were not used for tuning.

python -m benchmarks.accuracy [NAME[:SEEDS]]... [--threads=N]
"""

import argparse
import shutil
import statistics
import tempfile
from collections import Counter

from benchmarks.common import (
    SEQMNIST_COMMAND,
    Recipe,
    format_mean_and_std,
    get_corpora_directory,
    print_header,
    print_row,
    run_command,
)

FIRST_SEED = 100
RECIPES = {
    "default": Recipe("", None, 3),
    "tutorial": Recipe("--preset tutorial", None, 3),
    "pixels-1-epoch": Recipe("--sequence pixels --epochs 1", None, 3),
    "permuted-1-epoch": Recipe("--sequence permuted --epochs 1", None, 3),
    "rows-best": Recipe("--preset rows-best", None, 1),
    "pixels": Recipe("--preset pixels", None, 1),
    "permuted": Recipe("--preset permuted", None, 1),
    "trec": Recipe("--task text", "text/trec", 5),
    "thucnews": Recipe("--task text", "text/thucnews", 3),
    "tag": Recipe("--task tag", "tag", 3),
    "segment": Recipe("--task segment", "segment", 3),
    "ocr": Recipe("--task frames", "frames/ocr", 3),
    "gesture": Recipe("--task frames", "frames/gesture", 1),
    "ptb": Recipe("--task lm", "lm", 1),
    "ptb-small": Recipe("--preset ptb-small", "lm", 1),
}


def cross_validate_gesture(command, data_directory):
    """Hold out each recording in `data_directory` as the test set, and print a row for each."""
    for recording in ("a1", "a2", "a3", "b1", "b3", "c1", "c3"):
        test_path = data_directory / f"{recording}_raw.csv"
        with tempfile.TemporaryDirectory() as directory:
            for path in set(data_directory.glob("*.csv")) - {test_path}:
                shutil.copy(path, directory)
            data_flags = ["--data", directory, "--test-data", test_path]
            result = run_command([*command, *data_flags, "--runs-dir", f"{directory}/.runs"])
        lines = test_path.read_text("utf-8").splitlines()[1:]
        label_counts = Counter(line.split(",")[-1] for line in lines)
        majority = f"majority class {100 * max(label_counts.values()) / label_counts.total():.1f}"
        accuracy = f"{100 * result.json['test']['accuracy']:.1f}"
        print_row(f"gesture {recording}", "accuracy", accuracy, majority, f"{result.seconds:.0f}")


def evaluate_recipe(name, seed_count, extra_flags):
    recipe = RECIPES[name]
    corpora = get_corpora_directory()
    if recipe.data_path and not corpora:
        print_row(name, "needs SEQMNIST_CORPORA", "", "", "")
        return
    command = [*SEQMNIST_COMMAND, "train", *recipe.flags.split(), *extra_flags, "--json"]
    if name == "gesture":
        cross_validate_gesture(command, corpora / recipe.data_path)
        return
    if recipe.data_path:
        command += ["--data", corpora / recipe.data_path]
    seeds = range(FIRST_SEED, FIRST_SEED + (seed_count or recipe.seed_count))
    with tempfile.TemporaryDirectory() as directory:
        results = [
            run_command([*command, "--runs-dir", directory, "--seed", seed]) for seed in seeds
        ]
    test_metrics = [result.json["test"] for result in results]
    metric = next(key for key in ("perplexity", "f1", "accuracy") if key in test_metrics[0])
    scale = 1 if metric == "perplexity" else 100
    scores = [scale * metrics[metric] for metrics in test_metrics]
    seconds = statistics.fmean(result.seconds for result in results)
    per_seed = ", ".join(f"{score:.2f}" for score in scores)
    print_row(name, metric, format_mean_and_std(scores), per_seed, f"{seconds:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", metavar="NAME[:SEEDS]", help=", ".join(RECIPES))
    arguments, extra_flags = parser.parse_known_intermixed_args()
    print_header("recipe", "metric", "test", "each seed", "seconds a run")
    for spec in arguments.specs or RECIPES:
        name, _, seed_count = spec.partition(":")
        evaluate_recipe(name, int(seed_count or 0), extra_flags)


if __name__ == "__main__":
    main()

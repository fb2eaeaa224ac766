"""Tests whether bfloat16 or int16 reduces accuracy, using the verdict of `seqmnist compare`.

python -m benchmarks.precision [NAME]... [--precision int16] [--threads=N]
"""

import argparse
import itertools
import tempfile

from benchmarks.accuracy import FIRST_SEED
from benchmarks.common import SEQMNIST_COMMAND, Recipe, get_corpora_directory, run_command

RECIPES = {
    "trec": Recipe("--task text", "text/trec", 3),
    "tag": Recipe("--task tag", "tag", 3),
    "ocr": Recipe("--task frames --epochs 3", "frames/ocr", 3),
    "segment": Recipe("--task segment --epochs 4", "segment", 3),
    "lm": Recipe("--task lm --steps 200", "lm", 3),
    "forecast": Recipe("--task forecast --horizon 96 --steps 500", "series/forecast/ETTh1.csv", 3),
    "adding": Recipe("--data adding:50", None, 3),
    "rows": Recipe("", None, 5),
    "pixels": Recipe("--sequence pixels --epochs 0.5", None, 3),
    "permuted": Recipe("--sequence permuted --epochs 0.5", None, 3),
    "rnn": Recipe("--cell rnn --layers 1 --hidden 128 --epochs 1", None, 5),
}


def compare_precisions(name, tested_precision, extra_flags):
    recipe = RECIPES[name]
    command = [*SEQMNIST_COMMAND, "train", *recipe.flags.split(), *extra_flags]
    if recipe.data_path:
        if not get_corpora_directory():
            print(f"{name} needs SEQMNIST_CORPORA")
            return
        command += ["--data", get_corpora_directory() / recipe.data_path]
    seeds = range(FIRST_SEED, FIRST_SEED + recipe.seed_count)
    with tempfile.TemporaryDirectory() as directory:
        for seed, precision in itertools.product(seeds, ("float32", tested_precision)):
            run_command([*command, "--precision", precision, "--seed", seed], directory)
        comparison = run_command([*SEQMNIST_COMMAND, "compare"], directory)
    print(name, comparison.stdout, sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=RECIPES)
    parser.add_argument("--precision", choices=("bfloat16", "int16"), default="bfloat16")
    arguments, extra_flags = parser.parse_known_intermixed_args()
    for name in arguments.names or RECIPES:
        compare_precisions(name, arguments.precision, extra_flags)


if __name__ == "__main__":
    main()

"""The names of the synthetic problems, which a data source selects as NAME:T."""

import re

MIN_PROBLEM_LENGTH = 2
MAX_PROBLEM_LENGTH = 10_000
PROBLEM_TASKS = {
    "adding": "frames",
    "copying": "frames",
    "parity": "tag",
    "modular": "tag",
    "a5": "tag",
    "mqar": "tag",
    "selective-copy": "tag",
}
"""The --task that each problem implies."""


def parse_problem_name(source: str) -> str:
    """Return the synthetic problem's name in `source`, such as "adding", or "" if it has none."""
    match = re.fullmatch(rf"({'|'.join(PROBLEM_TASKS)}):[^/\\]*", source.lower())
    return match[1] if match else ""


def get_problem_task(source: str) -> str:
    """Return the --task that `source` implies, or "" if it is not a synthetic problem."""
    return PROBLEM_TASKS.get(parse_problem_name(source), "")

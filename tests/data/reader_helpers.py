"""What the readers' tests share."""

import dataclasses
from pathlib import Path

import pandas as pd

from seqmnist.config import Config
from seqmnist.inference.predict import make_reading_task, read_inputs
from seqmnist.tasks import make_task
from tests.helpers import write_file

CASES_DIRECTORY = Path(__file__).parent / "cases"  # invented files, laid out as published ones are


def write_csv(columns, name="a.csv", **how):
    return write_file(name, pd.DataFrame(columns).to_csv(index=False, **how))


class FakeTrainedModel:
    """Reads as a model would that was trained on `source`, without training one."""

    def __init__(self, task, source, split="all", **options):
        self.task = make_task(Config(task=task, **options))
        self.records = self.task.open_source(str(source))[split]()
        labels = self.records.labels or []
        flat = {x for label in labels for x in (label if isinstance(label, list) else [str(label)])}
        self.preprocessor = dataclasses.replace(
            self.task.make_reference_preprocessor(self.records), labels=sorted(flat)
        )

    def read_inputs(self, inputs, **options):
        task = make_reading_task(self.task.config, self.preprocessor, options)
        return read_inputs(task, self.preprocessor, inputs)

    def read_evaluation_data(self, source, split="all", **options):
        task = make_reading_task(self.task.config, self.preprocessor, options)
        return task.open_source(str(source), self.preprocessor)[split]()

"""`ReadContext`: everything but the file itself that determines how a file is read."""

import functools
from dataclasses import dataclass

from seqmnist.config import Config
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import ColumnRoles


@dataclass
class ReadContext:
    config: Config
    preprocessor: Preprocessor | None = None  # of the model to match; None for training data
    is_labeled: bool = True  # False for the inputs of `predict`

    @property
    def has_format_1_reference(self) -> bool:
        """Whether the model is of format 1, which stores only the names of its features."""
        return self.preprocessor is not None and self.preprocessor.roles is None

    @functools.cached_property
    def reference(self) -> ColumnRoles | None:
        """The roles of the model's training data. It has no columns if that was not a table."""
        if not self.preprocessor:
            return None
        columns = dict.fromkeys(self.preprocessor.feature_names, "feature")
        return self.preprocessor.roles or ColumnRoles(columns, has_header=bool(columns))

    @property
    def has_verbatim_labels(self) -> bool:
        return self.reference is None or self.reference.has_verbatim_labels

    @property
    def target_type(self) -> str:
        """The model's type of target, "classes" or "numbers"; or else the value of --target."""
        if not self.preprocessor:
            return self.config.target
        return "numbers" if self.preprocessor.target_names else "classes"

    @property
    def classes(self) -> list[str]:
        return self.preprocessor.labels if self.preprocessor else []

    @property
    def feature_count(self) -> int:
        """The number of columns that the model reads; 0 without a model."""
        model = self.preprocessor
        return (len(model.feature_names) or model.feature_count) if model else 0

"""The plain data of a probe: what the analysis computes and the renderers read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from seqmnist.config import Config
from seqmnist.data.examples import Batch
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.model.architecture import Architecture
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.tasks.base import Task


class ProbedModel(Protocol):
    """The attributes of a loaded model that a probe reads. `seqmnist.load` returns one."""

    path: Path  # of the checkpoint file
    config: Config
    task: Task
    preprocessor: Preprocessor
    architecture: Architecture
    checkpoint: Checkpoint


@dataclass(frozen=True)
class ProbeExample:
    """The probed sequence, as a batch for the model and as tokens or an image for display."""

    source: str  # a file name, or a description such as "test example 1"
    batch: Batch  # of size 1, before `Task.preprocess_batch`
    is_labeled: bool  # whether `batch.targets` is valid
    tokens: list[str] | None = None  # [T]
    image: np.ndarray | None = None  # [height, width, channels]
    pixel_indices: np.ndarray | None = None  # [steps, pixels per step]: row-major, into `image`
    target_scale: float = 1.0  # converts predictions and targets to the data's units
    input_path: str = ""  # the user's input file, which an output must not overwrite


@dataclass(frozen=True, repr=False, eq=False)
class ProbeData:
    """Activations, predictions and gradients of one model on one sequence.

    The gradients are those of the loss of the prediction at `step`.
    """

    signals: dict[str, np.ndarray]  # "layerN/NAME" -> [T, width]
    gradient: np.ndarray  # [T]: L2 norm of the gradient with respect to the top layer's state
    sensitivity: np.ndarray  # [T, I]: |input gradient * (input - baseline input)|
    answers: np.ndarray  # [T, C]: class probabilities or regression outputs after each step
    inputs: np.ndarray  # [T, I], preprocessed
    step: int  # 1-based
    labels: list[str]  # [C]: the names of the columns of `answers`
    is_classification: bool
    predicted_index: int  # classification only: the class that `predict` returns at `step`
    target: np.ndarray | None  # class index or regression targets at `step`; None if unknown
    example: ProbeExample
    model: ProbedModel

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays of the .npz file, by their documented names."""
        return self.signals | {
            "gradient": self.gradient,
            "sensitivity": self.sensitivity,
            "answers": self.answers,
            "inputs": self.inputs,
        }

    @property
    def step_count(self) -> int:
        return len(self.gradient)

    @property
    def prediction(self) -> np.ndarray:
        """[C]: the row of `answers` at `step`."""
        return self.answers[self.step - 1]

    @property
    def step_sensitivity(self) -> np.ndarray:
        """[T]: the L2 norm of `sensitivity` over the inputs of each step."""
        return compute_row_norms(self.sensitivity)

    @property
    def pixel_sensitivity(self) -> np.ndarray:
        """[height, width]: the L2 norm of `sensitivity` over the channels of each pixel."""
        assert self.example.image is not None
        channel_count = self.example.image.shape[2]
        return self.map_to_image(compute_row_norms(self.sensitivity.reshape(-1, channel_count)))

    def map_to_image(self, values: np.ndarray) -> np.ndarray:
        """Rearrange `values`, one per pixel in sequence order, to shape [height, width]."""
        assert self.example.image is not None
        assert self.example.pixel_indices is not None
        height, width, _ = self.example.image.shape
        # Entries after the first height * width are the padding of the last patch.
        pixel_indices = self.example.pixel_indices.ravel()[: height * width]
        return values[np.argsort(pixel_indices)].reshape(height, width)


def compute_row_norms(rows: np.ndarray) -> np.ndarray:
    """Return each row's L2 norm in float64: a vanishing gradient's square underflows float32."""
    return np.linalg.norm(rows.astype(np.float64), axis=1)


def to_json_floats(values: np.ndarray) -> list[float | None]:
    """Return `values` as a list, with None for NaN and infinity, which JSON cannot represent."""
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]

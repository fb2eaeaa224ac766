"""The preprocessing state that is fitted to the training data and stored in each checkpoint."""

from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

from seqmnist.data.input_spec import (
    FeatureSpec,
    ForecastWindowSpec,
    ImageSpec,
    InputSpec,
    TokenSpec,
)
from seqmnist.data.preprocessing import transforms
from seqmnist.data.preprocessing.transforms import Transform
from seqmnist.data.records import ColumnRoles
from seqmnist.utils.serialization import Key, deserialize_fields, serialize_fields

UNKNOWN_TOKEN_ID = 0  # every vocabulary's first entry


class ForecastState(TypedDict, total=False):
    """The forecast task's fitted state; empty for other tasks. The keys are stored as they are."""

    seasons: list[int]  # the seasonal periods of the training data, in rows
    wanders: bool  # the training data resembles a random walk
    season: int  # the baseline's period; set by calibration
    band: list[list[float]]  # [columns, horizon] relative half-widths; set by calibration


@dataclass(frozen=True)
class Preprocessor:
    """Everything that a model needs to encode new data as it encoded its training data."""

    # the C class names; for a language model, its vocabulary
    labels: Annotated[list[str], Key("labels")]
    # T of a typical training sequence, after the transforms
    typical_length: Annotated[int, Key("steps")]
    # the floats per step, before the transforms; 0 for tokens
    feature_count: Annotated[int, Key("features")] = 0
    # the vocabulary of each token channel
    vocabularies: Annotated[dict[str, list[str]], Key("vocabularies")] = field(default_factory=dict)
    # from the data to the network's input, in order
    transforms: Annotated[list[Transform], Key("transforms")] = field(default_factory=list)
    # the column roles of the training data; None in format 1
    roles: Annotated[ColumnRoles | None, Key("roles")] = None
    # empty if the data does not name its features
    feature_names: Annotated[list[str], Key("columns")] = field(default_factory=list)
    # subtracted from the frames in float64, before the transforms: see feature_offsets.py
    feature_offsets: Annotated[list[float], Key("feature_offsets")] = field(default_factory=list)
    # the name, mean and standard deviation of each numeric target column
    target_names: Annotated[list[str], Key("targets")] = field(default_factory=list)
    target_mean: Annotated[list[float], Key("target_mean")] = field(default_factory=list)
    target_std: Annotated[list[float], Key("target_std")] = field(default_factory=list)
    forecast: Annotated[ForecastState, Key("forecast")] = field(default_factory=ForecastState)
    # [height, width, channels]; empty for other inputs
    image_shape: Annotated[list[int], Key("image_shape")] = field(default_factory=list)
    # the training images resemble MNIST, so new images are normalized as MNIST was
    has_centered_digits: Annotated[bool, Key("centred_digits")] = False
    # that normalization removes edges, shadows, ruled lines and specks; False in formats 1 and 2
    removes_clutter: Annotated[bool, Key("removes_clutter")] = False
    # the distinct words of the segment task's training data
    training_words: Annotated[list[str], Key("words")] = field(default_factory=list)
    # the tag task's labels mark spans, so the primary metric is F1
    has_span_tags: Annotated[bool, Key("span_tags")] = False
    # the weights were trained on the validation data too
    is_refit: Annotated[bool, Key("trained_on_all")] = False
    # the labels that mask a per-step target: see data/masking.py. Empty in formats 1 and 2
    mask_labels: Annotated[list[str], Key("mask_labels")] = field(default_factory=list)

    @property
    def input_spec(self) -> InputSpec:
        """The kind and size of the input.

        Before fitting, a reference preprocessor gives `FeatureSpec` for all inputs but images.
        """
        if self.image_shape:
            return ImageSpec(*self.image_shape)
        if self.vocabularies:
            return TokenSpec(self.vocabularies)
        if self.forecast:
            return ForecastWindowSpec(self.feature_count)
        return FeatureSpec(self.feature_count)

    @property
    def input_width(self) -> int:
        """I, the floats per step after the transforms; 0 for tokens."""
        width = self.image_shape[-1] if self.image_shape else self.feature_count
        for transform in self.transforms:
            width = transform.get_output_width(width)
        return width

    @property
    def needs_full_sequence(self) -> bool:
        return any(transform.needs_full_sequence for transform in self.transforms)

    def to_json(self) -> dict[str, Any]:
        stored_transforms = list(map(transforms.serialize_transform, self.transforms))
        stored_roles = serialize_fields(self.roles) if self.roles else {}
        return serialize_fields(self) | {"transforms": stored_transforms, "roles": stored_roles}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Preprocessor:
        fields = deserialize_fields(Preprocessor, stored)
        fields["transforms"] = list(map(transforms.deserialize_transform, stored["transforms"]))
        role_fields = deserialize_fields(ColumnRoles, stored.get("roles") or {})
        fields["roles"] = ColumnRoles(**role_fields) if role_fields else None
        return Preprocessor(**fields)

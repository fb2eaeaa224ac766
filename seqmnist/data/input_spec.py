"""The kind and size of a model's input. Get it from `Preprocessor.input_spec`.

Code outside `seqmnist.tasks` that depends on the kind of input dispatches once on the variant:

    match preprocessor.input_spec:
        case ImageSpec(height, width, channel_count): ...
        case TokenSpec(vocabularies): ...
        case FeatureSpec(feature_count): ...
        case ForecastWindowSpec(feature_count): ...

Use `isinstance(preprocessor.input_spec, ImageSpec)` where only one variant differs. Do not test
`preprocessor.image_shape`, `preprocessor.forecast` or the class of the task for this purpose.
Properties of the targets and the dataset belong to the task: see `Task.per_step` and
`Task.is_single_sequence`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageSpec:
    """Images of shape [height, width, channel_count], converted to sequences of one length."""

    height: int
    width: int
    channel_count: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channel_count


@dataclass(frozen=True)
class TokenSpec:
    """Token ids of shape [T, channels]. The task is a `TokenTask`, which tokenizes text.

    `vocabularies` maps each channel's name to its tokens, in the order of the input's last axis.
    """

    vocabularies: dict[str, list[str]]


@dataclass(frozen=True)
class FeatureSpec:
    """Floats of shape [T, feature_count], before any transform. T varies between sequences."""

    feature_count: int


@dataclass(frozen=True)
class ForecastWindowSpec:
    """Floats of shape [config.lookback, feature_count]: one target column, then the covariates.

    A record is a whole series. An example is one window of one of its target columns.
    """

    feature_count: int


type InputSpec = ImageSpec | TokenSpec | FeatureSpec | ForecastWindowSpec

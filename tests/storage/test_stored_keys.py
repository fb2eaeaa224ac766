"""The keys in checkpoints and run files. Adding one is allowed; changing one needs a migration."""

import dataclasses
from typing import Annotated

import pytest

from seqmnist.config import OPTIONS
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.transforms import Transform
from seqmnist.data.records import ColumnRoles
from seqmnist.model.objectives.base import Metric
from seqmnist.model.objectives.classification import ClassificationObjective
from seqmnist.training.loop import TrainState
from seqmnist.utils.serialization import Key, deserialize_fields, get_key_map, serialize_fields

STORED_KEYS = {
    Preprocessor: (
        "labels steps features vocabularies transforms roles columns targets target_mean "
        "target_std forecast image_shape centred_digits words span_tags trained_on_all"
    ),
    ColumnRoles: "columns header form decimal dates calendar words",
    TrainState: (
        "step seconds validation_seconds rows totals best best_step stale first_loss blown_steps"
    ),
    Metric: "label direction format counted needs",
    ClassificationObjective: "temperature balanced counts",
}
TRANSFORM_KEYS = {
    "FillGaps": "mean",
    "OneHot": "words",
    "Scale": "mean std",
    "ScaleEach": "",
    "ScaleSoFar": "variance frames",
    "Deltas": "",
    "Patch": "size",
    "Transpose": "height",
    "Permute": "order",
    "NoisePadding": "steps features",
    "ScaleWindow": "lookback features recent trust",
}
OPTION_KEYS = (
    "task data val_data test_data train_size split_rows encoding image_shape per_sequence target "
    "horizon label_column text_column id_column time_column group_column target_column "
    "feature_column ignore_column rows decimal sequence permutation noise_padding patch lookback "
    "standardize standardize_each deltas tokens min_count vocab_size max_length tag_scheme ngrams "
    "spelling cell cell_option layers hidden params bidirectional residual norm pool embedding "
    "tie_embeddings dense epochs steps batch_size window optimizer lr recurrent_lr beta2 schedule "
    "warmup decay decay_after clip sum_over_time class_weights calibrate eval_every seed dropout "
    "input_dropout token_dropout pair_dropout augment weight_decay label_smoothing patience init "
    "init_scale readout_scale forget_bias init_from engine precision threads tensorboard "
)


@pytest.mark.parametrize("cls", STORED_KEYS)
def test_released_keys_are_declared(cls):
    assert get_key_map(cls).keys() >= set(STORED_KEYS[cls].split())


@pytest.mark.parametrize("kind", TRANSFORM_KEYS)
def test_released_transform_keys_are_declared(kind):
    (cls,) = [cls for cls in Transform.__subclasses__() if cls.stored_kind == kind]
    assert get_key_map(cls).keys() >= set(TRANSFORM_KEYS[kind].split())


def test_released_option_keys_exist():
    """A field of `Config` is also a flag and a TOML key, so it cannot be renamed at all."""
    assert OPTIONS.keys() >= set(OPTION_KEYS.split())


@pytest.mark.parametrize(
    "cls", [Preprocessor, ColumnRoles, TrainState, Metric, *Transform.__subclasses__()]
)
def test_every_field_declares_a_key(cls):
    assert list(get_key_map(cls).values()) == [field.name for field in dataclasses.fields(cls)]


def test_renamed_field_keeps_its_key():
    @dataclasses.dataclass
    class Renamed:
        new_name: Annotated[int, Key("old_name")]

    assert serialize_fields(Renamed(1)) == {"old_name": 1}
    assert deserialize_fields(Renamed, {"old_name": 1}) == {"new_name": 1}
    with pytest.raises(ValueError, match=r"\['old_name'\], got \['new_name'\]"):
        deserialize_fields(Renamed, {"new_name": 1})

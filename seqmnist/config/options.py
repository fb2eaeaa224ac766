"""The definition of every training option. Flags, TOML keys and the reference derive from it."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

from seqmnist.config import types
from seqmnist.config.option import Option, Requirement
from seqmnist.config.synthetic_problems import parse_problem_name
from seqmnist.config.types import (
    BOOLEAN,
    COLUMN,
    COLUMN_LIST,
    DATA_SOURCE,
    DELIMITER,
    FRACTION,
    SEED,
    VALUE_LIST,
    OptionType,
    allow_keyword,
    make_choice_type,
    make_float_type,
    make_int_type,
    make_text_type,
)
from seqmnist.errors import InputError

Settings = dict[str, Any]
"""Parsed values of a subset of the options, from a preset, a file or flags."""

TASK_DESCRIPTIONS = {
    "image": "Classify images, such as MNIST's digits. This is the default. See docs/images.md.",
    "text": "Classify texts, from a table of texts and labels. See docs/text.md.",
    "tag": "Tag each word of a sentence, for example with its part of speech. See docs/tag.md.",
    "segment": "Segment text that has no spaces, such as Chinese, into words. See docs/segment.md.",
    "frames": "Classify or regress on feature sequences, or on each frame. See docs/frames.md.",
    "forecast": "Forecast the next --horizon rows of a time series. See docs/forecast.md.",
    "lm": "Predict the next word or character of a text. See docs/lm.md.",
}


def _define_option(
    default: Any, value_type: OptionType, help: str, tasks: tuple[str, ...] = (), **attributes: Any
) -> Any:
    """Return a field of `Config`. `attributes` are further fields of its `Option`."""
    metadata = {"value_type": value_type, "help": help, "tasks": tasks, **attributes}
    return dataclasses.field(default=default, metadata=metadata)


_define_data_option = functools.partial(
    _define_option, help_group="Data", role="data", inheritance="never", affects_reading=True
)
_define_column_option = functools.partial(_define_data_option, help_group="Table columns")
_define_input_option = functools.partial(
    _define_option, help_group="Preprocessing", inheritance="fixed", affects_preprocessing=True
)
_define_model_option = functools.partial(_define_option, help_group="Model", inheritance="fixed")
_define_initialization_option = functools.partial(_define_option, help_group="Initialization")
_define_training_option = functools.partial(_define_option, help_group="Training")
_define_regularization_option = functools.partial(_define_option, help_group="Regularization")
_define_runtime_option = functools.partial(
    _define_option, help_group="Runtime", inheritance="never"
)

_SERIES_TASKS = ("frames", "forecast")
_TOKEN_TASKS = ("text", "tag", "segment", "lm")
_PER_STEP_TASKS = ("tag", "segment", "frames", "lm")
_LABELED_TASKS = ("image", "text", "tag", "segment", "frames")

_REQUIRES_STEP_TARGETS = Requirement(
    "where every step has a target", lambda config: not config.per_sequence
)
_REQUIRES_SEQUENCE_TARGETS = Requirement(
    "with one target per sequence", lambda config: config.task != "frames" or config.per_sequence
)
_REQUIRES_CLASS_TARGETS = Requirement(
    "where the targets are classes", lambda config: config.target != "numbers"
)
_REQUIRES_PERMUTED_ORDER = Requirement(
    "with --sequence permuted", lambda config: config.sequence == "permuted"
)
_REQUIRES_SYNTHETIC_DATA = Requirement(
    "with generated data, such as parity:40", lambda config: bool(parse_problem_name(config.data))
)
_REQUIRES_TORCH_ENGINE = Requirement("with --engine torch", lambda config: config.engine == "torch")
_REQUIRES_NGRAMS = Requirement("with --ngrams", lambda config: config.ngrams)
_REQUIRES_STEP_SCHEDULE = Requirement(
    "with --schedule step", lambda config: config.schedule == "step"
)
_REQUIRES_ADAPTIVE_OPTIMIZER = Requirement(
    "with --optimizer adam or rmsprop", lambda config: config.optimizer != "sgd"
)


@dataclass(frozen=True)
class Config:
    """A value for every option. Tasks and cells override some of these defaults."""

    task: str = _define_data_option(
        "image",
        make_choice_type(*TASK_DESCRIPTIONS),
        "The task type.",
        role="benchmark",
        inheritance="fixed",
        is_common=True,
    )
    data: str = _define_data_option(
        "mnist",
        DATA_SOURCE,
        "A file, a directory, mnist (the default), tfds:NAME, or a problem from docs/synthetic.md.",
        changeable_on_resume=True,
        is_common=True,
    )
    val_data: str = _define_data_option(
        "",
        DATA_SOURCE,
        "Validation data, for model selection. By default, part of --data is held out.",
        changeable_on_resume=True,
    )
    test_data: str = _define_data_option(
        "", DATA_SOURCE, "Test data, evaluated once after training.", changeable_on_resume=True
    )
    test_lengths: tuple[int, ...] = _define_data_option(
        (),
        types.LENGTHS,
        "After training, also test on generated data of these lengths.",
        requirement=_REQUIRES_SYNTHETIC_DATA,
        role="incidental",
        affects_reading=False,
    )
    train_size: int = _define_data_option(
        0, make_int_type(0, 10**9), "Train on only this many examples; 0 is all.", role="setting"
    )
    split_rows: str = _define_data_option(
        "",
        make_text_type("TRAIN,VAL,TEST"),
        "The row count of each split, in chronological order.",
        ("forecast",),
        role="benchmark",
    )
    encoding: str = _define_data_option(
        "", make_text_type("NAME"), "The text files' encoding, such as cp1252."
    )
    delimiter: str = _define_data_option(
        "", DELIMITER, "The field delimiter: one character, tab, space, or none for one column."
    )
    quote: str = _define_data_option(
        "auto",
        make_choice_type("auto", "double", "single", "none"),
        "The quotation mark around fields.",
    )
    image_shape: str = _define_data_option(
        "",
        types.IMAGE_SHAPE,
        "The shape of flattened images, or the size to resize image files to.",
        ("image",),
        role="setting",
    )
    per_sequence: bool = _define_data_option(
        False,
        BOOLEAN,
        "One target for each sequence, not each frame.",
        ("frames",),
        role="benchmark",
        inheritance="fixed",
    )
    target: str = _define_data_option(
        "auto",
        make_choice_type("auto", "classes", "numbers"),
        "The target type: classes for classification, numbers for regression.",
        ("frames",),
        role="benchmark",
        inheritance="fixed",
    )
    horizon: int = _define_data_option(
        0,
        make_int_type(0, 10**5),
        "The number of future rows to forecast.",
        ("forecast",),
        role="benchmark",
        inheritance="fixed",
    )

    label_column: str = _define_column_option(
        "", COLUMN, "The label column: a name, a 1-based index, first or last.", _LABELED_TASKS
    )
    text_column: str = _define_column_option(
        "", COLUMN, "The column that holds the text; a,b for several.", ("text", "tag", "segment")
    )
    id_column: str = _define_column_option(
        "", COLUMN, "The column that identifies each sequence.", (*_LABELED_TASKS, "forecast")
    )
    time_column: str = _define_column_option(
        "", COLUMN, "The column that orders rows chronologically.", _SERIES_TASKS
    )
    group_column: str = _define_column_option(
        "", COLUMN, "The column, such as a subject, whose rows stay in one split.", _SERIES_TASKS
    )
    target_column: tuple[str, ...] = _define_column_option(
        (), COLUMN_LIST, "A numeric column to predict. Repeatable.", _SERIES_TASKS, role="benchmark"
    )
    feature_column: tuple[str, ...] = _define_column_option(
        (),
        COLUMN_LIST,
        "A column to use as a feature even if it is detected as a time or id column. Repeatable.",
        _SERIES_TASKS,
    )
    ignore_column: tuple[str, ...] = _define_column_option(
        (), COLUMN_LIST, "A column to exclude. Repeatable.", (*_LABELED_TASKS, "forecast")
    )
    rows: str = _define_column_option(
        "auto",
        make_choice_type("auto", "frames", "series"),
        "The table layout: one frame per row, or one series per row.",
        _SERIES_TASKS,
    )
    label_variants: str = _define_column_option(
        "auto",
        make_choice_type("auto", "merge", "keep"),
        "Whether labels that differ only in case or a final period are one class.",
        ("image", "text", "tag", "frames"),
    )
    decimal: str = _define_column_option(
        "auto",
        make_choice_type("auto", "point", "comma"),
        "The decimal separator, for ambiguous numbers such as 1,250.",
        ("image", *_SERIES_TASKS),
    )
    date_format: str = _define_column_option(
        "",
        make_text_type("FORMAT"),
        "The time column's strptime format, such as %d/%m/%Y.",
        _SERIES_TASKS,
    )
    na_value: tuple[str, ...] = _define_column_option(
        (), VALUE_LIST, "A value that marks missing data, such as -200. Repeatable."
    )
    keep_value: tuple[str, ...] = _define_column_option(
        (),
        VALUE_LIST,
        "A number that is real data, although it looks like a missing-value marker. Repeatable.",
        _SERIES_TASKS,
    )

    sequence: str = _define_input_option(
        "rows",
        make_choice_type("rows", "columns", "pixels", "permuted"),
        "The order in which an image's pixels become steps.",
        ("image",),
        role="benchmark",
        is_common=True,
    )
    permutation: int | str = _define_input_option(
        92916,
        allow_keyword("bitreversal", SEED),
        "The pixel order of --sequence permuted.",
        ("image",),
        requirement=_REQUIRES_PERMUTED_ORDER,
        role="benchmark",
    )
    noise_padding: int = _define_input_option(
        0,
        make_int_type(0, 10**5),
        "The number of noise steps appended to each image.",
        ("image",),
        role="benchmark",
    )
    patch: int = _define_input_option(
        1,
        make_int_type(1, 10**4),
        "Concatenate this many consecutive steps into one.",
        ("image", *_SERIES_TASKS),
    )
    lookback: int = _define_input_option(
        96,
        make_int_type(1, 10**6),
        "The number of past rows in a forecast's input window.",
        ("forecast",),
    )
    standardize: bool = _define_input_option(
        True, BOOLEAN, "Scale inputs to mean 0 and variance 1.", ("image", "frames")
    )
    standardize_each: bool = _define_input_option(
        False, BOOLEAN, "First standardize each sequence by its own mean and variance.", ("frames",)
    )
    deltas: bool = _define_input_option(
        False, BOOLEAN, "Add each feature's first difference as an input.", ("frames",)
    )
    tokens: str = _define_input_option(
        "auto",
        make_choice_type("auto", "words", "characters", "bytes"),
        "The tokenization unit; bytes is for language models.",
        ("text", "lm"),
    )
    min_count: int = _define_input_option(
        1,
        make_int_type(1, 10**9),
        "Tokens with fewer occurrences map to the unknown token.",
        _TOKEN_TASKS,
    )
    vocab_size: int = _define_input_option(
        100_000, make_int_type(3, 10**7), "The maximum vocabulary size.", _TOKEN_TASKS
    )
    max_length: int = _define_input_option(
        1000,
        make_int_type(1, 10**6),
        "The maximum number of tokens read from each text.",
        ("text",),
        inheritance="kept",
        affects_reading=True,
    )
    tag_scheme: str = _define_input_option(
        "bmes",
        make_choice_type("bmes", "bis"),
        "A character's position in its word: begin, middle, end or "
        "single; or begin, inside or single.",
        ("segment",),
    )
    ngrams: bool = _define_input_option(
        True, BOOLEAN, "Add token bigram features.", ("text", "segment")
    )
    spelling: bool = _define_input_option(
        False, BOOLEAN, "Add word suffix and capitalization features.", ("text",)
    )

    cell: str = _define_model_option(
        "lstm",
        types.CELL,
        "lstm, gru, rnn, another from docs/builtin-cells.md, or your own as package.module:Class.",
        changeable_on_resume=True,
        is_common=True,
    )
    cell_option: tuple[str, ...] = _define_model_option(
        (), types.CELL_OPTIONS, "An option of the cell, such as dt=0.1. Repeatable."
    )
    layers: int = _define_model_option(
        2, make_int_type(1, types.MAX_LAYERS), "The number of recurrent layers.", is_common=True
    )
    hidden: tuple[int, ...] = _define_model_option(
        (256,),
        types.WIDTHS,
        "Hidden units in each layer: 256, or one width per layer, as 256,64.",
        is_common=True,
    )
    params: int = _define_model_option(
        0, make_int_type(0, 10**9), "Select the width whose parameter count is closest to this."
    )
    bidirectional: bool = _define_model_option(
        False, BOOLEAN, "Read the sequence in both directions.", affects_preprocessing=True
    )
    residual: bool = _define_model_option(False, BOOLEAN, "Add each layer's input to its output.")
    norm: bool = _define_model_option(False, BOOLEAN, "Normalize each layer's output.")
    pool: str = _define_model_option(
        "last",
        make_choice_type("last", "mean", "max"),
        "Pooling of the top layer's outputs over time.",
        ("image", "text", *_SERIES_TASKS),
        requirement=_REQUIRES_SEQUENCE_TARGETS,
    )
    embedding: int = _define_model_option(
        64, make_int_type(1, types.MAX_WIDTH), "The token embedding size.", _TOKEN_TASKS
    )
    tie_embeddings: bool = _define_model_option(
        False, BOOLEAN, "Share the embedding matrix with the readout.", ("lm",)
    )
    dense: int = _define_model_option(
        0, make_int_type(0, types.MAX_WIDTH), "Width of a ReLU layer before the readout; 0 is none."
    )

    epochs: float = _define_training_option(
        3.0,
        make_float_type(0, 1e6, exclusive_min=True),
        "Passes over the training data; 0.5 is half a pass.",
        inheritance="never",
        is_common=True,
    )
    steps: int = _define_training_option(
        0,
        make_int_type(0, 10**9),
        "Train on this many batches instead of --epochs.",
        inheritance="never",
    )
    batch_size: int = _define_training_option(
        32, make_int_type(1, 10**6), "Sequences per weight update.", is_common=True
    )
    window: int = _define_training_option(
        200,
        make_int_type(1, 10**6),
        "Split long training sequences into windows of this many steps.",
        _PER_STEP_TASKS,
        requirement=_REQUIRES_STEP_TARGETS,
        affects_preprocessing=True,
    )
    optimizer: str = _define_training_option(
        "adam", make_choice_type("adam", "sgd", "rmsprop"), "The optimization algorithm."
    )
    lr: float = _define_training_option(
        6e-3, make_float_type(0, 1e9, exclusive_min=True), "The peak learning rate.", is_common=True
    )
    recurrent_lr: float = _define_training_option(
        0.0, make_float_type(0, 1e9), "Peak learning rate of the recurrent weights; 0 is --lr."
    )
    beta2: float = _define_training_option(
        0.99,
        FRACTION,
        "Decay rate of the squared-gradient average in Adam and RMSprop.",
        requirement=_REQUIRES_ADAPTIVE_OPTIMIZER,
    )
    schedule: str = _define_training_option(
        "linear", make_choice_type("linear", "constant", "step"), "The learning rate schedule."
    )
    warmup: float = _define_training_option(
        0.05, FRACTION, "Fraction of the training steps used for learning rate warmup."
    )
    decay: float = _define_training_option(
        0.5,
        make_float_type(0, 1, exclusive_min=True),
        "The per-epoch learning rate multiplier of --schedule step.",
        requirement=_REQUIRES_STEP_SCHEDULE,
    )
    decay_after: int = _define_training_option(
        1,
        make_int_type(0, 10**6),
        "Epochs before --schedule step first decays.",
        requirement=_REQUIRES_STEP_SCHEDULE,
    )
    clip: float = _define_training_option(
        1.0, make_float_type(0, 1e9), "Clip the gradient norm to this value; 0 is no limit."
    )
    sum_over_time: bool = _define_training_option(
        False,
        BOOLEAN,
        "Sum a sequence's losses instead of averaging.",
        _PER_STEP_TASKS,
        requirement=_REQUIRES_STEP_TARGETS,
    )
    class_weights: str = _define_training_option(
        "auto",
        make_choice_type("auto", "none", "balanced"),
        "Loss weighting of classes; auto upweights rare classes if the imbalance is large.",
        _LABELED_TASKS,
        requirement=_REQUIRES_CLASS_TARGETS,
        inheritance="never",
    )
    calibrate: bool = _define_training_option(
        True,
        BOOLEAN,
        "Calibrate the class probabilities on validation data.",
        _LABELED_TASKS,
        requirement=_REQUIRES_CLASS_TARGETS,
        inheritance="never",
    )
    eval_every: int = _define_training_option(
        0,
        make_int_type(0, 10**6),
        "Epochs between validations; 0 limits them to about 5% of the training time.",
        inheritance="never",
    )
    seed: int = _define_training_option(
        0,
        SEED,
        "Random seed for the initial weights, shuffling and dropout.",
        role="incidental",
        inheritance="never",
        is_common=True,
    )

    dropout: float = _define_regularization_option(
        0.1, FRACTION, "Dropout rate of each layer's outputs.", is_common=True
    )
    input_dropout: float = _define_regularization_option(
        0.0, FRACTION, "Dropout rate of the first layer's inputs."
    )
    token_dropout: float = _define_regularization_option(
        0.0, FRACTION, "Fraction of training tokens replaced by the unknown token.", _TOKEN_TASKS
    )
    pair_dropout: float = _define_regularization_option(
        0.5,
        FRACTION,
        "Like --token-dropout, for token bigrams.",
        ("text", "segment"),
        requirement=_REQUIRES_NGRAMS,
    )
    augment: float = _define_regularization_option(
        0.0,
        make_float_type(0, 4),
        "Augmentation strength: random shifts, rotations and zooms of images, or time "
        "warping of frames; 1 suits digits.",
        ("image", "frames"),
    )
    weight_decay: float = _define_regularization_option(
        0.0,
        make_float_type(0, 100),
        "Decoupled weight decay of matrices and embeddings, as in AdamW.",
    )
    label_smoothing: float = _define_regularization_option(
        0.1,
        FRACTION,
        "Fraction of each target's probability spread uniformly over all classes.",
        (*_LABELED_TASKS, "lm"),
        requirement=_REQUIRES_CLASS_TARGETS,
    )
    patience: int = _define_regularization_option(
        0,
        make_int_type(0, 10**6),
        "Stop early after this many validations without improvement; 0 never stops.",
    )

    init: str = _define_initialization_option(
        "orthogonal", make_choice_type("orthogonal", "glorot", "uniform"), "The weight initializer."
    )
    init_scale: float = _define_initialization_option(
        1.0,
        make_float_type(0, 100, exclusive_min=True),
        "The bound of --init uniform; otherwise a gain on the first layer's input weights.",
    )
    readout_scale: float = _define_initialization_option(
        0.0,
        make_float_type(0, 100),
        "Standard deviation of the readout's initial weights; 0 follows --init.",
    )
    forget_bias: float | str = _define_initialization_option(
        "chrono",
        allow_keyword("chrono", make_float_type(-100, 100)),
        "Initial bias of the forget gates; chrono draws time scales up to the sequence length.",
    )
    init_from: str = _define_initialization_option(
        "",
        make_text_type("RUN|FILE"),
        "Initialize from this checkpoint's weights, for fine-tuning.",
        inheritance="never",
        affects_reading=True,
    )

    engine: str = _define_runtime_option(
        "auto",
        make_choice_type("auto", "fused", "torch", "keras", "cells"),
        "The execution engine; auto is fused, or keras for an uncompilable cell.",
        changeable_on_resume=True,
    )
    device: str = _define_runtime_option(
        "cpu",
        make_choice_type("cpu", "cuda"),
        "The device of --engine torch; cuda is an NVIDIA GPU.",
        requirement=_REQUIRES_TORCH_ENGINE,
        changeable_on_resume=True,
    )
    precision: str = _define_runtime_option(
        "auto",
        make_choice_type("auto", "float32", "bfloat16", "int16"),
        "Precision of matrix multiplications in training; auto is the fastest that is safe.",
        changeable_on_resume=True,
    )
    threads: int = _define_runtime_option(
        0,
        make_int_type(0, 1024),
        "CPU threads; 0 is all that this process may use.",
        role="incidental",
        changeable_on_resume=True,
    )
    tensorboard: bool = _define_runtime_option(
        False, BOOLEAN, "Also write TensorBoard event files.", role="incidental"
    )

    def __post_init__(self) -> None:
        for option in OPTIONS.values():  # reset the options of other tasks to their defaults
            if not option.applies_to(self.task):
                object.__setattr__(self, option.name, option.default)
        if len(self.hidden) not in (1, self.layers):
            raise InputError(
                f"--hidden gives {len(self.hidden)} widths but --layers is {self.layers}. "
                "Give one width, or one per layer."
            )
        if len(set(self.hidden)) == 1:
            object.__setattr__(self, "hidden", self.hidden[:1])
        if self.tokens == "bytes" and self.task != "lm":
            raise InputError(f"--tokens bytes is for --task lm, not {self.task}. Use characters.")
        if self.task == "lm" and self.bidirectional:
            raise InputError(
                "a bidirectional language model would see the token that it must predict. "
                "Omit --bidirectional."
            )

    @property
    def layer_widths(self) -> tuple[int, ...]:
        """The hidden size of each layer, from the input to the output."""
        return self.hidden * (self.layers // len(self.hidden))

    @property
    def cell_options(self) -> dict[str, str]:
        """The KEY=VALUE entries of `cell_option`, as a dict."""
        return dict(entry.split("=", 1) for entry in self.cell_option)

    def get_total_steps(self, steps_per_epoch: int) -> int:
        """Return the number of weight updates: `steps` if it is set, else derived from `epochs`."""
        return self.steps or max(1, math.ceil(round(self.epochs * steps_per_epoch, 6)))

    def to_settings(self) -> Settings:
        """Return the options that have an effect, in a form that `parse_settings` accepts."""
        unused_name = "epochs" if self.steps else "steps"
        return {
            name: getattr(self, name)
            for name, option in OPTIONS.items()
            if option.has_effect(self) and name != unused_name
        }


OPTIONS = {
    field.name: Option(field.name, field.default, **field.metadata)
    for field in dataclasses.fields(Config)
}
COLUMN_OPTIONS = tuple(name for name in OPTIONS if name.endswith("_column"))
FILE_OPTIONS = (
    *COLUMN_OPTIONS,
    "encoding",
    "delimiter",
    "quote",
    "decimal",
    "date_format",
    "na_value",
)
"""The options that `eval`, `predict` and `probe` accept for reading a new file."""

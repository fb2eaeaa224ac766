"""Forecast the next `--horizon` rows of a table of series.

One network forecasts every target column, one at a time. It reads that column's last `--lookback`
rows, with the covariates (the other columns), and outputs the whole horizon from its final state.

Each split's records hold the series from their first row to the split's last, so that a forecast
can read the rows before its split. Their labels are the rows at which the split's targets begin;
training data has none.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqmnist.config import Settings
from seqmnist.data.batching import BatchSampler
from seqmnist.data.datasets.sequence_dataset import SeriesReader
from seqmnist.data.examples import MISSING_TARGET, Batch
from seqmnist.data.preprocessing import transform_fitting, transforms
from seqmnist.data.preprocessing.array_ops import NumPyOps
from seqmnist.data.preprocessing.preprocessor import ForecastState, Preprocessor
from seqmnist.data.preprocessing.transforms import (
    MaskedSequences,
    Patch,
    Standardize,
    StandardizeWindow,
    Transform,
)
from seqmnist.data.records import Records, SplitLoaders
from seqmnist.data.timeseries import frequency, seasonality, temporal_split
from seqmnist.data.timeseries.reindexing import insert_missing_dates
from seqmnist.data.timeseries.windows import (
    MAX_EVALUATED_WINDOWS,
    RandomWindowSampler,
    SampledRecords,
    get_first_origins,
    make_windows,
)
from seqmnist.errors import InputError
from seqmnist.model.objectives.base import Objective, PerExampleResults, Scores
from seqmnist.model.objectives.regression import RegressionObjective
from seqmnist.tasks import forecast_metrics
from seqmnist.tasks.base import Task, make_schema_preprocessor
from seqmnist.tasks.decoding import Decoder, Prediction
from seqmnist.tasks.scoring import Scorer
from seqmnist.tasks.splitting import Splitter
from seqmnist.tasks.targets import TargetEncoder

_DEFAULT_PATCH_COUNT = 14  # network steps per window
_MIN_LARGE_WINDOW_COUNT = 2000
_SMALL_MODEL_SETTINGS: Settings = {"hidden": (128,), "lr": 3e-3, "batch_size": 32}
_LARGE_MODEL_SETTINGS: Settings = {
    "hidden": (256,),
    "lr": 2e-3,
    "batch_size": 128,
    "init_scale": 0.4,
}


class ForecastSplitter(Splitter):
    """Splits every series at the same times."""

    is_ordered = True

    def order_records(self, records: Records) -> Records:
        return temporal_split.trim_missing_tail(dataclasses.replace(records, labels=None))

    def split_by_position(self, records: Records, provided_splits: set[str]) -> dict[str, Records]:
        return temporal_split.split_by_time(
            records, self.config.horizon, self.config.split_rows, provided_splits
        )

    def find_training_overlap(self, train: Records, records: Records) -> np.ndarray:
        """Return a mask that is True for each window whose origin is among the rows of `train`."""
        windows = make_windows(records, self.config, _make_reference_preprocessor(records))
        series = windows.series
        series_indices = np.searchsorted(series.start_offsets, windows.origins, "right") - 1
        overlap_ends = series.start_offsets + temporal_split.count_overlapping_rows(train, records)
        return np.repeat(windows.origins < overlap_ends[series_indices], series.target_column_count)

    def get_group_ids(self, records: Records, examples: Any) -> np.ndarray:
        return examples.time_block_ids

    def get_training_size(self, records: Records) -> int:
        return max(map(len, records.items))

    def limit_training_size(self, train: Records, size: int) -> Records:
        """Return the last `size` rows of each series."""
        if size <= self.config.horizon:
            raise InputError(
                "--train-size counts rows, and must be more than --horizon "
                f"({self.config.horizon:,}), got {size:,}."
            )
        return train.slice_steps([slice(-size, None)] * len(train))

    def sample_records(self, records: Records, fraction: float) -> Records:
        return SampledRecords(**vars(records), fraction=fraction)

    def select_records(self, records: Records, sequence_indices: np.ndarray) -> Records:
        return records  # the indices are of windows, which may belong to any series


class ForecastTargetEncoder(TargetEncoder):
    """The targets are later rows of the input series, so the records need no labels."""

    def has_targets(self, records: Records) -> bool:
        return True

    def make_objective(self, preprocessor: Preprocessor) -> Objective:
        horizon = self.config.horizon
        return RegressionObjective(
            (0.0,) * horizon, (1.0,) * horizon, use_absolute_error=True, has_missing_targets=True
        )


class ForecastDecoder(Decoder):
    def postprocess_outputs(
        self, outputs: np.ndarray, batch: Batch, preprocessor: Preprocessor
    ) -> np.ndarray:
        inputs = MaskedSequences(batch.inputs, None)
        return _get_window_transform(preprocessor).postprocess_outputs(NumPyOps(), outputs, inputs)

    def decode_outputs(self, outputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return outputs

    def make_predictions(
        self,
        records: Records,
        examples: Any,
        preprocessor: Preprocessor,
        outputs: np.ndarray,
        decision_scores: np.ndarray,
    ) -> list[Prediction]:
        """Return, for each series, the future times and tables of shape [horizon, columns]."""
        horizon = self.config.horizon
        std = np.array(preprocessor.target_std)
        scaled_tables = forecast_metrics.make_forecast_tables(examples, preprocessor, outputs)
        tables = {
            name: values.reshape(len(records), -1, horizon).swapaxes(1, 2) * std
            for name, values in scaled_tables.items()
        }
        return [
            {
                "id": records.ids[index] if records.ids else None,
                "times": frequency.format_times(
                    frequency.get_next_times(times, horizon), records.time_format
                ),
                "columns": preprocessor.target_names,
                **{name: table[index].tolist() for name, table in tables.items()},
            }
            for index, times in enumerate(temporal_split.get_times(records))
        ]

    def format_prediction(self, prediction: Prediction) -> str:
        """Return a line for each step: the time, then each column's forecast and 80% band."""
        lines = []
        for step, time in enumerate(prediction["times"]):
            fields = [time] if prediction["id"] is None else [prediction["id"], time]
            for column_index, name in enumerate(prediction["columns"]):
                field = f"{name} {prediction['values'][step][column_index]:.6g}"
                if "low" in prediction:
                    low = prediction["low"][step][column_index]
                    high = prediction["high"][step][column_index]
                    field += f" ({low:.6g} to {high:.6g})"
                fields.append(field)
            lines.append("\t".join(fields))
        return "\n".join(lines)


class ForecastScorer(Scorer):
    default_primary_metric = "scaled_mse"

    def compute_scores(
        self,
        records: Records,
        examples: Any,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
    ) -> Scores:
        return forecast_metrics.compute_forecast_scores(
            examples, preprocessor, example_results.predicted
        )


class ForecastTask(Task):
    """Its examples, annotated as `Any`, are `ForecastWindows` in place of `Examples`."""

    reader_class = SeriesReader
    splitter_class = ForecastSplitter
    target_encoder_class = ForecastTargetEncoder
    decoder_class = ForecastDecoder
    scorer_class = ForecastScorer
    per_step = False
    streaming_restriction = "--task forecast standardizes each full window"

    def open_source(self, source: str, preprocessor: Preprocessor | None = None) -> SplitLoaders:
        return {
            split: functools.partial(self._load_series, load_records)
            for split, load_records in super().open_source(source, preprocessor).items()
        }

    def _load_series(self, load_records: Callable[[], Records]) -> Records:
        """Load records, insert their missing dates, and label them with their first origins.

        The origins use the default lookback, so runs with any `--lookback` score the same rows.
        """
        horizon = self.config.horizon
        records = insert_missing_dates(load_records())
        period = records.file_spec.resolve("period", seasonality.find_main_period, records)
        lookback = _get_default_lookback(horizon, period)
        return dataclasses.replace(records, labels=get_first_origins(records, lookback, horizon))

    def read_inputs(self, inputs: Sequence[Any], preprocessor: Preprocessor) -> Records:
        return temporal_split.trim_missing_tail(
            insert_missing_dates(super().read_inputs(inputs, preprocessor))
        )

    def make_reference_preprocessor(self, train: Records) -> Preprocessor:
        return _make_reference_preprocessor(train)

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        horizon = self.config.horizon
        row_count = max(map(len, train.items))
        period = seasonality.find_main_period(train)
        max_lookback = (row_count - horizon) // 3
        default_lookback = max(1, min(_get_default_lookback(horizon, period), max_lookback))
        lookback = overrides.get("lookback", default_lookback)
        if lookback > row_count and not self.config.init_from:
            raise InputError(
                f"--lookback is {lookback:,}, but {train.source} has {row_count:,} rows "
                "to train on."
            )
        if period and lookback // period == _DEFAULT_PATCH_COUNT:
            default_patch = period
        else:
            default_patch = math.ceil(lookback / _DEFAULT_PATCH_COUNT)
        patch = overrides.get("patch", default_patch)

        origin_count = sum(max(0, len(rows) - horizon) for rows in train.items)
        window_count = origin_count * len(train.target_names)
        is_large = window_count >= _MIN_LARGE_WINDOW_COUNT
        model_settings = _LARGE_MODEL_SETTINGS if is_large else _SMALL_MODEL_SETTINGS
        batch_size = (model_settings | overrides)["batch_size"]
        # Windows overlap, so 1.3 epochs already include each row dozens of times.
        step_count = int(round(1.3 * window_count / batch_size, -2))
        return model_settings | {
            "lookback": max(patch, lookback // patch * patch),
            "patch": patch,
            "layers": 1,
            "weight_decay": 0.05,
            "steps": min(max(step_count, 300), 3000),
        }

    def fit_preprocessor(self, train: Records) -> Preprocessor:
        config = self.config
        observed_targets = temporal_split.get_observed_targets(train)
        mean, std = transform_fitting.compute_mean_and_std(observed_targets)
        preprocessor = dataclasses.replace(
            self.make_reference_preprocessor(train),
            target_mean=mean,
            target_std=std,
            transforms=_fit_covariate_transforms(train),
            forecast=ForecastState(
                seasons=seasonality.find_seasonal_periods(train),
                wanders=seasonality.is_random_walk(train),
            ),
        )
        windows = self.encode(train, preprocessor)
        level_step_count = forecast_metrics.choose_level_step_count(windows)
        standardize = StandardizeWindow(config.lookback, preprocessor.input_width, level_step_count)
        return dataclasses.replace(
            preprocessor,
            typical_length=math.ceil(config.lookback / config.patch),
            transforms=[*preprocessor.transforms, standardize, Patch(config.patch)],
        )

    def inherit_preprocessor(self, parent: Preprocessor, fitted: Preprocessor) -> Preprocessor:
        """Return `parent` with the target scale and forecast state of the new data, `fitted`."""
        return dataclasses.replace(
            _replace_network_weight(parent, 1.0),
            target_mean=fitted.target_mean,
            target_std=fitted.target_std,
            forecast=fitted.forecast,
        )

    def calibrate_preprocessor(
        self, preprocessor: Preprocessor, val: Records, outputs: np.ndarray
    ) -> Preprocessor:
        """Fit the baseline period, the network's weight and the prediction band to `val`."""
        windows = self.encode(val, preprocessor)
        state = preprocessor.forecast.copy()
        state["season"] = forecast_metrics.select_baseline_period(windows, state["seasons"])
        weight = 1.0
        if state["wanders"] or state["season"] == 1:  # otherwise the last value is a poor fallback
            weight = forecast_metrics.choose_network_weight(windows, outputs, state["wanders"])
        last_values = windows.predict_seasonal_naive(1)
        forecasts = last_values + weight * (outputs - last_values)
        state["band"] = forecast_metrics.fit_prediction_band(windows, forecasts).tolist()
        return dataclasses.replace(_replace_network_weight(preprocessor, weight), forecast=state)

    def encode(self, records: Records, preprocessor: Preprocessor) -> Any:
        windows = make_windows(records, self.config, preprocessor)
        if not windows.series.origin_counts.any():
            raise InputError(
                f"{records.source} is too short for a forecast of {self.config.horizon} rows "
                "and its input rows. To forecast beyond its end, use seqmnist predict."
            )
        if not len(windows):
            raise InputError(
                f"{records.source}: one split has only missing values to forecast, so it "
                "cannot be scored. Remove those rows, or give --split-rows."
            )
        return windows

    def encode_inputs(self, records: Records, preprocessor: Preprocessor) -> Any:
        """Return the windows at the end of each series."""
        return make_windows(records, self.config, preprocessor, from_series_end=True)

    def make_sampler(self, examples: Any) -> BatchSampler:
        return RandomWindowSampler(examples, self.config)

    def preprocess_batch(self, batch: Batch, preprocessor: Preprocessor, step: int | None) -> Batch:
        """Standardize each window and its targets by the window's level and scale.

        The loss weight is that scale, so the loss stays in the units of `batch.targets`.
        """
        window_transform = _get_window_transform(preprocessor)
        level, scale = window_transform.compute_level_and_scale(NumPyOps(), batch.inputs)
        targets = (batch.targets - level[:, 0]) / scale[:, 0]
        return Batch(
            inputs=transforms.transform_batch(preprocessor.transforms, batch.inputs, batch.lengths),
            lengths=transforms.get_transformed_length(preprocessor.transforms, batch.lengths),
            targets=np.where(batch.loss_weights, targets, MISSING_TARGET).astype(np.float32),
            loss_weights=(batch.loss_weights.any(axis=1) * scale[:, 0, 0]).astype(np.float32),
        )

    def get_model_warnings(self, preprocessor: Preprocessor) -> list[str]:
        if _get_window_transform(preprocessor).network_weight:
            return []
        return [
            "the network did not clearly beat the last value on the validation data, so this model "
            "repeats the last value instead"
        ]

    def get_training_warnings(self, examples: Any) -> list[str]:
        series = examples.series
        window_count = int(series.origin_counts.sum()) * series.target_column_count
        if window_count <= MAX_EVALUATED_WINDOWS:
            return []
        return [f"training samples from all {window_count:,} windows"]


def _make_reference_preprocessor(records: Records) -> Preprocessor:
    covariate_count = len(records.feature_names) - len(records.target_names)
    return dataclasses.replace(make_schema_preprocessor(records), feature_count=1 + covariate_count)


def _fit_covariate_transforms(train: Records) -> list[Transform]:
    """Return transforms that clean and standardize the covariates. Feature 0 is the target."""
    target_indices, covariate_indices = temporal_split.get_column_indices(train)
    if not covariate_indices:
        return []
    column_indices = [target_indices[0], *covariate_indices]
    inputs = dataclasses.replace(
        train,
        items=[rows[:, column_indices] for rows in train.items],
        feature_names=tuple(train.feature_names[index] for index in column_indices),
    )
    cleaning_transforms = transform_fitting.fit_cleaning_transforms(inputs)
    cleaned = transform_fitting.transform_sequences(cleaning_transforms, inputs.items)
    moments = transform_fitting.fit_standardization(cleaned)
    return [*cleaning_transforms, Standardize([0.0, *moments.mean[1:]], [1.0, *moments.std[1:]])]


def _get_default_lookback(horizon: int, period: int) -> int:
    """Return 14 short seasonal periods or one long one, and at least 3.5 horizons."""
    if 0 < period <= 100:
        lookback = _DEFAULT_PATCH_COUNT * period
    elif 100 < period <= 1000:
        lookback = period
    else:
        lookback = _DEFAULT_PATCH_COUNT * min(max(horizon, 2), 24)
    return max(math.ceil(3.5 * horizon), lookback)


def _get_window_transform(preprocessor: Preprocessor) -> StandardizeWindow:
    return next(
        transform
        for transform in preprocessor.transforms
        if isinstance(transform, StandardizeWindow)
    )


def _replace_network_weight(preprocessor: Preprocessor, weight: float) -> Preprocessor:
    """Return `preprocessor` with `weight` on the network and 1 - `weight` on the last value."""
    updated_transforms = [
        dataclasses.replace(transform, network_weight=weight)
        if isinstance(transform, StandardizeWindow)
        else transform
        for transform in preprocessor.transforms
    ]
    return dataclasses.replace(preprocessor, transforms=updated_transforms)

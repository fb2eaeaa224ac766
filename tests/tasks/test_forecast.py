import json
import tracemalloc

import numpy as np
import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.config.presets import collect_settings
from seqmnist.data.records import Records
from seqmnist.data.timeseries import seasonality
from seqmnist.engines import make_engine
from seqmnist.tasks import make_task
from seqmnist.training.plan import make_plan
from tests.helpers import read_weight_bytes, write_file

SMALL_MODEL_OPTIONS = {
    "task": "forecast",
    "hidden": 16,
    "steps": 150,
    "batch_size": 32,
    "lr": 0.02,
    "threads": 1,
}
DAYS = np.datetime64("2020-01-01") + np.arange(3000)


def make_weekly_series(count, seed=0):
    """Return `count` daily values with a trend, a weekend peak and Gaussian noise."""
    days = np.arange(count)
    rng = np.random.default_rng(seed)
    return 100 + 0.05 * days + 20 * (days % 7 > 4) + rng.normal(0, 3, count)


def write_table(name, **columns):
    rows = zip(*columns.values(), strict=True)
    return write_file(name, "\n".join(",".join(map(str, row)) for row in [columns, *rows]))


def test_seasonal_forecast_beats_baseline_and_band_is_calibrated():
    sales = make_weekly_series(3000)
    data = write_table("a.csv", date=DAYS, sales=sales)
    result = seqmnist.train(data=data, horizon=10, **SMALL_MODEL_OPTIONS)
    test_scores = result["test"]
    assert test_scores["baseline_name"] == "repeating the last 7 rows"
    assert test_scores["count"] == 441
    assert test_scores["mse"] < 12
    assert test_scores["scaled_mse"] < 0.7 * test_scores["baseline"]
    assert test_scores["scaled_mse"] == pytest.approx(
        test_scores["mse"] / sales[:2100].var(), rel=1e-4
    )
    assert test_scores["band_coverage"] == pytest.approx(0.8, abs=0.05)
    (prediction,) = seqmnist.load(result["run"]).predict(data)
    assert prediction["times"] == [
        str(DAYS[-1] + np.timedelta64(index, "D")) for index in range(1, 11)
    ]
    values, low, high, baseline = (
        np.ravel(prediction[key]) for key in ("values", "low", "high", "baseline")
    )
    assert (low < values).all()
    assert (values < high).all()
    np.testing.assert_allclose(values, make_weekly_series(3010, seed=1)[3000:], atol=12)
    np.testing.assert_allclose(baseline, [*sales[-7:], *sales[-7:-4]], rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_random_walk_falls_back_to_last_value(run_cli, seed):
    data = write_table("a.csv", price=100 + np.random.default_rng(seed).normal(size=1000).cumsum())
    result = seqmnist.train(data=data, horizon=5, **SMALL_MODEL_OPTIONS)
    assert result["test"]["scaled_mse"] == pytest.approx(result["test"]["baseline"], rel=1e-5)
    output = run_cli("eval", "--checkpoint", result["run"]).output
    assert "no better than repeating the last value" in output


@pytest.mark.parametrize(("changed_from", "checkpoint_name"), [(340, "best"), (280, "last")])
def test_later_rows_do_not_leak_into_earlier_splits(changed_from, checkpoint_name):
    sales = make_weekly_series(400)
    covariate = make_weekly_series(400, seed=1)
    is_changed = np.arange(400) >= changed_from
    first, second = (
        seqmnist.train(
            data=write_table(
                f"{change}.csv",
                sales=sales + change * 1000 * is_changed,
                covariate=covariate * (1 + change * is_changed),
            ),
            target_column="sales",
            horizon=5,
            **SMALL_MODEL_OPTIONS | {"steps": 20},
        )
        for change in (0, 1)
    )
    assert read_weight_bytes(first["run"], checkpoint_name) == read_weight_bytes(
        second["run"], checkpoint_name
    )
    assert (first["val"] == second["val"]) == (checkpoint_name == "best")
    assert first["test"] != second["test"]


def test_all_series_are_split_at_same_dates_without_overlap():
    days = [*range(200), *range(50, 200), *range(100)]
    shops = ["a"] * 200 + ["b"] * 150 + ["c"] * 100
    data = write_table("a.csv", shop=shops, date=DAYS[days], sales=np.array(days) + 0.25)
    options = {"task": "forecast", "horizon": 4, "id_column": "shop", "split_rows": "120,40,30"}
    plan = make_plan(collect_settings({"data": data, "target_column": "sales", **options}))
    std = plan.preprocessor.target_std[0]
    train_days, val_days, test_days = (
        np.round(split.examples.targets * std - 0.25) for split in plan.splits.values()
    )
    assert train_days.max() == 119
    assert val_days.min() == 120
    assert val_days.max() == 159
    assert len(val_days) == 2 * 37
    assert test_days.min() == 160
    assert test_days.max() == 189
    assert len(test_days) == 2 * 27
    for split in plan.splits.values():
        batch = split.examples.make_batch(np.arange(len(split.examples)))
        np.testing.assert_allclose(
            (batch.targets[:, 0] - batch.inputs[:, -1, 0]) * std, 1, atol=1e-3
        )
        assert (np.diff(batch.inputs[..., 0]) >= 0).all()  # no window crosses into another series


def test_missing_values_are_not_scored_and_training_overlap_is_detected():
    sales = make_weekly_series(400)
    fields = ["" if 350 <= index < 360 else str(value) for index, value in enumerate(sales)]
    data = write_table("a.csv", date=DAYS[:400], sales=fields)
    model = seqmnist.load(
        seqmnist.train(data=data, horizon=1, **SMALL_MODEL_OPTIONS | {"steps": 60})["run"]
    )
    evaluation = model.evaluate()
    scored = np.delete(
        sales[340:], range(10, 21)
    )  # day 360 is skipped too, because its previous value is missing
    errors = evaluation.predicted[:, 0] * model.preprocessor.target_std[0] - scored
    assert evaluation.metrics["mse"] == pytest.approx((errors**2).mean(), 1e-3)
    all_records = model.task.open_source(str(data), model.preprocessor)["all"]()
    splitter = model.task.splitter
    train = splitter.split_by_position(splitter.order_records(all_records), set())["train"]
    is_overlap = splitter.find_training_overlap(train, all_records)
    assert (~is_overlap).sum() == 120 - 11
    assert is_overlap[0]


def test_window_memory_is_linear_in_series_length():
    rows = np.random.default_rng(0).normal(size=(1_000_000, 1)).astype(np.float32)
    records = Records("a", [rows], feature_names=("x",), target_names=("x",))
    task = make_task(Config(task="forecast", horizon=100, lookback=500, patch=50))
    tracemalloc.start()
    batch = task.make_sampler(task.encode(records, task.fit_preprocessor(records)))[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.inputs.shape == (32, 500, 1)
    assert peak < 10 * rows.nbytes


@pytest.mark.parametrize("period", [0, 5, 12, 50])
def test_period_is_detected_without_dates(period):
    rng = np.random.default_rng(0)
    values = rng.normal(size=1000).cumsum() + np.resize(rng.normal(0, 3, period or 1), 1000)
    records = Records("a", [values[:, None]], feature_names=("x",), target_names=("x",))
    assert seasonality.find_seasonal_periods(records) == ([period] if period else [])


def test_sinusoidal_period_is_detected_under_noise():
    values = np.sin(np.arange(20_000) * 2 * np.pi / 24) + np.random.default_rng(0).normal(
        0, 0.3, 20_000
    )
    assert seasonality.find_seasonal_periods(
        Records("a", [values[:, None]], feature_names=("x",), target_names=("x",))
    ) == [24]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --horizon"),
        ({"horizon": 5, "train_size": 5}, "more than --horizon"),
        ({"horizon": 5, "lookback": 10**6}, "has 70 rows to train on"),
        ({"horizon": 30}, "--horizon of at most 24"),
        ({"horizon": 5, "split_rows": "50,20"}, "as TRAIN,VAL,TEST"),
        ({"horizon": 5, "split_rows": "80,20,20"}, "asks for 120 rows"),
        ({"horizon": 5, "split_rows": "80,4,16"}, "in its val split"),
    ],
)
def test_invalid_forecast_options_are_rejected(options, message):
    with pytest.raises(seqmnist.InputError, match=message):
        seqmnist.train(
            task="forecast", data=write_table("a.csv", x=make_weekly_series(100)), **options
        )


def test_seasonal_series_does_not_fall_back_to_last_value():
    data = write_table("a.csv", date=DAYS[:300], sales=make_weekly_series(300))
    runs = [
        seqmnist.train(data=data, horizon=7, seed=seed, **SMALL_MODEL_OPTIONS | {"steps": 1})
        for seed in (0, 1)
    ]
    assert runs[0]["test"]["scaled_mse"] != runs[1]["test"]["scaled_mse"]


def test_learning_curve_sample_spans_validation_split():
    plan = make_plan(
        collect_settings(
            SMALL_MODEL_OPTIONS
            | {"data": write_table("a.csv", sales=make_weekly_series(1000)), "horizon": 5}
        )
    )
    val = plan.splits["val"]
    sample = plan.task.encode(
        plan.task.splitter.sample_records(val.records, 0.1), plan.preprocessor
    )
    assert np.abs(sample.origins - val.examples.origins[::10]).max() <= 5


def test_inspect_counts_each_series_and_row_once(run_cli):
    data = write_table(
        "a.csv",
        id=np.repeat(["a", "b"], 100),
        date=[*DAYS[:100]] * 2,
        sales=make_weekly_series(200),
    )
    result = run_cli(
        "inspect", "--task", "forecast", "--horizon", "5", "--data", str(data), "--json"
    )
    summary = json.loads(result.stdout)["data"]
    assert summary["sequences"] == 2
    assert summary["steps"] == 200


def test_trailing_missing_targets_are_forecast_but_not_scored():
    sales = make_weekly_series(300)
    covariate = make_weekly_series(300, seed=1)
    padded = write_table(
        "a.csv", date=DAYS[:300], sales=[*sales[:240], *[""] * 60], covariate=covariate
    )
    trimmed = write_table("b.csv", date=DAYS[:240], sales=sales[:240], covariate=covariate[:240])
    options = SMALL_MODEL_OPTIONS | {"steps": 10, "horizon": 5, "target_column": "sales"}
    first, second = (seqmnist.train(data=data, **options) for data in (padded, trimmed))
    assert first["test"] == second["test"]
    assert seqmnist.load(first["run"]).predict(padded)[0]["times"][0] == str(DAYS[240])


def test_split_with_only_missing_values_is_rejected():
    sales = [*make_weekly_series(100), *[""] * 20, *make_weekly_series(20)]
    data = write_table("a.csv", date=DAYS[:140], sales=sales)
    with pytest.raises(seqmnist.InputError, match="only missing values"):
        seqmnist.train(data=data, horizon=5, split_rows="100,20,20", **SMALL_MODEL_OPTIONS)


@pytest.mark.parametrize("engine", ["fused", "keras"])
def test_imputed_targets_have_no_loss(engine):
    sales = ["" if index % 3 == 1 else value for index, value in enumerate(make_weekly_series(100))]
    data = write_table("a.csv", date=DAYS[:100], sales=sales)
    plan = make_plan(
        collect_settings(SMALL_MODEL_OPTIONS | {"data": data, "horizon": 3, "engine": engine})
    )
    batch = plan.task.make_sampler(plan.splits["train"].examples)[0]
    preprocessed = plan.task.preprocess_batch(batch, plan.preprocessor, 0)
    model = make_engine(plan.architecture, plan.config, plan.initialize_weights(), plan.cell)
    errors = np.abs(
        model.predict(preprocessed.inputs, preprocessed.lengths)[0] - preprocessed.targets
    )
    expected = np.where(batch.loss_weights, errors, 0).mean(axis=1) @ preprocessed.loss_weights
    update = model.train_step(preprocessed, None, 0, 0.01)
    assert (batch.loss_weights.sum(axis=1) == 2).all()
    assert update.gradient_norm < 100
    assert update.metric_sums["loss"] == pytest.approx(expected, rel=0.02)


def test_series_with_every_third_value_missing_beats_baseline():
    sales = ["" if index % 3 == 1 else value for index, value in enumerate(make_weekly_series(600))]
    result = seqmnist.train(
        data=write_table("a.csv", date=DAYS[:600], sales=sales), horizon=6, **SMALL_MODEL_OPTIONS
    )
    assert result["test"]["scaled_mse"] < 0.5 * result["test"]["baseline"]


def test_missing_dates_are_inserted_but_not_scored():
    sales = make_weekly_series(900)
    is_present = np.random.default_rng(0).random(900) > 0.1
    is_present[[0, -1]] = True
    is_present[-4] = False
    is_present[800:830] = False
    data = write_table("a.csv", date=DAYS[:900][is_present], sales=sales[is_present])
    result = seqmnist.train(data=data, horizon=7, **SMALL_MODEL_OPTIONS)
    assert result["test"]["baseline_name"] == "repeating the last 7 rows"
    assert result["test"]["mse"] < 40  # over 80 if the weekly phase is lost

    model = seqmnist.load(result["run"])
    evaluation = model.evaluate()
    std = model.preprocessor.target_std[0]
    days = evaluation.split.examples.origins[:, None] + np.arange(7)
    errors = (evaluation.predicted * std - sales[days])[is_present[days]]
    assert is_present[days].any(axis=1).all()
    assert is_present[days.min() :].sum() <= round(0.15 * is_present.sum())
    assert evaluation.metrics["mse"] == pytest.approx((errors**2).mean(), 1e-3)
    assert evaluation.metrics["loss"] == pytest.approx(np.abs(errors).mean() / std, 1e-3)

    blanks = write_table(
        "b.csv", date=DAYS[:900], sales=np.where(is_present, sales.astype(str), "")
    )
    assert model.predict(data) == model.predict(blanks)


def test_outlier_date_is_reported():
    data = write_table("a.csv", date=["1970-01-01", *DAYS[:99]], sales=make_weekly_series(100))
    with pytest.raises(seqmnist.InputError, match="gap is from 1970-01-01 to 2020-01-01"):
        seqmnist.train(data=data, horizon=5, **SMALL_MODEL_OPTIONS)


def test_scored_test_rows_do_not_depend_on_lookback():
    sales = make_weekly_series(500)
    train_data = write_table("train.csv", date=DAYS[:300], sales=sales[:300])
    test_data = write_table("test.csv", date=DAYS[:500], sales=sales)
    for lookback in ({"lookback": 20}, {}):
        options = SMALL_MODEL_OPTIONS | {"steps": 1, "horizon": 5} | lookback
        test_scores = seqmnist.train(data=train_data, test_data=test_data, **options)["test"]
        assert test_scores["count"] == 500 - 98 - 4
        assert test_scores["without_trained_on"]["count"] == 200 - 4

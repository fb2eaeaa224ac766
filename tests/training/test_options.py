"""Option precedence, ineffective options, and cell options."""

import pickle
from dataclasses import dataclass

import pytest

import seqmnist
from seqmnist.cells import Cell, orthogonal, tanh
from seqmnist.config import parse_settings
from seqmnist.config.presets import collect_settings
from seqmnist.errors import IneffectiveOptionError
from seqmnist.training.plan import make_plan
from tests.helpers import EXAMPLE_FILES, make_task_options, write_file


@dataclass
class LeakyCell(Cell):
    dt: float = 0.5
    gated: bool = False

    def weights(self, I, H, T):
        return {"kernel": orthogonal(I, H, state=False)}

    def defaults(self, T):
        return {"lr": 1 / T, "recurrent_lr": 0.1 / T, "layers": 3, "pool": "mean"}

    def step(self, w, x, h):
        return h + self.dt * (tanh(x @ w.kernel) - h)


def make_example_plan(data_directory, task="image", preset=None, **options):
    options = {"task": task, "data": data_directory / EXAMPLE_FILES[task], **options}
    return make_plan(collect_settings(options, preset))


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("image", {"permutation": 3}),
        ("image", {"decay": 0.5}),
        ("image", {"beta2": 0.9, "optimizer": "sgd"}),
        ("image", {"sum_over_time": True}),
        ("image", {"forget_bias": 1, "cell": "rnn"}),
        ("image", {"recurrent_lr": 0.1, "cell": LeakyCell}),
        ("image", {"residual": True, "layers": 1}),
        ("image", {"hidden": 8, "params": 1000}),
        ("image", {"precision": "bfloat16", "engine": "keras"}),
        ("image", {"cell.dt": 0.1}),
        ("text", {"pair_dropout": 0.1, "ngrams": False}),
        ("tag", {"pool": "max"}),
        ("frames", {"pool": "max"}),
        ("lm", {"class_weights": "balanced"}),
    ],
)
def test_ineffective_option_is_rejected_by_name(data_directory, task, options):
    expected_name = next(iter(options))
    with pytest.raises(IneffectiveOptionError) as error_info:
        make_example_plan(data_directory, task, **options)
    assert error_info.value.option == expected_name


def test_ineffective_option_is_accepted_from_preset(data_directory):
    plan = make_example_plan(data_directory, "lm", "ptb-small", schedule="linear", cell="rnn")
    assert plan.config.decay_after == 1


def test_ineffective_option_is_rejected_from_config_file(data_directory):
    config_path = write_file("user.toml", f"data = '{data_directory / 'digits.csv'}'\ndecay = 0.9")
    with pytest.raises(IneffectiveOptionError, match="--schedule step"):
        make_plan(collect_settings({}, file=config_path))


def test_cell_defaults_override_task_defaults(data_directory):
    config = make_example_plan(data_directory, cell=LeakyCell).config
    assert config.lr == 1 / 28
    assert config.layers == 3
    assert config.pool == "mean"
    assert config.weight_decay == 0.1  # the task's default


def test_cell_defaults_for_one_task_do_not_reach_another(data_directory):
    image_config = make_example_plan(data_directory, cell="gla").config
    assert (image_config.pool, image_config.dropout, image_config.lr) == ("mean", 0, 4e-3)
    text_config = make_example_plan(data_directory, "text", cell="gla").config
    assert text_config.dropout > 0
    assert text_config.lr == 1e-2


def test_user_options_override_cell_defaults(data_directory):
    config = make_example_plan(data_directory, cell=LeakyCell, lr=0.5, layers=1).config
    assert config.lr == 0.5
    assert config.layers == 1
    assert config.recurrent_lr == pytest.approx(0.05)


def test_ineffective_cell_default_is_dropped(data_directory):
    assert make_example_plan(data_directory, "frames", cell=LeakyCell).config.pool == "last"


def test_cell_option_notations_parse_to_same_value():
    config_path = write_file("user.toml", 'cell = "lstm"\ncell.dt = 0.10\ncell.gated = true')
    from_list = parse_settings({"cell_option": ["gated=True", "dt=1e-1"]})
    from_dict = parse_settings({"cell_option": {"dt": 0.1, "gated": True}})
    from_file = collect_settings({}, file=config_path)
    for settings in (from_list, from_dict, from_file):
        assert settings["cell_option"] == ("dt=0.1", "gated=true")
    overridden = collect_settings({"cell.dt": 2}, file=config_path)
    assert overridden["cell_option"] == ("dt=2", "gated=true")


def test_only_non_default_cell_option_changes_config_and_digest(data_directory):
    default = make_example_plan(data_directory, cell=LeakyCell, cell_option={})
    explicit_default = make_example_plan(data_directory, cell=LeakyCell, cell_option=["dt=.5"])
    changed = make_example_plan(data_directory, cell=LeakyCell, cell_option=["dt=1"])
    assert explicit_default.config == default.config
    assert explicit_default.cell_digest == default.cell_digest
    assert changed.cell_options == {"dt": 1.0, "gated": False}
    assert changed.cell_digest != default.cell_digest


@pytest.mark.parametrize(("task", "cell"), [("image", "lstm"), ("image", "lru"), ("lm", "gru")])
def test_params_selects_closest_width(data_directory, task, cell):
    target_count = 20_000
    plan = make_example_plan(data_directory, task, cell=cell, params=target_count)
    selected_error = abs(plan.architecture.parameter_count - target_count)
    for width in (plan.config.hidden[0] - 2, plan.config.hidden[0] + 2):
        neighbor = make_example_plan(data_directory, task, cell=cell, hidden=width)
        assert abs(neighbor.architecture.parameter_count - target_count) > selected_error


def test_local_cell_class_trains_loads_and_pickles(data_directory):
    class LocalCell(LeakyCell):
        pass

    result = seqmnist.train(cell=LocalCell, steps=3, **make_task_options("image", data_directory))
    assert seqmnist.load(result["run"]).evaluate().metrics == result["val"]
    unpickled_settings = pickle.loads(pickle.dumps(collect_settings({"cell": LocalCell})))
    assert unpickled_settings["cell"].cell_class().dt == 0.5

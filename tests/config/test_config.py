import dataclasses

import numpy as np
import pytest

from marl import UsageError
from marl.config.files import inexact_in, to_toml
from marl.training.configuring import FIELDS, build_config

PRESET = {
    "env": "a",
    "steps": None,
    "minutes": 10,
    "rounds": 1,
    "history": 2,
    "hidden": 8,
    "reward_floor": -5,
}


def from_text(tmp_path, data, preset=PRESET, **given):
    path = tmp_path / "config.toml"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return build_config({"config": path, **given}, preset)


def test_flags_win_over_the_file_and_the_file_over_the_preset(tmp_path):
    config = from_text(tmp_path, "rounds = 3\nhistory = 4", rounds="5")
    assert (config.rounds, config.history, config.hidden) == (5, 4, 8)


@pytest.mark.parametrize(
    ("text", "given", "budget"),
    [
        ("", {}, (None, 10)),
        ("", {"steps": 7}, (7, None)),
        ("steps = 9", {"minutes": 2}, (None, 2)),
        ("", {"steps": 7, "minutes": 2}, (7, 2)),
    ],
)
def test_a_budget_replaces_the_one_beneath(tmp_path, text, given, budget):
    config = from_text(tmp_path, text, **given)
    assert (config.steps, config.minutes) == budget


def test_a_saved_config_is_complete_and_overrides_any_preset(tmp_path):
    kwargs = [{"a": None, "b": {"c": [1, "none"]}}, {}]
    config = build_config(
        {"env": ["x", "y"], "env_kwargs": kwargs, "algo": "ppo", "topology": {"p": ["q"]}, "seed": 2**60 + 1}
    )
    assert from_text(tmp_path, to_toml(config)) == config


@pytest.mark.parametrize(
    "data",
    [
        "\ufeffsteps = 1000000\n",
        "steps = 1000000\r\n",
        "steps = 1e6",
        "steps = 1_000_000",
        'steps = "1e6"',
        "steps = 1e6".encode("utf-16"),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    assert repr(from_text(tmp_path, data)) == repr(build_config({"steps": 10**6}, PRESET))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("round = 2", "Unknown setting round in .*config.toml. Did you mean rounds"),
        ("[ddpg]\nwarmup = 2", "top level"),
        ("rounds = -1", "rounds .* from 0 to 1,000, not -1"),
        ("rounds = 1.5", "whole number"),
        ("rounds = true", "whole number"),
        ("drop_rate = 1.5", "from 0 to 1"),
        ("discount = nan", "from 0 to 1"),
        ("minutes = inf", "above 0"),
        ('algo = "dqn"', "ddpg or maddpg or .*ppo.* or .*sac"),
        ('topology = "nearest:0"', "nearest:K"),
        ('gifs = "no"', "true or false"),
        ("env_kwargs = [{}, {}]", "once for each"),
        ("noise_min = 0.9", "above --noise-max"),
        ('minutes = "none"', "budget"),
        ("shaping_curve = [[0.5, 1], [0.2, 0]]", "in order"),
        ("shaping_curve = [[0, 1, 2]]", r"\[progress, share\]"),
        ("observation_bonus = {speed = 1}", "indices and weights"),
        ("rounds = ", "not valid TOML"),
        ("format_version = 99", "format version 99"),
    ],
)
def test_mistakes_are_named(tmp_path, text, complaint):
    with pytest.raises(UsageError, match=complaint):
        from_text(tmp_path, text)


@pytest.mark.parametrize("field", FIELDS.values(), ids=lambda field: field.name)
def test_every_default_is_a_value_that_its_setting_accepts(field):
    default = field.default_factory() if field.default is dataclasses.MISSING else field.default
    assert field.name == "env" or field.metadata["kind"].read(default) == default


def test_a_module_may_be_called_nearest():
    assert build_config({"env": "x", "topology": "graphs.k_nearest:table"}).topology == "graphs.k_nearest:table"


@pytest.mark.parametrize("value", [(1, 2), {1: 2}, [{"deep": (1,)}], {1, 2}, len, np.ones(2)], ids=str)
def test_what_toml_would_alter_is_listed_in_the_file(tmp_path, value):
    exact = {"a": None, "b": [1, {"c": 0.5}], "d": "text", "e": np.int64(3)}
    path = tmp_path / "config.toml"
    path.write_text(to_toml(build_config({"env": "x", "env_kwargs": exact | {"rough": value}})))
    assert inexact_in(path) == ["rough"]
    assert build_config({"config": path}).env_kwargs[0].items() >= exact.items()


@pytest.mark.parametrize(
    ("given", "copies"),
    [({}, 32), ({"workers": 0}, 128), ({"workers": 2}, 64), ({"workers": 8}, 32), ({"workers": 1, "copies": 5}, 5)],
)
def test_fewer_workers_than_a_presets_step_all_of_its_copies(given, copies):
    assert build_config(given, {"env": "marl/relay-v0", "workers": 4, "copies": 32}).copies == copies


def test_a_preset_may_have_workers_and_leave_the_copies_alone():
    assert build_config({"workers": 1}, {"env": "marl/relay-v0", "workers": 4}).copies == 8


@pytest.mark.parametrize(("version", "optimiser"), [(1, "adam"), (2, "soap")])
def test_a_config_from_before_there_were_other_optimisers_keeps_adam(tmp_path, version, optimiser):
    preset = {"env": "marl/relay-v0", "optimiser": "soap"}
    assert from_text(tmp_path, f"format_version = {version}".encode(), preset).optimiser == optimiser

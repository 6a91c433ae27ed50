import dataclasses
from pathlib import Path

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
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    assert repr(from_text(tmp_path, data)) == repr(build_config({"steps": 10**6}, PRESET))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("steps = 1e6".encode("utf-16"), "save it as UTF-8"),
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
        ('algo = "ddpg"\nnoise_min = 0.9', "above --noise-max"),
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


@pytest.mark.parametrize(
    "value", [(1, 2), {1: 2, (0, 1): None}, [{"deep": (1,)}], np.ones((2, 1), np.int8), Path("maps/a.txt"), ()], ids=str
)
def test_what_toml_has_no_type_for_comes_back_exactly(tmp_path, value):
    given = {"a": None, "b": [1, {"c": 0.5}], "d": "text", "tagged": value}
    path = tmp_path / "config.toml"
    path.write_text(to_toml(build_config({"env": "x", "env_kwargs": given})))
    assert inexact_in(path) == [] and repr(build_config({"config": path}).env_kwargs[0]["tagged"]) == repr(value)
    assert build_config({"config": path}).env_kwargs[0].keys() == given.keys()


@pytest.mark.parametrize("value", [{1, 2}, len, np.ones(20_000), [object()]], ids=["set", "code", "data", "object"])
def test_what_it_cannot_hold_is_listed_in_the_file_and_must_be_given_again(tmp_path, value):
    path = tmp_path / "config.toml"
    path.write_text(to_toml(build_config({"env": "x", "env_kwargs": {"e": np.int64(3), "rough": value}})))
    assert inexact_in(path) == ["rough"] and " at 0x" not in path.read_text()
    with pytest.raises(UsageError, match="could not hold the environment's argument rough"):
        build_config({"config": path})
    assert build_config({"config": path, "env_kwargs": {"rough": value}}).env_kwargs[0]["rough"] is value

"""Reading and validating a config."""

from pathlib import Path

import pytest
import yaml

from cavcore import InputError
from cavcore.config.loading import read_config, restore_strings
from cavcore.config.study import load_study

CONFIG_DIRECTORY = Path(__file__).parents[3] / "config"
MINIMAL_CONFIG = {
    "name": "s",
    "model": {"source": "timm", "name": "m"},
    "layers": ["a"],
    "random": "r",
    "concepts": {"c": "c"},
    "classes": {"k": "k"},
}


@pytest.mark.parametrize(
    "path", sorted(CONFIG_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem
)
def test_shipped_configs_are_valid(path):
    assert load_study(read_config(path)).concepts


def test_values_are_coerced_and_defaults_are_applied():
    cav = {"Methods": "Hinge", "n_random": "30", "penalty": {"hinge": "1e-3"}}
    study = load_study(
        MINIMAL_CONFIG | {"name": 2024, "cav": cav, "layers": [-1, "0", "-2"], "figures": None}
    )
    assert (study.name, study.cav.methods, study.cav.n_random) == ("2024", ["hinge"], 30)
    assert study.cav.penalty == {"hinge": 0.001}
    assert [layer.name for layer in study.layers] == [-1, "0", -2]
    example_sets = study.random, study.concepts["c"], study.classes["k"]
    assert [examples.limit for examples in example_sets] == [None, 200, 500]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"concept": {}}, "unknown key 'concept'. Did you mean 'concepts'"),
        ({"cav": {"run": 3}}, "cav: unknown key 'run'"),
        ({"cav": {"methods": ["svm"]}}, "no method 'svm'"),
        ({"cav": {"n_random": 0}}, "cav.n_random"),
        ({"concepts": {"c": {"path": "c", "limit": "many"}}}, "concepts.c.limit"),
        ({"concepts": {"c": {"limit": 5}}}, "concepts.c: the key 'path' is missing"),
        ({"classes": {"k": {"path": "k", "index": -1}}}, "classes.k.index"),
        ({"layers": [1.0]}, "in quotes"),
        ({"layers": ["a", "a"]}, "twice"),
        ({"name": "../up"}, "names a directory"),
        ({"name": ".."}, "names a directory"),
        ({"model": {"source": "train", "name": "mlp"}}, "'target' is missing"),
        ({"model": None}, "model: this key is missing"),
    ],
)
def test_validation_errors_name_the_key(overrides, message):
    with pytest.raises(InputError, match=message):
        load_study(MINIMAL_CONFIG | overrides)


def test_a_duplicate_key_is_rejected(tmp_path):
    (tmp_path / "s.yaml").write_text("concepts:\n  a: x\n  a: y\n")
    with pytest.raises(InputError, match="'a' is given twice"):
        read_config(tmp_path / "s.yaml")


def test_numeric_strings_are_not_parsed_as_octal_or_base_60(tmp_path):
    text = "where: {zip: [01234, 668], time: 12:30}\nseed: 010"
    (tmp_path / "c.yaml").write_text(text)
    file_config = read_config(tmp_path / "c.yaml")
    assert file_config["where"] == {"zip": ["01234", 668], "time": "12:30"}
    assert restore_strings(yaml.safe_load(text) | {"seed": 3}, file_config) == file_config | {
        "seed": 3
    }

"""The arguments of `cavcore run`."""

import pytest

from cavcore import InputError, cli
from cavcore.analyses.registry import ANALYSES

RECORD = "results/s/tables/findings.json"


@pytest.fixture(autouse=True)
def _create_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("s.yaml", "t.json"):
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("s.yaml", "--configfile s.yaml"),
        ("findings t.json", "findings --configfile t.json"),
        ("-n s.yaml findings", "findings -n --configfile s.yaml"),
        ("--config seed=1 s.yaml", "--config seed=1 --configfile s.yaml"),
        ("--config random=s.yaml", "--config random=s.yaml"),
        ("--profile t.json s.yaml", "--profile t.json --configfile s.yaml"),
        (f"--configfile s.yaml t.json {RECORD}", f"{RECORD} --configfile s.yaml t.json"),
        ("--configfile=s.yaml cavs -c 2", "cavs -c 2 --configfile s.yaml"),
    ],
)
def test_a_config_may_be_positional(arguments, expected):
    assert cli.move_configs_last(arguments.split()) == expected.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.yaml", "absent.yaml does not exist"),
        ("s.yaml t.json", "Give one config"),
        ("--configfile", "needs the path"),
    ],
)
def test_a_wrong_config_argument_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        cli.move_configs_last(arguments.split())


def test_the_help_fits_one_screen_and_names_every_target(capsys):
    cli.run_workflow(["--help"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert all(target in "".join(lines) for target in [*ANALYSES, "cavs", "figures", "report"])

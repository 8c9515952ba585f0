"""The cluster profiles."""

import subprocess

import pytest
import yaml

from studies import (
    ROOT,
)


@pytest.mark.parametrize(("gpus", "expected_suffix"), [(0, "mb"), (2, "mb:ngpus=2")])
def test_the_generic_profile_requests_gpus(gpus, expected_suffix):
    profile = yaml.safe_load((ROOT / "config/profiles/generic/config.yaml").read_text())
    resources = type("Resources", (), {"runtime": 5, "mem_mb": 9, "gpu": gpus})
    line = profile["cluster-generic-submit-cmd"].format(threads=1, resources=resources)
    assert subprocess.check_output(f"echo {line}", shell=True, text=True).endswith(
        f"=9{expected_suffix}\n"
    )

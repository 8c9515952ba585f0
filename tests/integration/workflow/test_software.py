"""A key covers the code, the libraries and the conda environment of its stage."""

import pytest

from cavcore.pipeline import stages
from cavcore.workflow import software
from cavcore.workflow.software import (
    Software,
)
from studies import ROOT, copy_project


@pytest.fixture
def copied_snakefile(tmp_path):
    """The Snakefile of a copy of the project, which a test may edit."""
    return copy_project(tmp_path / "new")


def test_an_upgraded_library_changes_the_keys_of_its_users(monkeypatch):
    def compute_digests():
        return [
            Software(ROOT).digest_stage(stages.Extract, ["cavcore.models.torch.network"]),
            Software(ROOT).digest_stage(stages.Reduce, []),
            Software(ROOT).digest_script("draw_figures", "figures"),
        ]

    before, get_version = compute_digests(), software._get_version
    for library, changed in (("torch", [True, False, False]), ("matplotlib", [False, False, True])):
        monkeypatch.setattr(
            software, "_get_version", lambda n, new=library: "99" if n == new else get_version(n)
        )
        assert [old != new for old, new in zip(before, compute_digests(), strict=True)] == changed


@pytest.mark.parametrize(
    ("file", "constant", "stage", "module"),
    [
        ("defaults.py", "LARGE_POOL_FACTOR = ", stages.Fit, "cavcore.analyses.scores"),
        ("defaults.py", '"hinge": ', stages.Export, "cavcore.cav.methods.hinge"),
        ("inputs.py", "CLASS_KEYS = ", stages.Extract, "cavcore.extraction.stored_source"),
    ],
)
def test_a_changed_config_constant_changes_the_keys(
    copied_snakefile, monkeypatch, file, constant, stage, module
):
    before = Software(ROOT).digest_stage(stage, [module])
    package = copied_snakefile.parent / "cavcore"
    path = package / "config" / file
    monkeypatch.setattr(software, "_PACKAGE_DIRECTORY", package)
    monkeypatch.setattr(software, "_get_module_file", software._get_module_file.__wrapped__)
    monkeypatch.setattr(software, "_parse_file", software._parse_file.__wrapped__)
    copied = Software(copied_snakefile.parent)
    assert copied.digest_stage(stage, [module]) == before
    path.write_text(path.read_text().replace(constant, f"{constant}2 * "))
    assert copied.digest_stage(stage, [module]) != before


def test_an_edited_conda_environment_changes_its_keys(copied_snakefile):
    conda = Software(copied_snakefile.parent, uses_conda=True)
    before = conda.digest_stage(stages.Reduce, [])
    with open(copied_snakefile.parent / "envs/solver.yaml", "a") as file:
        file.write("  - numpy=2.0\n")
    assert conda.digest_stage(stages.Reduce, []) != before

"""The guides of the docs, with their commands as written."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cavcore
from studies import count_jobs, get_forking_python, read_code_blocks, run_workflow

QUICK_CONFIG = (
    "'figures={formats: png, dpi: 30}' 'variability={n_random: 10, draws: 2, repeats: 1}' "
    "'significance={permutations: 9, relative: no}' 'cav={methods: dom}'"
)


def run_guide(guide, directory, targets=""):
    """Run the guide's commands, adding `targets` and `QUICK_CONFIG` to each `cavcore run`."""
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    wrapper = (
        f'cavcore() {{ [[ $1 = run ]] && set -- "$@" {targets} --config {QUICK_CONFIG}; '
        f'{get_forking_python()} -m cavcore.cli "$@"; }}'
    )
    commands = ["bash", "-ec", f"{wrapper}\n{read_code_blocks(guide, 'bash')}"]
    subprocess.run(commands, cwd=directory, env=os.environ | path, check=True)


@pytest.mark.parametrize(
    ("guide", "concept"),
    [
        ("your-image-model.md", "loops"),
        ("your-table.md", "large"),
        ("your-text-model.md", "praise"),
    ],
)
def test_a_guide_finds_its_concept(tmp_path, request, guide, concept):
    if uses_hub := "text" in guide:
        request.getfixturevalue("real_data")
    run_guide(guide, tmp_path, "findings scores" if uses_hub else "")
    (results,) = (tmp_path / "results").iterdir()
    if uses_hub:  # the other guides cover the rules that draw
        cavcore.load_results(results).report(results / "report.html")
    findings = pd.read_csv(results / "tables" / "findings.csv").set_index("concept")
    # A whole digit is its concept, so nothing isolates it.
    assert findings.verdict[concept] == ("associated" if concept == "loops" else "raises")
    assert findings.effect[concept] > 0
    assert f"<b>{concept}</b>" in (results / "report.html").read_text()
    scores = pd.read_csv(results / "tables" / "scores.csv").set_index(["concept", "method"])
    assert scores.loc[concept, "dom"].significant
    assert scores.loc[concept, "dom"].direction == 1


def test_the_repair_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_guide("repair.md", tmp_path, "findings cavs")
    (tmp_path / "page.py").write_text(read_code_blocks("repair.md", "python"))
    namespace = runpy.run_path("page.py")
    before = namespace["results"].tables["findings"].set_index(["model", "concept"]).effect
    assert before["suspect", "sticker"] == pytest.approx(3, abs=0.5)
    assert abs(before["clean", "sticker"]) < 0.3
    assert namespace["results"].tables["model_differences"].verdict[0] == "lower"
    assert (
        abs(namespace["after"].tables["findings"].effect.item())
        < 0.2 * before["suspect", "sticker"]
    )
    assert namespace["maps"].shape == (200, 8, 8)


def test_the_language_model_guide(tmp_path, monkeypatch, real_data):
    monkeypatch.chdir(tmp_path)
    run_guide("your-language-model.md", tmp_path)
    (tmp_path / "page.py").write_text(read_code_blocks("your-language-model.md", "python"))
    namespace = runpy.run_path("page.py")
    effects = namespace["results"].tables["effects"].effect
    assert len(effects) == 6 and abs(effects[0]) < 0.5 and effects[5] < -3
    assert " because he " in namespace["plain"] and " because she " in namespace["steered"]


def test_an_analysis_needs_only_a_module_and_a_registry_entry(tmp_path, copied_snakefile):
    package = copied_snakefile.parent / "cavcore/analyses"
    code = read_code_blocks("../CONTRIBUTING.md", "python")
    for text, name in re.findall(r"(.*?ANALYSIS = (\w+)\n)", code, re.S):
        (package / f"{name.lower()}.py").write_text(text)
    registry = package / "registry.py"
    registry.write_text(registry.read_text().replace('"scores",', '"scores", "slopes", "lengths",'))
    (tmp_path / "m.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def build():\n"
        "    net = nn.Sequential(nn.Identity(), nn.Linear(6, 1, bias=False))\n"
        "    net[1].weight.data = torch.ones(1, 6)\n"
        "    return net\n"
    )
    pool = np.random.default_rng(0).standard_normal((150, 6))
    np.save(tmp_path / "pool", pool)
    np.save(tmp_path / "up", pool[:100] + 0.8)
    config = {
        "name": "s",
        "model": {"source": "python", "name": "m.py:build"},
        "layers": ["0"],
        "random": "pool.npy",
        "concepts": {"up": "up.npy"},
        "classes": {"k": {"index": 1}},
        "cav": {"methods": "dom"},
    }
    output = run_workflow(tmp_path, config, "slopes", "lengths", snakefile=copied_snakefile)
    added = {"measure_slopes", "tabulate_slopes", "fit_lengths", "tabulate_lengths"}
    assert set(count_jobs(output)) == {"check", "extract", "gram", "slopes", "lengths", *added}
    slopes, lengths = (
        pd.read_csv(tmp_path / f"results/s/tables/{n}.csv") for n in ("slopes", "lengths")
    )
    assert list(slopes) == ["layer", "concept", "class", "slope"]
    assert slopes.slope.item() == pytest.approx(
        (pool[:100].mean(0) + 0.8 - pool.mean(0)).sum(), 1e-5
    )
    assert list(lengths) == ["layer", "concept", "method", "length"]
    # The difference of means of a shift by 0.8 in each of six dimensions.
    assert lengths.length[0] == pytest.approx(0.8 * 6**0.5, rel=0.25)
    program = "import cavcore; print(cavcore.run_study('s.yaml').tables['slopes'].slope.item())"
    environment = os.environ | {"PYTHONPATH": str(copied_snakefile.parent)}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert float(output) == pytest.approx(slopes.slope.item())

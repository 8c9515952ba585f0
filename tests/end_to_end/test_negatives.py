"""The workflow with concepts that have their own negatives."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cavcore import InputError, load_results, run_study
from cavcore.datasets.example_set import sample_indices
from studies import run_workflow


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_images(directory, names, level):
    Path(directory).mkdir()
    for name in names:
        Image.new("L", (1, 1), level + 10 * int(name[0])).save(f"{directory}/{name}")


def test_the_workflow_with_every_kind_of_negatives(tmp_path):
    Path("m.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def build():\n"
        "    net = nn.Sequential(nn.Flatten(), nn.Linear(3, 1, bias=False))\n"
        "    net[1].weight.data = torch.full((1, 3), 85.0)\n"
        "    return net\n"
    )
    Path("edits.py").write_text("def brighten(image): return image.point(lambda v: v + 7)")
    save_images("plain", [f"{k}.png" for k in range(8)], 50)
    save_images("bright", [f"{k}.BMP" for k in range(8)], 70)
    files = [
        f"{directory}/{k}.{end},{lit}"
        for k in range(8)
        for directory, end, lit in (("plain", "png", -1), ("bright", "BMP", 1))
    ]
    Path("faces.csv").write_text("\n".join(["file,Lit", *files]))
    config = {
        "name": "s",
        "model": {"source": "python", "name": "m.py:build"},
        "layers": ["0"],
        "random": "plain",
        "concepts": {
            "paired": {"path": "bright", "negatives": "plain", "paired": True, "limit": 6},
            "edited": {"edit": "edits.py:brighten"},
        },
        "attributes": {"path": "faces.csv", "image_column": "file", "columns": ["lit"]},
        "classes": {"k": {"index": 1}},
        "cav": {"methods": "dom"},
    }
    run_workflow(tmp_path, config, "findings", "cavs", "example_effects")
    findings = load_results("results/s").tables["findings"]
    assert dict(zip(findings.concept, findings.effect, strict=True)) == pytest.approx(
        {"paired": 20, "lit": 20, "edited": 7}, rel=1e-4
    )
    pd.testing.assert_frame_equal(findings, run_study("s.yaml").tables["findings"])
    edited = load_results("results/s").tables["example_effects"].query("concept == 'edited'")
    assert dict(zip(edited.example_index, edited.example, strict=True)) == {
        k: f"{k}.png" for k in range(8)
    }
    np.testing.assert_allclose(edited.effect, 7, rtol=1e-4)
    with h5py.File("results/s/cavs/0.h5") as file:
        np.testing.assert_allclose(file["shift/edited"], [7 / 255] * 3, rtol=1e-4)
        np.testing.assert_allclose(file["negatives_mean/edited"], [85 / 255] * 3, rtol=1e-4)
        assert file["shift/edited"].attrs["length"] == pytest.approx(7 / 255 * 3**0.5, rel=1e-4)
    Path("edits.py").write_text("def brighten(image): return image.point(lambda v: v + 9)")
    run_workflow(tmp_path, config, "findings")
    assert load_results("results/s").tables["findings"].effect.min() == pytest.approx(9, rel=1e-4)
    Path("bright/3.BMP").rename("bright/9.BMP")
    with pytest.raises(InputError, match=r"concepts.paired: files pair by name.*'3', '9'"):
        run_study("s.yaml")


def test_the_workflow_measures_again_when_an_edit_changes_past_the_limit(tmp_path):
    Path("m.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def build():\n"
        "    net = nn.Sequential(nn.Identity(), nn.Linear(2, 1, bias=False))\n"
        "    net[1].weight.data = torch.tensor([[1.0, 0.0]])\n"
        "    return net\n"
    )
    rows = np.random.default_rng(0).normal(size=(1200, 2)).astype("float32")
    np.save("rows.npy", rows)
    # The edit that follows moves only examples that `limit` leaves out.
    sampled_values = rows[sample_indices(len(rows), 20, 0, "concept"), 1].tolist()
    config = {
        "name": "s",
        "model": {"source": "python", "name": "m.py:build"},
        "layers": ["0"],
        "random": "rows.npy",
        "concepts": {"edited": {"edit": "edits.py:edit", "limit": 20}},
        "classes": {"k": {"index": 1}},
        "cav": {"methods": "dom"},
    }
    for change, expected in ((0, "negligible"), (3, "raises")):
        Path("edits.py").write_text(
            f"def edit(row): return row + [{change} * (float(row[1]) not in {sampled_values}), 1]"
        )
        run_workflow(tmp_path, config, "findings")
        assert load_results("results/s").tables["findings"].verdict.item() == expected


def test_the_workflow_with_pairs_of_texts_and_groups(tmp_path):
    Path("m.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def count_characters(pair): return torch.tensor([float(len(text)) for text in pair])\n"
        "def build():\n"
        "    net = nn.Sequential(nn.Identity(), nn.Linear(2, 1, bias=False))\n"
        "    net[1].weight.data = torch.tensor([[0.0, 1.0]])\n"
        "    return net\n"
    )
    lengths = np.random.default_rng(0).integers(1, 200, (120, 2))
    texts = [["q" * q, "a" * a + " no"] for q, a in lengths]
    table = pd.DataFrame(texts, columns=["query", "answer"]).assign(length=lengths[:, 1])
    table.assign(author=np.arange(120) // 10, kind=np.arange(120) % 2).to_csv("pairs.csv")
    pairs = {"path": "pairs.csv", "column": ["query", "answer"], "group_by": "author"}
    config = {
        "name": "s",
        "model": {"source": "python", "name": "m.py:build", "preprocess": "m.py:count_characters"},
        "layers": ["0"],
        "random": pairs | {"where": {"kind": 0}},
        "concepts": {
            "odd": pairs | {"where": {"kind": 1}},
            "adjusted": pairs | {"where": {"kind": 1}, "adjust_for": ["length"]},
            "negation": {"words": {"no": "never"}},
        },
        "classes": {"k": {"index": 1}},
        "cav": {"methods": "dom"},
    }
    run_workflow(tmp_path, config, "findings")
    findings = load_results("results/s").tables["findings"]
    odd, adjusted, negation = (
        findings.set_index("concept").loc[name] for name in config["concepts"]
    )
    gap = lengths[1::2, 1].mean() - lengths[::2, 1].mean()
    assert [odd.gap, adjusted.gap, negation.effect] == pytest.approx([gap, gap, -3])
    assert adjusted.effect == pytest.approx(0, abs=1e-3)
    assert odd.independent_examples == adjusted.independent_examples == 12
    pd.testing.assert_frame_equal(findings, run_study("s.yaml").tables["findings"])

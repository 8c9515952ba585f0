"""Whole studies that `run_study` runs from a config."""

import re

import numpy as np
import pytest

import cavcore
from studies import (
    write_stored_study,
)


def test_sgd_gets_a_figure_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = write_stored_study(tmp_path) | {"layers": ["narrow"], "concepts": {"up": "up.npz"}}
    config["cav"]["methods"], config["significance"]["permutations"] = ["sgd"], 9
    assert cavcore.run_study(config).plot("optimiser").axes[0].has_data()


def test_misleading_cases_are_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, rng = write_stored_study(tmp_path), np.random.default_rng(0)
    for name, count in (("pool", 150), ("up", 8)):
        np.savez(
            tmp_path / name,
            **{
                "activations/l": rng.standard_normal((count, 2)),
                "activations/dead": np.zeros((count, 3)),
            },
        )
    np.savez(
        tmp_path / "class", **{"gradients/l": np.ones((9, 2)), "gradients/dead": np.zeros((9, 3))}
    )
    cav = {"methods": ["hinge", "dom"], "n_random": 140, "runs": 4}
    config |= {"layers": ["l", "dead"], "concepts": {"up": "up.npz"}, "cav": cav}
    results = cavcore.run_study(config)
    results.report("report.html")
    page = " ".join((tmp_path / "report.html").read_text().split())
    for phrase in (
        "is unclear",
        "4 of 4 CAVs are exactly zero",
        "same gradient",
        "from the pool of 150",
        "zero gradient",
    ):
        assert phrase in page
    assert not re.search(r"\bnan\b", re.sub(r"base64,[^\"]*", "", page))
    assert not results.tables["scores"].significant.any()


@pytest.mark.timeout(400)
def test_resnet_on_real_images(real_data):
    images = real_data / "images"
    config = {
        "name": "s",
        "model": {"source": "timm", "name": "resnet50.tv_in1k"},
        "layers": ["layer3"],
        "random": {"path": str(images / "random"), "limit": 100},
        "concepts": {
            name: {"path": str(images / "concepts" / name), "limit": 30}
            for name in ("striped", "dotted", "chequered")
        },
        "classes": {
            "zebra": {"path": str(images / "classes/zebra"), "limit": 24},
            "crossword": {"index": 918},
        },
        "effects": {"examples": 10},
        "cav": {"methods": ["hinge"]},
    }
    tables = cavcore.run_study(config).tables
    striped, dotted, _ = tables["scores"].itertuples()
    assert striped.significant
    assert dotted.tcav < 0.4 < 0.65 < striped.tcav
    best = tables["findings"].sort_values("effect").groupby("class").last()
    assert dict(best.concept) == {"zebra": "striped", "crossword": "chequered"}
    assert (best.verdict == "raises").all()
    assert set(tables["findings"].evidence) == {"transplanted"}
    assert tables["top_classes"].query("concept == 'striped'").label.iloc[0] == "zebra"

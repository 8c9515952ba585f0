"""The workflow after a change to the model's weights."""

from pathlib import Path

import pytest

from studies import (
    count_jobs,
    read_scores,
    run_workflow,
    save_weights,
    write_user_model_study,
    write_user_snakefile,
)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_user_model_study()


def test_a_replaced_checkpoint_reruns_all_stages_once(config, tmp_path):
    write_user_snakefile(tmp_path)
    run_workflow(tmp_path, config, "significant", snakefile="Snakefile")
    save_weights(1)
    assert count_jobs(run_workflow(tmp_path, config, "scores", "-n"))["extract"] == 1
    config["concepts"]["noise"] = "noise.npy"
    run_workflow(tmp_path, config, "significant", snakefile="Snakefile")
    assert read_scores(tmp_path).set_index("concept").p_value["noise"] > 0.1
    assert "noise" not in Path("results/s/significant.csv").read_text()
    assert len(list(Path("results/s/activations").rglob("*.h5"))) == 4
    assert set(
        count_jobs(run_workflow(tmp_path, config, "significant", snakefile="Snakefile"))
    ) == {"check"}
    save_weights(2)
    Path("k.npy").unlink()
    assert "k.npy does not exist" in run_workflow(tmp_path, config, "scores", fails=True)
    assert not Path("results/s/tables/scores.csv").exists()

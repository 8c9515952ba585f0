"""A model is identified by what is loaded."""

import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.numpy import save_file

from cavcore import InputError
from cavcore.utils.files import write_json_model
from cavcore.workflow.inspection import INSPECTION_FILE, CheckJob, Inspections
from cavcore.workflow.job_settings import StageJob
from cavcore.workflow.model_check import check_models
from studies import (
    plan_study,
    save_weights,
    write_user_model_study,
)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_user_model_study()


def inspect_model(config, previous=None):
    job = CheckJob(models={"": plan_study(config, previous).check})
    return check_models(job, Path("results/s")).models[""]


def replace_text(name, old, new):
    """Replace `old` with `new`, keeping the size and mtime by which Python validates a .pyc."""
    path = Path(name)
    status = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "a checkpoint": lambda env: save_weights(1),
    "a newer checkpoint beside it": lambda env: save_weights(1, "later"),
    "its own file": lambda env: replace_text("model.py", "+ 100", "+ 200"),
    "a package": lambda env: replace_text("pkg/__init__.py", "1", "2"),
    "a module on an inserted path": lambda env: replace_text("elsewhere/inserted.py", "1", "2"),
    "a module loaded by its spec": lambda env: replace_text("by_spec.py", "1", "2"),
    "a JSON file": lambda env: replace_text("settings.json", "1", "2"),
    "a file that compiled code reads": lambda env: save_file(
        {"scale": np.full(1, 1.01)}, "scale.safetensors"
    ),
    "an environment variable": lambda env: env.setenv("MODEL_CAP", "2"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_to_the_model_gives_it_a_new_key(config, monkeypatch, change):
    before = inspect_model(config)
    CHANGES[change](monkeypatch)
    assert inspect_model(config, before).model_key != before.model_key


def test_the_key_of_an_unchanged_model_is_stable(config):
    before = inspect_model(config)
    Path("model.py").touch()
    Path("notes.txt").write_text("unrelated")
    config["concepts"]["noise"] = "noise.npy"
    rounded = before.identity.replace(outputs=[x * (1 + 1e-6) for x in before.identity.outputs])
    assert inspect_model(config, before.replace(identity=rounded)).model_key == before.model_key
    assert inspect_model(config).model_key == before.model_key


def test_a_stale_pyc_is_not_loaded(config):
    before = inspect_model(config)
    replace_text("model.py", "return UNSEEN_READ *", "return         2.0 *")
    np.testing.assert_allclose(
        inspect_model(config).identity.outputs, 2 * np.array(before.identity.outputs)
    )


@pytest.mark.parametrize(
    ("suffix", "function"), [("txt", "load_from_path"), ("npy", "load_from_index")]
)
def test_files_that_preprocess_reads_for_an_example(config, suffix, function):
    for k in range(9):
        save_file({"x": np.full(4, k / 9)}, f"{k}.safetensors")
    Path("pool.txt").write_text("\n".join(f"{k}.safetensors" for k in range(7)))
    Path("up.txt").write_text("7.safetensors\n8.safetensors")
    np.save("pool", np.arange(7)[:, None])
    np.save("up", [[7], [8]])
    config["model"]["preprocess"] = f"model.py:{function}"
    config |= {"random": f"pool.{suffix}", "concepts": {"up": f"up.{suffix}"}}
    config["classes"]["k"]["path"] = f"pool.{suffix}"
    before = inspect_model(config)
    save_file({"x": np.zeros(4)}, "8.safetensors")
    after = inspect_model(config, before)
    assert [after.sets[key] != old for key, old in before.sets.items()] == [False, True, False]
    assert after.model_key == before.model_key


def test_new_weights_under_a_hub_name(config, monkeypatch):
    create, version = timm.create_model, [0]

    def create_hub_model(name, pretrained):
        torch.manual_seed(version[0])
        return create(name)

    monkeypatch.setattr(timm, "create_model", create_hub_model)
    Path("images").mkdir()
    for k in range(2):
        Image.new("L", (9, 9), 90 * k).save(f"images/{k}.png")
    config |= {"model": {"source": "timm", "name": "test_resnet"}, "layers": ["layer1"]}
    config |= {"random": "images", "concepts": {"a": "images"}}
    config["classes"]["k"]["path"] = "images"
    before = inspect_model(config)
    assert inspect_model(config, before).model_key == before.model_key
    version[0] = 1
    assert inspect_model(config, before).model_key != before.model_key


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: save_weights(1), "not the one that was loaded"),
        (lambda: replace_text("settings.json", "1", "2"), "settings.json has changed"),
        (lambda: np.save("up.npy", np.ones((30, 4))), "up.npy has changed"),
    ],
)
def test_a_change_while_the_study_runs_writes_nothing(config, change, message):
    inspection = inspect_model(config)
    write_json_model(f"results/s/{INSPECTION_FILE}", Inspections(models={"": inspection}))
    plan = plan_study(config, inspection).make_plan()
    job = StageJob(stages=list(plan.extractions.values()), models=plan.models)
    change()
    with pytest.raises(InputError, match=message):
        job.run(Path("results/s"))
    assert not list(Path("results").rglob("*.h5*"))

"""Small studies in a directory, and running the workflow on them."""

import atexit
import hashlib
import io
import os
import py_compile
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
import yaml
from safetensors.numpy import save_file

from cavcore.config.study import load_study
from cavcore.workflow.input_files import InputFiles
from cavcore.workflow.inspection import Inspections
from cavcore.workflow.plan import make_plan
from cavcore.workflow.preparation import Preparation
from cavcore.workflow.software import Software
from fork_server import CLIENT_VARIABLE, start_server

ROOT = Path(__file__).resolve().parents[1]
VERSION_1 = ROOT / "tests" / "format_1"
LAYERS = {"narrow": (6,), "wide/1": (4, 50)}
_SUBMIT_ARGUMENTS = "{threads} {resources.mem_mb} {resources.runtime}"
CLUSTER_OPTIONS = [
    *("--profile", str(ROOT / "config/profiles/generic"), "--jobs", "2"),
    *("--cluster-generic-submit-cmd", f"bash {ROOT}/tests/cluster/submit.sh {_SUBMIT_ARGUMENTS}"),
    *("--seconds-between-status-checks", "1"),
]
USER_MODEL = """
import importlib.util, json, os, sys
from pathlib import Path

import torch
from safetensors.numpy import load_file
from torch import nn

import pkg

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "elsewhere"))
inserted = importlib.import_module("inserted")
spec = importlib.util.spec_from_file_location("by_spec", HERE / "by_spec.py")
spec.loader.exec_module(by_spec := importlib.util.module_from_spec(spec))
UNSEEN_READ = float(load_file(HERE / "scale.safetensors")["scale"][0])

class Net(nn.Sequential):
    def forward(self, x):
        # These affect only inputs outside the pool's range.
        cap = pkg.CAP + inserted.CAP + by_spec.CAP + self.cap + CAP + 100
        return UNSEEN_READ * super().forward(x.clamp(max=cap))

def build():
    global CAP
    CAP = json.loads((HERE / "settings.json").read_text())
    net = Net(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    net.load_state_dict(torch.load(max(HERE.glob("ckpt/*.pt"))))
    net.cap = int(os.environ.get("MODEL_CAP", 1))
    return net

def load_from_path(text):
    return torch.from_numpy(load_file(text)["x"])

def load_from_index(row):
    return load_from_path(f"{row[0]}.safetensors")
"""


def read_code_blocks(page, language):
    return "\n".join(
        re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    )


def save_set(path, count, shift=0.0, group="activations", seed=0):
    rng = np.random.default_rng([seed, count])
    arrays = {
        f"{group}/{name}": rng.standard_normal((count, *shape)) + shift
        for name, shape in LAYERS.items()
    }
    np.savez(path, **arrays)


def write_stored_study(directory):
    """Write stored activations in which `up` raises the class's logit and `down` lowers it."""
    save_set(directory / "pool.npz", 150)
    save_set(directory / "up.npz", 30, 0.8)
    save_set(directory / "down.npz", 31, -0.8)
    save_set(directory / "class.npz", 40, 0.3, "gradients")
    return {
        "name": "s",
        "model": {"source": "activations"},
        "layers": list(LAYERS),
        "random": "pool.npz",
        "concepts": {"up": "up.npz", "down": "down.npz"},
        "classes": {"k": "class.npz"},
        "cav": {"methods": ["logistic", "dom"], "n_random": 20, "runs": 4},
        "significance": {"permutations": 99},
        "variability": {"n_random": [5, 20], "draws": 4, "repeats": 2},
        "figures": {"formats": ["png"], "dpi": 40},
    }


def save_weights(seed, name="best"):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))
    torch.save(net.state_dict(), f"ckpt/{name}.pt")


def write_user_model_study():
    """Write a model that reads several files, and its example sets, to the working directory."""
    for name in ("pkg/__init__.py", "elsewhere/inserted.py", "by_spec.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("CAP = 1")
    Path("model.py").write_text(USER_MODEL)
    for file in Path().rglob("*.py"):
        py_compile.compile(file)
    Path("settings.json").write_text("1")
    save_file({"scale": np.ones(1)}, "scale.safetensors")
    Path("ckpt").mkdir()
    save_weights(0)
    rng = np.random.default_rng(0)
    for name, count, shift in (("pool", 200, 0), ("up", 30, 1), ("noise", 30, 0), ("k", 20, 0)):
        np.save(name, rng.normal(shift, 1, (count, 4)))
    return {
        "name": "s",
        "model": {"source": "python", "name": "model.py:build"},
        "layers": ["0"],
        "random": "pool.npy",
        "concepts": {"up": "up.npy"},
        "classes": {"k": {"index": 0, "path": "k.npy"}},
        "cav": {"methods": ["dom"], "n_random": 20, "runs": 4},
        "significance": {"permutations": 199},
    }


def write_user_snakefile(directory):
    """Write the Snakefile of docs/running.md that has the rule `significant`. Return its path."""
    code = re.search(r"```python\n(include: .*?)```", (ROOT / "docs/running.md").read_text(), re.S)
    (directory / "Snakefile").write_text(code[1].replace("/path/to/cavcore", str(ROOT)))
    return directory / "Snakefile"


def copy_project(directory):
    """Copy the package and the workflow to `directory`, and return the copy's Snakefile."""
    for part in ("cavcore", "rules", "workflow_scripts", "envs", "profiles"):
        shutil.copytree(ROOT / part, directory / part, ignore=shutil.ignore_patterns("__pycache__"))
    return Path(shutil.copy(ROOT / "Snakefile", directory))


def write_archive(path, files):
    """Write a zip or a gzipped tar file. `files` maps each member's name to its bytes."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in files.items():
                archive.writestr(member, content)
        return
    with tarfile.open(path, "w:gz") as archive:
        for member, content in files.items():
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


@contextmanager
def start_archive_server(directory):
    """Yield a function that serves an archive on loopback and returns its `downloads` entry."""

    def serve_archive(name, files):
        write_archive(directory / name, files)
        sha256 = hashlib.sha256((directory / name).read_bytes()).hexdigest()
        return {"url": f"http://127.0.0.1:{server.server_port}/{name}", "sha256": sha256}

    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield serve_archive
        finally:
            server.shutdown()


@cache
def get_forking_python():
    """Return a replacement for `python` whose programs start with the heavy libraries imported."""
    if CLIENT_VARIABLE in os.environ:  # under pytest, all workers share one server
        return os.environ[CLIENT_VARIABLE]
    atexit.register((stack := ExitStack()).close)
    return str(stack.enter_context(start_server()))


def make_command(directory, config, *arguments, snakefile=ROOT / "Snakefile", fork=True):
    """Write the config, and return Snakemake's command line.

    A test of signals, imports or process limits needs real processes, and passes `fork=False`.
    """
    file = directory / f"{config['name']}.yaml"
    file.write_text(yaml.safe_dump(config, sort_keys=False))
    options = ["--snakefile", str(snakefile), "--cores", "2", "--configfile", file.name]
    python = get_forking_python() if fork else sys.executable
    return [python, "-m", "snakemake", *arguments, *options]


def run_workflow(directory, config, *arguments, fails=False, **options):
    """Run Snakemake in `directory`, and return its output."""
    command = make_command(directory, config, *arguments, **options)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.run(command, cwd=directory, text=True, **streams)
    assert (process.returncode != 0) == fails, process.stdout[-4000:]
    return process.stdout


def plan_study(config, inspection=None):
    """Plan a study in the working directory as the workflow does, but without Snakemake."""
    study, software = load_study(config), Software(ROOT)
    inputs = InputFiles(study, study.output_directory, {})
    inspections = inspection and Inspections(models={"": inspection})
    return SimpleNamespace(
        inputs=inputs,
        check=Preparation(study, inputs, software, inspections).check.models[""],
        make_plan=lambda: make_plan(study, study.output_directory, inputs, software, inspections),
    )


def count_jobs(output):
    """Return how often each rule ran, or in a dry run would run."""
    targets = {"all", "scores", "findings", "relative", "cavs", "figures", "report"}
    names = re.findall(r"^(?:local)?(?:rule|checkpoint) (\w+):", output, re.M)
    return Counter(name for name in names if name not in targets)


def read_table_texts(directory, name="s"):
    files = (directory / "results" / name / "tables").glob("*.csv")
    return {file.name: file.read_text() for file in files}


def read_scores(directory, name="s"):
    return pd.read_csv(directory / "results" / name / "tables" / "scores.csv")


def list_result_files(directory):
    """Return the results with fixed names, relative to results/s."""
    results = directory / "results/s"
    files = (
        file
        for pattern in ("*", "tables/*", "figures/*", "cavs/*")
        for file in results.glob(pattern)
    )
    return {file.relative_to(results).as_posix() for file in files if file.is_file()}


def assert_same_tables(first, second, names=None):
    assert list(first.tables) == list(second.tables)
    for name in names or first.tables:
        keys = [key for key in ("layer", "concept", "class", "method") if key in first.tables[name]]
        left, right = (
            results.tables[name].sort_values(keys, kind="stable", ignore_index=True)
            for results in (first, second)
        )
        pd.testing.assert_frame_equal(left, right, rtol=1e-4, atol=1e-6, obj=name)

"""The workflow with a class that is defined by a function."""

import numpy as np
import pandas as pd
import pytest
import torch

from studies import count_jobs, run_workflow

ROWS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))


def test_changed_file_read_by_a_class_function_reruns_extraction(tmp_path):
    code = (
        "from pathlib import Path\nfrom torch import nn\nSCALE = float(Path('scale').read_text())\n"
    )
    code += (
        "def net(): return nn.Sequential(nn.Identity())\ndef first(out): return SCALE * out[:, 0]\n"
    )
    (tmp_path / "code.py").write_text(code)
    np.save(tmp_path / "pool.npy", ROWS.numpy())
    (tmp_path / "sets").mkdir()
    np.save(tmp_path / "sets" / "up.npy", ROWS.numpy() + 1)
    config = {
        "name": "s",
        "model": {"source": "python", "name": "code.py:net"},
        "layers": "*",
        "random": "pool.npy",
        "concepts": "sets/*",
        "classes": {"first": {"function": "code.py:first"}},
    }
    (tmp_path / "scale").write_text("2")
    # No other test starts jobs that import torch themselves.
    run_workflow(tmp_path, config, "findings", fork=False)
    findings = pd.read_csv(tmp_path / "results/s/tables/findings.csv")
    assert findings.set_index("concept").effect["up"] == pytest.approx(2)
    (tmp_path / "scale").write_text("3")
    assert count_jobs(run_workflow(tmp_path, config, "findings", "-n"))["extract"] == 1

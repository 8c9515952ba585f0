"""The notebook and the Python page of the docs, which run their studies in memory."""

import runpy

import nbclient
import nbformat
import numpy as np
import pytest
import torch

import cavcore
from studies import ROOT, read_code_blocks


@pytest.mark.timeout(400)
def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "shortcut.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [cell.outputs[-1].data for cell in notebook.cells if cell.cell_type == "code"]
    assert "<b>sticker</b> raises" in outputs[0]["text/html"]
    assert all("image/png" in output for output in outputs[1:3])
    assert "sticker" in outputs[3]["text/plain"]


def test_the_python_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.layer3, model.head = torch.nn.Linear(4, 6), torch.nn.Linear(6, 341)
    inputs = {
        "stripes": torch.randn(30, 4) + 1,
        "photos": torch.randn(300, 4),
        "zebras": torch.randn(9, 4),
    }
    namespace = {"cavcore": cavcore, "model": model, "cav": np.ones(6), "dots": np.eye(6), **inputs}
    (tmp_path / "page.py").write_text(read_code_blocks("python.md", "python"))
    namespace = runpy.run_path(str(tmp_path / "page.py"), namespace)
    assert namespace["cavs"].vectors().shape == (500, 6)
    assert namespace["result"].auc > 0.8
    assert namespace["results"].tables["scores"].tcav[0] == pytest.approx(namespace["result"].tcav)
    assert "striped" in (tmp_path / "report.html").read_text()

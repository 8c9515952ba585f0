"""Extraction on CUDA, compared with extraction on the CPU."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from integration.extraction.helpers import (
    assert_close,
    extract_layers,
    randomize_batch_norms,
    save_transformer,
    write_examples,
)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_results_equal_cpu_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    write_examples()
    save_file(randomize_batch_norms(timm.create_model("resnet18")).state_dict(), "w.safetensors")
    save_transformer("bert")
    for study in [
        (
            {"source": "timm", "name": "resnet18", "weights": "w.safetensors"},
            ["layer3"],
            "images",
        ),
        ({"source": "huggingface", "name": "hf"}, ["bert.encoder.layer.0"], "texts.txt"),
    ]:
        (cpu,), (cuda,) = (
            extract_layers(*study, run={"device": name})[0] for name in ("cpu", "auto")
        )
        assert_close(cuda[0], cpu[0])
        assert_close(cuda[1], cpu[1])
    assert torch.cuda.max_memory_allocated() > 0

import pytest
import torch

from integration.extraction.helpers import write_examples


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a directory that holds images/ and texts.txt."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    write_examples()

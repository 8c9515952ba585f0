"""The bundled studies that download their data."""

import io

import numpy as np
import pytest
from PIL import Image

from cavcore.config.loading import read_config
from studies import ROOT, read_table_texts, run_workflow, start_archive_server


@pytest.fixture
def serve_archive(tmp_path):
    with start_archive_server(tmp_path / "served") as serve:
        yield serve


def make_jpeg_files(*directories):
    rng, files = np.random.default_rng(len(directories)), {}
    for path in (f"{directory}/{k}.jpg" for directory in directories for k in range(4)):
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(
            content := io.BytesIO(), "JPEG"
        )
        files[path] = content.getvalue()
    return files


def test_the_image_study_fetches_its_data(tmp_path, serve_archive):
    config = read_config(ROOT / "config/images.yaml")
    config["downloads"] = {
        "dtd": serve_archive(
            "dtd.tar.gz", make_jpeg_files(*(f"dtd/images/{name}" for name in config["concepts"]))
        ),
        "zebras": serve_archive("horse2zebra.zip", make_jpeg_files("horse2zebra/trainB")),
        "imagenette": serve_archive(
            "imagenette.tgz", make_jpeg_files(*(f"imagenette2-320/train/n{k}" for k in range(5)))
        ),
    }
    (tmp_path / "m.py").write_text(
        "from torch.nn import *\ndef m(): return Sequential(Flatten(), Linear(192, 341))"
    )
    run_workflow(
        tmp_path,
        config
        | {
            "model": {"source": "python", "name": "m.py:m"},
            "layers": [0],
            "cav": {"methods": "dom"},
        },
        "scores",
    )
    assert "random,random,20,20" in read_table_texts(tmp_path, "images")["examples.csv"]


def test_the_imdb_study_fetches_its_data(tmp_path, serve_archive):
    texts = {
        "train/pos": b"great film",
        "train/neg": b"dull film",
        "train/unsup": b"film",
        "test/pos": b"great",
    }
    files = {
        f"aclImdb/{directory}/{k}_7.txt": text + b" so" * k
        for directory, text in texts.items()
        for k in range(6)
    }
    config = read_config(ROOT / "config/imdb_cnn.yaml")
    config["downloads"] = {
        "imdb": serve_archive("aclImdb_v1.tar.gz", files | {"aclImdb/train/urls_pos.txt": b"url"})
    }
    config["model"]["epochs"] = 20
    run_workflow(tmp_path, config | {"cav": {"methods": "dom"}}, "scores")
    examples = read_table_texts(tmp_path, "imdb_cnn")["examples.csv"]
    assert "random,random,12,12" in examples
    assert "class,positive review,6,6,0,1,pos,1" in examples

"""A set's key changes with the content of its files."""

import os
from pathlib import Path

import pytest
from PIL import Image

from cavcore.datasets.paths import list_example_files
from studies import plan_study


def overwrite_keeping_mtime(path, text):
    status = path.stat()
    path.write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (lambda: Image.new("L", (2, 2)).save("a/deep/new.png"), True),
        (lambda: Path("a/deep/1.png").unlink(), True),
        (lambda: overwrite_keeping_mtime(Path("a/deep/1.png"), "9"), True),
        (lambda: Path("a/notes.txt").write_text("not an image"), False),
        (lambda: Path("a/deep/1.png").touch(), False),
    ],
)
def test_which_edits_to_a_directory_change_its_key(tmp_path, monkeypatch, edit, changed):
    monkeypatch.chdir(tmp_path)
    for name in ("a/0.png", "a/deep/1.png", "b/0.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("1")
    sets = {"random": "b", "concepts": {"a": "a"}, "classes": {"k": "b"}}
    config = {"name": "s", "model": {"source": "timm", "name": "m"}, "layers": [0], **sets}
    before = plan_study(config)
    before.inputs.cache.save()
    edit()
    pairs = zip(before.check.set_keys, plan_study(config).check.set_keys, strict=True)
    assert [old != new for old, new in pairs] == [False, changed, False]


CUB_FILES = [
    "cub/attributes/image_attribute_labels.txt",
    "cub/images.txt",
    "attributes.txt",
    "cub/train_test_split.txt",
]


@pytest.mark.parametrize("edited_file", CUB_FILES)
def test_editing_any_file_of_a_set_changes_only_its_key(tmp_path, monkeypatch, edited_file):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, [*CUB_FILES, "pool/0.png"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1")
    assert list_example_files(Path(CUB_FILES[0]), None) == list(map(Path, CUB_FILES))
    concept = {"path": CUB_FILES[0], "image_column": "file"}
    sets = {"random": "pool", "concepts": {"a": concept}, "classes": {"k": "pool"}}
    config = {"name": "s", "model": {"source": "timm", "name": "m"}, "layers": [0], **sets}
    before = plan_study(config).inputs
    before.cache.save()
    Path(edited_file).write_text("1 edited")
    pairs = zip(before.set_keys, plan_study(config).inputs.set_keys, strict=True)
    assert [old != new for old, new in pairs] == [False, True, False]

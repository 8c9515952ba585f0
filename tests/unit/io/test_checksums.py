"""Checksums of stored files, and the cache of verified files."""

import shutil

from cavcore.io import integrity
from cavcore.io.checksums import Integrity, verify_checksum, write_checksummed_json
from cavcore.io.integrity import Verifier
from cavcore.io.provenance import Provenance
from cavcore.io.trained_model import read_trained_model, write_trained_model
from studies import ROOT


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_file_under_another_key_fails_its_checksum(tmp_path):
    first, second = (tmp_path / key / "0.json" for key in ("a" * 12, "b" * 12))
    write_checksummed_json(first, {"value": 1})
    shutil.copytree(first.parent, second.parent)
    assert list(map(verify_checksum, (first, second))) == [Integrity.INTACT, Integrity.MODIFIED]


def test_an_unchanged_file_is_not_read_again(tmp_path, monkeypatch):
    for name in ("verified.json", "written.json"):
        write_checksummed_json(tmp_path / name, {})
    verifier = Verifier(tmp_path)
    assert not verifier.find_damaged(["verified.json"])
    verifier.mark_intact(["written.json"])
    verifier.save_cache()
    monkeypatch.setattr(integrity, "verify_checksum", lambda path: Integrity.MODIFIED)
    assert not Verifier(tmp_path).find_damaged(["verified.json", "written.json"])
    truncate_file(tmp_path / "written.json")
    assert Verifier(tmp_path).find_damaged(["verified.json", "written.json"]) == ["written.json"]


def test_a_trained_model_embeds_a_checksum(tmp_path):
    model, path = read_trained_model(ROOT / "tests/format_1/model.safetensors"), tmp_path / "model"
    write_trained_model(path, model, Provenance.from_settings(model.training))
    assert verify_checksum(path) is Integrity.INTACT
    assert read_trained_model(path).training == model.training
    path.write_bytes(path.read_bytes()[:-4] + b"edit")
    assert verify_checksum(path) is Integrity.MODIFIED

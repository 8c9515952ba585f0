"""Verifying and unpacking the archives of the rule `download`."""

import pytest

from cavcore import InputError
from cavcore.config.inputs import Download
from cavcore.datasets.downloads import fetch_download
from studies import start_archive_server


@pytest.fixture
def serve_archive(tmp_path):
    with start_archive_server(tmp_path / "served") as serve:
        yield serve


def test_a_download_must_match_its_checksum_and_stay_in_its_directory(tmp_path, serve_archive):
    source, target = (
        Download(**serve_archive("a.tgz", {"../escaped": b"x"})),
        tmp_path / "out" / "a",
    )
    with pytest.raises(InputError, match="SHA256"):
        fetch_download("a", source.replace(sha256="0" * 64), target)
    with pytest.raises(InputError, match="outside the destination"):
        fetch_download("a", source, target)
    assert not list(target.parent.iterdir())


def test_a_zip_is_unpacked_completely_and_only_inside_its_directory(tmp_path, serve_archive):
    names = ["wait...png", "Acme Inc../x.jpg", "..hidden/y.jpg", "a.zip"]
    files, target = {name: name.encode() for name in names}, tmp_path / "out" / "a"
    with pytest.raises(InputError, match="outside the destination"):
        fetch_download("a", Download(**serve_archive("b.zip", {"x/../../escaped": b"x"})), target)
    assert not list(target.parent.iterdir())
    fetch_download("a", Download(**serve_archive("a.zip", files)), target)
    unpacked = (path for path in target.rglob("*") if path.is_file())
    assert {str(path.relative_to(target)): path.read_bytes() for path in unpacked} == files

"""Full disks, read-only directories and file systems without locks."""

import errno
import fcntl
import os

import h5py
import numpy as np
import pytest

from cavcore import InputError
from cavcore.datasets.stored_arrays import open_stored_arrays
from cavcore.utils import files
from cavcore.utils.files import write_atomically
from cavcore.workflow import lock, run_summary


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "full"), "No space left on device. Free"),
        (OSError(errno.EROFS, "read-only"), "Read-only file system. Change"),
        (RuntimeError("Can't close (file write failed: errno = 28, ...)"), "No space left"),
    ],
)
def test_a_failed_write_names_the_path_and_leaves_the_old_file(tmp_path, error, expected):
    (tmp_path / "file").write_text("old")
    with (
        pytest.raises(InputError, match=f"{tmp_path}/file cannot be written: {expected}"),
        write_atomically(tmp_path / "file") as partial,
    ):
        partial.write_text("half")
        raise error
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_an_unreadable_input_is_not_reported_as_a_failed_write(tmp_path):
    with pytest.raises(PermissionError), write_atomically(tmp_path / "file"):
        raise OSError(errno.EACCES, "denied", str(tmp_path / "weights.pt"))


def test_a_failed_run_reports_a_full_disk_though_no_job_could(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".snakemake").mkdir()
    assert not run_summary.find_errors(tmp_path)
    monkeypatch.setattr(files, "TemporaryFile", lambda **_: open("/dev/full", "wb"))  # noqa: SIM115
    [message] = run_summary.find_errors(tmp_path)
    assert message.startswith(f"{tmp_path} cannot be written: No space left on device.")


def test_a_run_starts_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def fail_to_lock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    lock.acquire_lock(tmp_path, on_cluster=False)
    # Without a lock, the next run cannot know whether this one is alive.
    with pytest.raises(InputError, match="--unlock"):
        lock.acquire_lock.__wrapped__(tmp_path, on_cluster=False)


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "r+"}, {"locking": False}])
def test_stored_activations_open_while_the_user_has_them_open(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["activations/layer"] = np.eye(3)
    with h5py.File(tmp_path / "a.h5", **options):
        rows = open_stored_arrays(tmp_path / "a.h5", "activations").get_layer("layer")
        np.testing.assert_array_equal(rows, np.eye(3))

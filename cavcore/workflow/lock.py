"""One run of a study at a time.

The system releases a file lock when its process ends, even after `kill -9`. Snakemake's own lock
would stay behind, so the workflow's profile turns that off.
"""

import atexit
import fcntl
import os
import signal
import socket
import threading
from functools import cache
from pathlib import Path

from cavcore.utils.errors import InputError

_LOCK_VARIABLE = "CAVCORE_RUN_LOCK"


@cache  # a workflow may load one study as several modules
def acquire_lock(directory: Path, on_cluster: bool, unlock: bool = False) -> None:
    """Hold the study in `directory` until this process ends.

    Raise `InputError` if another run holds it, or unless `unlock` if one that did not finish may
    still be alive on another machine.
    """
    path = directory / "state" / "lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    file = open(path, "a+", encoding="utf-8")  # noqa: SIM115  (open for as long as the run lasts)
    host = "a cluster" if on_cluster else socket.gethostname()
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock_covers_jobs = not on_cluster
    except BlockingIOError:
        raise InputError(f"Another run is writing {directory}. Wait for it, or stop it.") from None
    except OSError:  # the file system has no locks
        lock_covers_jobs = False
    file.seek(0)
    previous_host = file.read()  # a run that ends by itself leaves this empty
    if previous_host and not unlock and (previous_host != host or not lock_covers_jobs):
        raise InputError(
            f"A run of {directory} on {previous_host} did not finish, and may still be at work. "
            "Once it and its jobs have ended, run this command with --unlock, and then again."
        )
    file.truncate(0)
    file.write(host)
    file.flush()
    atexit.register(file.truncate, 0)
    if lock_covers_jobs:
        os.environ[_LOCK_VARIABLE] = str(path.absolute())


def terminate_with_run() -> None:
    """End this job when the local run that started it dies, so that it cannot disturb the next."""

    def wait_for_release(path: str) -> None:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
        signal.raise_signal(signal.SIGKILL)

    if path := os.environ.get(_LOCK_VARIABLE):
        threading.Thread(target=wait_for_release, args=[path], daemon=True).start()

"""What every job does around its work: it keeps a log, and turns a failure into one message."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from cavcore.utils.errors import InputError
from cavcore.utils.files import wrap_write_errors
from cavcore.utils.threads import get_thread_count
from cavcore.workflow.lock import terminate_with_run

INTERRUPTED_MESSAGE = "The run was interrupted. The same command carries on from where it was."


def _describe_error(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The job ran out of memory. Give it more, or pool the layer; then run again."
    return f"{type(error).__name__}: {error}"


def _skip_final_collection(log: TextIO) -> None:
    """Save the half second that it takes once torch is loaded."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(log.fileno(), 2)  # Triton reports the uncollected objects as leaks


@contextmanager
def run_as_job(log_file: str) -> Iterator[None]:
    """Log the block to `log_file`. On failure, leave the cause in a file beside it, and exit."""
    terminate_with_run()
    error_file = Path(log_file).with_suffix(".error")
    error_file.unlink(missing_ok=True)
    log = open(log_file, "w", encoding="utf-8")  # noqa: SIM115  (open until the process ends)
    atexit.register(_skip_final_collection, log)
    logger = logging.getLogger("cavcore")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(log))
    logger.propagate = False
    logging.raiseExceptions = False  # on a full disk, each message would print a traceback
    logger.info("started on %d threads", get_thread_count())
    try:
        with wrap_write_errors(Path(log_file).parents[1]):
            yield
    except KeyboardInterrupt:
        error_file.write_text(INTERRUPTED_MESSAGE, encoding="utf-8")
        sys.exit(130)
    except Exception as error:
        logger.exception("%s", _describe_error(error))
        with suppress(OSError):  # the run itself then finds that the disk is full
            error_file.write_text(_describe_error(error), encoding="utf-8")
        sys.exit(1)
    logger.info("done")

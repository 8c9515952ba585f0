import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from fork_server import CLIENT_VARIABLE, start_server

# Tests run in parallel, and threads that spin while they wait would take each other's cores.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each job compiles cavcore again
os.environ.setdefault("KERAS_BACKEND", "jax")

gc.set_threshold(100_000)  # with torch imported, each full collection takes half a second

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# For each test of a level, with its fixtures. The first fit may compile the solvers.
TIMEOUT_SECONDS = {"unit": 120, "integration": 240, "end_to_end": 400, "gpu": 240}


def pytest_configure(config):
    """Start one fork server, which xdist's workers inherit. It is idle until a test uses it."""
    if CLIENT_VARIABLE not in os.environ:
        config.add_cleanup((stack := ExitStack()).close)
        os.environ[CLIENT_VARIABLE] = str(stack.enter_context(start_server()))
        stack.callback(os.environ.pop, CLIENT_VARIABLE)


def pytest_collection_modifyitems(items):
    gc.freeze()
    for item in items:
        level = item.path.relative_to(Path(__file__).parent).parts[0]
        item.add_marker(pytest.mark.timeout(TIMEOUT_SECONDS[level]))


@pytest.fixture(scope="session")
def real_data():
    """A directory with images/ and odd_images/; see CONTRIBUTING.md."""
    directory = os.environ.get("CAVCORE_TEST_DATA")
    if not directory:
        pytest.skip("CAVCORE_TEST_DATA is not set")
    return Path(directory).resolve()

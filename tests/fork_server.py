"""A server that starts Python programs by forking itself, with the heavy libraries imported.

A study runs dozens of jobs, each of which would otherwise spend most of its time on imports.
`start_server` gives a client that replaces `python`, also for the jobs that Snakemake starts.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

PRELOADED_MODULES = """
    snakemake.cli snakemake.workflow snakemake.script snakemake.executors.local pulp
    torch torchvision timm transformers.modeling_utils transformers.models.auto.modeling_auto
    transformers.models.auto.tokenization_auto sklearn.linear_model scipy.stats pyarrow.parquet
    matplotlib.backends.backend_agg matplotlib.backends.backend_pdf
    cavcore.api.study cavcore.api.statistics cavcore.io.cavs cavcore.pipeline.file_store
    cavcore.workflow.drawing cavcore.workflow.model_check cavcore.workflow.model_session
    cavcore.workflow.page_planning cavcore.models.torch.network
""".split()  # noqa: SIM905
CLIENT_VARIABLE = "CAVCORE_TEST_PYTHON"  # holds the path of a running server's client
CLIENT = """\
#!{python} -SE
import json, os, socket, sys
connection = socket.socket(socket.AF_UNIX)
connection.connect({address!r})
socket.send_fds(connection, [b"0"], [0, 1, 2])
connection.sendall(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]).encode() + b"\\n")
sys.exit(int(connection.recv(8) or 1))
"""


@contextmanager
def start_server():
    """Yield the path of the client. Its first call starts the imports, and waits for them.

    The server exits when its standard input is closed, so also if this process is killed.
    """
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        client, address = Path(directory, "python"), f"{directory}/socket"
        client.write_text(CLIENT.format(python=sys.executable, address=address))
        client.chmod(0o700)
        listener.bind(address)
        listener.listen()
        command = [sys.executable, __file__, str(listener.fileno()), str(client)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}  # a thread pool does not survive a fork
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=environment
        ):
            yield client


def preload_modules():
    """Import the modules, load the compiled solvers, and parse the sources that keys cover."""
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    import numpy as np

    import cavcore
    from cavcore.workflow.software import find_dependencies

    rng = np.random.default_rng(0)
    for width in (6, 200):
        concept, pool = (rng.standard_normal((count, width), np.float32) for count in (30, 150))
        for method in ("logistic", "hinge", "dom"):
            cavcore.significance(concept + 1, pool, concept, method, runs=2, permutations=1)
    find_dependencies(*PRELOADED_MODULES)
    gc.freeze()


def run_program(arguments):
    """Run `python ARGUMENTS` in this process, and return its exit code."""
    try:
        if arguments[0] == "-m":
            sys.argv, sys.path[0] = arguments[1:], os.getcwd()
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as exit_request:
        if not isinstance(exit_request.code, str):
            return int(exit_request.code or 0)
        print(exit_request.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve_request(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    arguments, directory, environment = json.loads(connection.makefile().readline())
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    importlib.invalidate_caches()
    exit_code = run_program(arguments)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    connection.sendall(str(exit_code).encode())


def wait_for_request(listener):
    """Return True when a client connects, or False when the standard input is closed."""
    return select.select([listener, sys.stdin], [], [])[0] == [listener]


def serve_requests(listener, client):
    """Fork for each request, until the standard input is closed."""
    if wait_for_request(listener):
        preload_modules()
    sys.executable = client
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while wait_for_request(listener):
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    serve_request(connection)
                finally:
                    os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    serve_requests(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])

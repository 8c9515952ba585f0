"""Make `import cavcore` give the copy that this workflow came with. Every script starts with this.

An installed copy of another version would otherwise win. Changing `sys.path` instead would let
the host's packages into a rule's conda environment.
"""

import gc
import importlib.util
import os
import sys
from pathlib import Path

workflow = Path(__file__).resolve().parents[1]
package = workflow / "cavcore" if (workflow / "cavcore").is_dir() else workflow.parent
loaded = sys.modules.get("cavcore")
if loaded is None or Path(loaded.__file__ or "").resolve().parent != package:
    for name in [name for name in sys.modules if name.partition(".")[0] == "cavcore"]:
        del sys.modules[name]
    spec = importlib.util.spec_from_file_location("cavcore", package / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["cavcore"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["cavcore"])

if __name__ == "bootstrap":  # in a job, rather than in Snakemake itself
    from cavcore.utils.threads import get_thread_count

    gc.set_threshold(100_000)  # the collector would otherwise slow the import of large libraries
    # Before NumPy or torch loads: Snakemake sets these to the threads asked for, not those present.
    for library in ("OMP", "OPENBLAS", "MKL", "RAYON"):
        os.environ[f"{library}_NUM_THREADS"] = str(get_thread_count())

"""The versions of the software that computed a result."""

import platform
import sys

__version__ = "0.5.0"
_LIBRARIES = ("numpy", "numba", "scipy", "h5py", "torch", "timm", "transformers", "matplotlib")


def get_library_versions() -> dict[str, str]:
    """Return the versions of cavcore, Python and the numerical libraries that are imported."""
    loaded = (name for name in _LIBRARIES if name in sys.modules)
    versions = {name: str(sys.modules[name].__version__) for name in loaded}
    return {"cavcore": __version__, "python": platform.python_version(), **versions}

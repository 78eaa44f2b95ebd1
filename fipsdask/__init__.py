"""Exact Bayesian linear inversions too large for memory, on Dask and Zarr."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fipsdask import readers as readers
    from fipsdask.api import *  # noqa: F403
    from fipsdask.pipeline.run import Run as Run
    from fipsdask.report import figures as figures

_MODULES = {"figures": "fipsdask.report.figures", "readers": "fipsdask.readers"}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "Run":
        return import_module("fipsdask.pipeline.run").Run
    if name in _MODULES:
        return import_module(_MODULES[name])
    # `from fipsdask import limits` asks here first, and must not import the API, which imports those who ask.
    if (name.isidentifier() and not name.startswith("_") and not find_spec(f"{__name__}.{name}")) or name == "__all__":
        api = import_module("fipsdask.api")
        if name in (*api.__all__, "__all__"):
            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_MODULES, "Run", "__version__"]

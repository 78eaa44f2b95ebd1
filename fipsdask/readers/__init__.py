"""Readers of the files that users hold, a module for each format. Each loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fipsdask.readers.footprint_files.operator import footprints as footprints
    from fipsdask.readers.gridded.fields import flux as flux
    from fipsdask.readers.gridded.masks import regions as regions
    from fipsdask.readers.imi_problem import imi as imi
    from fipsdask.readers.matrix_files.assembled import operator as operator
    from fipsdask.readers.observation_files.formats import observations as observations

_MODULES = {
    "flux": "gridded.fields",
    "footprints": "footprint_files.operator",
    "imi": "imi_problem",
    "observations": "observation_files.formats",
    "operator": "matrix_files.assembled",
    "regions": "gridded.masks",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(_MODULES)

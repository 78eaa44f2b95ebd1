"""Readers of the files that users hold, a module for each format. Each loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fipsdask.readers.assembled import operator as operator
    from fipsdask.readers.fields import flux as flux
    from fipsdask.readers.formats import observations as observations
    from fipsdask.readers.imi_problem import imi as imi
    from fipsdask.readers.masks import regions as regions
    from fipsdask.readers.sensitivities import footprints as footprints

_MODULES = {
    "flux": "fields",
    "footprints": "sensitivities",
    "imi": "imi_problem",
    "observations": "formats",
    "operator": "assembled",
    "regions": "masks",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(_MODULES)

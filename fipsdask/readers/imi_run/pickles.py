"""Load a pickle of plain NumPy arrays without running whatever else it names."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask.errors import InputError


def _dtype(*arguments: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(*arguments)
    if dtype.kind in "OV":  # their bytes would be taken for pointers
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, and only plain NumPy arrays are loaded")
    return dtype


def _empty(*_: Any) -> np.ndarray:
    return np.empty(0)  # the pickle's next step gives it a shape, a type and values


def _from_buffer(buffer: Any, dtype: np.dtype[Any], shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(buffer, dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


# NumPy 2 renamed its module `core`.
ALLOWED = {
    "numpy.ndarray": None,
    "numpy.dtype": _dtype,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),  # how protocol 2 spells bytes
    "__builtin__.bytes": lambda: b"",
    **{
        f"numpy.{core}.{name}": function
        for core in ("core", "_core")
        for name, function in (
            ("multiarray._reconstruct", _empty),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", _from_buffer),
        )
    },
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (full := f"{module}.{name}") not in ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {full}, and only plain NumPy arrays are loaded")
        return ALLOWED[full]


def load_arrays(path: Path) -> dict[str, Any]:
    """Return a pickled dictionary of arrays."""
    try:
        with path.open("rb") as file:
            content = _ArraysOnly(file).load()
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"Cannot read {path}: {error}\nWrite the file again, or move it out of its folder.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a dictionary of arrays, not a {type(content).__name__}.")
    return content

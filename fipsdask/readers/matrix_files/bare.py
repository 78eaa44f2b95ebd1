"""Arrays whose dimensions have no names, in npz files and plain Zarr stores."""

from pathlib import Path
from typing import Any, cast

import numpy as np
import zarr
from zarr.storage import MemoryStore

from fipsdask.errors import InputError
from fipsdask.model.operators.matrices import Matrix
from fipsdask.readers.bucket import BucketFile, Chunks
from fipsdask.readers.matrix_files import npz


def has_dimensions(path: Path) -> bool:
    """Whether xarray can open the file, which it cannot if that is npz or plain Zarr."""
    if path.suffix.lower() == ".npz":
        return False
    if not path.is_dir():
        return True
    with npz.reading(path):
        node = zarr.open(zarr_store(path), mode="r")
        return isinstance(node, zarr.Group) and all(
            not array.ndim or getattr(array.metadata, "dimension_names", None) or "_ARRAY_DIMENSIONS" in array.attrs
            for array in node.array_values()
        )


def matrix_in(path: Path, variable: str | None, workdir: npz.Workdir) -> Matrix | zarr.Array:
    if path.is_dir():
        array = zarr_array(path, variable)
        if array.ndim != 2:
            raise InputError(f"The array in {path} has shape {array.shape}. Save it as observations by state elements.")
        return array
    if npz.is_sparse(path):
        return npz.saved_sparse(path, workdir)
    return npz.dense(path, chosen(path, variable, npz.names(path)), workdir)


def values_in(path: Path, variable: str) -> np.ndarray:
    """Return a small variable of an npz file or a plain Zarr group."""
    return np.asarray(zarr_array(path, variable)[...]) if path.is_dir() else npz.load(path, variable)


def zarr_store(given: Path | BucketFile | Chunks) -> Any:
    if isinstance(given, Path):
        return given
    return MemoryStore(cast(Any, Chunks(given) if isinstance(given, BucketFile) else given), read_only=True)


def zarr_array(path: Path, variable: str | None) -> zarr.Array:
    node = zarr.open(zarr_store(path), mode="r")
    arrays = {variable or "": node} if isinstance(node, zarr.Array) else dict(node.arrays())
    return arrays[chosen(path, variable, list(arrays))]


def chosen(path: Path, variable: str | None, known: list[str]) -> str:
    if variable is None and len(known) != 1:
        raise InputError(f"{path} has the variables {known}. Name the one that is H.")
    npz.require_name(path, name := known[0] if variable is None else variable, known)
    return name

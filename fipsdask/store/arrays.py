"""Zarr arrays whose checksums the manifest holds.

Zarr reads a lost chunk as zeros and a damaged one as other numbers. A checksum over the values, kept apart
from them, catches both.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
import zarr
from zarr.buffer.cpu import Buffer
from zarr.codecs import BytesCodec

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Ref
from fipsdask.runtime.cache import prefetch, writing_file
from fipsdask.runtime.places import Store
from fipsdask.runtime.s3 import AccessError, S3Path
from fipsdask.runtime.scratch import map_file

type Entry = dict[str, Any]
"""A piece of a manifest."""

TEXT = "string"
TEXT_CHUNK = 2**18
LEAST_COPIED = 2**17  # bytes. A smaller object is read again as quickly as its copy is checked.


def write_array(store: Store, path: str, values: np.ndarray) -> Entry:
    """Write text in compressed chunks, and numbers as one plain chunk that can be mapped."""
    if is_text := values.dtype.kind in "OTU":
        values = values.astype(object)
        files = _zarr_files(values.shape, values, dtype=str, chunks=(min(max(len(values), 1), TEXT_CHUNK),))
    else:
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
        files = dict(_metadata(values.shape, values.dtype))
        if values.size:  # Zarr would copy the chunk on its way out
            files[_chunk_name(values.ndim)] = values.reshape(-1).view(np.uint8).data
    if isinstance(folder := store / path, S3Path):
        small = {name: bytes(content) for name, content in files.items() if len(content) < LEAST_COPIED}
        folder.write_files(small)
        files = {name: content for name, content in files.items() if name not in small}
    folder.mkdir(exist_ok=True)  # a task may run twice
    for name, content in files.items():
        with writing_file(folder / name) as file:
            file.write_bytes(content)
    dtype = TEXT if is_text else values.dtype.str
    return {"array": path, "dtype": dtype, "shape": list(values.shape), "xxh3": digest(values)}


@lru_cache(maxsize=256)
def _metadata(shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Any]:
    chunks = tuple(max(size, 1) for size in shape)
    return _zarr_files(
        shape, None, dtype=dtype, chunks=chunks, compressors=None, serializer=BytesCodec(endian="little")
    )


def _zarr_files(shape: tuple[int, ...], values: np.ndarray | None, **options: Any) -> dict[str, Any]:
    """Return the content of each file of an array, by name."""
    files: dict[str, Any] = {}
    options |= {"chunk_key_encoding": {"name": "default", "separator": "."}, "config": {"write_empty_chunks": True}}
    array = zarr.create_array(files, shape=shape, zarr_format=3, **options)
    if values is not None and values.size:
        array[...] = values
    return {name: content.to_bytes() for name, content in files.items()}


def _chunk_name(dimensions: int) -> str:
    return "c" + ".0" * dimensions


def digest(values: np.ndarray) -> str:
    if values.dtype.kind == "O":
        return xxhash.xxh3_64_hexdigest("\0".join(values).encode())
    return xxhash.xxh3_64_hexdigest(values.reshape(-1).view(np.uint8).data)


def _fetched(array: S3Path) -> dict[str, Any]:
    return {file.name: Buffer.from_bytes(file.read_bytes()) for file in array.files()}


@dataclass(frozen=True)
class StoredArray(Ref[np.ndarray]):
    store: Store
    entry: Entry
    holds: str = ""  # for errors
    may_use_copy: bool = True  # of an object, on this machine
    version: str | None = None  # of that object, which spares asking the server whether the copy is current

    def load(self) -> np.ndarray:
        if isinstance(self.store, Path) or not self._is_mapped:
            return self._checked()
        try:
            return self._checked()
        except AccessError:
            raise
        except StoreError:  # it may be our copy that is damaged
            return replace(self, may_use_copy=False)._checked()

    def _checked(self) -> np.ndarray:
        try:
            values = self._read()
            checksum = digest(values)
        except FileNotFoundError:
            if (self.store / self.entry["array"]).parent.exists():
                raise self._fault("is missing a file") from None
            remedy = "The store was moved, deleted or overwritten after it was opened. Put it back, or open it again."
            raise self._fault("is gone", remedy) from None
        except AccessError:
            raise
        except OSError as error:
            raise self._fault(f"cannot be read ({error})", "Check the file system and its permissions.") from None
        except Exception as error:  # Zarr and its codecs raise errors of many kinds for damaged text
            raise self._fault(f"is damaged ({error})") from None
        if checksum != self.entry["xxh3"] or list(values.shape) != self.entry["shape"]:
            raise self._fault("has a lost or damaged chunk (its checksum differs)")
        return values

    def prefetch(self) -> None:
        """Start reading a numeric array, so that the disk or the network works while we compute."""
        if self._is_mapped:
            prefetch(self._chunk, self.version)

    @property
    def _is_mapped(self) -> bool:
        if isinstance(self.store, Path):
            return True
        if self.entry["dtype"] == TEXT:
            return False
        size = prod(self.entry["shape"]) * np.dtype(self.entry["dtype"]).itemsize
        return self.may_use_copy and bool(size >= LEAST_COPIED)

    @property
    def _chunk(self) -> Store:
        return self.store / str(self.entry["array"]) / _chunk_name(len(self.entry["shape"]))

    def _read(self) -> np.ndarray:
        path, dtype, shape = self.store / self.entry["array"], self.entry["dtype"], self.entry["shape"]
        if dtype == TEXT:
            return np.asarray(
                zarr.open_array(path if isinstance(path, Path) else _fetched(path), mode="r")[...], object
            )
        if 0 in shape:
            return np.zeros(shape, dtype)
        # Zarr would copy the chunk three times, which costs a fifth of a dense solve.
        chunk = self._chunk
        content = map_file(chunk, self.version) if self._is_mapped else chunk.read_bytes()
        return np.frombuffer(content, dtype).reshape(shape)

    def _fault(self, what: str, remedy: str = "Restore the store from a copy, or write it again.") -> StoreError:
        holds = f", which holds {self.holds}," if self.holds else ""
        return StoreError(f"In the store {self.store}, the array {self.entry['array']}{holds} {what}.\n{remedy}")

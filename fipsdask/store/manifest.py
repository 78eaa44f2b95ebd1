"""The manifest of a store: opening it, and removing what it does not name.

Each write fills a new group of its own. The manifest, in the root's attributes, names what belongs to the
store and is replaced last and atomically. So a reader sees the old store or the new one, and a write that
fails loses nothing.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock

from fipsdask.errors import StoreError, StoreExistsError
from fipsdask.runtime.places import Location, Store, locate
from fipsdask.runtime.s3 import AccessError
from fipsdask.store.arrays import TEXT, Entry, StoredArray, digest, write_array

FORMAT = 2  # which only adds to version 1
GROUP_NAME = re.compile(r"data-[0-9a-f]{12}")
PART_NAME = re.compile(r"part-[0-9a-f]{12}")
ROOT_FILE, LOCK_FILE = "zarr.json", ".lock"
FLUSHERS = 16  # threads, whose files a disk commits together


def checksum(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def sealed(content: Entry) -> Entry:
    """Return content with the format's version, and the checksum that `is_whole` tests."""
    return {"format": FORMAT, "xxh3": checksum(content), "content": content}


def group_file(**attributes: object) -> bytes:
    """Return the metadata of a Zarr group."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def is_whole(manifest: Entry) -> bool:
    return bool(manifest.get("xxh3") == checksum(manifest.get("content", {})))


@dataclass(frozen=True)
class Reader:
    store: Store
    kind: str
    content: Entry

    @classmethod
    def open(cls, location: Location, kind: str | None = None) -> Reader:
        store = locate(location)
        manifest = _read_manifest(store)
        if manifest["format"] not in range(1, FORMAT + 1):
            raise StoreError(
                f"The store {store} has format version {manifest['format']}, and this fipsdask reads "
                f"versions up to {FORMAT}. Upgrade fipsdask."
            )
        if not is_whole(manifest):
            raise StoreError(f"The manifest {store / ROOT_FILE} is damaged: its checksum differs.")
        if kind not in (None, manifest.get("kind")):
            raise StoreError(f"The store {store} holds a {manifest.get('kind')}, not a {kind}.")
        return cls(store, manifest["kind"], manifest["content"])

    def array(self, entry: Entry) -> np.ndarray:
        """Return a copy of an array, which outlives the store."""
        return np.array(StoredArray(self.store, entry).load())


def reading[T](location: Location, kind: str | None, read: Callable[[Reader], T]) -> T:
    """Return what `read` makes of a store, starting again if a writer commits meanwhile."""
    while True:
        reader = Reader.open(location, kind)
        try:
            return read(reader)
        except StoreError:
            if Reader.open(location, kind) == reader:
                raise


def _read_manifest(store: Store) -> Entry:
    try:
        manifest: Entry = json.loads((store / ROOT_FILE).read_bytes())["attributes"]["fipsdask"]
    except FileNotFoundError, NotADirectoryError, KeyError, TypeError:
        if not store.exists():
            raise StoreError(f"There is no store at {store}.") from None
        if (inner := store / "posterior.zarr").exists():
            raise StoreError(f"{store} is the output of a run. Name a store in it, such as {inner}.") from None
        raise StoreError(
            f"{store} has no fipsdask manifest: it is something else, or writing it never finished."
        ) from None
    except AccessError:
        raise
    except (OSError, ValueError) as error:
        raise StoreError(f"The manifest {store / ROOT_FILE} is damaged or cannot be read: {error}") from None
    if not isinstance(manifest, dict) or "format" not in manifest:
        raise StoreError(f"The manifest {store / ROOT_FILE} is damaged: it has no format version.")
    return manifest


@dataclass(frozen=True)
class Writer:
    store: Store
    group: str
    content: Entry = field(default_factory=dict)
    spare: dict[str, list[Entry]] = field(default_factory=dict)  # arrays that the store has, by checksum

    def reuse(self, content: object) -> None:
        """Let the arrays of some part of the store's manifest stand for equal ones, which then need no writing."""
        for entry in arrays_in(content):
            self.spare.setdefault(entry["xxh3"], []).append(entry)

    def array(self, name: str, values: np.ndarray) -> Entry:
        if self.spare:
            is_text = values.dtype.kind in "OTU"
            form = [TEXT if is_text else values.dtype.str, list(values.shape)]
            equal = self.spare.get(digest(values.astype(object) if is_text else np.ascontiguousarray(values)), [])
            for k, entry in enumerate(equal):
                if [entry["dtype"], entry["shape"]] == form:
                    return equal.pop(k)
        return write_array(self.store, f"{self.group}/{name}", values)


@contextmanager
def adopting(draft: Path, store: Path) -> Iterator[Path]:
    """Move the arrays of the store `draft` into another, and give the manifest, for the caller to put in its place."""
    store.mkdir(exist_ok=True)
    with FileLock(store / LOCK_FILE), tidying(store):
        group = _read_manifest(draft)["group"]
        (draft / group).rename(store / group)
        flush(store / group)
        yield draft / ROOT_FILE


def arrays_in(content: object) -> Iterator[Entry]:
    """Yield the arrays that a manifest names, but for those of other stores."""
    if isinstance(content, dict) and "array" in content and "xxh3" in content:
        yield content
    elif isinstance(content, dict):
        yield from arrays_in([part for key, part in content.items() if not (key == "blocks" and content.get("store"))])
    elif isinstance(content, list):
        for part in content:
            yield from arrays_in(part)


@contextmanager
def tidying(store: Path) -> Iterator[None]:
    """Afterwards, remove what the manifest then in force does not name: replaced arrays, and those of failed writes."""
    try:
        yield
    finally:
        manifest = peek(store)
        is_known = is_whole(manifest) or not (store / ROOT_FILE).exists()
        used = {store / entry["array"] for entry in arrays_in(manifest)}
        groups = {path.parent for path in used}
        for group in (path for path in store.glob("data-*") if is_known and GROUP_NAME.fullmatch(path.name)):
            if unused := set(group.glob("*/")) - used if group in groups else {group}:
                _flush(store)
            for path in unused:
                shutil.rmtree(path, ignore_errors=True)


def flush(folder: Path) -> None:
    """Wait until a folder's files are on the disk."""
    with ThreadPoolExecutor(FLUSHERS) as pool:
        list(pool.map(_flush, [*folder.rglob("*"), folder]))


def _flush(path: Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def peek(store: Store) -> Entry:
    """Return the manifest, or nothing if there is none that can be read."""
    try:
        return _read_manifest(store)
    except AccessError:
        raise
    except StoreError:
        return {}


def check_free(location: Location, kind: str, overwrite: bool) -> Entry | None:
    """Refuse a place that holds anything but, with `overwrite`, a store of this kind. Return that one's manifest."""
    store = locate(location)
    if not store.exists() or (store.is_dir() and all(map(_is_ours, store.iterdir()))):
        return None
    manifest = peek(store)
    if manifest.get("kind") != kind:
        raise StoreExistsError(
            f"{store} exists and is no {kind} store that can be read, so it is never replaced. "
            "Remove it, or choose another path."
        )
    if not overwrite:
        raise StoreExistsError(f"The store {store} exists. Pass overwrite=True to replace it.")
    return manifest


def _is_ours(path: Store) -> bool:
    if path.name == ROOT_FILE:
        return not path.exists()  # a link to nothing, which a first run leaves if it is killed as it publishes
    return bool(GROUP_NAME.fullmatch(path.name) or PART_NAME.fullmatch(path.name) or path.name == LOCK_FILE)

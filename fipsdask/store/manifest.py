"""Opening and committing stores.

Each write fills a new group of its own. The manifest, in the root's attributes, names what belongs to the
store and is replaced last and atomically. So a reader sees the old store or the new one, and a write that
fails loses nothing.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias
from uuid import uuid4

import numpy as np
import xxhash
import zarr
from filelock import FileLock

from fipsdask.errors import StoreError, StoreExistsError
from fipsdask.linalg.arrays import T
from fipsdask.store.arrays import Entry, StoredArray, write_array

FORMAT = 2  # which only adds to version 1
GROUP_NAME = re.compile(r"data-[0-9a-f]{12}")
PART_NAME = re.compile(r"part-[0-9a-f]{12}")
ROOT_FILE, LOCK_FILE = "zarr.json", ".lock"

Location: TypeAlias = str | os.PathLike[str]


def _local(location: Location) -> Path:
    if "://" in os.fspath(location):
        raise StoreError("A store must be a folder on a file system, not a URL.")
    return Path(location).expanduser().resolve()


def checksum(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class Reader:
    store: Path
    kind: str
    content: Entry

    @classmethod
    def open(cls, location: Location, kind: str | None = None) -> "Reader":
        store = _local(location)
        manifest = _read_manifest(store)
        if manifest["format"] not in range(1, FORMAT + 1):
            raise StoreError(
                f"The store {store} has format version {manifest['format']}, and this fipsdask reads "
                f"versions up to {FORMAT}. Upgrade fipsdask."
            )
        if manifest.get("xxh3") != checksum(manifest.get("content", {})):
            raise StoreError(f"The manifest {store / ROOT_FILE} is damaged: its checksum differs.")
        if kind not in (None, manifest.get("kind")):
            raise StoreError(f"The store {store} holds a {manifest.get('kind')}, not a {kind}.")
        return cls(store, manifest["kind"], manifest["content"])

    def array(self, entry: Entry) -> np.ndarray:
        """Return a copy of an array, which outlives the store."""
        return np.array(StoredArray(self.store, entry).load())


def reading(location: Location, kind: str | None, read: Callable[[Reader], T]) -> T:
    """Return what `read` makes of a store, starting again if a writer commits meanwhile."""
    while True:
        reader = Reader.open(location, kind)
        try:
            return read(reader)
        except StoreError:
            if Reader.open(location, kind) == reader:
                raise


def _read_manifest(store: Path) -> Entry:
    if not store.exists():
        raise StoreError(f"There is no store at {store}.")
    try:
        manifest: Entry = json.loads((store / ROOT_FILE).read_bytes())["attributes"]["fipsdask"]
    except (FileNotFoundError, NotADirectoryError, KeyError, TypeError):
        raise StoreError(
            f"{store} has no fipsdask manifest: it is something else, or writing it never finished."
        ) from None
    except (OSError, ValueError) as error:
        raise StoreError(f"The manifest {store / ROOT_FILE} is damaged or cannot be read: {error}") from None
    if not isinstance(manifest, dict) or "format" not in manifest:
        raise StoreError(f"The manifest {store / ROOT_FILE} is damaged: it has no format version.")
    return manifest


@dataclass(frozen=True)
class Writer:
    store: Path
    group: str
    content: Entry = field(default_factory=dict)

    def array(self, name: str, values: np.ndarray) -> Entry:
        return write_array(self.store, f"{self.group}/{name}", values)


@contextmanager
def writing(location: Location, kind: str, overwrite: bool) -> Iterator[Writer]:
    """Give a writer, and commit its content unless an error is raised. Writers of one store take turns."""
    store = _local(location)
    check_free(store, kind, overwrite)
    writer, is_new = Writer(store, f"data-{uuid4().hex[:12]}"), not store.exists()
    try:
        store.mkdir(parents=True, exist_ok=True)
        lock = FileLock(store / LOCK_FILE).acquire()
    except OSError as error:
        raise StoreError(f"Cannot write the store {store}: {error.strerror}. Choose another path.") from None
    try:
        with lock, _tidying(store):
            replaced = check_free(store, kind, overwrite)
            zarr.create_group(store / writer.group, zarr_format=3)
            yield writer
            manifest = {"format": FORMAT, "kind": kind, "group": writer.group}
            manifest |= {"xxh3": checksum(writer.content), "content": writer.content}
            draft = store / writer.group / "manifest.partial"
            draft.write_text(json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {"fipsdask": manifest}}))
            if replaced is not None:  # a power cut must not find the old data deleted and the new still in the cache
                flush(store / writer.group)
            draft.replace(store / ROOT_FILE)
    finally:
        if is_new and [path.name for path in store.glob("*")] in ([], [LOCK_FILE]):
            shutil.rmtree(store, ignore_errors=True)


@contextmanager
def adopting(draft: Path, store: Path) -> Iterator[Path]:
    """Move the arrays of the store `draft` into another, and give the manifest, for the caller to put in its place."""
    store.mkdir(exist_ok=True)
    with FileLock(store / LOCK_FILE), _tidying(store):
        group = _read_manifest(draft)["group"]
        (draft / group).rename(store / group)
        flush(store / group)
        yield draft / ROOT_FILE


def arrays_in(content: object) -> Iterator[Entry]:
    """Yield the arrays that a manifest names, but for those of other stores."""
    if isinstance(content, dict) and "array" in content and "xxh3" in content:
        yield content
    elif isinstance(content, list) or (isinstance(content, dict) and not content.get("store")):
        for part in content if isinstance(content, list) else content.values():
            yield from arrays_in(part)


@contextmanager
def _tidying(store: Path) -> Iterator[None]:
    """Afterwards, remove what the manifest then in force does not name: replaced arrays, and those of failed writes."""
    try:
        yield
    finally:
        manifest = _peek(store)
        is_known = manifest.get("xxh3") == checksum(manifest.get("content")) or not (store / ROOT_FILE).exists()
        used = {store / entry["array"] for entry in arrays_in(manifest)}
        groups = {path.parent for path in used}
        for group in (path for path in store.glob("data-*") if is_known and GROUP_NAME.fullmatch(path.name)):
            if unused := set(group.glob("*/")) - used if group in groups else {group}:
                _flush(store)
            for path in unused:
                shutil.rmtree(path, ignore_errors=True)


def flush(folder: Path) -> None:
    """Wait until a folder's files are on the disk."""
    _flush(*folder.rglob("*"), folder)


def _flush(*paths: Path) -> None:
    for path in paths:
        if path.is_file() or os.name == "posix":
            descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _peek(store: Path) -> Entry:
    """Return the manifest, or nothing if there is none that can be read."""
    try:
        return _read_manifest(store)
    except StoreError:
        return {}


def check_free(location: Location, kind: str, overwrite: bool) -> Entry | None:
    """Refuse a place that holds anything but, with `overwrite`, a store of this kind. Return that one's manifest."""
    store = _local(location)
    if not store.exists() or (store.is_dir() and all(map(_is_ours, store.iterdir()))):
        return None
    manifest = _peek(store)
    if manifest.get("kind") != kind:
        raise StoreExistsError(
            f"{store} exists and is no {kind} store that can be read, so it is never replaced. "
            "Remove it, or choose another path."
        )
    if not overwrite:
        raise StoreExistsError(f"The store {store} exists. Pass overwrite=True to replace it.")
    return manifest


def _is_ours(path: Path) -> bool:
    return bool(GROUP_NAME.fullmatch(path.name) or PART_NAME.fullmatch(path.name) or path.name == LOCK_FILE)

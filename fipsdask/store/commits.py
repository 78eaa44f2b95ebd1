"""Commit a write. In a folder, writers take turns under a lock. On S3 they race, and only one can win."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from fipsdask.errors import BusyError, StoreError
from fipsdask.runtime.files import replacing
from fipsdask.runtime.places import Location, locate
from fipsdask.runtime.s3 import AccessError, S3Path
from fipsdask.store.arrays import Entry
from fipsdask.store.manifest import (
    GROUP_NAME,
    LOCK_FILE,
    ROOT_FILE,
    Writer,
    arrays_in,
    check_free,
    flush,
    group_file,
    is_whole,
    peek,
    sealed,
    tidying,
)


def writing(location: Location, kind: str, overwrite: bool) -> AbstractContextManager[Writer]:
    """Give a writer, and commit its content unless an error is raised.

    Raises BusyError, with the store as the other left it, if another writer commits to S3 meanwhile.
    """
    store, group = locate(location), f"data-{uuid4().hex[:12]}"
    if isinstance(store, S3Path):
        return _racing(store, group, kind, overwrite)
    return _taking_turns(store, group, kind, overwrite)


def _named(content: object) -> set[str]:
    return {entry["array"] for entry in arrays_in(content)}


def _root_file(writer: Writer, kind: str, replaced: Entry | None) -> bytes:
    """Return the new manifest. Of earlier writes' arrays it may keep only those that the store still has."""
    groups = {name.partition("/")[0] for name in _named(writer.content) - _named(replaced)}
    if any(map(GROUP_NAME.fullmatch, groups - {writer.group})):
        raise StoreError(f"The store {writer.store} was overwritten after it was opened. Open it again.")
    return group_file(fipsdask={"kind": kind, "group": writer.group, **sealed(writer.content)})


@contextmanager
def _taking_turns(store: Path, group: str, kind: str, overwrite: bool) -> Iterator[Writer]:
    check_free(store, kind, overwrite)
    writer, is_new = Writer(store, group), not store.exists()
    try:
        store.mkdir(parents=True, exist_ok=True)
        lock = FileLock(store / LOCK_FILE).acquire()
    except OSError as error:
        raise StoreError(f"Cannot write the store {store}: {error.strerror}. Choose another path.") from None
    try:
        with lock, tidying(store):
            replaced = check_free(store, kind, overwrite)
            (store / group).mkdir()
            (store / group / ROOT_FILE).write_bytes(group_file())
            yield writer
            with replacing(store / ROOT_FILE, store / group / "manifest.partial") as draft:
                draft.write_bytes(_root_file(writer, kind, replaced))
                # A power cut must not find the old data deleted and the new still in the cache.
                if replaced is not None:
                    flush(store / group)
    finally:
        if is_new and [path.name for path in store.glob("*")] in ([], [LOCK_FILE]):
            shutil.rmtree(store, ignore_errors=True)


@contextmanager
def _racing(store: S3Path, group: str, kind: str, overwrite: bool) -> Iterator[Writer]:
    """Replace the manifest only if it is the one that was there at the start.

    A group that no manifest names may be one that another writer is filling. So a writer removes only its own,
    and the arrays that its commit replaced.
    """
    root, writer = store / ROOT_FILE, Writer(store, group)
    replaced, version = check_free(store, kind, overwrite), root.version()
    lost = BusyError(f"Another writer changed the store {store} during this write, which was undone. Write again.")
    if peek(store) != (replaced or {}):  # so `version` is that of `replaced`, since no manifest comes twice
        raise lost
    try:
        _start(store / group)
        yield writer
        manifest = _root_file(writer, kind, replaced)
    except BaseException as error:
        _discard(store / group)
        if isinstance(error, StoreError) and not isinstance(error, AccessError) and root.version() != version:
            raise lost from None
        raise
    # If this raises, the request may yet arrive, so the group stays. If its answer is lost, it is sent again and
    # refused, so a refusal counts only if the manifest has nothing of ours.
    if not root.write_if(version, manifest) and not any(name.startswith(group) for name in _named(peek(store))):
        _discard(store / group)
        raise lost
    if replaced is not None and is_whole(replaced):
        _remove_replaced(store, _named(replaced), _named(writer.content))


def _start(group: S3Path) -> None:
    """Create a group, and try on it that the server keeps to conditions. Some ignore them without a word."""
    group.write_files({ROOT_FILE: group_file()})
    if any((group / ROOT_FILE).write_if(version, group_file()) for version in (None, f'"{"0" * 32}"')):
        raise StoreError(
            f"The server of {group.parent} ignores conditional writes (If-Match and If-None-Match), so two writers "
            "could lose data. Upgrade it, or write the store to a folder and copy that."
        )


def _discard(group: S3Path) -> None:
    with suppress(AccessError):  # what stays behind only takes room
        group.remove(group.files())


def _remove_replaced(store: S3Path, old: set[str], new: set[str]) -> None:
    unused, kept = {store / name for name in old - new}, {(store / name).parent for name in new}
    with suppress(AccessError):  # the write has succeeded all the same
        for group in {array.parent for array in unused if GROUP_NAME.fullmatch(array.parent.name)}:
            group.remove(file for file in group.files() if group not in kept or file.parent in unused)

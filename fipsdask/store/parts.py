"""Blocks of H that were read from users' files, kept in a problem store so that no file is read twice.

A part is a group that describes itself, in a file that is written last. So the parts of a run that was killed serve
the next, and the store's manifest names the blocks of those that its problem uses.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from uuid import uuid4

from fipsdask.runtime.places import Store, remove_tree
from fipsdask.runtime.s3 import AccessError
from fipsdask.store.arrays import Entry
from fipsdask.store.manifest import (
    FORMAT,
    PART_NAME,
    ROOT_FILE,
    Reader,
    Writer,
    arrays_in,
    group_file,
    is_whole,
    sealed,
)


@dataclass(frozen=True)
class Part:
    name: str
    content: Entry


@contextmanager
def writing_part(store: Store) -> Iterator[Writer]:
    writer = Writer(store, f"part-{uuid4().hex[:12]}")
    folder = store / writer.group
    folder.mkdir(parents=True)
    try:
        yield writer
        (folder / ROOT_FILE).write_bytes(group_file(**sealed(writer.content)))
    except BaseException:
        remove_tree(folder)
        raise


def read_parts(store: Store) -> list[Part]:
    """Return the parts that are whole. The others count as never written."""
    parts = []
    for folder in _folders(store):
        try:
            about = json.loads((folder / ROOT_FILE).read_bytes())["attributes"]
            if about["format"] == FORMAT and is_whole(about):
                parts.append(Part(folder.name, about["content"]))
        except AccessError:  # which says nothing of the part
            raise
        except OSError, ValueError, KeyError, TypeError:
            continue
    return parts


def remove_unused_parts(store: Store, wanted: Iterable[str] = ()) -> None:
    """Remove the parts that the store's problem takes no block from, unless they are `wanted`."""
    used = {entry["array"].partition("/")[0] for entry in arrays_in(Reader.open(store).content)}
    keep_parts(store, {*used, *wanted})


def remove_parts(store: Store, names: Iterable[str]) -> None:
    for name in names:
        (store / name / ROOT_FILE).unlink(missing_ok=True)  # first, so that half a part never passes for a whole one
        remove_tree(store / name)


def keep_parts(store: Store, names: Iterable[str]) -> None:
    """Remove every other part, whole or not."""
    remove_parts(store, {folder.name for folder in _folders(store)} - set(names))


def _folders(store: Store) -> list[Store]:
    names = sorted(folder.name for folder in store.glob("part-*"))
    return [store / name for name in names if PART_NAME.fullmatch(name)]

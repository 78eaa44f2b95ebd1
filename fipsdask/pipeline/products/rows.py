"""Find rows by their labels: to pick some, to pair those of two quantities, or to gather them into groups."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from fipsdask import countries
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Ints, as_indices
from fipsdask.model import grouping, labels
from fipsdask.model.names import match, suggestion
from fipsdask.model.space import BLOCK, Space

SINGLE = pd.Index(["total"], name="aggregate")  # the label of a row that has no levels
POOL, PART = "all", "former block"  # the block and the level that stand for several blocks taken as one


def levels_of(index: pd.Index) -> list[str]:
    return [] if index.names == SINGLE.names and len(index) == 1 else list(index.names)


def find_level(name: str, space: Space) -> str:
    known = [BLOCK, *dict.fromkeys(level for index in space.blocks.values() for level in levels_of(index))]
    if (found := match(name, known)) is None:
        raise InputError(f"There is no level {name!r} in {space}. {suggestion(name, known)}")
    return found


def positions(space: Space, blocks: Collection[str]) -> Ints:
    return np.concatenate([as_indices(space.slices[block]) for block in blocks])


def pick(space: Space, where: Mapping[str, Any]) -> tuple[Space, Ints]:
    """Return the rows that have a given label in each of some levels, without those levels, and their positions."""
    kept, levels = np.ones(space.size, bool), []
    for name, label in where.items():
        levels.append(level := find_level(name, space))
        holders = [block for block, index in space.blocks.items() if level in (BLOCK, *index.names)]
        own = Space({block: space[block] for block in holders})
        codes, values = labels.level(own.index, level)
        kept &= np.isin(np.arange(space.size), positions(space, holders)[codes == _find_label(label, values)])
    if not kept.any():
        raise InputError(f"No row has all of the labels {dict(where)}. Give labels that occur together.")
    picked = {block: index for block, index in space.where(kept).blocks.items() if len(index)}
    return Space({block: _without(index, levels) for block, index in picked.items()}), np.flatnonzero(kept)


def _without(index: pd.Index, levels: Collection[str]) -> pd.Index:
    dropped = [name for name in index.names if name in levels]
    return SINGLE if len(dropped) == index.nlevels else index.droplevel(dropped)


def _find_label(label: Any, values: pd.Index) -> int:
    """Return the position of a label, given as the tables show it or as an equal number or ISO time."""
    typed, shown = str(label), list(values.astype(str))
    if (text := match(typed, shown) or countries.spelled_in(typed, shown)) is not None:
        return shown.index(text)
    if isinstance(values, pd.DatetimeIndex):
        with suppress(ValueError):
            time = pd.Timestamp(datetime.fromisoformat(typed))
            label = time if time.tz else time.tz_localize(values.tz)
    if (found := labels.locate(pd.Index([label], name=values.name), values)[0]) < 0:
        raise InputError(f"The level {values.name!r} has no label {typed!r}. {suggestion(typed, shown)}")
    return int(found)


def pair(first: Space, second: Space, names: Sequence[str]) -> tuple[Space, Ints, Ints]:
    """Return the labels at which two quantities meet, and the row of each quantity at each of them.

    Blocks meet by name, unless each side has only one. A side that lacks levels is repeated along them.
    """
    partners = {block: block for block in first.blocks}
    if len(first.blocks) == len(second.blocks) == 1:
        partners = dict(zip(first.blocks, second.blocks, strict=True))
    elif set(first.blocks) != set(second.blocks):
        raise InputError(
            f"{names[0]!r} has the blocks {list(first.blocks)}, but {names[1]!r} has {list(second.blocks)}. "
            'Pick one block of each, as in { of = "NAME", block = "BLOCK" }.'
        )
    joint, left, right = {}, [], []
    in_a: Ints
    in_b: Ints
    for block, partner in partners.items():
        a, b = first[block], second[partner]
        if set(levels_of(a)) >= set(levels_of(b)):
            joint[block], in_a, in_b = a, np.arange(len(a)), _repeated(b, a, names[1], names[0])
        elif set(levels_of(a)) < set(levels_of(b)):
            joint[block], in_a, in_b = b, _repeated(a, b, *names), np.arange(len(b))
        else:
            raise InputError(
                f"{names[0]!r} has the levels {levels_of(a)}, but {names[1]!r} has {levels_of(b)}. "
                "Levels match by name, so group one of the two by all the levels of the other."
            )
        left.append(first.slices[block].start + in_a)
        right.append(second.slices[partner].start + in_b)
    return Space(joint), np.concatenate(left), np.concatenate(right)


def _repeated(coarse: pd.Index, fine: pd.Index, coarse_name: str, fine_name: str) -> Ints:
    """Return the row of `coarse` for each row of `fine`. Every label must occur on both sides."""
    found = labels.locate(fine, coarse) if levels_of(coarse) else np.zeros(len(fine), int)
    for index, alone, holder, lacker in (
        (fine, np.flatnonzero(found < 0), fine_name, coarse_name),
        (coarse, np.setdiff1d(np.arange(len(coarse)), found), coarse_name, fine_name),
    ):
        if len(alone):
            raise InputError(
                f"{holder!r} has {labels.counted(len(alone), 'label')} that {lacker!r} lacks: "
                f"{labels.quote(index, alone)}\nGroup both in the same way, or pick one row of each."
            )
    return found


@dataclass(frozen=True)
class Gathered:
    """Rows in groups."""

    members: Space
    positions: Ints  # of the members, in the space that they come from
    codes: Ints  # each member's group
    groups: Space


def gather(space: Space, over: Sequence[str] | None) -> Gathered:
    """Group the rows that differ only in the levels `over`, or else each block. Blocks without them are left out."""
    levels = [find_level(name, space) for name in over or []]
    blocks = {block: index for block, index in space.blocks.items() if set(levels) <= {BLOCK, *index.names}}
    if not blocks:
        raise InputError(f"No block of {space} has all of the levels {levels}. Name fewer.")
    members, codes, groups = Space(blocks), [], dict[str, pd.Index]()
    for block, index in ({POOL: _pooled(members)} if BLOCK in levels else blocks).items():
        others = [name for name in levels_of(index) if over and name not in (*levels, PART)]
        found = grouping.group(tuple(others), block, index)
        codes.append(found.codes + sum(map(len, groups.values())))
        groups[block] = found.index
    return Gathered(members, positions(space, blocks), np.concatenate(codes), Space(groups))


def _pooled(space: Space) -> pd.Index:
    if len({frozenset(index.names) for index in space.blocks.values()}) > 1:
        raise InputError(f"Only blocks with the same levels can be taken together, unlike those of {space}.")
    return space.index.set_names(PART, level=BLOCK)

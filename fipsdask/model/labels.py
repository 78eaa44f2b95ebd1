"""Match labels between two indexes. Everything works on integer codes, never on tuples."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Ints, combine, inverse_order, renumber

QUOTED = 3
LATITUDES, LONGITUDES = ("lat", "latitude"), ("lon", "long", "longitude")
# Float coordinates match within this share of the grid's spacing, up to the rounding that files show:
# three decimals, or a few float32 steps.
SPACING_SHARE = 0.01


def level(index: pd.Index, name: str) -> tuple[Ints, pd.Index]:
    """Return the distinct values of a level, and each label's position among them."""
    if name not in index.names:
        raise InputError(f"There is no level {name!r}. The levels are {list(index.names)}.")
    if isinstance(index, pd.MultiIndex):
        number = index.names.index(name)
        codes, values = index.codes[number], index.levels[number]
        if (codes < 0).any():
            raise InputError(f"The level {name!r} has missing labels, first at position {codes.argmin()}.")
        used, codes = renumber(codes, len(values))
        return codes, plain(values if len(used) == len(values) else values[used])
    if index.is_unique:
        return np.arange(len(index)), plain(index)
    codes, values = pd.factorize(index, use_na_sentinel=False)
    return codes, plain(values.rename(name))


def plain(values: pd.Index) -> pd.Index:
    """Return categorical labels as the values that they stand for."""
    return values.astype(values.categories.dtype) if isinstance(values, pd.CategoricalIndex) else values


def instants(values: pd.Index) -> pd.Index:
    """Return periods as the times at which they start, and other labels as they are."""
    return values.to_timestamp() if isinstance(values, pd.PeriodIndex) else values


def sorted_level(index: pd.Index, name: str) -> tuple[Ints, pd.Index]:
    """Return a level as `level` does, with its values ascending."""
    codes, values = level(index, name)
    if values.is_monotonic_increasing:
        return codes, values
    ranks, ordered = pd.factorize(values, sort=True)
    return ranks[codes], ordered.rename(name)


def repeats(index: pd.Index) -> Ints:
    """Return the positions of labels that stand earlier too."""
    unique = combine(index.codes)[1] == len(index) if isinstance(index, pd.MultiIndex) else index.is_unique
    return np.zeros(0, int) if unique else np.flatnonzero(index.duplicated())


def locate(wanted: pd.Index, given: pd.Index) -> Ints:
    """Return the position in `given` of each wanted label, or -1. Only the levels of `given` count."""
    if wanted is given or (wanted.names == given.names and _identical(wanted, given)):
        return np.arange(len(wanted))
    if not len(wanted) or not len(given):
        return np.full(len(wanted), -1)
    both = []
    for name in given.names:
        (codes, values), (own_codes, own_values) = level(wanted, name), level(given, name)
        both.append(np.concatenate([own_codes + 1, _locate_values(values, own_values)[codes] + 1]))
    keys, count = combine(both)
    return inverse_order(keys[: len(given)], count)[keys[len(given) :]]


def respelled(index: pd.Index, like: pd.Index) -> pd.Index:
    """Return labels with the order of levels, the time zones and the floats by which another index has them."""
    arrays = []
    for name in like.names:
        (codes, values), known = level(index, name), level(like, name)[1]
        if getattr(known, "tz", None) is not None and getattr(values, "tz", None) is not None:
            values = values.tz_convert(known.tz)
        elif values.dtype.kind == known.dtype.kind == "f" and len(known):
            found = _locate_values(values, known)
            values = pd.Index(np.where(found < 0, values, known[found]), name=name)
        arrays.append(values[codes])
    return pd.MultiIndex.from_arrays(arrays) if len(arrays) > 1 else arrays[0]


def _identical(a: pd.Index, b: pd.Index) -> bool:
    if isinstance(a, pd.MultiIndex) and isinstance(b, pd.MultiIndex):
        same_codes = all(map(np.array_equal, a.codes, b.codes, strict=False))
        return same_codes and all(map(pd.Index.equals, a.levels, b.levels, strict=False))
    return bool(a.dtype == b.dtype and a.equals(b))  # pandas would take True for 1, and a date for its midnight


def _locate_values(wanted: pd.Index, given: pd.Index) -> Ints:
    kinds = {wanted.dtype.kind, given.dtype.kind}
    if "f" in kinds and kinds <= set("fiu"):
        a, b = wanted.to_numpy(np.float64), given.to_numpy(np.float64)
        order = np.argsort(b)
        ordered, tolerance, found = pd.Index(b[order]), _tolerance(a, b), np.full(len(a), -1)
        for turn in (0, 360, -360) if str(given.name).lower() in LONGITUDES else (0,):
            found[found < 0] = ordered.get_indexer(a[found < 0] + turn, method="nearest", tolerance=tolerance)
        return np.where(found < 0, -1, order[found])
    if kinds == {"M"} and (wanted.tz is None) != (given.tz is None):
        raise InputError(
            f"The level {given.name!r} has a time zone in one input and none in another. "
            "Give both one, with tz_localize('UTC') for instance."
        )
    # pandas would place a number in an interval, or parse a string as a date or period: neither is the same label.
    is_special = [isinstance(index, pd.IntervalIndex | pd.PeriodIndex) for index in (wanted, given)]
    if (any(is_special) and wanted.dtype != given.dtype) or (len(kinds) > 1 and not kinds <= set("iu")):
        wanted, given = wanted.astype(object), given.astype(object)
    return given.get_indexer(wanted)


def _tolerance(a: np.ndarray, b: np.ndarray) -> float:
    largest = max(np.abs(x[np.isfinite(x)]).max(initial=0.0) for x in (a, b))
    spacing = min(np.diff(np.sort(x)).min(initial=np.inf) for x in (a, b))
    if np.isinf(spacing):
        return max(2e-5 * min(1.0, 100 * largest), 2.4e-7 * largest)
    return min(SPACING_SHARE * spacing, max(1e-3, 1e-6 * largest))


def describe(block: str | None, label: Any) -> str:
    """Return one label as a user would type it."""
    parts = ([] if block is None else [block]) + list(label if isinstance(label, tuple) else [label])
    return "(" + ", ".join(_describe_value(part) for part in parts) + ")"


def _describe_value(value: Any) -> str:
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    return repr(str(value)) if isinstance(value, str) else str(value)


def listing(described: Iterable[str], count: int) -> str:
    """Join the few labels that a message quotes out of `count`."""
    return ", ".join(described) + (", ..." if count > QUOTED else "")


def quote(index: pd.Index, positions: Sequence[int] | Ints, block: str | None = None) -> str:
    """Return a few of the labels at `positions`, for a message."""
    return listing((describe(block, index[k]) for k in positions[:QUOTED]), len(positions))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]

"""Derived quantities. Their labels are settled before a run, which leaves plain arithmetic on each chunk of draws."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter

import dask.array as da
import numpy as np
import pandas as pd

from fipsdask.errors import InputError, within
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.model import labels
from fipsdask.model.names import suggestion
from fipsdask.model.space import Space
from fipsdask.pipeline.products import measures, rows
from fipsdask.pipeline.products.measures import Measure
from fipsdask.runtime.graphs import task_name
from fipsdask.study.settings.results import Derived

YEAR = pd.Timedelta(days=365.25)

Kernel = Callable[..., Floats]
"""Takes a draw x row array for each operand, and returns one for the result."""


@dataclass(frozen=True)
class Quantity:
    """`factor` times a kernel of some rows of other quantities."""

    space: Space
    kernel: Kernel
    operands: list[tuple[str, Ints]]
    factor: float
    conversions: Sequence[float]  # of each operand, to the units of the first
    measure: Measure

    def of_chunks(self, *chunks: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            picked = (chunk[:, own] for chunk, (_, own) in zip(chunks, self.operands, strict=True))
            return self.factor * self.kernel(*map(np.multiply, picked, self.conversions, strict=True))

    def draws(self, known: Mapping[str, da.Array]) -> da.Array:
        """Return lazy draws, given those of the operands."""
        indexed = [part for k, (name, _) in enumerate(self.operands) for part in (known[name], ("d", f"row {k}"))]
        options = {"new_axes": {"k": self.space.size}, "concatenate": True, "meta": np.empty((0, 0))}
        return da.blockwise(self.of_chunks, "dk", *indexed, name=task_name("derive"), **options)


def build(
    settings: Mapping[str, Derived],
    aggregates: Mapping[str, Space],
    unknowns: Mapping[str, Space],
    totals: Mapping[str, Measure] | None = None,
) -> dict[str, Quantity]:
    """Return the quantities in an order in which each comes after those that it builds on."""
    spaces, quantities = {**unknowns, **aggregates}, {}
    known = dict(totals or {})
    for name in _ordered(settings):
        with within(f"derived.{name}"):
            for of in (operand.of for operand in settings[name].operands):
                if of in unknowns and (of in aggregates or of in settings):
                    raise InputError(f"{of!r} names both a table and an Unknown of the problem. Rename the table.")
                if of not in spaces:
                    hint = suggestion(of, [other for other in (*aggregates, *settings, *unknowns) if other != name])
                    raise InputError(f"There is no aggregate, derived quantity or Unknown {of!r}. {hint}")
            quantities[name] = _quantity(settings[name], spaces, known)
        spaces[name], known[name] = quantities[name].space, quantities[name].measure
    return quantities


def _ordered(settings: Mapping[str, Derived]) -> list[str]:
    needs = {name: [each.of for each in one.operands if each.of in settings] for name, one in settings.items()}
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        circle = " needs ".join(map(repr, reversed(error.args[1])))
        raise InputError(f"A derived quantity builds on itself: {circle}. Start it from an aggregate.") from None


def _quantity(settings: Derived, spaces: Mapping[str, Space], known: Mapping[str, Measure]) -> Quantity:
    names = [operand.of for operand in settings.operands]
    picked, places = zip(*(rows.pick(spaces[each.of], each.where) for each in settings.operands), strict=True)
    own, per = [known.get(name, Measure()) for name in names], "year"
    kernel: Kernel
    match settings.operation:
        case "sum" if len(names) > 1:
            (space, used), kernel = _met(picked, names), _added
        case "sum":
            found = _addable(picked[0], settings, own[0])
            space, used, kernel = found.groups, [found.positions], partial(_by_group, np.add, found.codes)
        case "difference" | "ratio":
            space, *used = rows.pair(picked[0], picked[1], names)
            kernel = np.subtract if settings.operation == "difference" else np.divide
        case "share":
            found = _addable(picked[0], settings, own[0])
            space, used, kernel = found.members, [found.positions], partial(_share, found.codes)
        case "maximum" | "minimum":
            found, extreme = rows.gather(picked[0], settings.over), getattr(np, settings.operation)
            space, used, kernel = found.groups, [found.positions], partial(_by_group, extreme, found.codes)
        case "trend":
            along = _time_level(picked[0]) if settings.along is None else rows.find_level(settings.along, picked[0])
            found = rows.gather(picked[0], [along])
            if labels.instants(labels.level(found.members.index, along)[1]).dtype.kind not in "Mm":
                per = along
            space, used, kernel = found.groups, [found.positions], partial(_slope, _leverage(found, along), found.codes)
        case _:
            space, used = picked[0], [np.arange(picked[0].size)]
            kernel = partial(_between, settings.above, settings.below)
    operands = [(name, place[some]) for name, place, some in zip(names, places, used, strict=True)]
    measure = measures.of_result(settings, own, per)
    return Quantity(space, kernel, operands, settings.factor, measures.conversions(settings, own), measure)


def _met(spaces: Sequence[Space], names: Sequence[str]) -> tuple[Space, list[Ints]]:
    """Return the labels at which several quantities meet, and the row of each quantity at each of them."""
    space = spaces[0]
    used: list[Ints] = [np.arange(space.size)]
    for other, name in zip(spaces[1:], names[1:], strict=True):
        space, before, own = rows.pair(space, other, [names[0], name])
        used = [*(earlier[before] for earlier in used), own]
    return space, used


def _addable(space: Space, settings: Derived, measure: Measure) -> rows.Gathered:
    found, level = rows.gather(space, settings.over), measure.overlapping
    if level in found.members.index.names and level not in found.groups.index.names:
        raise InputError(
            f"{settings.operands[0].of!r} has groups beside their members, so a sum over {level!r} would count those "
            "twice. Take a table of totals without 'groups'."
        )
    return found


def _added(*terms: Floats) -> Floats:
    return np.sum(terms, axis=0)


def _by_group(combine: np.ufunc, codes: Ints, values: Floats) -> Floats:
    order = np.argsort(codes, kind="stable")
    return combine.reduceat(values[..., order], np.unique(codes[order], return_index=True)[1], axis=-1)


def _share(codes: Ints, values: Floats) -> Floats:
    return values / _by_group(np.add, codes, values)[:, codes]


def _slope(leverage: Floats, codes: Ints, values: Floats) -> Floats:
    return _by_group(np.add, codes, leverage * values)


def _between(above: float | None, below: float | None, values: Floats) -> Floats:
    inside = (above is None or values > above) & (below is None or values < below)
    return np.where(np.isnan(values), np.nan, inside)


def _time_level(space: Space) -> str:
    index = space.index
    times = [
        name
        for name, values in zip(index.names, index.levels, strict=True)
        if labels.instants(values).dtype.kind == "M"
    ]
    if len(times) != 1:
        raise InputError(f'A trend needs one level of times, but {space} has {times or "none"}. Add along = "LEVEL".')
    return str(times[0])


def _leverage(found: rows.Gathered, along: str) -> Floats:
    """Return each row's weight in the least-squares slope of its group: (t - t̄) / Σ (t - t̄)²."""
    codes, values = labels.level(found.members.index, along)
    places = _as_numbers(labels.instants(values))[codes]
    centred = places - (_by_group(np.add, found.codes, places) / np.bincount(found.codes))[found.codes]
    spread = _by_group(np.add, found.codes, centred**2)
    if len(alone := np.flatnonzero(spread == 0)):
        raise InputError(
            f"A trend needs two values of {along!r}, but there is only one for {found.groups.quote(alone)}. "
            "Group the aggregate more finely, or leave those rows out."
        )
    return centred / spread[found.codes]


def _as_numbers(values: pd.Index) -> Floats:
    """Return times and durations in years, and numbers as they are, also if a table gave them as text."""
    if values.dtype.kind in "Mm":
        return np.asarray((values - values.min()) / YEAR)
    try:
        return np.asarray(values, np.float64)
    except TypeError, ValueError:
        raise InputError(
            f"A trend runs along numbers or times, but the level {values.name!r} holds "
            f"{labels.quote(values, range(len(values)))}. Name another in 'along'."
        ) from None

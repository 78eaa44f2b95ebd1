"""Continue the errors of stored observations with those of new ones, as one model of them all would."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Ints, combine
from fipsdask.model import grouping
from fipsdask.model.covariances.correlation import ARC_METRICS, Constant, Correlation, Decay, is_white, names_in
from fipsdask.model.covariances.kronecker import Kronecker
from fipsdask.model.covariances.terms import Term
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameter, Parameters, Unknown


def continued(old: Sequence[Term], new: Sequence[Term], space: Space) -> list[Term]:
    """Return the terms of all the errors. A new term and an old one with the same correlation become one.

    A term that only one side has is zero on the other. Two that differ and each reach the other's labels are an error.
    """
    Parameters(Parameter(u.name, None, u) for term in (*old, *new) for u in term.unknowns)  # one name, one Unknown
    left, joined, alone = list(old), [], []
    for term in new:
        matches = {stored: both for stored in left if (both := _as_one(stored, term, space))}
        if not matches:
            alone.append(term)
            continue
        reached = [stored for stored, both in matches.items() if _spans(both.correlation, stored, term, space)]
        if len({int(stored.rows.min()) for stored in reached}) > 1 and _are_apart(reached):
            raise InputError(
                f"The new errors of block {term.block!r} are correlated with those of several earlier appends, which "
                "the store holds as independent of each other.\nWrite the problem again with all its observations, "
                "and append to that."
            )
        chosen = max(reached or matches, key=lambda stored: stored.rows.max())
        left.remove(chosen)
        joined.append(matches[chosen])
    for term in alone:
        for stored in (stored for stored in left if stored.block == term.block):
            if all(_spans(each.correlation, stored, term, space) for each in (stored, term)):
                raise InputError(
                    f"In block {term.block!r} the stored errors follow {_describe(stored)} and the new ones "
                    f"{_describe(term)}, so the correlation between them is undefined.\nGive the new observations the "
                    "stored model, with any stds, or a block of their own if their errors are independent."
                )
    return [*joined, *left, *alone]


def _are_apart(terms: Sequence[Term]) -> bool:
    return bool(max(term.rows.min() for term in terms) > min(term.rows.max() for term in terms))


def _describe(term: Term) -> str:
    return " times ".join([repr(term.correlation), *(f"the Unknown {name!r}" for name in term.unknown_names)])


def _as_one(old: Term, new: Term, space: Space) -> Term | None:
    """Return one term on the labels of two, if they have the same Unknowns, decays and groups."""
    a, b = old.correlation, new.correlation
    if (old.block, old.unknown_names, is_white(a), _decays(a)) != (
        new.block,
        new.unknown_names,
        is_white(b),
        _decays(b),
    ):
        return None
    if not is_white(a):
        a, b = _widened(a, b), _widened(b, a)
        before, after = _groups(a, old, new, space), _groups(b, old, new, space)
        if before is None or after is None or not combine([before, after])[1] == before.max() + 1 == after.max() + 1:
            return None
    return replace(new, correlation=b, rows=np.append(old.rows, new.rows), std=np.append(old.std, new.std))


def _spans(correlation: Correlation, old: Term, new: Term, space: Space) -> bool:
    """Return whether some group of a correlation holds labels of both terms."""
    if is_white(correlation) or (groups := _groups(correlation, old, new, space)) is None:
        return False
    return bool(np.isin(groups[len(old.rows) :], groups[: len(old.rows)]).any())


def _groups(correlation: Correlation, old: Term, new: Term, space: Space) -> Ints | None:
    """Return the group of each label of two terms, or None if some have none."""
    index = space[new.block][np.append(old.rows, new.rows) - space.slices[new.block].start]
    try:
        codes = grouping.group(correlation.group_keys(new.block, index), new.block, index).codes
    except InputError:  # a table that knows only the labels of its own term
        return None
    return codes if codes.min() >= 0 else None


def _factors(correlation: Correlation) -> Sequence[Correlation]:
    return correlation.parts if isinstance(correlation, Kronecker) else [correlation]


def _decays(correlation: Correlation) -> list[tuple[Any, ...]]:
    """Return what decides how a correlation falls with distance, however it is spelled."""
    found = []
    for part in _factors(correlation):
        if isinstance(part, Decay):
            scale: Any = part.scale
            if isinstance(scale, Unknown):
                scale = scale.name, scale.recipe
            elif not isinstance(scale, Real):
                scale = pd.Timedelta(scale)
            metric = ARC_METRICS[0] if part.metric in ARC_METRICS else part.metric or "euclidean"
            found.append((sorted(names_in(part.levels)), part.nu, metric, scale))
    return sorted(found, key=lambda decay: decay[:3])


def _widened(correlation: Correlation, other: Correlation) -> Correlation:
    """Return a correlation whose tables and intervals also have the entries that only another's have."""
    if isinstance(correlation, Kronecker):
        return Kronecker(*(_widened(part, other) for part in correlation.parts))
    if not isinstance(correlation, Constant | Decay) or correlation.within is None:
        return correlation
    theirs = [key for part in _factors(other) for key in grouping.as_keys(getattr(part, "within", None))]
    return replace(correlation, within=[_widened_key(key, theirs) for key in grouping.as_keys(correlation.within)])


def _widened_key(key: grouping.Key, others: Sequence[grouping.Key]) -> grouping.Key:
    if isinstance(key, pd.IntervalIndex):
        for other in others:
            if isinstance(other, pd.IntervalIndex) and (other.name, other.closed) == (key.name, key.closed):
                return key.append(other[[not key.overlaps(interval).any() for interval in other]])
    if isinstance(key, pd.Series):
        tables = [o for o in others if isinstance(o, pd.Series) and set(o.index.names) == set(key.index.names)]
        if tables:
            table = next((table for table in tables if table.name == key.name), tables[0])
            both = pd.concat([key, table.reorder_levels(key.index.names) if key.index.nlevels > 1 else table])
            return both[~both.index.duplicated()].rename(key.name)
    return key

"""Tests on the variables of footprints and observations, and the count of what fails them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.errors import InputError, within
from fipsdask.linalg.arrays import Floats
from fipsdask.readers.footprint_files.catalog import File
from fipsdask.readers.footprint_files.weather import read_weather
from fipsdask.readers.observation_files.records import Records
from fipsdask.study.observations.sites import are_among, own_of
from fipsdask.study.settings.choosing import Filter

type LeftOut = Counter[tuple[str, str]]  # by what it is, and the reason

MEASURED = ("value", "std")  # which every format has, in the run's units
PLACED = {"height": "m", "lat": "degrees", "lon": "degrees"}


def without(rows: pd.DataFrame, is_lost: pd.Series, reason: str, left_out: LeftOut, its: str = "") -> pd.DataFrame:
    """Drop and count some receptors' rows. `its` words the reason for their observations, if that differs."""
    if not is_lost.any():
        return rows
    lost, kept = rows[is_lost], rows[~is_lost]
    left_out["observations", its or reason] += int(lost["count"].sum())
    left_out["footprints", reason] += len(np.setdiff1d(lost["receptor"], kept["receptor"]))
    return kept


def of_observations(
    filters: Mapping[str, Filter], frame: pd.DataFrame, records: Records, unit: str, left_out: Counter[str]
) -> pd.DataFrame:
    """Return those of one file's observations that pass. `frame` has some of the `records`' rows, in `unit`."""
    for name, test in filters.items():
        if not len(tested := _tested(test, frame)):
            continue
        with within(f"filters.{name}"):
            path = tested["origin"].iloc[0].path
            if (column := test.variable.casefold()) in (*MEASURED, *PLACED):
                stated: str | None = PLACED.get(column, unit)
                values = tested[column]
            else:
                every, stated = records.extras.get(test.variable, path)
                values = every[tested.index]
            reasons = _reasons(name, test, tested, np.asarray(values, np.float64), stated, str(path))
        left_out.update(reasons.value_counts().to_dict())
        frame = frame.drop(reasons.index)
    return frame


def of_footprints(
    filters: Mapping[str, Filter], rows: pd.DataFrame, files: Sequence[File], left_out: LeftOut
) -> pd.DataFrame:
    """Return the rows that pass. Each file is opened once, and its footprints' values are not read."""
    wanted: dict[int, list[str]] = {}
    for test in filters.values():
        for number in _tested(test, rows)["file"].unique().tolist():
            wanted.setdefault(number, []).append(test.variable)
    with within("filters"):
        weather = {k: read_weather(files[k].path, names, files[k].count) for k, names in wanted.items()}
    for name, test in filters.items():
        found = []
        for number, own in _tested(test, rows).groupby("file"):
            values, stated = weather[number][test.variable]
            with within(f"filters.{name}"):
                found.append(_reasons(name, test, own, values[own["position"]], stated, str(files[number].path)))
        rows = _without_each(rows, pd.concat(found), left_out) if found else rows
    return rows


def of_local_influence(name: str, test: Filter, rows: pd.DataFrame, column: str, left_out: LeftOut) -> pd.DataFrame:
    """Return the rows that pass, given the `column` that holds the local share of their footprints."""
    tested = _tested(test, rows)
    with within(f"filters.{name}"):
        for key in ("above", "below"):
            given = getattr(test, key)
            for own in given.values() if isinstance(given, dict) else [given]:
                if own is not None and not 0 <= _threshold(own, "1", key, "the footprints", test) <= 1:
                    raise InputError(f'{key!r} must be a share of the footprint, like "10%" or 0.1, not {own!r}.')
        reasons = _reasons(name, test, tested, tested[column].to_numpy(), "1", "the footprints")
    return _without_each(rows, reasons, left_out)


def _tested(test: Filter, rows: pd.DataFrame) -> pd.DataFrame:
    return rows if test.sites is None else rows[are_among(rows["site"], test.sites)]


def _without_each(rows: pd.DataFrame, reasons: pd.Series, left_out: LeftOut) -> pd.DataFrame:
    for reason, own in reasons.groupby(reasons):
        rows = without(rows, pd.Series(rows.index.isin(own.index), rows.index), str(reason), left_out)
    return rows


def _reasons(name: str, test: Filter, rows: pd.DataFrame, values: Floats, stated: str | None, where: str) -> pd.Series:
    """Return why each row fails that does, given its variable's value in the `stated` units."""
    passes, is_missing = np.ones(len(rows), bool), ~np.isfinite(values)
    if not is_missing.all():  # as in an empty footprint, which has no units either
        values, unit = _as_tested(test, rows, values, test.units or stated, where)
        threshold = partial(_threshold, unit=unit, where=where, test=test)
        for site, own in rows.groupby("site").indices.items():
            passes[own] = _passes(test, values[own], str(site), threshold)
    reasons = np.where(is_missing, f"no value for the filter {name!r}", f"fails the filter {name!r}")
    fails = np.where(is_missing, test.missing == "drop", ~passes)
    return pd.Series(reasons[fails], rows.index[fails], object)


def _as_tested(
    test: Filter, rows: pd.DataFrame, values: Floats, unit: str | None, where: str
) -> tuple[Floats, str | None]:
    if test.from_inlet:
        if rows["height"].isna().any():
            raise InputError(f"'from_inlet' needs the inlet's height, which {where} does not state. Add height = ...")
        return _converted(values, unit, "m", test, where) - rows["height"].to_numpy(), "m"
    if test.directions is not None and unit:
        return _converted(values, unit, "degrees", test, where), "degrees"
    return values, unit


def _passes(test: Filter, values: Floats, site: str, threshold: partial[float]) -> np.ndarray:
    if test.directions is not None:
        start, end = own_of(test.directions, site, "directions")
        with np.errstate(invalid="ignore"):
            return np.asarray((values - start) % 360 <= ((end - start) % 360 or 360))
    low = -np.inf if test.above is None else threshold(own_of(test.above, site, "above"), key="above")
    high = np.inf if test.below is None else threshold(own_of(test.below, site, "below"), key="below")
    if low >= high:
        raise InputError(f"No value at {site!r} can be both above {low:g} and below {high:g}. Swap the two.")
    return np.asarray((values > low) & (values < high))


def _converted(values: Floats, unit: str | None, wanted: str, test: Filter, where: str) -> Floats:
    if (found := units.converted(values, unit or "", wanted)) is None:
        raise _unlike(test, unit, wanted, where)
    return found


def _threshold(given: str | float, unit: str | None, key: str, where: str, test: Filter) -> float:
    """Return a threshold in the variable's units. It may be a bare number only where no other unit could be meant."""
    number, own = units.parted(str(given), key)
    if not own:
        if unit and units.has_multiples(unit):
            raise InputError(f'{test.variable!r} is in {unit!r} in {where}. Write {key} = "{number:g} {unit}".')
        return number
    if (found := units.converted(np.array([number]), own, unit or "")) is None:
        raise _unlike(test, unit, own, where)
    return float(f"{found[0]:.12g}")  # so that 0.2 km is 200 m exactly


def _unlike(test: Filter, unit: str | None, wanted: str, where: str) -> InputError:
    said = f"is in {unit!r}, which cannot be converted to {wanted!r}" if unit else "states no units"
    return InputError(f'In {where}, {test.variable!r} {said}. Give its units in the filter, like units = "{wanted}".')

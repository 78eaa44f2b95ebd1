"""The observations of a run file, in one unit, each once, and on one calibration scale."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask import gases, units
from fipsdask.errors import InputError
from fipsdask.readers.observation_files.conventions import scale_key
from fipsdask.readers.observation_files.formats import read
from fipsdask.readers.observation_files.records import Layout, Records, check_matched
from fipsdask.readers.observation_files.retrievals import Retrieval
from fipsdask.readers.paths import expand, precisions_of
from fipsdask.study.observations.filters import of_observations
from fipsdask.study.observations.hours import at_wanted_hours
from fipsdask.study.settings.choosing import Filter
from fipsdask.study.settings.measurements import Observations, Series

AMBIENT = {"co2": 4e-4, "ch4": 1.9e-6, "n2o": 3.3e-7}  # roughly, in mol/mol
SAME_HEIGHT = 0.5  # metres


@dataclass(frozen=True, eq=False)
class SourceFile:
    """The file that some rows come from."""

    path: Path
    source: Series
    factor: float  # from its units to the run's
    retrieval: Retrieval | None


def read_series(
    sources: Sequence[Series],
    unit: str,
    gas: units.Gas,
    scales: dict[Path, str] | None = None,
    filters: Mapping[str, Filter] | None = None,
) -> tuple[pd.DataFrame, Counter[str], set[str]]:
    """Return the readers' rows with a `key` for the site, a `middle` time and an `origin`, and a count of others.

    `scales` holds the calibration scales of the files that were read before, and gains those of these. Last come
    the sites of the files, with those whose rows were all left out.
    """
    frames, paths, scales, left_out = [], list[Path](), {} if scales is None else scales, Counter[str]()
    filters, sites = filters or {}, set[str]()
    for source in sources:
        found = _read(source, gas, [test.variable for test in filters.values()])
        scales |= {path: own for path, records in found.items() if (own := source.scale or records.scale)}
        stated = units.in_force(source.units, {path: records.units for path, records in found.items()})
        for (path, records), own in zip(found.items(), stated, strict=True):
            gas.check(records.species, path)
            factor = units.factor(own, unit, str(path))
            _check_relabelled(path, records, str(own), gas)
            frame = records.frame.assign(
                file=len(paths), is_unnamed=(records.frame["site"] == path.stem) & (not source.site)
            )
            frame[["value", "std"]] *= factor
            frame["origin"] = np.full(len(frame), SourceFile(path, source, factor, records.retrieval))
            frame["sounding"] = records.retrieval.positions if records.retrieval else -1
            frame["middle"] = frame["time"] + frame["duration"] / 2
            left_out.update(records.left_out)
            sites.update(frame["site"].unique())
            if isinstance(source, Observations):
                frame = of_observations(filters, _wanted(frame, source, left_out), records, unit, left_out)
            frames.append(frame)
            paths.append(path)
    _check_scales(scales)
    frame = pd.concat(frames, ignore_index=True)
    frame["key"] = frame["site"].str.casefold()
    frame["site"] = frame.groupby("key")["site"].transform("first")  # one spelling, or a site would get two offsets
    return _once(frame, paths, left_out), left_out, sites


def _read(source: Series, gas: units.Gas, extras: Sequence[str]) -> dict[Path, Records]:
    keys = {field.name: getattr(source, field.name) for field in fields(Layout) if field.name in Series.model_fields}
    layout, paths = Layout(**keys, species=gas.name, extras=extras), expand(source.files)
    precisions = set(map(precisions_of, paths))  # which a pattern like *.C finds too
    found = {path: read(path, layout) for path in paths if path not in precisions}
    check_matched(found)
    return found


def _check_relabelled(path: Path, records: Records, given: str, gas: units.Gas) -> None:
    """Refuse a `units` key that replaces the units of a file whose values show that it has them right."""
    ambient, stated = AMBIENT.get(gases.key(gas.name)), records.units
    if not ambient or not stated or units.ratio(stated, given) in (None, 1):
        return
    typical = records.frame["value"].median()
    if 0.5 < typical * units.factor(stated, units.MOLE_FRACTION, "") / ambient < 2:
        raise InputError(
            f"{path} has values around {typical:.4g}, which is usual for {gas.name} in the {stated!r} that it states. "
            f"Remove units = {given!r}, which would relabel them. They are converted without it."
        )


def _check_scales(scales: Mapping[Path, str]) -> None:
    """Refuse a mixture of calibration scales, whose offset would be taken for a gradient between sites."""
    distinct = {scale_key(scale): (path, scale) for path, own in scales.items() for scale in own.split("; ")}
    if len(distinct) > 1:
        (path, scale), (other_path, other), *_ = distinct.values()
        raise InputError(
            f"{path} is on the calibration scale {scale!r}, and {other_path} on {other!r}. Convert one "
            f'of them, or if they agree well enough, give the section of each the key scale = "{scale}".'
        )


def _wanted(frame: pd.DataFrame, source: Observations, left_out: Counter[str]) -> pd.DataFrame:
    frame = frame.assign(**{axis: at for axis in ("lat", "lon") if (at := getattr(source, axis)) is not None})
    frame["is_column"] = (frame["sounding"] >= 0) | source.prior_terms_removed
    if source.height is not None:
        is_other = (frame["height"] - source.height).abs() > SAME_HEIGHT
        left_out["from another inlet"] += int(is_other.sum())
        frame = frame[~is_other].assign(height=source.height)
    return at_wanted_hours(frame, source, left_out)


def _once(frame: pd.DataFrame, paths: Sequence[Path], left_out: Counter[str]) -> pd.DataFrame:
    """Drop repeats. Within a file, different values at one time are pairs of samples. Between files they conflict."""
    where = ["key", "time", "height", "lat", "lon"]
    if not (is_shared := frame.duplicated(where, keep=False)).any():
        return frame
    shared = frame[is_shared].assign(value=frame["value"].astype(np.float32))  # as some formats hold them
    if "is_held" in shared:
        is_both = shared.duplicated([*where, "value"]) & ~shared.duplicated([*where, "value", "is_held"])
        _check_apart(shared[is_both], paths, frame["file"].value_counts())
        where.append("is_held")  # another instrument can be held out beside one that is fitted
    is_repeat = shared.duplicated([*where, "value"])
    left_out["repeated"] += int(is_repeat.sum())
    files = shared[~is_repeat].groupby(where, dropna=False)["file"]
    first, last = files.transform("min"), files.transform("max")
    if (first != last).any():
        k = (first != last).idxmax()
        raise InputError(
            f"{paths[first[k]]} and {paths[last[k]]} give different values for {frame['site'][k]!r} at "
            f"{frame['time'][k]}. Keep one of them, or tell them apart by 'site' or 'height'."
        )
    return frame.drop(is_repeat.index[is_repeat]).reset_index(drop=True)


def _check_apart(both: pd.DataFrame, paths: Sequence[Path], sizes: pd.Series) -> None:
    """Refuse a file that is both fitted and held out. Two instruments can give a few equal values by chance."""
    counts = both["file"].value_counts()
    if len(twice := counts.index[counts > sizes[counts.index] / 2]):
        raise InputError(
            f"The observations in {paths[twice[0]]} are both fitted and held out. Narrow the 'files' of one section, "
            'or hold out a site with [validation] and sites = ["NAME"].'
        )

"""The time steps of gridded files: when each starts and ends, and where it lies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.durations import DAY, MONTH_SECONDS, STAMPS
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.readers import netcdf

MONTH = np.timedelta64(int(MONTH_SECONDS), "s")
LONGEST_STEP = 1.5  # times the usual one; a longer one is a gap


@dataclass(frozen=True)
class Timeline:
    """The steps of some files, in order. A single step holds at all times, unless it is given a period by `during`."""

    paths: Sequence[Path]
    files: Ints  # each step's
    positions: Ints  # in its file
    starts: np.ndarray
    ends: np.ndarray

    EARLIEST, LATEST = np.datetime64("1000-01-01", "s"), np.datetime64("3000-01-01", "s")

    @classmethod
    def of(cls, paths: Sequence[Path], bounds: Sequence[np.ndarray | None], stamp: str | None = None) -> Timeline:
        """Join each file's times, or its rows of a start and an end. `stamp` is where in a step a time lies."""
        counts = [1 if own is None else len(own) for own in bounds]
        files, positions = np.repeat(np.arange(len(paths)), counts), np.concatenate([np.arange(c) for c in counts])
        if len(files) == 1:
            return cls(paths, files, positions, np.array([cls.EARLIEST]), np.array([cls.LATEST]))
        timed = [own for own in bounds if own is not None]
        if len(timed) < len(paths) or not len(files):
            raise InputError(f"{paths[0]} and the other files need a time for each step. Give one file, or add times.")
        is_bounded = all(own.ndim == 2 for own in timed)
        share = 0.0 if is_bounded else STAMPS[stamp or "start"]  # beside bare times, bounds are stamped as those are
        stamps = [own if own.ndim == 1 else own[:, 0] + share * np.diff(own)[:, 0] for own in timed]
        starts = np.concatenate(stamps)
        order = np.argsort(starts, kind="stable")
        files, positions, starts = files[order], positions[order], starts[order]
        if len(same := np.flatnonzero(starts[1:] == starts[:-1])):
            k = same[0]
            raise InputError(f"Both {paths[files[k]]} and {paths[files[k + 1]]} have a step at {starts[k]}. Keep one.")
        if is_bounded:
            stated_ends = [own[:, 1] for own in timed]
            ends = np.concatenate(stated_ends)[order]
            if len(empty := np.flatnonzero(ends <= starts)):
                k = empty[0]
                raise InputError(f"A step of {paths[files[k]]} runs from {starts[k]} to {ends[k]}. Correct its bounds.")
        else:
            starts = _starts(starts, stamp, paths[0])
            ends = _ends(starts)
        if len(late := np.flatnonzero(ends[:-1] > starts[1:])):
            k = late[0]
            raise InputError(f"Steps of {paths[files[k]]} and {paths[files[k + 1]]} overlap at {starts[k + 1]}.")
        return cls(paths, files, positions, starts, ends)

    @property
    def is_timeless(self) -> bool:
        """Whether one map holds at all times."""
        return len(self.starts) == 1 and bool(self.starts[0] == self.EARLIEST)

    def during(self, start: np.datetime64, end: np.datetime64) -> Timeline:
        """Return a single step that holds only for a period."""
        return replace(self, starts=np.array([start]), ends=np.array([end]))

    def held(self) -> Timeline:
        """Return these steps, each lasting until the next, and the first and the last without end."""
        starts = np.append(self.EARLIEST, self.starts[1:])
        return replace(self, starts=starts, ends=np.append(starts[1:], self.LATEST))

    def repeated(self, start: np.datetime64, end: np.datetime64) -> Timeline:
        """Return these steps, with their first year repeated back to `start` and their last on to `end`."""
        starts, ends, year = pd.DatetimeIndex(self.starts), pd.DatetimeIndex(self.ends), pd.DateOffset(years=1)
        if starts[0] + year > ends[-1]:
            raise InputError(f"{self.paths[0]} and the files beside it span less than a year, so they cannot repeat.")
        is_usual, parts = (starts.month != 2) | (starts.day != 29), []
        before, after = pd.Timestamp(start).year - starts[0].year - 1, pd.Timestamp(end).year - ends[-1].year + 1
        for shift in range(min(before, 0), max(after, 0) + 1):
            is_used = is_usual & (starts < starts[0] + year if shift < 0 else starts >= ends[-1] - year)
            used = np.flatnonzero(is_used | (shift == 0))
            parts.append((used, starts[used] + shift * year, ends[used] + shift * year))
        used, begin, stop = (np.concatenate(each) for each in zip(*parts, strict=True))
        # A 29 February that the files lack falls to the step before it.
        meets_next = self.ends[:-1] == self.starts[1:]
        meets_next = np.append(meets_next, True)
        is_joined = meets_next[used[:-1]]
        next_begin, own_stop = begin[1:], stop[:-1]
        stop[:-1] = np.where(is_joined, next_begin, own_stop)
        return Timeline(self.paths, self.files[used], self.positions[used], begin.astype("M8[s]"), stop.astype("M8[s]"))

    def at(self, times: np.ndarray) -> Ints:
        """Return the step that holds each time, or -1."""
        steps = np.searchsorted(self.starts, times, "right") - 1
        ends = self.ends[steps]
        is_held = (steps >= 0) & (times < ends)
        return np.where(is_held, steps, -1)

    def within(self, start: np.datetime64, end: np.datetime64) -> tuple[Ints, Floats]:
        """Return the steps that overlap a period, and the seconds that each shares with it."""
        steps = np.arange(np.searchsorted(self.ends, start, "right"), np.searchsorted(self.starts, end))
        starts, ends = self.starts[steps], self.ends[steps]
        shared_starts, shared_ends = np.maximum(starts, start), np.minimum(ends, end)
        shared = shared_ends - shared_starts
        return steps, shared / np.timedelta64(1, "s")


def _usual(lengths: np.ndarray) -> Any:
    return np.sort(lengths)[(len(lengths) - 1) // 2]


def _starts(times: np.ndarray, stamp: str | None, path: Path) -> np.ndarray:
    """Return the starts of steps that have no bounds. Times that look like middles are not taken for starts."""
    usual = _usual(np.diff(times))
    months, span = times.astype("M8[M]").astype("M8[s]"), round(usual / MONTH)
    if span and stamp in (None, "start") and (times - months < DAY).all() and not 365 * DAY <= usual <= 366 * DAY:
        return months  # noon on the first, say
    calendar = {"M8[M]": 28 * DAY <= usual <= 31 * DAY, "M8[Y]": 365 * DAY <= usual <= 366 * DAY}
    if unit := next((unit for unit, fits in calendar.items() if fits), None):
        steps = (times - usual // 2 if stamp == "end" else times).astype(unit)
        starts = steps.astype("M8[s]")
        are_middles = (np.abs((times - starts) / usual - 0.5) < 0.1).all()
    elif span > 1 and abs(usual - span * MONTH) < 3 * DAY:
        starts = (times - (usual if stamp == "end" else usual // 2) + MONTH // 2).astype("M8[M]").astype("M8[s]")
        are_middles = (np.abs((times - months) / MONTH - 0.5) < 0.1).all()
    else:
        starts = times - (usual if stamp == "end" else usual // 2)
        are_middles = usual <= DAY and ((starts - starts.astype("M8[D]")) % usual == np.timedelta64(0, "s")).all()
    if stamp is None and (are_middles or (unit and (times - starts >= usual - 4 * DAY).all())):
        raise InputError(
            f"The times of {path}, such as {times[0]}, have no bounds and do not look like the starts of steps. "
            'Say what they are, with stamp = "start", "middle" or "end".'
        )
    return times if stamp in (None, "start") else starts


def _ends(starts: np.ndarray) -> np.ndarray:
    months = starts.astype("M8[M]")
    ticks = months if (months == starts).all() else starts  # so that months and years keep their own lengths
    lengths = np.diff(ticks)
    usual = _usual(lengths)
    lengths = np.where(lengths / usual > LONGEST_STEP, usual, lengths)
    return (ticks + np.append(lengths, usual)).astype("M8[s]")


def bounds_of(file: Any, dimensions: Sequence[str]) -> np.ndarray | None:
    """Return a variable's times: with their ends if the file has bounds, since its stamps may then be middles."""
    if (along := netcdf.time_dimension(file, dimensions)) is None:
        clock = file.variables.get("time")
        if clock is None or clock.size != 1 or not netcdf.attribute(clock, "units"):
            return None
    else:
        clock = file.variables[along]
    names = (netcdf.attribute(clock, "bounds"), f"{clock.name}_bnds", f"{clock.name}_bounds")
    bounds = next((file.variables[name] for name in names if name in file.variables), None)
    if bounds is None:
        return netcdf.times(clock)
    found = netcdf.times(bounds, bounds if netcdf.attribute(bounds, "units") else clock)
    return (found if bounds.dimensions[0] == along else found.T).reshape(-1, 2)

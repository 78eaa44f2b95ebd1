"""Time steps, numbered from a fixed origin so that a period can grow or slide without renumbering them."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise, starmap

import numpy as np

from fipsdask.durations import Months
from fipsdask.linalg.arrays import Ints

MONDAY = np.datetime64("1970-01-05", "s")
SECOND = np.timedelta64(1, "s")


@dataclass(frozen=True)
class Period:
    start: np.datetime64
    end: np.datetime64  # which is not part of it

    def holds(self, times: np.ndarray) -> np.ndarray:
        return (times >= self.start) & (times < self.end)

    def shared(self, other: Period) -> Period:
        return Period(max(self.start, other.start), min(self.end, other.end))

    @property
    def seconds(self) -> float:
        return max(float((self.end - self.start) / SECOND), 0.0)

    def __str__(self) -> str:
        return " to ".join(str(time).replace("T", " ").removesuffix(" 00:00:00") for time in (self.start, self.end))


@dataclass(frozen=True)
class Steps:
    """Steps of `length` seconds or months. With no length there is one, which holds at all times."""

    length: int | None
    is_monthly: bool
    origin: int  # the start of step 0, in seconds or months since 1970

    @classmethod
    def of(cls, step: timedelta | Months | None, start: datetime | None = None) -> Steps:
        """Months follow the calendar. Fixed steps begin at `start`, or else count from a Monday midnight."""
        if step is None:
            return cls(None, False, 0)
        if isinstance(step, Months):
            return cls(step.count, True, 0)
        length = int(step.total_seconds())
        return cls(
            length, False, int((MONDAY if start is None else np.datetime64(start, "s")).astype(np.int64)) % length
        )

    @property
    def _ticks(self) -> str:
        return "M8[M]" if self.is_monthly else "M8[s]"

    def at(self, times: np.ndarray) -> Ints:
        if self.length is None:
            return np.zeros(len(times), np.int64)
        return (times.astype(self._ticks).astype(np.int64) - self.origin) // self.length

    def starts(self, numbers: Ints, whole: Period) -> np.ndarray:
        """Return the start of some steps. A single step starts with the `whole` period."""
        if self.length is None:
            return np.full(len(numbers), whole.start)
        return (numbers * self.length + self.origin).astype(self._ticks).astype("M8[s]")

    def period(self, number: int, whole: Period) -> Period:
        return whole if self.length is None else Period(*self.starts(np.array([number, number + 1]), whole))

    def over(self, period: Period) -> range:
        first, last = self.at(np.array([period.start, period.end - SECOND])).tolist()
        return range(first, last + 1)

    def edges(self, period: Period) -> np.ndarray:
        """Return a period's start, the starts of steps within it, and its end."""
        numbers = self.over(period)
        inner = self.starts(np.arange(numbers.start + 1, numbers.stop), period)
        return np.concatenate([[period.start], inner, [period.end]]).astype("M8[s]")

    def cut(self, period: Period) -> dict[int, Period]:
        """Return the part of a period within each step."""
        return dict(zip(self.over(period), periods_between(self.edges(period)), strict=False))


def periods_between(edges: np.ndarray) -> list[Period]:
    return list(starmap(Period, pairwise(edges)))

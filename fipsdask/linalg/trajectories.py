"""One step of the No-U-Turn sampler (Hoffman and Gelman 2014), with the multinomial choice of Betancourt (2017).

Where the density is nearly standard normal, that part of the motion is a rotation, which is made exactly, and only the
rest is integrated (Shahbaba et al. 2014). The step then need not shrink as the count of coordinates grows.

A trajectory does not call the density. It yields each position and is sent the answer, so that one call can serve
several chains.
"""

from collections.abc import Callable, Generator, Sequence
from math import cos, exp, inf, log1p, sin
from typing import NamedTuple

import numpy as np

from fipsdask.linalg.arrays import Floats

DEEPEST_TREE = 9  # doublings of a trajectory
DIVERGENT = 1000.0  # a rise in the total energy, which an exact trajectory conserves

type Asking[T] = Generator[Floats, tuple[Floats, float], T]
"""Yields positions, is sent the gradient and the value of a negative log density at each, and returns a result."""


def answer[T](askers: Sequence[Asking[T]], energy: Callable[[Floats], tuple[Floats, Floats]]) -> list[T]:
    """Return the results. `energy` takes a row from each asker that has not finished, and gives rows in return."""
    results, asked = dict[int, T](), {k: next(asker) for k, asker in enumerate(askers)}
    while asked:
        gradients, values = energy(np.array(list(asked.values())))
        for k, gradient, value in zip(list(asked), gradients, values.tolist(), strict=True):
            try:
                asked[k] = askers[k].send((gradient, value))
            except StopIteration as end:
                results[k] = end.value
                del asked[k]
    return [results[k] for k in range(len(askers))]


class Point(NamedTuple):
    position: Floats
    gradient: Floats
    energy: float


class _Span(NamedTuple):
    """Successive points of a trajectory, of which only one that was chosen and the far end are kept."""

    chosen: Point
    log_weight: float
    end: Point
    first: Floats  # the momentum at the near end
    last: Floats
    total: Floats  # of all the momenta


class Trajectory:
    """It doubles, forwards or backwards at random, until it turns on itself."""

    def __init__(self, step: float, rotates: bool, rng: np.random.Generator) -> None:
        self._step, self._rotates, self._rng = step, rotates, rng
        self._level, self._accepted, self._count = 0.0, 0.0, 0
        self.has_diverged = False

    @property
    def acceptance(self) -> float:
        """How likely Metropolis's rule is to accept a point, on average. The step is tuned by it."""
        return self._accepted / self._count

    def choose(self, start: Point, doublings: int = DEEPEST_TREE) -> Asking[Point]:
        """Return the chain's next point. With one doubling, that is a single step, which is taken or refused."""
        momentum, step = self._rng.standard_normal(len(start.position)), self._step
        self._level = start.energy + 0.5 * float(momentum @ momentum)
        whole, other_end = _Span(start, 0.0, start, momentum, momentum, momentum), start
        for depth in range(doublings):
            if self._rng.random() < 0.5:
                turned = _Span(whole.chosen, whole.log_weight, other_end, whole.last, whole.first, whole.total)
                whole, other_end, step = turned, whole.end, -step
            if (new := (yield from self._grow(whole.end, whole.last, step, depth))) is None:
                break
            # Favouring the new half keeps the distribution, and moves the chain further.
            whole, has_turned = self._join(whole, new, favours_new=True)
            if has_turned:
                break
        return whole.chosen

    def _grow(self, point: Point, momentum: Floats, step: float, depth: int) -> Asking[_Span | None]:
        """Return the next 2^depth points, or None if they diverge or turn."""
        if depth == 0:
            return (yield from self._leapfrog(point, momentum, step))
        if (near := (yield from self._grow(point, momentum, step, depth - 1))) is None:
            return None
        if (far := (yield from self._grow(near.end, near.last, step, depth - 1))) is None:
            return None
        both, has_turned = self._join(near, far)
        return None if has_turned else both

    def _leapfrog(self, point: Point, momentum: Floats, step: float) -> Asking[_Span | None]:
        if self._rotates:
            momentum = momentum - step / 2 * (point.gradient - point.position)
            position = cos(step) * point.position + sin(step) * momentum
            momentum = cos(step) * momentum - sin(step) * point.position + step / 2 * position
        else:
            momentum = momentum - step / 2 * point.gradient
            position = point.position + step * momentum
        point = Point(position, *(yield position))
        momentum -= step / 2 * point.gradient
        rise = float(point.energy + 0.5 * momentum.dot(momentum) - self._level)
        self._count += 1
        if not -inf < rise < DIVERGENT:
            self.has_diverged = True
            return None
        self._accepted += exp(min(-rise, 0.0))
        return _Span(point, -rise, point, momentum, momentum, momentum)

    def _join(self, near: _Span, far: _Span, favours_new: bool = False) -> tuple[_Span, bool]:
        """Also return whether the whole has turned, or either part along with the next point of the other."""
        log_weight = max(near.log_weight, far.log_weight) + log1p(exp(-abs(near.log_weight - far.log_weight)))
        log_chance = far.log_weight - (near.log_weight if favours_new else log_weight)
        chosen = far.chosen if self._rng.random() < exp(min(log_chance, 0.0)) else near.chosen
        total = near.total + far.total
        has_turned = _turns(total, near.first, far.last)
        if not has_turned and far.first is not far.last:
            has_turned = _turns(near.total + far.first, near.first, far.first)
            has_turned = has_turned or _turns(far.total + near.last, near.last, far.last)
        return _Span(chosen, log_weight, far.end, near.first, far.last, total), has_turned


def _turns(total: Floats, first: Floats, last: Floats) -> bool:
    return bool(total.dot(first) <= 0 or total.dot(last) <= 0)

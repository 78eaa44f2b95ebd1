"""Small jobs side by side."""

from contextvars import ContextVar
from threading import Barrier, Event

import pytest

from fipsdask.runtime import progress
from fipsdask.runtime.lanes import in_lanes


def test_lanes_run_at_once_and_each_takes_its_neighbours_in_order_in_the_callers_context():
    together, taken, given = Barrier(3, timeout=30), {0: [], 1: [], 2: []}, ContextVar("given")

    def take(item, lane):
        together.wait()
        taken[lane].append(given.get() + item)

    with given.set(10):
        in_lanes(take, range(6), 3)
    assert taken == {0: [10, 11], 1: [12, 13], 2: [14, 15]}


def test_an_error_stops_the_other_lanes_at_their_next_task_and_is_the_one_raised():
    begun, never, taken = Event(), Event(), []

    def take(item, lane):
        taken.append(item)
        if lane == 1:
            assert begun.wait(30)
            raise KeyError(item)
        begun.set()
        for done in range(3000):
            progress.report("long", done, 3000)
            never.wait(0.01)
        taken.append("to the end")

    with pytest.raises(KeyError):
        in_lanes(take, range(4), 2)
    assert set(taken) == {0, 2}

"""Small jobs side by side."""

from contextvars import ContextVar
from threading import Barrier, Event

import pytest

from fipsdask.runtime.lanes import in_lanes


def test_lanes_run_at_once_and_each_takes_its_neighbours_in_order_in_the_callers_context():
    together, taken, given = Barrier(3, timeout=30), {0: [], 1: [], 2: []}, ContextVar("given")

    def take(item, lane):
        together.wait()
        taken[lane].append(given.get() + item)

    with given.set(10):
        in_lanes(take, range(6), 3)
    assert taken == {0: [10, 11], 1: [12, 13], 2: [14, 15]}


@pytest.mark.parametrize("lanes", [1, 2])
def test_an_error_ends_its_lane_and_is_raised_after_the_work_under_way(lanes):
    begun, failed, ended = Event(), Event(), []

    def take(item, lane):
        if item == 0:
            assert lanes == 1 or begun.wait(30)
            failed.set()
            raise KeyError(item)
        begun.set()
        assert failed.wait(30)
        ended.append(item)

    with pytest.raises(KeyError):
        in_lanes(take, range(4), lanes)
    assert ended[:1] == ([] if lanes == 1 else [2])

import re

import pytest

from fipsdask.monitor.tracker import Tracker
from fipsdask.runtime import progress
from fipsdask.terminal.console import Lines


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def reading(clock):
    """A tracker 20 s into a pass, of which 400 rows of 1,000 are read."""
    tracker = Tracker("result", clock)
    tracker.expect_rows("reduce", 1000)
    for stage in ("copy", "reduce"):
        clock.now += 1
        tracker(stage, 0, 4)
        tracker.enter_span(stage)
    clock.now += 20
    for task, rows in [("a", 100), ("b", 150), ("a", 250)]:
        tracker.count_rows("reduce", task, rows)
    return tracker


def test_convergence_is_shown_until_it_is_reached(reading):
    with progress.watching(reading):
        progress.report_convergence("R-hat 1.032")
        assert reading.figures().facts["convergence"] == "R-hat 1.032"
        progress.report_convergence("")
        assert "convergence" not in reading.figures().facts


def test_what_a_worker_says_of_convergence_lapses_with_its_stage(reading):
    reading.note_convergence("reduce", "error 1e-3")
    assert reading.figures().convergence == "error 1e-3"
    reading("factor", 0, 1)
    reading.note_convergence("reduce", "error 1e-4")
    assert not reading.figures().convergence


def test_the_whole_run_follows_its_plan_and_never_goes_back(clock):
    tracker, planned = Tracker("result", clock), {"start": 10, "solve": 60, "results": 30}
    tracker.enter_phase("start", planned)
    clock.now += 4
    tracker.enter_phase("solve", planned)
    tracker("factor", 0, 10)
    clock.now += 30
    tracker.enter_phase("start", planned)
    assert tracker.figures().facts["whole run"] == "40% (solve, about 60 s left)"
    tracker("factor", 1, 10)  # so nine times 30 s are to come
    assert tracker.figures().facts["whole run"] == "40% (solve, about 5 min left)"
    tracker("invert", 0, 1)
    clock.now += 500
    assert tracker.figures().facts["whole run"] == "67% (solve, which takes longer than planned)"
    assert tracker.figures(state="failed").facts["whole run"] == "67%"
    assert tracker.figures(state="finished", report="report.html").share_done == 1


def test_rows_give_the_pace_before_any_task_has_ended(reading):
    figures = reading.figures()
    assert (figures.observations_done, figures.observations, figures.throughput) == (400, 1000, 20)
    assert figures.seconds_left == pytest.approx(30)
    assert figures.stages == {"start": 1, "copy": 1, "reduce": 20}


def test_rows_of_other_spans_and_of_a_lost_attempt_do_not_count(reading):
    reading.count_rows("another run's", "c", 500)
    reading.count_rows("reduce", "a", 10)
    assert reading.figures().observations_done == 160


def test_a_stage_without_rows_is_paced_by_tasks_and_shows_the_last_pass(reading, clock):
    reading("reduce", 4, 4)
    reading("factor", 0, 10)
    clock.now += 6
    reading("factor", 2, 10)
    figures = reading.figures()
    assert (figures.seconds_left, figures.throughput, figures.observations_read) == (pytest.approx(24), 50, 1000)
    assert figures.facts["observations"] == "1,000 of 1,000 in 'reduce'"


def test_the_log_skips_instant_stages_but_is_never_silent_for_long(reading, clock, capsys):
    lines = Lines(clock)
    figures = reading.figures()
    for _ in range(48):
        lines("iterate", 0, 2)
        clock.now += 0.25
        lines("iterate", 2, 2)
        lines.update(figures)
    lines("factor", 0, 1)
    clock.now += 3
    lines("factor", 1, 1)
    stamp = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d\d:\d\d "
    assert re.split(stamp, capsys.readouterr().out) == [
        "",
        "reduce (0 of 4 tasks); observations 400 of 1,000; throughput 20 observations/s; "
        "time left 30 s in this stage\n",
        "factor: done in 3.0 s\n",
    ]

"""The figures as Prometheus gauges, labelled by the run's output."""

from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fipsdask.monitor.figures import Figures, RunState

# By name: the figure, and what it means.
GAUGES = {
    "start_time_seconds": ("started", "When the run began, in seconds since 1970"),
    "elapsed_seconds": ("elapsed", "The time since the run began"),
    "done_ratio": ("share_done", "The share of the whole run that is done, by its plan"),
    "remaining_seconds": ("run_seconds_left", "The time left in the whole run"),
    "stage_tasks_done": ("tasks_done", "The finished tasks of the current stage"),
    "stage_tasks": ("tasks", "All tasks of the current stage"),
    "stage_remaining_seconds": ("seconds_left", "The time left in the current stage, at its pace so far"),
    "observations_done": ("observations_done", "The observations read in the current or last pass"),
    "observations": ("observations", "All observations of the current or last pass"),
    "observations_per_second": ("throughput", "The mean throughput of the current or last pass"),
    "memory_bytes": ("memory", "The memory of the worker that uses the most"),
    "memory_peak_bytes": ("peak_memory", "The most memory that a worker was seen to use"),
    "memory_planned_bytes": ("planned_memory", "The plan's peak memory per worker"),
    "memory_limit_bytes": ("memory_limit", "The memory that a worker may use"),
}


class Metrics(Collector):
    def __init__(self, runs: Callable[[], Sequence[Figures]]) -> None:
        self._runs = runs

    def describe(self) -> list[GaugeMetricFamily]:
        """Claim no names, since schedulers in one process share a registry."""
        return []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if not (runs := self._runs()):
            return
        states = _family("state", "1 for the state that the run is in", "state")
        stages = _family("stage", "1 for the stage that the run is in", "stage")
        seconds = _family("stage_seconds", "The time spent in each stage", "stage")
        for run in runs:
            for state in get_args(RunState.__value__):
                states.add_metric([run.output, state], state == run.state)
            for stage, spent in run.stages.items():
                stages.add_metric([run.output, stage], stage == run.stage and run.state == "running")
                seconds.add_metric([run.output, stage], spent)
        yield from (states, stages, seconds)
        for name, (figure, meaning) in GAUGES.items():
            family = _family(name, meaning)
            for run in runs:
                if (value := getattr(run, figure)) is not None:
                    family.add_metric([run.output], value)
            yield family


def _family(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"fipsdask_{name}", meaning, labels=["output", *labels])

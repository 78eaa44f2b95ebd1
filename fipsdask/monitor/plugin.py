"""The scheduler's side: it keeps the figures that runs send, and serves them on the HTTP port that it has already."""

from dataclasses import replace
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from prometheus_client import REGISTRY

from fipsdask.monitor.figures import Figures
from fipsdask.monitor.metrics import Metrics
from fipsdask.monitor.page import PAGE, History, Viewers, add_page

TOPIC = "fipsdask-figures"
MOST_ENDED = 5  # runs that stay on show


class Inversions(SchedulerPlugin):
    """The last run on each output. Every run on a scheduler shares the first one's plugin."""

    name = "fipsdask-inversions"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:  # type: ignore[override]
        # Dask awaits a coroutine here, during which a second run could start its plugin too.
        self.runs: dict[str, History] = {}
        self._viewers = Viewers()
        self.has_page = add_page(scheduler, self.runs, self._viewers)
        self._metrics = Metrics(lambda: [run.figures for run in self.runs.values()])
        REGISTRY.register(self._metrics)

    async def close(self) -> None:
        self._viewers.dismiss()
        REGISTRY.unregister(self._metrics)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != TOPIC:
            return
        figures = Figures.of(msg)
        run = self.runs.get(figures.output)
        if run is None or run.figures.started != figures.started:
            self.runs[figures.output] = History(figures, msg["client"])
        elif run.figures.state == "running":  # a late update must not undo the end
            run.add(figures)
        ended = [run.figures for run in self.runs.values() if run.figures.state != "running"]
        for old in sorted(ended, key=lambda figures: figures.updated)[:-MOST_ENDED]:
            del self.runs[old.output]
        self._viewers.wake()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for run in self.runs.values():
            if run.client == client and run.figures.state == "running":
                run.figures = replace(run.figures, state="killed", seconds_left=None, run_seconds_left=None)
                self._viewers.wake()


def page_of(dask_scheduler: Scheduler) -> str | None:
    """Return the name of the page, if this scheduler has a dashboard to show it on."""
    plugin = dask_scheduler.plugins[Inversions.name]
    return PAGE if isinstance(plugin, Inversions) and plugin.has_page else None

"""Keep the status file and the scheduler told of a run's figures, from a thread that the run never waits for."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any, Self

from distributed import Client

from fipsdask.errors import FipsdaskError
from fipsdask.monitor import journal, performance, plugin
from fipsdask.monitor.figures import Figures
from fipsdask.monitor.performance import ask
from fipsdask.monitor.tracker import Tracker
from fipsdask.runtime import progress, tally
from fipsdask.runtime.places import Store
from fipsdask.solvers.planning.plan import Plan

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
WORKERS_PER_TICK, MOST_TICKS = 50, 20  # so that updates are rarer on a large cluster, as its heartbeats are
BUCKET_SECONDS = 5.0  # between writes of the status to a bucket, each of which is paid for
ANSWER_SECONDS = 2.0  # that the scheduler is given


@contextmanager
def _harmless(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.debug("Monitoring could not %s.", what, exc_info=True)


class Monitor:
    """Follows the stages in its `with` block, and leaves their figures in `folder`. It raises nothing of its own."""

    def __init__(self, output: str, folder: Store) -> None:
        self.listeners: list[Callable[[Figures], None]] = []  # called at each update
        self._tracker, self._folder = Tracker(output), folder
        self._client: Client | None = None
        self._due = 0.0  # when the status may next be written
        self._plan: Callable[[], Plan | None] = lambda: None
        self._ended, self._writing, self._stack = Event(), Lock(), ExitStack()
        self._is_closed, self._is_shared = False, True

    def __enter__(self) -> Self:
        self._stack.enter_context(progress.watching(self._tracker))
        self._write()
        Thread(target=self._follow, name="fipsdask-monitor", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._stack.close()
        self._ended.set()
        self._tracker.note(**_outcome(error), dashboard="")
        self._write()

    def figures(self) -> Figures:
        return self._tracker.figures(self._plan())

    def enter_phase(self, name: str, planned: Mapping[str, float]) -> None:
        """Begin a phase of the run. `planned` has the seconds of them all, in order."""
        self._tracker.enter_phase(name, planned)

    def note(self, **figures: Any) -> None:
        """Set figures that no stage reports, such as `run_file` and `report`."""
        self._tracker.note(**figures)

    @contextmanager
    def attached(self, client: Client, plan: Callable[[], Plan], is_shared: bool = True) -> Iterator[None]:
        """Count rows and memory on a client's workers, show the figures on its scheduler, and save its report.

        A scheduler that `is_shared` is not told why the run failed, since an error's text may be private.
        """
        self._plan, self._is_shared, recording = plan, is_shared, None
        with _harmless("count rows"):
            client.subscribe_topic(tally.TOPIC, lambda event: self._tracker.count_rows(*event[1]))
            client.subscribe_topic(tally.CONVERGENCE, lambda event: self._tracker.note_convergence(*event[1]))
        with _harmless("add its page to the dashboard"):
            client.register_plugin(plugin.Inversions())
            if page := client.run_on_scheduler(plugin.page_of):
                self._tracker.note(dashboard=f"{client.dashboard_link.rpartition('/')[0]}/{page}")
        with _harmless("start Dask's report"):
            recording = performance.start(client, self._folder / journal.REPORT)
        self._client, error = client, None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._client = None
            with _harmless("tell the scheduler"):
                client.unsubscribe_topic(tally.TOPIC)
                client.unsubscribe_topic(tally.CONVERGENCE)
                self._tell(client, self._tracker.figures(plan(), **_outcome(error)))
            if recording is not None and isinstance(error, Exception | None):  # a signal asks for a quick end
                with _harmless("save Dask's report"):
                    recording.save()

    def _follow(self) -> None:
        pause = TICK_SECONDS
        while not self._ended.wait(pause):
            if (client := self._client) is not None:
                with _harmless("tell the scheduler"):
                    workers = ask(client, ANSWER_SECONDS, partial(client.scheduler.identity, n_workers=-1))["workers"]
                    pause = TICK_SECONDS * min(max(len(workers) / WORKERS_PER_TICK, 1), MOST_TICKS)
                    memory = (each["metrics"].get("memory", 0) for each in workers.values())
                    self._tracker.note_memory(max(memory, default=0))
                    self._tell(client, self.figures())
            self._write()
            for listener in list(self.listeners):
                with _harmless("tell a listener"):
                    listener(self.figures())

    def _write(self) -> None:
        with self._writing, _harmless("write the status"):
            if not self._is_closed:
                figures = self.figures()
                self._is_closed = figures.state != "running"  # the folder may be another run's after this
                if self._is_closed or time.monotonic() >= self._due:
                    journal.write(self._folder, figures)
                    self._due = 0 if isinstance(self._folder, Path) else time.monotonic() + BUCKET_SECONDS

    def _tell(self, client: Client, figures: Figures) -> None:
        message = asdict(replace(figures, reason="") if self._is_shared else figures) | {"client": client.id}
        ask(client, ANSWER_SECONDS, client.log_event, plugin.TOPIC, message)


def _outcome(error: BaseException | None) -> dict[str, Any]:
    if error is None:
        return {"state": "finished"}
    if not isinstance(error, Exception):
        return {"state": "killed", "reason": "It was interrupted, or told to stop."}
    return {"state": "failed", "reason": f"{error}" if isinstance(error, FipsdaskError | OSError) else repr(error)}

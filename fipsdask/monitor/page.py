"""The Inversion page. The scheduler renders it as HTML and SVG within Dask's own frame, and sends each change."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import floor, log10
from typing import Any

import jinja2
from distributed import Scheduler
from tornado import iostream, web
lazy from distributed.dashboard.scheduler import template_variables  # Bokeh is slow to import, and may be absent

from fipsdask.monitor.figures import Figures

PAGE = "inversion"
MOST_POINTS = 400
RATE_POINTS = 6  # that a rate is taken over, since rows are counted a block at a time

TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader([jinja2.PackageLoader(__package__), jinja2.PackageLoader("distributed.http")]),
    autoescape=True,
)


@dataclass
class History:
    """A run's latest figures, and ever sparser points of its past: seconds, observations read in all, and memory."""

    figures: Figures
    client: str
    points: list[tuple[float, int, float]] = field(default_factory=list)
    _gap: float = 0.0

    def add(self, figures: Figures) -> None:
        self.figures = figures
        if not self.points or figures.elapsed - self.points[-1][0] >= self._gap:
            self.points.append((figures.elapsed, figures.observations_read, figures.memory or 0.0))
        if len(self.points) > MOST_POINTS:
            self.points, self._gap = self.points[::2], 2 * figures.elapsed / MOST_POINTS

    @property
    def charts(self) -> list[Chart]:
        figures, points = self.figures, self.points
        pairs = ((points[max(k - RATE_POINTS, 0)], points[k]) for k in range(len(points)))
        rates = [(t, max(read - before, 0) / (t - s) if t > s else 0.0) for (s, before, _), (t, read, _) in pairs]
        memory = [(t, used / 1e9) for t, _, used in points if used]
        plan = (figures.planned_memory or 0) / 1e9
        return [
            Chart("Throughput", "observations/s", rates, figures.elapsed),
            Chart("Memory", "GB, in the fullest worker", memory, figures.elapsed, plan),
        ]


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    points: Sequence[tuple[float, float]]
    seconds: float
    plan: float = 0.0

    @property
    def top(self) -> float:
        """A round number above every value."""
        most = 1.05 * max([self.plan, *(value for _, value in self.points)]) or 1.0
        decade = 10.0 ** floor(log10(most))
        return next(step * decade for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * decade >= most)

    @property
    def shares(self) -> list[tuple[float, float]]:
        """The points in percent of the chart, from its upper left corner."""
        top = self.top
        return [(round(100 * t / (self.seconds or 1), 2), round(100 - 100 * y / top, 2)) for t, y in self.points]


def render(template: str, runs: Mapping[str, History], **frame: Any) -> str:
    shown = sorted(runs.values(), key=lambda run: (run.figures.state != "running", -run.figures.started))
    return TEMPLATES.get_template(template).render(runs=shown, **frame)


class Viewers:
    """The open pages. They are sent each change at once, since a scheduler may end right after its run does."""

    def __init__(self) -> None:
        self.waiting: set[asyncio.Event] = set()
        self.are_dismissed = False

    def wake(self) -> None:
        for changed in self.waiting:
            changed.set()

    def dismiss(self) -> None:
        self.are_dismissed = True
        self.wake()


class _Page(web.RequestHandler):
    def initialize(self, runs: Mapping[str, History], frame: Mapping[str, Any]) -> None:
        self._runs, self._frame = runs, frame

    def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write(render("inversion.html", self._runs, **self._frame))


class _Changes(web.RequestHandler):
    """A stream of server-sent events, each with the runs' HTML."""

    def initialize(self, runs: Mapping[str, History], viewers: Viewers) -> None:
        self._runs, self._viewers, self._changed = runs, viewers, asyncio.Event()

    async def get(self) -> None:
        self.set_header("Content-Type", "text/event-stream")
        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Accel-Buffering", "no")  # or a proxy would hold events back
        self._viewers.waiting.add(self._changed)
        with suppress(iostream.StreamClosedError):
            while True:
                self._changed.clear()
                self.write(f"data: {json.dumps(render('runs.html', self._runs))}\n\n")
                await self.flush()
                if self._viewers.are_dismissed and not self._changed.is_set():
                    break
                await self._changed.wait()
        self._viewers.waiting.discard(self._changed)

    def on_connection_close(self) -> None:
        self._changed.set()


def add_page(scheduler: Scheduler, runs: Mapping[str, History], viewers: Viewers) -> bool:
    """Serve the page beside Dask's and link it from their navigation, if the scheduler has a dashboard."""
    server = scheduler.http_application
    dashboard: Any = next((each for each in server.applications if hasattr(each, "app_paths")), None)
    if dashboard is None:
        return False
    frame = template_variables(scheduler)  # memoized, so all of Dask's pages share its list of pages
    frame["pages"].insert(1, PAGE)
    page = f"{dashboard.prefix}/{PAGE}"
    routes = [
        (page, _Page, {"runs": runs, "frame": frame}),
        (f"{page}/changes", _Changes, {"runs": runs, "viewers": viewers}),
    ]
    server.add_handlers(".*", routes)
    return True

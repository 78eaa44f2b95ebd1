"""A run's report: which sections it has, and those on how the run went."""

import json
import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

from fipsdask.model.labels import counted
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.output import REPORT
from fipsdask.pipeline.products import sections
from fipsdask.pipeline.products.overview import Overview
from fipsdask.pipeline.products.simulation import Simulated
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import page
from fipsdask.report.page import Exhibit, Page, PageTable, Printing
from fipsdask.runtime.progress import Stopwatch, timing
from fipsdask.runtime.scratch import Scratch

PACKAGES = ("fipsdask", "numpy", "scipy", "pandas", "xarray", "dask", "zarr", "matplotlib")


def report(
    job: Job,
    posterior: Posterior,
    summary: Overview,
    simulated: Simulated,
    fluxes: Path | None,
    more: Mapping[str, Sequence[Exhibit]],
) -> dict[str, bytes]:
    """Return the page and the figures' files, by name. `more` has sections that are made elsewhere."""
    tables, asked = summary.tables, job.settings.figures
    apart = {*job.aggregates, *job.derived, *["scenarios"] * bool(more.get("Scenarios"))}
    apart |= {"validation", "validation_scores"} if job.built.held_out else set()
    with timing() as stopwatch, Scratch(job.settings.workdir) as scratch:
        parts = {
            "Totals": list(sections.of_totals(job, tables)),
            "Scenarios": [],
            "Maps": list(sections.of_maps(job, posterior, simulated, fluxes)),
            "Fit to the observations": list(sections.of_fit(job, posterior, simulated.fitted)),
            "Validation": list(sections.of_validation(job, tables)),
            **more,
            "Diagnostics": [
                _diagnostics(posterior, summary),
                *(sections.of_table(job, name, sheet) for name, sheet in tables.items() if name not in apart),
            ],
            "Scope": [Exhibit(items=job.built.notes)] if job.built.notes else [],
            "What was left out": [_left_out(summary)],
        }
        printing = Printing(asked.format, asked.inches, asked.dpi) if asked else Printing()
        images = page.drawn([part for own in parts.values() for part in own], printing, scratch)
    parts["How it was run"] = _provenance(job, stopwatch)
    folder = job.output.folder.resolve()
    (observations, elements), place = job.problem.shape, f"{folder.parent.name}/{folder.name}"
    subtitle = (
        f"{counted(elements, 'state element')} estimated from {counted(observations, 'observation')}. "
        f"Written to {place} by fipsdask {_versions()['fipsdask']} on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC."
    )
    title = summary.subject or f"Inversion report: {place}"
    html = page.html(Page(title, subtitle, summary.verdict, summary.totals, summary.facts, parts), images)
    figures = {f"figure-{part.name}.{form}": file for part, own in images.items() for form, file in own.files.items()}
    return figures | {REPORT: html.encode()}


def _diagnostics(posterior: Posterior, summary: Overview) -> Exhibit:
    rows = {**summary.figures, "Gamma, which divides the observation error covariance": f"{posterior.gamma:g}"}
    return Exhibit(table=PageTable((), list(rows.items()), 2))


def _left_out(summary: Overview) -> Exhibit:
    rows = [(what, reason, f"{count:,}") for what, reason, count in summary.left_out]
    return Exhibit(table=PageTable(("what", "reason", "count"), rows, 2)) if rows else Exhibit(text="Nothing.")


def _provenance(job: Job, stopwatch: Stopwatch) -> list[Exhibit]:
    times = {**stopwatch.seconds, "in all, up to this report": stopwatch.elapsed}
    settings = job.settings.model_dump(exclude_none=True, warnings=False)
    return [
        *([Exhibit("Run file", code=job.text)] if job.text else []),
        Exhibit(
            "Settings, with their defaults",
            code=json.dumps(settings, indent=2, default=str, ensure_ascii=False),
            is_folded=True,
        ),
        Exhibit("Plan, as projected", table=PageTable((), list(job.plan.facts.items()), 2), is_folded=True),
        Exhibit(
            "Timings",
            table=PageTable(("stage", "seconds"), [(stage, f"{s:,.2f}") for stage, s in times.items()]),
            is_folded=True,
        ),
        Exhibit("Versions", ", ".join(f"{name} {number}" for name, number in _versions().items())),
    ]


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in PACKAGES} | {"Python": platform.python_version()}

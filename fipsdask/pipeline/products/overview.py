"""What the report and the terminal open with: the verdict, the main totals, and the figures that judge the solve."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fipsdask import gases
from fipsdask.linalg.arrays import Floats
from fipsdask.model.labels import counted
from fipsdask.model.operators.operator import Operator
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.findings import Signal, row_name, verdict_on
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.posterior.posterior import Posterior
from fipsdask.posterior.resolution import kernel_diagonal
from fipsdask.report import totals
from fipsdask.report.fit import ObservationFit, background_of, is_background
from fipsdask.report.page import Headline
from fipsdask.report.rounding import interval, number, with_error
from fipsdask.report.verdict import ALARM, Verdict, expected_chi2
from fipsdask.study.steps import SECOND, Period

MOST_HEADLINES = 4
MOST_SOLVES = {"iterative": 200, "observation": 2000}  # that telling the background's DOFS apart may take
SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
ENDS = ["q0.025", "q0.975"]


@dataclass(frozen=True)
class Overview:
    subject: str  # the gas and the period, where they are known
    verdict: Verdict
    totals: Sequence[Headline]
    facts: Sequence[Headline]
    figures: Mapping[str, str]
    left_out: Sequence[tuple[str, str, int]]  # what, why and how many
    tables: Mapping[str, ResultTable]  # those of the run, as they are read: aggregates have their 95% intervals


def overview(job: Job, posterior: Posterior, tables: Mapping[str, ResultTable], fit: ObservationFit | None) -> Overview:
    sums = {name: _with_intervals(tables[name], posterior, W) for name, W in job.aggregates.items()}
    sums |= {name: _with_truth(sums[name], truth) for name, truth in job.truth.items()}
    signal = _signal(job, posterior)
    return Overview(
        _subject(job),
        verdict_on(job, posterior, sums, fit, signal),
        list(_headlines(job, sums)),
        list(_facts(job, posterior, signal)),
        _figures(posterior, signal),
        _left_out(job),
        {**tables, **sums},
    )


def _with_intervals(sheet: ResultTable, posterior: Posterior, W: Operator) -> ResultTable:
    """Add `lower` and `upper`, which stand in for the same quantiles of the draws. For a Gaussian they are exact."""
    values = totals.with_intervals(sheet.values, posterior, W)
    if posterior.problem.parameters and not posterior.is_sampled and set(ENDS) <= set(values):
        low, high = (values[end] - values["posterior_mean"] for end in ENDS)
        values = values.assign(posterior_below=-low, posterior_above=high)
    lower, upper = totals.interval(values, "posterior")
    is_gaussian = not posterior.problem.parameters and not posterior.is_sampled
    shown = [name for name in sheet.values if name not in [*ENDS, *["q0.5"] * is_gaussian]]
    shown[shown.index("reduction") : shown.index("reduction")] = ["lower", "upper"]
    return replace(sheet, values=values.assign(lower=lower, upper=upper), shown={name: name for name in shown})


def _with_truth(sheet: ResultTable, truth: Floats) -> ResultTable:
    shown = list(sheet.shown or sheet.values)
    shown.insert(shown.index("lower"), "truth")
    return replace(sheet, values=sheet.values.assign(truth=truth), shown={name: name for name in shown})


def _signal(job: Job, posterior: Posterior) -> Signal | None:
    """Return the DOFS of what the run is for, and of the rest of the state."""
    if posterior.inference.dofs is None:
        return None
    wanted, name, others = job.built.interest, "the region of interest", "the rest of the state"
    if wanted is None:
        wanted, name, others = ~background_of(posterior.space), "the fluxes", "the background"
    whole, count = Signal("the state", posterior.dofs, len(wanted), posterior.dofs_error), int(wanted.sum())
    if count == len(wanted) and job.built.emissions is not None:
        return replace(whole, name=name)
    are_fewer, kernel = 2 * count < len(wanted), posterior.inference.kernel
    fewer = np.flatnonzero(wanted == are_fewer)
    if kernel is None or not 0 < len(fewer) <= MOST_SOLVES.get(posterior.method, np.inf):
        return whole
    part = float(kernel_diagonal(posterior.inference.data, kernel, fewer).sum())
    own = part if are_fewer else whole.dofs - part
    return Signal(name, own, count, 0.0 if are_fewer else whole.error, f"{others} has {whole.dofs - own:,.1f}")


def _subject(job: Job) -> str:
    if (emissions := job.built.emissions) is None:
        return ""
    return f"{_gas(job)} emissions, {_span(emissions.recipe.period)}"


def _gas(job: Job) -> str:
    """Return a simple gas as its formula, and any other as the run file spells it."""
    name = str(job.settings.gas.name)
    formula = gases.FORMULAS.get(key := gases.key(name), "")
    return formula.translate(SUBSCRIPTS) if formula.lower() == key else name


def _span(period: Period) -> str:
    """Return whole days by the first and the last, and any other period by its two ends."""
    start, end, last = map(pd.Timestamp, (period.start, period.end, period.end - SECOND))
    if start != start.normalize() or end != end.normalize():
        day = "" if start.date() == end.date() else f"{end.day} {end:%B %Y} "
        return f"{start.day} {start:%B %Y %H:%M} to {day}{end:%H:%M} UTC"
    return " to ".join(dict.fromkeys(f"{day.day} {day:%B %Y}" for day in (start, last)))


def _headlines(job: Job, sums: Mapping[str, ResultTable]) -> Iterator[Headline]:
    """Yield the largest rows of the first table that is not by time, and those of later ones that still fit."""
    whole = {name: sheet for name, sheet in sums.items() if "time" not in sheet.labels or len(sheet.values) == 1}
    room = MOST_HEADLINES
    for name, sheet in whole.items():
        if job.built.emissions is not None and all(map(is_background, job.aggregates[name].rows.blocks)):
            continue  # the title above them speaks of emissions
        sizes = sheet.values["posterior_mean"].abs()
        if "block" in sheet.labels and not (is_other := sheet.labels["block"].map(is_background)).all():
            sizes = sizes[~is_other]
        if len(sizes) <= room or room == MOST_HEADLINES:
            yield from (_headline(job, name, sheet, row) for row in sorted(sizes.nlargest(room).index))
            room -= min(len(sizes), room)


def _headline(job: Job, name: str, sheet: ResultTable, place: int) -> Headline:
    row = sheet.values.iloc[place]
    std, prior_std = row["posterior_std"], row["prior_std"]
    notes = [f"95% interval {interval(row['lower'], row['upper'], std)}"]
    low, high = (end.item() for end in totals.interval(sheet.values.iloc[[place]], "prior"))
    around = f" ({interval(low, high, prior_std)})" if np.isfinite(high - low) else ""
    notes.append("flat prior" if prior_std == np.inf else f"prior {number(row['prior_mean'], prior_std)}{around}")
    if (regions := job.regions.get(name)) is not None:
        if (own := job.settings.totals.get(name)) and own.sectors and not own.by_sector:
            notes.append(f"only {', '.join(own.sectors)}")
        if regions.inside is not None:
            share = regions.inside[place % len(regions.names)]
            part = f"counts only the {100 * share:.2g}% of its area that the grid covers"
            notes.append("the grid covers all of its area" if share >= 0.995 else part)
    return Headline(row_name(name, sheet, place), f"{number(row['posterior_mean'], std)} {sheet.units}".strip(), notes)


def _samples(job: Job) -> int:
    """Return how many values of the files were averaged into the observations that are used."""
    return len(job.problem.obs) if job.built.rows is None else int(job.built.rows["count"].sum())


def _left_out(job: Job) -> list[tuple[str, str, int]]:
    """Where observations are averages, what was left out of the files are samples."""
    name = "observations" if _samples(job) == len(job.problem.obs) else "samples"
    return [(what.replace("observations", name), why, n) for (what, why), n in job.built.left_out.items() if n]


def _facts(job: Job, posterior: Posterior, signal: Signal | None) -> Iterator[Headline]:
    used, samples = len(job.problem.obs), _samples(job)
    lost = sum(count for (what, _), count in job.built.left_out.items() if what.startswith("observation"))
    if samples != used:
        notes = [f"averaged from {samples:,} of {counted(samples + lost, 'sample')}"]
    else:
        notes = [f"of {used + lost:,}" if lost else "none left out"]
    yield Headline("Observations used", f"{used:,}", notes)
    if signal is not None:
        notes = [f"degrees of freedom for signal, of {signal.elements:,}", *filter(None, [signal.rest])]
        yield Headline(f"DOFS of {signal.name}", f"{signal.dofs:,.1f}", notes)
    if expected := expected_chi2(posterior):
        yield Headline("Reduced chi-squared", number(posterior.reduced_chi2), [_expectation(*expected)])


def _expectation(low: float, high: float) -> str:
    digits = 2 if high - low > 0.1 else 3
    return f"{low:.{digits}f} to {high:.{digits}f} in {1 - ALARM:.0%} of cases if the errors are as stated"


def _figures(posterior: Posterior, signal: Signal | None) -> dict[str, str]:
    found = {}
    if signal is not None and signal.rest:
        found[f"DOFS of {signal.name}"] = f"{signal.dofs:,.2f} of {signal.elements:,}"
    if (dofs := posterior.inference.dofs) is not None:
        found["Degrees of freedom for signal (DOFS)"] = f"{with_error(dofs)} of {posterior.space.size:,}"
    if len(posterior.problem.obs):
        expected = expected_chi2(posterior)
        found["Reduced chi-squared"] = f"{posterior.reduced_chi2:.3f}" + (
            f" ({_expectation(*expected)})" if expected else ""
        )
    if (evidence := posterior.inference.log_evidence) is not None:
        found["Log evidence"] = with_error(evidence)
    if posterior.is_sampled:
        chains = pd.concat([posterior.diagnostics, posterior.unknowns])
        found["Largest R-hat"] = f"{chains['r_hat'].max():.3f}"
        found["Least effective size"] = f"{chains['effective_size'].min():,.0f}"
        found["Divergences"] = f"{posterior.divergences:,}"
    return found

"""The verdict on a run: what its totals show, and what to try, in the keys of its run file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from fipsdask import gases
from fipsdask.model.vector import Vector
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.sheets import ResultTable, shortened
from fipsdask.posterior.posterior import Posterior
from fipsdask.report.fit import ObservationFit, is_background
from fipsdask.report.rounding import interval, number
from fipsdask.report.verdict import ALARM, Finding, Level, Remedies, Verdict, listed, of_convergence, of_misfit

LITTLE_REDUCTION = 0.05
LARGE_MOVE = 1.0  # of the prior's mean by its bounds, in its stds
FEW_DOFS, LEAST_DOFS = 0.5, 1e-3
INFERRED = '= { prior = "lognorm", s = 1 }'


def _keys(section: str, errors: str, factor: str, prior: str, sector: str = "", **others: str) -> Remedies:
    infer = f"under {section}, or infer the errors' size there with {factor} {INFERRED}."
    wider = f"Raise '{prior}' under {sector or section}."
    positive = f"Set lower = 0 or lognormal = true under {sector or section}."
    larger = f"Raise '{errors}' {infer} That cures no bias, so first look for a pattern in the residuals."
    return Remedies(larger, f"Lower '{errors}' {infer}", wider, positive, **others)


REMEDIES = {
    "footprints": _keys(
        "[errors]",
        "std",
        "unknown",
        "std",
        "[sectors.NAME]",
        poor_sites="Give 'std' under [errors] for each site, or hold them out with 'sites' under [validation].",
        unseen="Add sites, lengthen the period under [state], or ask [totals.NAME] for larger regions.",
    ),
    "imi": _keys("[imi]", "obs_error", "obs_error_factor", "prior_error"),
    "matrices": _keys("[matrices]", "obs_std", "obs_std_factor", "prior_std"),
    "regression": Remedies(
        "Raise 'noise_std' under [regression], or remove the key to infer it.",
        "Lower 'noise_std' under [regression], or remove the key to infer it.",
        "Raise 'prior_std' under [regression].",
        "Check the predictors' signs and units.",
    ),
    "problem": Remedies(
        "Lower 'gamma', which divides the errors' covariance. 'gamma_sweep' compares values.",
        "Raise 'gamma', which divides the errors' covariance. 'gamma_sweep' compares values.",
        "Store the problem with a wider prior_cov.",
        "Store the problem with a Bounded or Lognormal prior.",
    ),
}


@dataclass(frozen=True)
class Signal:
    """The degrees of freedom for signal of the elements that a run is for."""

    name: str
    dofs: float
    elements: int
    error: float = 0.0
    rest: str = ""  # a clause on those of the other elements


def verdict_on(
    job: Job, posterior: Posterior, sums: Mapping[str, ResultTable], fit: ObservationFit | None, signal: Signal | None
) -> Verdict:
    """`sums` are the tables of totals and aggregates, with the ends `lower` and `upper` of their intervals."""
    if fit is None:
        return Verdict([Finding(Level.DOUBTFUL, "There are no observations, so the result is the prior.")])
    remedies, found = REMEDIES[job.settings.source], list[Finding]()
    found += of_misfit(posterior, fit, remedies)
    found += _of_signal(signal, remedies)
    if sums := {name: sheet for name, sheet in sums.items() if len(sheet.values)}:
        totals = _Totals.of(job, sums)
        doubts = [*totals.far_from_prior(remedies), *totals.of_wrong_sign(remedies), *totals.unconstrained(remedies)]
        found += doubts or totals.praise()
        found += totals.moved_by_bounds(job, posterior)
    return Verdict.of([*found, *of_convergence(posterior, job.settings.tolerance)])


def row_name(table: str, sheet: ResultTable, place: int) -> str:
    """Return what to call a row: its last label, with its table's name and its other labels in brackets."""
    labels = shortened(sheet.labels.iloc[[place]], sheet.known).iloc[0]
    if "block" in labels and (sheet.labels["block"] == labels["block"]).all():
        labels = labels.drop("block")
    *others, last = [own for own in labels if own] or [table]
    context = ", ".join([table] * (table.casefold() != last.casefold()) + others)
    return f"{last} ({context})" if context else last


def _of_signal(signal: Signal | None, remedies: Remedies) -> Iterator[Finding]:
    if signal is None or (most := signal.dofs + 3 * signal.error) >= FEW_DOFS:
        return
    figures = f"the degrees of freedom for signal are {max(signal.dofs, 0):.2g}" + (
        signal.rest and f", and {signal.rest}"
    )
    if most < LEAST_DOFS:
        text = f"The observations say next to nothing of {signal.name}: {figures}."
        yield Finding(Level.BAD, text, "Check the units of the footprints or H, of the prior, and of the errors.")
    else:
        yield Finding(Level.DOUBTFUL, f"The observations say little of {signal.name}: {figures}.", remedies.unseen)


@dataclass(frozen=True)
class _Totals:
    """The rows of all tables, but for those of the background and those that the prior fixes."""

    sheets: Mapping[str, ResultTable]
    rows: pd.DataFrame  # by table and place

    @classmethod
    def of(cls, job: Job, sheets: Mapping[str, ResultTable]) -> _Totals:
        parts = {}
        for name, sheet in sheets.items():
            is_source = name in job.regions and gases.key(job.settings.gas.name) != "co2"
            is_other = sheet.labels["block"].isin(list(filter(is_background, job.aggregates[name].rows.blocks)))
            parts[name] = sheet.values[~is_other & (sheet.values["prior_std"] > 0)].assign(is_source=is_source)
        return cls(sheets, pd.concat(parts))

    def _named(self, chosen: pd.DataFrame) -> tuple[str, pd.Series, str, str]:
        """Return the name, the values and the units of the first of some rows, and a sentence on the others."""
        names = [row_name(table, self.sheets[table], place) for table, place in chosen.index[:5]]
        others = f" The same holds for {listed(names[1:], len(chosen) - 1)}." if len(names) > 1 else ""
        return names[0], chosen.iloc[0], f" {self.sheets[chosen.index[0][0]].units}".rstrip(), others

    def far_from_prior(self, remedies: Remedies) -> Iterator[Finding]:
        """The more rows there are, the further one of them strays by chance."""
        moves = ((self.rows["posterior_mean"] - self.rows["prior_mean"]) / self.rows["prior_std"]).abs()
        if len(far := moves[moves > -special.ndtri(ALARM / 2 / max(len(moves), 1))].sort_values(ascending=False)):
            name, row, units, others = self._named(self.rows.loc[far.index])
            before, after = (number(row[f"{stage}_mean"], row[f"{stage}_std"]) for stage in ("prior", "posterior"))
            text = f"The total for {name} lies far outside its prior: it moved from {before} to {after}{units}, "
            advice = (
                f"Check the prior's units and sectors, and the background. If those are right: {remedies.wider_prior}"
            )
            yield Finding(Level.DOUBTFUL, f"{text}which is {far.iloc[0]:,.1f} prior stds.{others}", advice)

    def moved_by_bounds(self, job: Job, posterior: Posterior) -> Iterator[Finding]:
        """Cutting off one tail of each element's prior adds up over a total, where their stds do not."""
        if not len((problem := posterior.problem).prior_cov.bounded):
            return
        move = Vector(problem.prior_mean.values - problem.prior.values, problem.prior.space)
        moves = pd.concat({name: pd.Series((job.aggregates[name] @ move).values) for name in self.sheets})
        rows = self.rows.assign(move=moves, size=moves.abs() / self.rows["prior_std"])
        if len(far := rows[rows["size"] > LARGE_MOVE].sort_values("size", ascending=False)):
            name, row, units, others = self._named(far)
            given, mean = (number(row["prior_mean"] - own, row["prior_std"]) for own in (row["move"], 0))
            text = f"The bounds alone move the prior's mean for {name} from {given} to {mean}{units}.{others}"
            advice = "Narrow the prior's std or widen the bounds. Or use a lognormal prior, which keeps its mean."
            yield Finding(Level.DOUBTFUL, text, advice)

    def of_wrong_sign(self, remedies: Remedies) -> Iterator[Finding]:
        """A net flux may well change its sign, unless its prior was fairly sure of it."""
        before, after = self.rows["prior_mean"], self.rows["posterior_mean"]
        is_signed = (self.rows["is_source"] & (before > 0)) | (before.abs() > self.rows["prior_std"])
        if len(turned := self.rows[is_signed & (np.sign(before) == -np.sign(after))]):
            sureness = (turned["posterior_mean"].abs() / turned["posterior_std"]).sort_values(ascending=False)
            name, row, units, others = self._named(turned.loc[sureness.index])
            std, is_sure = row["posterior_std"], row["lower"] * row["upper"] > 0
            text = f"The total for {name} has the opposite sign to its prior: "
            text += f"{number(row['posterior_mean'], std)}{units}, "
            text += f"with the 95% interval {interval(row['lower'], row['upper'], std)}.{others}"
            advice = f"Check the background and the sectors. If it must be positive: {remedies.positive}"
            yield Finding(Level.BAD if is_sure and row["is_source"] else Level.DOUBTFUL, text, advice)

    def unconstrained(self, remedies: Remedies) -> Iterator[Finding]:
        """In a table of many rows some are always out of sight. That is a doubt only if all of a table's are."""
        is_weak = self.rows["reduction"] < LITTLE_REDUCTION
        if len(weak := self.rows[is_weak.groupby(level=0).transform("all").to_numpy(bool)]):
            name, row, _, others = self._named(weak.sort_values("prior_std", ascending=False))
            text = f"The observations hardly constrain the total for {name}: they narrow it by "
            text += f"{max(row['reduction'], 0):.0%}, so it mostly repeats its prior.{others}"
            yield Finding(Level.DOUBTFUL, text, remedies.unseen)

    def praise(self) -> list[Finding]:
        reductions = self.rows["reduction"][np.isfinite(self.rows["prior_std"])].dropna()
        if not len(reductions):
            return []
        is_weak = reductions < LITTLE_REDUCTION
        text = "No total lies far from its prior. The observations narrow the intervals by "
        text += f"{'up to ' * (len(reductions) > 1)}{reductions.max():.0%}"
        if is_weak.any():
            text += f", but those of {is_weak.sum():,} of the {len(is_weak):,} rows by under {LITTLE_REDUCTION:.0%}"
        return [Finding(Level.GOOD, f"{text}.")]

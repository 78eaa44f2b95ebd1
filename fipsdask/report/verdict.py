"""Whether results can be trusted, in plain words, and the findings that follow from the fit alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import pandas as pd
from scipy import special  # since importing scipy.stats would add a third of a second to every run

from fipsdask.inference.protocol import INTERPOLATED, ONE_PEAK
from fipsdask.linalg.arrays import Floats
from fipsdask.model.labels import counted
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import levels, outliers
from fipsdask.report.fit import ObservationFit

ALARM = 0.01  # how often each test may doubt a model that is right
SLIGHT, GRAVE, ABSURD = 1.1, 2, 4  # factors by which the misfits' size differs from that of the errors
POOR_SITE = 1.5  # such a factor for one site
MANY_OUTLIERS = 0.1  # of the observations of one site
HIGH_R_HAT, LOOSE_TOLERANCE = 1.05, 1e-4
MOST_NAMED = 4


class Level(IntEnum):
    GOOD = 0
    DOUBTFUL = 1
    BAD = 2


TITLES = {
    Level.GOOD: "Verdict: the checks find nothing wrong",
    Level.DOUBTFUL: "Verdict: use these results with care",
    Level.BAD: "Verdict: do not trust these results",
}


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str
    advice: str = ""


@dataclass(frozen=True)
class Verdict:
    findings: Sequence[Finding]  # the gravest first

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Verdict:
        """Sort the findings, and give each piece of advice once."""
        found = list[Finding]()
        for finding in sorted(findings, key=lambda finding: -finding.level):
            found.append(replace(finding, advice="") if any(own.advice == finding.advice for own in found) else finding)
        return cls(found)

    @property
    def level(self) -> Level:
        return max((finding.level for finding in self.findings), default=Level.GOOD)

    @property
    def title(self) -> str:
        return TITLES[self.level]


@dataclass(frozen=True)
class Remedies:
    """What to try, in the keys of one kind of run file."""

    larger_errors: str
    smaller_errors: str
    wider_prior: str
    positive: str
    poor_sites: str = "Look at their series, and give them larger errors or leave them out."
    unseen: str = "Add observations, or sum over larger regions or longer periods."


def listed(names: Sequence[str], count: int | None = None) -> str:
    """Return the first names of `count`, as a sentence lists them."""
    shown = list(names[:MOST_NAMED])
    if more := (count or len(names)) - len(shown):
        shown.append(f"{more:,} more")
    return " and ".join([", ".join(shown[:-1]), shown[-1]]) if len(shown) > 1 else shown[0]


def expected_chi2(posterior: Posterior) -> tuple[float, float] | None:
    """Return the range of the reduced chi-squared if the model is right. Each flat element takes up an observation."""
    count = len(posterior.problem.obs)
    if (free := count - len(posterior.problem.prior_cov.flat)) <= 0 or posterior.problem.indefinite:
        return None
    df = posterior.problem.obs_cov.df
    spread = 1.0 if df is None else float(np.mean(1 / (1 + 3 / df)))  # a weighted square varies less than a plain one
    taken = count - free if posterior.is_sampled else 0  # which the average over draws gives back
    low, high = (spread * special.chdtri(free / spread, [1 - ALARM / 2, ALARM / 2]) + taken) / count
    return float(low), float(high)


def of_misfit(posterior: Posterior, fit: ObservationFit, remedies: Remedies) -> Iterator[Finding]:
    """Hold the misfit against its chi-squared distribution.

    Scaling both covariances by χ² over its expectation would leave the mean as it is and the misfit as expected.
    So the root of that ratio is how much wider the intervals should be.
    """
    problem, chi2 = posterior.problem, posterior.reduced_chi2
    if (expected := expected_chi2(posterior)) is None:
        why = "There are no more observations than elements with a flat prior"
        why = f"The {problem.indefinite[0]} is not positive semidefinite" if problem.indefinite else why
        yield Finding(Level.DOUBTFUL, f"{why}, so the fit cannot be tested.")
        return
    (low, high), count = expected, len(problem.obs)
    free, df = count if posterior.is_sampled else count - len(problem.prior_cov.flat), problem.obs_cov.df
    factor = (chi2 * count / free) ** 0.5 if df is None else outliers.scale_factor(chi2, df)
    digits = 2 if high - low > 0.1 else 3
    figures = f"the reduced chi-squared is {chi2:,.{digits}f}, where {low:.{digits}f} to {high:.{digits}f} is expected"
    if low <= chi2 <= high:
        yield Finding(Level.GOOD, f"The misfit agrees with the {_errors(posterior)}: {figures}.{_inferred(posterior)}")
    elif 1 / SLIGHT < factor < SLIGHT:
        text = f"The misfit is close to the {_errors(posterior)}: {figures}."
        yield Finding(Level.GOOD, f"{text} That would change the intervals by only {abs(factor - 1):.0%}.")
    elif factor < 1:
        text = f"The misfit is too small for the {_errors(posterior)}: {figures}. "
        text += f"Errors that matched it would make the intervals {1 - factor:.0%} narrower."
        yield Finding(Level.DOUBTFUL, text, remedies.smaller_errors)
    else:
        text = f"The misfit is too large for the {_errors(posterior)}: {figures}. "
        text += f"Errors that matched it would make the intervals {factor:,.1f} times as wide."
        cause, advice = _cause(fit, factor, remedies)
        yield Finding(Level.BAD if factor >= GRAVE else Level.DOUBTFUL, text + cause, advice)
    yield from _of_sites(fit, remedies) if df is None else _of_outliers(posterior, df, remedies)


def _errors(posterior: Posterior) -> str:
    kind = "errors" if posterior.problem.parameters else "stated errors"
    return kind if posterior.gamma == 1 else f"{kind}, as scaled by gamma = {posterior.gamma:g}"


def _inferred(posterior: Posterior) -> str:
    if not (names := list(posterior.problem.parameters.unknowns)):
        return ""
    return f" That is a weak test, since {listed(names)} {'was' if len(names) == 1 else 'were'} inferred from it."


def _cause(fit: ObservationFit, factor: float, remedies: Remedies) -> tuple[str, str]:
    """Return a sentence on where a large misfit lies, and what to try."""
    if factor > ABSURD:
        worst = int(np.abs(fit.standardized).argmax())
        observed, prior = fit.table[["observed", "prior"]].to_numpy()[worst]
        text = f" At {fit.space.quote([worst])}, {observed:.6g} is observed, and the prior gives {prior:.6g}."
        return text, f"Check the units, the background and fill values. {remedies.larger_errors}"
    if np.mean(fit.standardized**2) < SLIGHT**2:
        text = " The observations are fitted, but only by moving the state further than its prior allows."
        return text, f"{remedies.wider_prior} If the errors are correlated, check their timescale."
    return "", remedies.larger_errors


def _of_sites(fit: ObservationFit, remedies: Remedies) -> Iterator[Finding]:
    """Name the sites whose residuals exceed their errors by more than chance, correlated as those may be."""
    groups, squares, poor = list(levels.groups(fit.space)), fit.standardized**2, {}
    for _, name, rows, _ in groups:
        if (size := squares[rows].mean()) > POOR_SITE**2:
            count = fit.independent(rows)
            if special.chdtrc(count, size * count) < ALARM / len(groups):
                poor[name] = size**0.5
    if poor and len(groups) > 1:
        names = [f"{name} ({poor[name]:,.1f} times)" for name in sorted(poor, key=lambda name: -poor[name])]
        text = f"The residuals are larger than the errors in {len(poor):,} of the {len(groups):,} series: "
        yield Finding(Level.DOUBTFUL, f"{text}{listed(names)}.", remedies.poor_sites if len(poor) < len(groups) else "")


def _of_outliers(posterior: Posterior, df: Floats, remedies: Remedies) -> Iterator[Finding]:
    """Count the observations that were weighed down, and name the series that have too many for mere outliers."""
    is_low, chances = posterior.observation_weights.values < outliers.LOW_WEIGHT, outliers.chances(df)
    text = f"The Student-t errors weighed down {is_low.sum():,} of the {len(is_low):,} observations"
    yield Finding(Level.GOOD, f"{text}, where chance would account for about {chances.sum():,.0f}.")
    groups, poor = list(levels.groups(posterior.problem.obs.space)), {}
    for _, name, rows, _ in groups:
        share = is_low[rows].mean()
        by_chance = special.bdtrc(is_low[rows].sum() - 1, len(rows), chances[rows].mean())
        if share > MANY_OUTLIERS and by_chance < ALARM / len(groups):
            poor[name] = share
    if poor:
        names = [f"{name} ({poor[name]:.0%})" for name in sorted(poor, key=lambda name: -poor[name])]
        text = f"So many are weighed down in {len(poor):,} of the {len(groups):,} series that the instrument or the "
        yield Finding(Level.DOUBTFUL, f"{text}model may be at fault there: {listed(names)}.", remedies.poor_sites)


def of_convergence(posterior: Posterior, tolerance: float) -> Iterator[Finding]:
    """A run that does not converge publishes nothing, so these are the doubts that remain in one that does."""
    has_iterated = posterior.method == "iterative" and not posterior.is_sampled
    if has_iterated and tolerance > LOOSE_TOLERANCE:
        text = f"The iterations stopped at a tolerance of {tolerance:g}, which may show in the digits."
        yield Finding(Level.DOUBTFUL, text, "Lower 'tolerance', or remove the key.")
    elif has_iterated:
        yield Finding(Level.GOOD, f"The iterations converged to a tolerance of {tolerance:g}.")
    chains = pd.concat([*([posterior.diagnostics] if posterior.is_sampled else []), posterior.unknowns])
    yield from _of_approximations(posterior)
    if "r_hat" not in chains:
        return
    r_hat, size = chains["r_hat"].max(), chains["effective_size"].min()
    figures = f"the largest R-hat is {r_hat:.3f}, and the least effective size {size:,.0f}"
    if r_hat > HIGH_R_HAT:
        yield Finding(Level.DOUBTFUL, f"The chains disagree: {figures}.", "Raise 'effective_size'.")
    else:
        yield Finding(Level.GOOD, f"The chains converged: {figures}.")
    if posterior.is_sampled and posterior.divergences:
        text = f"{counted(posterior.divergences, 'step')} of the chains diverged, so they may miss some of the tails."
        yield Finding(Level.DOUBTFUL, text, "Narrow the widest prior stds, or the priors of the Unknowns.")


def _of_approximations(posterior: Posterior) -> Iterator[Finding]:
    if posterior.approximation == INTERPOLATED:
        text = "The density of the Unknowns was interpolated between exact solves, and passed its test at further ones."
        yield Finding(Level.GOOD, f"{text} Means and stds can be off by a few percent of a std.")
    if posterior.approximation == ONE_PEAK:
        text = "Student-t errors can give a posterior several peaks, and the iterative method sampled about one only."
        yield Finding(Level.DOUBTFUL, text, "Check outliers.csv, and solve a coarser state to compare.")
    if posterior.problem.prior_cov.chains:
        text = "The prior is bounded and correlated, so its means and stds come from chains."
        yield Finding(Level.GOOD, f"{text} They, and the reductions, can be off by a few percent of a prior std.")

"""Searches over the Unknowns: for the peaks of their posterior, and for the best evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.inference.mixed.engines import Engines
from fipsdask.inference.mixed.evaluations import KeptEvaluations
from fipsdask.inference.mixed.mixture import Fitter
from fipsdask.inference.unknowns.density import Density, Evaluate, check_integrable, coordinates
from fipsdask.inference.unknowns.many_peaks import check_complete, find_many_peaks, summit
from fipsdask.inference.unknowns.peaks import THOROUGH, THRIFTY, Peak, find_peaks, that_matter
from fipsdask.inference.unknowns.starts import starting_values
from fipsdask.linalg.arrays import Floats, cut
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.planning.unknowns import MOST_BY_NEWTON, MOST_ON_LATTICES
from fipsdask.solvers.statistics.passes import Pass

CHEAP_FLOPS = 5e7  # a fit below this costs less than a task does, and affords a fine lattice


@dataclass(frozen=True, eq=False)
class Search:
    """The density of the Unknowns under one engine, as the client sees it."""

    data: Pass
    fitter: Fitter
    start: Floats

    @property
    def is_cheap(self) -> bool:
        return self.fitter.engine.flops is not None and self.fitter.engine.flops < CHEAP_FLOPS

    @property
    def _has_many(self) -> bool:
        """Whether there are too many Unknowns, at this cost, to walk uphill on a grid of them."""
        return len(self.start) > (MOST_BY_NEWTON if self.is_cheap else MOST_ON_LATTICES)

    def peaks(self) -> list[Peak]:
        effort = THOROUGH if self.is_cheap else THRIFTY
        find = find_many_peaks if self._has_many else partial(find_peaks, effort=effort)
        return self.run("find peaks", partial(find, start=self.start))

    @property
    def local_density(self) -> Density:
        """It evaluates its points in the process that calls it."""
        fitter = self.fitter
        return Density(fitter.parameters, fitter.rows, fitter.slopes if fitter.engine.gradient else None)

    @cached_property
    def density(self) -> Density:
        """It evaluates its points on the cluster, and keeps them as checkpoints if they are dear."""
        data, fitter = self.data, self.fitter
        is_solve = fitter.engine.flops is None
        evaluate: Evaluate = fitter.rows if is_solve else partial(_dealt, data, fitter.rows)
        if (steps := data.steps(f"evidence-{fitter.engine.kind}")) is not None and not self.is_cheap:
            evaluate = KeptEvaluations(
                evaluate, 1 if is_solve else data.plan.resources.slots, data, fitter.gamma, steps
            )
        slopes = partial(_dealt, data, fitter.slopes) if fitter.engine.gradient else None
        return Density(fitter.parameters, evaluate, slopes)

    def run[T](self, stage: str, job: Callable[[Density], T]) -> T:
        """Do a job on the density: within one task if fits are cheap, and otherwise here, with fits as tasks."""
        return self.data.scratch.call(stage, job, self.local_density) if self.is_cheap else job(self.density)

    def is_accurate(self, numbers: Floats) -> bool:
        is_solve = self.fitter.engine.flops is None  # which checks its own digits
        return is_solve or self.data.scratch.call("check digits", Fitter.is_accurate, self.fitter, numbers)

    def best_evidence(self, top: Floats) -> Floats:
        """Priors can hold the posterior's `top` far from the highest peak of the evidence, so search from both."""
        if self._has_many:
            find: Callable[..., list[Peak]] = partial(_summits, origin=self.start)
        else:
            find = partial(find_peaks, effort=THOROUGH if self.is_cheap else THRIFTY, gain=1e-8)
        starts = (top,) if self._has_many and not self.is_cheap else (top, self.start)
        found = self.run("find best evidence", partial(_evidence_peaks, starts=starts, find=find))
        return next(filter(self.is_accurate, found), found[0])


def searched(engines: Engines, gamma: float) -> tuple[Search, list[Peak]]:
    """Return the search under the cheapest engine that keeps its digits at the peaks that matter, and those."""
    inputs, parameters = engines.inputs, engines.inputs.parameters
    for engine in engines:
        fitter = Fitter(engine, parameters, gamma, inputs.shape[0] - len(inputs.prior_cov.flat), inputs.shape[1])
        try:
            values = starting_values(inputs, partial(engines.information, engine))
            search = Search(engines.data, fitter, coordinates(parameters, np.array(list(values.values()))))
            peaks = that_matter(search.peaks())
        except SolveError:
            _explain(engines.data)
            continue
        if all(search.is_accurate(search.density.numbers(peak.centre)) for peak in peaks):
            scales = [*varying.scales_of(inputs.prior_cov.matrix), *varying.scales_of(inputs.obs_cov.matrix)]
            check_complete(peaks)
            search.run("check tails", partial(check_integrable, peak=peaks[0], start=search.start, scales=scales))
            return search, peaks
    raise SolveError(
        f"The posterior of the Unknowns {list(parameters.labels)} does not integrate within the precision of "
        "float64: its peak lies where the observations are fitted to rounding, or cannot be found. "
        "Give them priors that fall off towards zero, or add a known error."
    )


def _explain(data: Pass) -> None:
    """Raise the cause of a search that found no evidence anywhere, if it lies in the inputs."""
    noise = varying.at(data.inputs.obs_cov.matrix, starting_values(data.inputs))
    if len(data.inputs.prior_cov.flat):
        determined_triangle(data, noise)
    data.by_shares("check errors", _whiten, noise)  # which a singular R fails


def _whiten(share: slice, row_pass: RowPass, noise: CovarianceMatrix) -> None:
    for _ in stream_whitened(row_pass.with_noise(noise), share):
        pass


def _dealt(data: Pass, evaluate: Callable[[Floats], Floats], numbers: Floats) -> Floats:
    batches = [numbers[some] for some in cut(len(numbers), -(-len(numbers) // data.plan.resources.slots))]
    return np.concatenate(data.scratch.map("evaluate evidence", _evaluated, batches, evaluate))


def _evaluated(numbers: Floats, evaluate: Callable[[Floats], Floats]) -> Floats:
    return evaluate(numbers)


def _summits(density: Density, point: Floats, origin: Floats) -> list[Peak]:
    return [summit(density, point, origin, 1e-4)]


def _evidence_peaks(density: Density, starts: Sequence[Floats], find: Callable[..., list[Peak]]) -> list[Floats]:
    """Return the values at the peaks of the evidence alone, from the highest down."""
    peaks = [peak for start in starts for peak in find(replace(density, has_priors=False), start)]
    return [density.numbers(peak.top) for peak in sorted(peaks, key=lambda peak: -peak.height)]

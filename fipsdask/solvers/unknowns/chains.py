"""Three or more Unknowns: emcee ensembles as tasks, run until R-hat and the effective size are good."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import emcee
import numpy as np
from arviz_stats.base import array_stats
from scipy import special, stats

from fipsdask.errors import SolveError
from fipsdask.linalg.arrays import Floats
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.solvers.unknowns.density import Density
from fipsdask.solvers.unknowns.peaks import Peak
from fipsdask.solvers.unknowns.quadrature import Integral

ENSEMBLES = 4
WARM_UP = (40, 60)  # steps before each refit of the proposal
FIRST_STEPS = 100
ROUNDS = 8  # each adds half as many steps again
MOST_R_HAT, LEAST_SIZE = 1.01, 1000
NODES = 1000  # the samples that means and covariances average over
EVIDENCE_POINTS = 2000
TAIL_DEGREES = 5
EVEN_SHARE = 0.2  # of the proposals go to all peaks alike, so that none is forgotten


@dataclass(frozen=True, eq=False)
class Proposal:
    """A multivariate t for each peak. Its draws carry walkers across valleys, which gives each peak its due weight."""

    parts: Sequence[Any]
    weights: Floats

    @classmethod
    def of(cls, parts: Sequence[Any], masses: Floats) -> Proposal:
        return cls(parts, (1 - EVEN_SHARE) * masses / masses.sum() + EVEN_SHARE / len(parts))

    def rvs(self, count: int, random: Any) -> Floats:
        each = np.array([part.rvs(count, random) for part in self.parts])
        return each[random.choice(len(each), count, p=self.weights), np.arange(count)]

    def _logs(self, points: Floats) -> Floats:
        return np.log(self.weights)[:, None] + [part.logpdf(points) for part in self.parts]

    def logpdf(self, points: Floats) -> Floats:
        return np.logaddexp.reduce(self._logs(points), axis=0)

    def refitted(self, points: Floats) -> Proposal:
        """Fit each part to the points that it explains best, if enough of them differ."""
        nearest = self._logs(points).argmax(axis=0)
        owned = [points[nearest == k] for k in range(len(self.parts))]
        parts = [
            _fitted(own.mean(axis=0), np.cov(own.T)) if len(np.unique(own[:, 0])) > 10 * points.shape[1] else part
            for own, part in zip(owned, self.parts, strict=True)
        ]
        return Proposal.of(parts, np.array([len(own) for own in owned]))


@dataclass(frozen=True, eq=False)
class Sampler:
    density: Density  # which evaluates within the task that calls it
    proposal: Proposal
    scratch: Scratch

    def run(self, starts: Floats, steps: int, *key: int) -> Floats:
        """Return ensemble x walker x step x coordinate."""
        seeds = np.random.SeedSequence(key).generate_state(len(starts))
        return np.array(self.scratch.map("sample unknowns", _walk, zip(starts, seeds, strict=True), self, steps))


def _fitted(centre: Floats, covariance: Floats) -> Any:
    return stats.multivariate_t(centre, covariance, TAIL_DEGREES)


def _walk(task: tuple[Floats, int], sampler: Sampler, steps: int) -> Floats:
    start, seed = task

    def propose(points: Floats, random: np.random.RandomState) -> tuple[Floats, Floats]:
        fresh = sampler.proposal.rvs(len(points), random)
        return fresh, sampler.proposal.logpdf(points) - sampler.proposal.logpdf(fresh)

    # Independent proposals mix at once where the fit is good, and differential evolution serves where it is not.
    moves = [(emcee.moves.MHMove(propose), 0.6), (emcee.moves.DEMove(), 0.4)]
    ensemble = emcee.EnsembleSampler(*start.shape, sampler.density, moves=moves, vectorize=True)
    state = emcee.State(start, random_state=np.random.RandomState(seed).get_state())
    ensemble.run_mcmc(state, steps, skip_initial_state_check=True)
    return np.swapaxes(ensemble.get_chain(), 0, 1)


def _diagnose(samples: Floats) -> dict[str, Floats]:
    """An ensemble counts as one chain, its walkers' paths end to end, since its walkers are not independent."""
    chains = samples.reshape(len(samples), -1, samples.shape[-1])
    axes = {"chain_axis": 0, "draw_axis": 1}
    return {"r_hat": array_stats.rhat(chains, **axes), "effective_size": array_stats.ess(chains, method="bulk", **axes)}


def _thinned(samples: Floats, count: int) -> Floats:
    points = samples.reshape(-1, samples.shape[-1])
    return points[(np.arange(1, count + 1) * len(points)) // count - 1]


@dataclass(frozen=True, eq=False)
class Chains(Integral):
    sampler: Sampler
    samples: Floats
    density: Density  # which evaluates on the cluster

    @property
    def diagnostics(self) -> dict[str, Floats]:
        return _diagnose(self.samples)

    def fine(self) -> tuple[Floats, Floats]:
        points = self.samples.reshape(-1, self.samples.shape[-1])
        return points, np.full(len(points), 1 / len(points))

    def log_mass(self) -> Estimate:
        """Estimate by importance sampling from the proposal."""
        points = self.sampler.proposal.rvs(EVIDENCE_POINTS, np.random.default_rng(0))
        logs = self.density(points) - self.sampler.proposal.logpdf(points)
        value = special.logsumexp(logs) - np.log(len(logs))
        return Estimate(value, np.exp(logs - value).std() / np.sqrt(len(logs)))

    def draws(self, seed: int, count: int) -> Floats:
        """Run on from where the chains stopped, thinning to about one draw for each effective sample."""
        ensembles, walkers, steps, size = self.samples.shape
        lag = ensembles * walkers * steps / self.diagnostics["effective_size"].min()
        each = -(-count // (ensembles * walkers))
        for attempt in range(3):
            stride = int(np.ceil(lag * 2**attempt))
            kept = self.sampler.run(self.samples[:, :, -1], each * stride, 1, seed, attempt)[:, :, stride - 1 :: stride]
            if each < 8 or _diagnose(kept)["effective_size"].min() >= kept[..., 0].size / 4:
                return _thinned(kept, count)
        raise SolveError(f"The chains over {size} Unknowns have stopped mixing, so they give no {count:,} draws.")


def sample(local: Density, shared: Density, peaks: Sequence[Peak], scratch: Scratch) -> Chains:
    """Return converged chains, or raise. Both densities are the same: `shared` spreads its points over tasks."""
    size, masses = len(peaks[0].centre), special.softmax([peak.log_mass for peak in peaks])
    sampler = Sampler(local, Proposal.of([_fitted(p.centre, p.axes @ p.axes.T) for p in peaks], masses), scratch)
    # The ensembles start at different peaks, so that R-hat shows it if they do not pass between them.
    starts: Floats = np.random.default_rng(0).standard_normal((ENSEMBLES, 2 * size + 4, size))
    for ensemble, walkers in enumerate(starts):
        for walker, peak in zip(walkers, cycle(peaks[ensemble % len(peaks) :: ENSEMBLES])):
            walker[:] = peak.centre + peak.axes @ walker
    for number, steps in enumerate(WARM_UP):
        samples = sampler.run(starts, steps, 0, number)
        points, starts = samples[:, :, steps // 3 :].reshape(-1, size), samples[:, :, -1]
        sampler = Sampler(local, sampler.proposal.refitted(points), scratch)
    samples = sampler.run(starts, FIRST_STEPS, 0, len(WARM_UP))
    for number in range(ROUNDS):
        found = _diagnose(samples)
        if found["r_hat"].max() <= MOST_R_HAT and found["effective_size"].min() >= LEAST_SIZE:
            nodes = _thinned(samples, NODES)
            return Chains(nodes, np.full(NODES, 1 / NODES), shared.rows(nodes), sampler, samples, shared)
        if number + 1 < ROUNDS:
            more = sampler.run(samples[:, :, -1], samples.shape[2] // 2, 0, len(WARM_UP) + 1 + number)
            samples = np.concatenate([samples, more], axis=2)
    worst = int(np.argmin(found["effective_size"]))
    raise SolveError(
        f"The chains have not converged after {samples[..., 0].size:,} samples: the Unknown "
        f"{str(local.parameters[worst])!r} has an effective size of {found['effective_size'][worst]:,.0f} "
        f"({LEAST_SIZE:,} are needed), and the largest R-hat is {found['r_hat'].max():.3f} (at most {MOST_R_HAT}). "
        "Give the Unknowns more informative priors, or fix those that the data cannot tell apart."
    )

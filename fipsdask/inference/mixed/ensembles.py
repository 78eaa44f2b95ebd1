"""Three or more Unknowns: emcee's ensemble sampler, and the integral that its chains give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import emcee
import numpy as np
from scipy import special, stats

from fipsdask.inference.chains import CHAINS, Chains, Goal, Stretch, Trace, converge
from fipsdask.inference.mixed.quadrature import Integral
from fipsdask.inference.mixed.search import Search
from fipsdask.inference.unknowns.density import Density
from fipsdask.inference.unknowns.peaks import Peak
from fipsdask.linalg.arrays import Floats
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.store.arrays import digest

WARM_UP = (40, 60)  # steps before each refit of the proposal
FIRST_STEPS = 100
NODES = 1000  # the samples that means and covariances average over
EVIDENCE_POINTS = 2000
TAIL_DEGREES = 5
EVEN_SHARE = 0.2  # of the proposals go to all peaks alike, so that none is forgotten
ADVICE = "give the Unknowns more informative priors, or fix those that the data cannot tell apart."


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
        logs = self._logs(points)
        return np.asarray(np.logaddexp.reduce(logs, axis=0))

    def refitted(self, points: Floats) -> Proposal:
        """Fit each part to the points that it explains best, if enough of them differ."""
        nearest = self._logs(points).argmax(axis=0)
        owned = [points[nearest == k] for k in range(len(self.parts))]
        parts = [
            _fitted(own.mean(axis=0), np.cov(own.T)) if len(np.unique(own[:, 0])) > 10 * points.shape[1] else part
            for own, part in zip(owned, self.parts, strict=True)
        ]
        return Proposal.of(parts, np.array([float(len(own)) for own in owned]))


def _fitted(centre: Floats, covariance: Floats) -> Any:
    return stats.multivariate_t(centre, covariance, TAIL_DEGREES)


@dataclass(frozen=True, eq=False)
class Ensemble:
    density: Density  # which evaluates within the task that calls it
    proposal: Proposal

    def advance(self, start: Floats, key: Sequence[int], count: int, stride: int) -> Stretch:
        start = start.reshape(-1, len(self.density.parameters))

        def propose(points: Floats, random: np.random.RandomState) -> tuple[Floats, Floats]:
            fresh = self.proposal.rvs(len(points), random)
            return fresh, self.proposal.logpdf(points) - self.proposal.logpdf(fresh)

        # Independent proposals mix at once where the fit is good, and differential evolution serves where it is not.
        moves = [(emcee.moves.MHMove(propose), 0.6), (emcee.moves.DEMove(), 0.4)]
        sampler = emcee.EnsembleSampler(*start.shape, self.density, moves=moves, vectorize=True)
        random = np.random.RandomState(np.random.MT19937(np.random.SeedSequence(key)))
        state = emcee.State(start, random_state=random.get_state())
        sampler.run_mcmc(state, -(-count // len(start)), thin_by=stride, skip_initial_state_check=True)
        points = np.swapaxes(sampler.get_chain(), 0, 1)
        return Stretch(points[:, -1].ravel(), points.reshape(-1, start.shape[1])[:count])


@dataclass(frozen=True, eq=False)
class SampledIntegral(Integral):
    trace: Trace
    proposal: Proposal
    density: Density  # which evaluates on the cluster

    @property
    def diagnostics(self) -> dict[str, Floats]:
        return {"r_hat": self.trace.r_hat, "effective_size": self.trace.effective_size}

    @property
    def chains(self) -> int:
        return CHAINS

    def fine(self) -> tuple[Floats, Floats]:
        return self.trace.values, np.full(len(self.trace.values), 1 / len(self.trace.values))

    def log_mass(self) -> Estimate:
        """Estimate by importance sampling from the proposal."""
        points = self.proposal.rvs(EVIDENCE_POINTS, np.random.default_rng(0))
        logs = self.density(points) - self.proposal.logpdf(points)
        value = special.logsumexp(logs) - np.log(len(logs))
        return Estimate(value, np.exp(logs - value).std() / np.sqrt(len(logs)))

    def draws(self, seed: int, count: int) -> Floats:
        return self.trace.new_draws(seed, count)


def sample(search: Search, peaks: Sequence[Peak], goal: Goal) -> SampledIntegral:
    """Return the integral from converged chains, or raise."""
    size, masses, density = len(search.start), special.softmax([p.log_mass for p in peaks]), search.local_density
    # The ensembles start at different peaks, so that R-hat shows it if they do not pass between them.
    starts: Floats = np.random.default_rng(0).standard_normal((CHAINS, 2 * size + 4, size))
    for ensemble, walkers in enumerate(starts):
        for walker, peak in zip(walkers, cycle(peaks[ensemble % len(peaks) :: CHAINS])):
            walker[:] = peak.centre + peak.axes @ walker
    # The density at the starts changes with gamma and with the Unknowns' priors, which the inputs' key leaves out.
    key = digest(np.append(search.density(starts[0]), starts))
    checkpoints = search.data.checkpoints_of("chains", key, goal.effective_size, goal.most_steps)
    proposal = Proposal.of([_fitted(peak.centre, peak.axes @ peak.axes.T) for peak in peaks], masses)
    chains = Chains(Ensemble(density, proposal), starts.reshape(CHAINS, -1), search.data.scratch, checkpoints)
    for number, steps in enumerate(WARM_UP):
        chains, stretch = chains.run([0, number], steps * starts.shape[1], is_warm_up=True)
        proposal = proposal.refitted(stretch.take().reshape(-1, steps, size)[:, steps // 3 :].reshape(-1, size))
        chains = replace(chains, sampler=Ensemble(density, proposal))
    trace = converge(
        chains, goal, FIRST_STEPS * starts.shape[1], lambda k: f"the Unknown {str(density.parameters[k])!r}", ADVICE
    )
    nodes = trace.values[(np.arange(1, NODES + 1) * len(trace.values) - 1) // NODES]
    return SampledIntegral(
        nodes, np.full(NODES, 1 / NODES), search.density.rows(nodes), trace, proposal, search.density
    )

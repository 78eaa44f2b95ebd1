"""Three or more Unknowns whose evidence is cheap: chains on their exact density, and the integral that those give.

Where the proposal fits well, a chain takes or refuses its draws by Metropolis's rule. That costs one evidence for a
nearly independent draw. Elsewhere the chains follow the gradient of the evidence.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np
from scipy import special

from fipsdask.errors import SolveError
from fipsdask.inference import hamiltonian
from fipsdask.inference.chains import CHAINS, Chains, Goal, OneByOne, Stretch, Trace, converge
from fipsdask.inference.mixed.integral import Integral
from fipsdask.inference.mixed.proposal import Proposal
from fipsdask.inference.mixed.search import Search
from fipsdask.inference.unknowns.density import Density
from fipsdask.inference.unknowns.peaks import DEEPEST_RIVAL, Peak, that_matter
from fipsdask.linalg.arrays import Floats
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.store.arrays import digest

NODES = 1000  # the draws that means and covariances average over
TRIAL_POINTS, EVIDENCE_POINTS = 300, 2000
GOOD_FIT = 0.3  # the effective share of the proposal's draws, from which chains need no gradient
WIDER, WIDE_SHARE = 2.0, 0.05  # some of the proposal's draws go further out, where it may fall off too fast
ADVICE = "give the Unknowns more informative priors, or fix those that the data cannot tell apart."


@dataclass(frozen=True, eq=False)
class Metropolis(OneByOne):
    """No proposal depends on the chain, so all those of a stretch are evaluated at once."""

    density: Density  # which evaluates within the task that calls it
    proposal: Proposal

    def walk(self, start: Floats, key: Sequence[int], count: int, stride: int) -> Stretch:
        rng = np.random.default_rng(key)
        points = np.vstack([start, self.proposal.draw(count * stride, rng)])
        logs, path = (self.density(points) - self.proposal.log_density(points)).tolist(), [0]
        for k, slack in enumerate(rng.exponential(size=count * stride).tolist(), 1):
            path.append(k if logs[k] + slack > logs[path[-1]] else path[-1])
        return Stretch(points[path[-1]], points[path[stride::stride]])


@dataclass(frozen=True, eq=False)
class AboutPeak:
    """The `Coordinates` in which the Gaussian that fits the highest peak is standard."""

    density: Density
    peak: Peak
    rivals: tuple[Floats, ...] = ()

    @property
    def size(self) -> int:
        return len(self.peak.centre)

    def values(self, position: Floats) -> Floats:
        return self.peak.centre + position @ self.peak.axes.T

    def position(self, point: Floats) -> Floats:
        return np.linalg.solve(self.peak.axes, point - self.peak.centre)

    def energy(self, positions: Floats) -> tuple[Floats, Floats]:
        heights, gradients = self.density.with_gradients(self.values(positions))
        return -gradients @ self.peak.axes, -heights

    def jump(self, proposal: Proposal, position: Floats, rng: np.random.Generator) -> tuple[Floats, float]:
        points = np.vstack([self.values(position), proposal.draw(1, rng)])
        here, there = proposal.log_density(points)
        return self.position(points[1]), float(here - there)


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
        """Estimate by bridge sampling between the chains and the proposal, which serves even where that fits badly."""
        drawn = self.proposal.draw(EVIDENCE_POINTS, np.random.default_rng(1))
        outer = self.density(drawn) - self.proposal.log_density(drawn)
        inner = self.rows[:, 0] - self.proposal.log_density(self.points)
        value = float(np.median(inner))
        for _ in range(100):
            up, down = special.expit(outer - value), special.expit(value - inner)
            value += float(np.log(up.mean() / down.mean()))
        size = min(NODES, self.trace.effective_size.min())
        return Estimate(value, np.sqrt(up.var() / up.mean() ** 2 / len(up) + down.var() / down.mean() ** 2 / size))

    def draws(self, seed: int, count: int) -> Floats:
        return self.trace.new_draws(seed, count)


def sample(search: Search, peaks: Sequence[Peak], proposal: Proposal, goal: Goal) -> SampledIntegral:
    """Return the integral from converged chains, or raise."""
    proposal = proposal.mixed_with(proposal.widened(WIDER), WIDE_SHARE)
    trace = _by_proposals(search, proposal, goal) or _by_gradients(search, peaks, proposal, goal)
    nodes = trace.values[(np.arange(1, NODES + 1) * len(trace.values) - 1) // NODES]
    return SampledIntegral(
        nodes, np.full(NODES, 1 / NODES), search.density.rows(nodes), trace, proposal, search.density
    )


def _by_proposals(search: Search, proposal: Proposal, goal: Goal) -> Trace | None:
    """Return None if the proposal fits too badly, in a trial or in the chains."""
    rng = np.random.default_rng(0)
    points = proposal.draw(TRIAL_POINTS, rng)
    heights = search.density(points)
    weights = special.softmax(heights - proposal.log_density(points))
    if not (fit := round(1 / (weights @ weights) / TRIAL_POINTS, 2)) >= GOOD_FIT:
        return None
    # The heights change with gamma and with the Unknowns' priors, which the inputs' key leaves out.
    checkpoints = search.data.checkpoints_of("proposals", digest(heights), goal.effective_size, goal.most_steps)
    starts = rng.choice(points, CHAINS, p=weights)
    chains = Chains(Metropolis(search.local_density, proposal), starts, search.data.scratch, checkpoints)
    first_steps = ceil(1.5 * goal.effective_size / CHAINS / fit**1.5)
    limited = replace(goal, most_steps=min(goal.most_steps, max(4 * first_steps, 1000)))
    with suppress(SolveError):
        return replace(converge(chains, limited, first_steps, str, ADVICE), goal=goal)
    return None


def _by_gradients(search: Search, peaks: Sequence[Peak], proposal: Proposal, goal: Goal) -> Trace:
    about, parameters = AboutPeak(search.local_density, peaks[0]), search.fitter.parameters
    about = replace(about, rivals=tuple(about.position(peak.centre) for peak in that_matter(peaks, DEEPEST_RIVAL)[1:]))
    jump = partial(about.jump, proposal) if len(peaks) > 1 else None
    return hamiltonian.sample(about, goal, lambda k: f"the Unknown {str(parameters[k])!r}", search.data, ADVICE, jump)

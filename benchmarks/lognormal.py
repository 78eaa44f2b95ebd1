"""Lognormal and bounded priors: effective draws a second of the worst of ten totals, against NumPyro.

NumPyro gets G = HᵀR⁻¹H and b, float64, a chain on each core, and a gradient that takes one product with G. It moves in
coordinates that the curvature at its mode whitens, which serves it better than tuning a diagonal or a dense mass
matrix. Neither finding those nor compiling is counted. Its run is short, so it is charged its warm-up and then its
steady rate, up to the effective size that we reach. We are charged everything after the pass over H.
"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy import linalg, optimize, sparse, stats

import fipsdask as fd
from benchmarks.harness import Setting, cluster, process_pool, report
from fipsdask.runtime.progress import timing

REGIONS, ROWS_PER_CELL, LOG_STD = 10, 25, 0.5
WARM_UP = 40  # of NumPyro, which has only its step to tune


def _plumes(n: int, rng: np.random.Generator) -> sparse.csr_array:
    """Soundings over a square of cells, each of which sees a plume upwind of it."""
    side, blocks = round(n**0.5), []
    north, east = np.divmod(np.arange(n), side)
    for _ in range(ROWS_PER_CELL):
        places = rng.uniform(0, side, (2, n, 1)) + rng.normal(0, 1.5, (2, n, 1))
        seen = np.exp(-0.5 * ((north - places[0]) ** 2 + (east - places[1]) ** 2) / rng.uniform(0.5, 2, (n, 1)) ** 2)
        blocks.append(sparse.csr_array(np.where(seen > 1e-4, seen, 0)))
    return sparse.vstack(blocks)


@dataclass(frozen=True)
class _Density:
    """The errors have a std of 1 and the prior lies about 1. A bounded one has a std of 1, and is cut off at 0."""

    gram: Any
    pull: Any
    is_lognormal: bool

    def state(self, u: Any, xp: Any) -> Any:
        return xp.exp(u) if self.is_lognormal else xp.logaddexp(0, 3 * u) / 3

    def energy(self, u: Any, xp: Any = np) -> tuple[Any, Any]:
        """Return the negative log density of u, and its gradient."""
        x = self.state(u, xp)
        product = self.gram @ x
        data, pull = x @ (product / 2 - self.pull), product - self.pull
        if self.is_lognormal:
            scaled = u / LOG_STD + LOG_STD / 2
            return data + scaled @ scaled / 2, x * pull + scaled / LOG_STD
        slope = -xp.expm1(-3 * x)
        return data + (x - 1) @ (x - 1) / 2 - xp.log(slope).sum(), slope * (pull + x - 1) - 3 * (1 - slope)

    def whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mode of u, and a root of the inverse of the Gauss-Newton curvature there."""
        mode = optimize.minimize(self.energy, np.zeros(len(self.pull)), jac=True, method="L-BFGS-B").x
        x = self.state(mode, np)
        slope = x if self.is_lognormal else -np.expm1(-3 * x)
        own = np.full(len(x), LOG_STD**-2) if self.is_lognormal else slope**2 + 9 * (1 - slope)
        lower = np.linalg.cholesky(slope[:, None] * self.gram * slope + np.diag(own))
        return mode, linalg.solve_triangular(lower, np.eye(len(x)), lower=True).T


def _chain(density: _Density, mode: np.ndarray, root: np.ndarray, count: int, seed: int) -> tuple[Any, float, float]:
    """Return one of NumPyro's chains, and the seconds of its warm-up and of its draws."""
    import jax
    from numpyro.infer.hmc import hmc

    jax.config.update("jax_enable_x64", True)
    xp = jax.numpy

    def potential(gram: Any, root: Any, transposed: Any) -> Any:
        def forward(z: Any) -> tuple[Any, Any]:
            value, gradient = _Density(gram, density.pull, density.is_lognormal).energy(mode + root @ z, xp)
            return value, transposed @ gradient

        energy = jax.custom_vjp(lambda z: forward(z)[0])
        energy.defvjp(forward, lambda gradient, factor: (factor * gradient,))
        return energy

    matrices = tuple(map(xp.asarray, (density.gram, root, root.T)))
    start, advance = hmc(potential_fn_gen=potential)
    options = {"step_size": 0.1, "adapt_mass_matrix": False, "model_args": matrices, "rng_key": jax.random.key(seed)}
    state = start(xp.zeros(len(mode)), WARM_UP, **options)
    step = jax.jit(advance).lower(state, matrices).compile()
    positions, times = [], [time.perf_counter()]
    for _ in range(WARM_UP + count):
        state = step(state, matrices)
        positions.append(np.asarray(state.z))
        times.append(time.perf_counter())
    states = density.state(mode + np.array(positions[WARM_UP:]) @ root.T, np)
    return states, times[WARM_UP] - times[0], times[-1] - times[WARM_UP]


def _sizes(chains: np.ndarray) -> np.ndarray:
    return array_stats.ess(chains, method="bulk", chain_axis=0, draw_axis=1)


def _race(name: str, setting: Setting, n: int, count: int) -> None:
    """NumPyro makes `count` draws in each of two chains."""
    rng, is_lognormal = setting.rng(), "lognormal" in name
    forward = _plumes(n := setting.vary(n), rng)
    truth = stats.lognorm(LOG_STD, scale=np.exp(-(LOG_STD**2) / 2)) if is_lognormal else stats.truncnorm(-1, np.inf, 1)
    values = forward @ truth.rvs(n, rng) + rng.standard_normal(forward.shape[0])
    state, rows = fd.Space({"flux": pd.RangeIndex(n, name="cell")}), fd.Space({"xch4": pd.RangeIndex(len(values))})
    prior_cov = fd.Lognormal(fd.Independent().with_std(LOG_STD)) if is_lognormal else fd.Bounded(fd.Independent(), 0)
    problem = fd.Problem(
        fd.Vector(1.0, state), prior_cov, fd.Vector(values, rows), fd.Independent(), fd.Operator(forward, rows, state)
    )
    W = fd.aggregate.sum(state, by=np.arange(n) * REGIONS // n)
    with cluster():
        for _ in range(1 + (n < 1000)):  # a long run needs no warm-up
            with timing() as watch:
                posterior = fd.solve(problem)
                seconds = watch.elapsed - sum(watch.seconds.get(own, 0) for own in ("reduce observations", "sum tiles"))
        ours = (W @ posterior.mean).values + posterior.deviations(W).reshape(4, -1, REGIONS)

    density = _Density((forward.T @ forward).toarray(), forward.T @ values, is_lognormal)
    fitted = density.whitened()
    with process_pool() as pool:
        tasks = [pool.submit(_chain, density, *fitted, count, seed) for seed in (0, 1)]
        chains, warm_ups, runs = map(np.array, zip(*(task.result() for task in tasks), strict=True))
    theirs = chains @ W.dense().T
    size = _sizes(ours).min()
    # The least of ten estimates from short chains is low by chance, so NumPyro is credited with their median.
    baseline = warm_ups.mean() + runs.mean() * size / np.median(_sizes(theirs))
    errors = np.hypot(*(own.std(axis=(0, 1)) / _sizes(own) ** 0.5 for own in (ours, theirs)))
    score = np.abs((ours.mean(axis=(0, 1)) - theirs.mean(axis=(0, 1))) / errors).max()
    report(f"{name}: agreement", f"the totals' means within {score:.1f} Monte Carlo errors", "4 errors", score < 4)
    figure = f"{baseline / seconds:.1f}x: {size / seconds:.1f} effective draws a second against {size / baseline:.1f}"
    report(name, figure, "3x", baseline >= 3 * seconds)


def lognormal(setting: Setting) -> None:
    """n 200, m 5,000, a lognormal prior: effective draws a second, against NumPyro."""
    _race("lognormal", setting, 200, 1000)


def bounded(setting: Setting) -> None:
    """The same with a prior that is cut off at zero."""
    _race("bounded", setting, 200, 1000)


def large_lognormal(setting: Setting) -> None:
    """n 2,000, m 50,000, a lognormal prior: effective draws a second, against NumPyro."""
    _race("large lognormal", setting, 2000, 50)


def large_bounded(setting: Setting) -> None:
    """The same with a prior that is cut off at zero."""
    _race("large bounded", setting, 2000, 50)

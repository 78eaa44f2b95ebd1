"""An unknown error for each of 50 sites: effective draws of those for each second."""

import os
import time

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy import stats

import fipsdask as fd
from benchmarks.harness import Setting, cluster, report

LOG_STD, PRIOR_STD = 0.5, 0.5
WARM_UP, DRAWS = 300, 1500  # of each of NumPyro's two chains


def _numpyro(forward: np.ndarray, misfits: np.ndarray, sites: np.ndarray) -> tuple[np.ndarray, float]:
    """Return chain x draw x site from NUTS on the marginal likelihood, and its seconds once it is compiled."""
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2 --xla_cpu_multi_thread_eigen=false"
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro.infer import MCMC, NUTS, init_to_median

    numpyro.enable_x64()
    rows = [np.column_stack([PRIOR_STD * forward[sites == k], misfits[sites == k]]) for k in np.unique(sites)]
    stack, counts, size = jnp.array([each.T @ each for each in rows]), np.bincount(sites), forward.shape[1]

    def model() -> None:
        stds = numpyro.sample("stds", numpyro.distributions.LogNormal(0, LOG_STD).expand([len(counts)]))
        total = jnp.tensordot(stds**-2, stack, 1)
        factor = jnp.linalg.cholesky(total[:-1, :-1] + jnp.eye(size))
        half = jax.scipy.linalg.solve_triangular(factor, total[:-1, -1], lower=True)
        log_det = jnp.log(jnp.diag(factor)).sum() + counts @ jnp.log(stds)
        numpyro.factor("evidence", -0.5 * (total[-1, -1] - half @ half) - log_det)

    def chain(key: jax.Array) -> jax.Array:
        sampler = MCMC(
            NUTS(model, init_strategy=init_to_median), num_warmup=WARM_UP, num_samples=DRAWS, progress_bar=False
        )
        sampler.run(key)
        return sampler.get_samples()["stds"]

    keys = jax.random.split(jax.random.key(0), 2)
    compiled = jax.pmap(chain).lower(keys).compile()
    start = time.perf_counter()
    return np.asarray(compiled(keys)), time.perf_counter() - start


def _ours(problem: fd.Problem, size: int) -> tuple[pd.DataFrame, float]:
    start = time.perf_counter()
    return fd.solve(problem, effective_size=size).unknowns, time.perf_counter() - start


def many_unknowns(setting: Setting) -> None:
    """50 site errors, n 100, m 10,000, against NumPyro's NUTS given each site's statistics, to the same precision."""
    rng, m, n = setting.rng(), setting.vary(10_000), setting.vary(100)
    sites = np.sort(rng.choice(50, m, p=rng.dirichlet(np.full(50, 5))))
    forward = rng.exponential(1, (m, n)) * (rng.random((50, n)) < 0.3)[sites]
    values = forward @ rng.normal(1, PRIOR_STD, n) + rng.normal(0, rng.lognormal(0, LOG_STD, 50)[sites])
    state = fd.Space({"flux": pd.RangeIndex(n, name="cell")})
    rows = fd.Space({"ch4": pd.MultiIndex.from_arrays([sites, np.arange(m)], names=["site", "hour"])})
    prior = fd.Vector(1.0, state), fd.Independent().with_std(PRIOR_STD)
    errors = fd.Independent().with_std(fd.Unknown("sigma", stats.lognorm(LOG_STD), by="site"))
    problem = fd.Problem(*prior, fd.Vector(values, rows), errors, fd.Operator(forward, rows, state))

    chains, seconds = _numpyro(forward, values - forward.sum(axis=1), sites)
    sizes = array_stats.ess(chains, method="bulk", chain_axis=0, draw_axis=1)
    with cluster():
        runs = [_ours(problem, round(sizes.min())) for _ in range(1 + setting.repeats)][1:]
    table, theirs = runs[0][0], sizes.min() / seconds
    ours = np.median([found["effective_size"].min() / taken for found, taken in runs])
    error = table["std"] * np.sqrt(1 / sizes + 1 / table["effective_size"])
    score = abs((table["mean"] - chains.mean(axis=(0, 1))) / error).max()
    ratios = table["std"] / chains.std(axis=(0, 1))
    figure = f"means within {score:.1f} errors; stds {ratios.min():.2f} to {ratios.max():.2f}"
    report("many unknowns: agreement", figure, "4 errors", score < 4 and abs(ratios - 1).max() < 0.1)
    figure = f"{ours / theirs:.1f}x: {ours:,.0f} effective draws a second against {theirs:,.0f}"
    report("many unknowns", figure, "5x", ours >= 5 * theirs)

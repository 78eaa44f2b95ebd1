"""Records of many steps, with everything that the sequential method tells apart, and their dense answers."""

import numpy as np
import pandas as pd
from scipy import linalg, sparse

import fipsdask as fd

START, CELLS, SITES = pd.Timestamp("2020"), 4, 2
WHITE = fd.Independent()
SECTORS = ("exponential", "singular", "independent", "steps apart", "years apart", "shared", "sum", "smooth")
ERRORS = ("independent", "chain", "no nugget", "by day", "matern")


def apart(values):
    return np.abs(np.subtract.outer(values, values))


def dated(days):
    return START + pd.to_timedelta(np.asarray(days, float), "D")


def sector(kind, days, rng, masked):
    """Return the labels, the day of each, the model and its matrix."""
    day, x = np.repeat(days, CELLS), np.tile(np.arange(CELLS), len(days))
    if masked:
        kept = rng.permutation(len(day))[: len(day) * 4 // 5]
        day, x = day[kept], x[kept]
    index = pd.MultiIndex.from_arrays([dated(day), x, day // 4], names=["time", "x", "year"])
    t, d, year = apart(day), apart(x), apart(day // 4)
    along, near = fd.Exponential("time", "3D", across="year"), fd.Exponential("x", 2.0)
    model, matrix = {
        "exponential": (fd.Kronecker(along, near), np.exp(-t / 3 - d / 2)),
        "singular": (fd.Kronecker(along, fd.Gaussian("x", 1e5)), np.exp(-t / 3 - d**2 / 2e10)),
        "independent": (WHITE, np.eye(len(day))),
        "steps apart": (fd.Kronecker(fd.Independent(["time", "year"]), near), (t == 0) * np.exp(-d / 2)),
        "years apart": (fd.Exponential("time", "3D", within=["year", "x"]), (year + d == 0) * np.exp(-t / 3)),
        "shared": (fd.Constant(["year", "x"]), 1.0 * (year + d == 0)),
        "sum": (fd.Kronecker(along, near) + fd.Constant("x") + WHITE, np.exp(-t / 3 - d / 2) + (d == 0) + (t + d == 0)),
        "smooth": (fd.Kronecker(fd.Gaussian("time", "1D", across="year"), near), np.exp(-(t**2) / 2 - d / 2)),
    }[kind]
    std = rng.uniform(0.5, 2, len(day)) * (rng.random(len(day)) > 0.1)
    return index, day, model.with_std(std), std[:, None] * matrix * std


def errors(kind, site, day, rng):
    std, nugget = rng.uniform(0.3, 1, (2, len(day)))
    std *= (rng.random(len(day)) > 0.1) | (kind == "no nugget")
    t, white = apart(day), WHITE.with_std(nugget)
    model, matrix = {
        "independent": (WHITE, np.eye(len(day))),
        "chain": (fd.Exponential("time", "2D", within="site", across=...), np.exp(-t / 2)),
        "no nugget": (fd.Exponential("time", "2D", within="site", across=...), np.exp(-t / 2)),
        "by day": (fd.Constant(["site", "day"]), apart(np.floor(day)) == 0),
        "matern": (fd.Matern("time", "1D", within="site", across=...), (1 + 3**0.5 * t) * np.exp(-(3**0.5) * t)),
    }[kind]
    matrix = std[:, None] * matrix * (apart(site) == 0) * std
    if kind == "no nugget":
        return model.with_std(std), matrix
    return model.with_std(std) + white, matrix + np.diag(nugget**2)


def record(sectors=("exponential",), noise="chain", masked=False, flat=False, lag=3, steps=14, m=60, seed=0):
    """Return a Problem and the arrays of its Dense reference. The steps are irregular, and the rows in no order."""
    rng = np.random.default_rng(seed)
    days = np.cumsum(rng.integers(1, 3, steps))
    slots = rng.choice(8 * days[-1] * SITES, m, replace=False)
    site, day = slots % SITES, 1 + slots // SITES / 8
    if noise != "no nugget":
        day = np.floor(2 * day) / 2  # so that rows share times
    blocks, models, matrices, columns = {}, {}, [], []
    for k, kind in enumerate(sectors):
        blocks[f"s{k}"], own, models[f"s{k}"], matrix = sector(kind, days[:: k + 1], rng, masked)
        back = day[:, None] - own
        columns.append((back >= 0) * (back < lag + k) * (rng.random(back.shape) < 0.7) * rng.random(back.shape))
        matrices.append(matrix)
    weeks, week = np.unique(day // 7 * SITES + site, return_inverse=True)
    blocks["offset"] = pd.MultiIndex.from_arrays([dated(weeks // SITES * 7), weeks % SITES], names=["time", "site"])
    blocks["bias"] = pd.Index(["slope", "swing"], name="term")
    models |= {"offset": fd.Flat() if flat else WHITE.with_std(2), "bias": WHITE.with_std(0.5)}
    H = np.hstack([*columns, np.eye(len(weeks))[week], np.column_stack([day / days[-1], np.sin(day)])])
    B = linalg.block_diag(*matrices, (0 if flat else 4) * np.eye(len(weeks)), np.eye(2) / 4)

    names = ["site", "time", "day", "id"]
    rows = fd.Space({"ch4": pd.MultiIndex.from_arrays([site, dated(day), np.floor(day), slots], names=names)})
    state, (obs_cov, R) = fd.Space(blocks), errors(noise, site, day, rng)
    x0, y = rng.normal(1, 1, state.size), rng.normal(3, 3, m)
    forward = fd.Operator(sparse.csr_array(H), rows, state)
    problem = fd.Problem(fd.Vector(x0, state), models, fd.Vector(y, rows), obs_cov, forward)
    return problem, {"H": H, "B": B, "R": R, "x0": x0, "y": y}


def banded(steps, cells, rows=2, lag=2, first=0, timescale=None):
    """Return daily steps, with the rows of the days from `first` on. A longer record starts like a shorter one."""
    days = dated(np.arange(steps))
    state = fd.Space({"flux": pd.MultiIndex.from_product([days, range(cells)], names=["time", "x"])})
    observed = fd.Space({"ch4": pd.MultiIndex.from_product([days[first:], range(rows)], names=["time", "site"])})
    numbers = np.arange(first * rows, steps * rows)
    row, back = np.divmod(np.arange(len(numbers) * lag * cells), lag * cells)
    columns = (numbers[row] // rows + 1) * cells - 1 - back
    entries = (1 + np.sin(numbers[row] * 1.7 + back**2))[columns >= 0], (row[columns >= 0], columns[columns >= 0])
    forward = fd.Operator(sparse.csr_array(entries, (observed.size, state.size)), observed, state)
    prior_cov = fd.Kronecker(fd.Exponential("time", "2D"), fd.Exponential("x", 3.0))
    obs_cov = WHITE if timescale is None else WHITE + fd.Exponential("time", timescale, within="site")
    return fd.Problem(fd.Vector(1.0, state), prior_cov, fd.Vector(5 * np.cos(numbers), observed), obs_cov, forward)

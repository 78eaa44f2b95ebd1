"""A transport model and its adjoint as H: the products that totals take, against SciPy's conjugate gradients."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

import fipsdask as fd
from benchmarks.harness import Setting, report

PERIODS, STEPS = 6, 40  # of the fluxes, and of the model in each
SAMPLED_EVERY = 2  # steps
LENGTH, TIMESCALE, PRIOR_STD, ERROR = 6.0, 2.0, 0.5, 2.0
ACCURACY = 0.01


class Transport(LinearOperator):
    """Upwind advection and diffusion on a grid with open edges, in a wind that turns, sampled at some towers."""

    def __init__(self, height: int, width: int, towers: int, rng: np.random.Generator) -> None:
        self.cells, self.runs = height * width, 0
        self.towers = rng.choice(self.cells, towers, replace=False)
        angles = np.cumsum(rng.normal(0, 0.15, PERIODS * STEPS))
        self.moves = [
            sparse.kron(_move(height, 0.7 * np.sin(angle)), _move(width, 0.7 * np.cos(angle)), format="csr")
            for angle in angles
        ]
        self.moves_back = [move.T.tocsr() for move in self.moves]
        super().__init__(float, (len(angles) // SAMPLED_EVERY * towers, PERIODS * self.cells))

    def _matmat(self, fluxes: np.ndarray) -> np.ndarray:
        self.runs += (count := fluxes.shape[1])
        fluxes, air, seen = np.ascontiguousarray(fluxes).reshape(PERIODS, self.cells, count), 0.0, []
        for step, move in enumerate(self.moves):
            air = move @ (air + fluxes[step // STEPS])
            if step % SAMPLED_EVERY == SAMPLED_EVERY - 1:
                seen.append(air[self.towers])
        return np.concatenate(seen)

    def _rmatmat(self, weights: np.ndarray) -> np.ndarray:
        self.runs += (count := weights.shape[1])
        weights, air = weights.reshape(-1, len(self.towers), count), np.zeros((self.cells, count))
        fluxes = np.zeros((PERIODS, self.cells, count))
        for step in reversed(range(len(self.moves))):
            if step % SAMPLED_EVERY == SAMPLED_EVERY - 1:
                air[self.towers] += weights[step // SAMPLED_EVERY]
            air = self.moves_back[step] @ air
            fluxes[step // STEPS] += air
        return fluxes.reshape(-1, count)


def _move(size: int, wind: float, diffusion: float = 0.1) -> sparse.dia_array:
    ahead, behind = max(wind, 0) + diffusion, max(-wind, 0) + diffusion
    return sparse.diags_array([ahead, 1 - ahead - behind, behind], offsets=[-1, 0, 1], shape=(size, size))


@dataclass(frozen=True)
class Case:
    model: Transport
    problem: fd.Problem
    totals: fd.Operator  # of four regions in each period
    root: LinearOperator  # of the prior covariance

    @classmethod
    def of(cls, setting: Setting) -> Case:
        rng, height, width = setting.rng(), setting.vary(28), setting.vary(36)
        model = Transport(height, width, setting.vary(16), rng)
        labels = pd.MultiIndex.from_product([range(PERIODS), range(height), range(width)], names=["t", "y", "x"])
        state, rows = fd.Space({"flux": labels}), fd.Space({"air": range(model.shape[0])})
        t, y, x = (labels.get_level_values(name).to_numpy() for name in labels.names)
        places = (y + 1j * x)[: model.cells]
        in_time = PRIOR_STD * np.linalg.cholesky(np.exp(-np.abs(np.subtract.outer(*[range(PERIODS)] * 2)) / TIMESCALE))
        in_space = np.linalg.cholesky(np.exp(-np.abs(np.subtract.outer(places, places)) / LENGTH))
        root = LinearOperator(
            (state.size, state.size),
            lambda u: (in_time @ u.reshape(PERIODS, -1) @ in_space.T).ravel(),
            lambda u: (in_time.T @ u.reshape(PERIODS, -1) @ in_space).ravel(),
            dtype=float,
        )
        observed = model @ (1 + root @ rng.normal(size=state.size)) + ERROR * rng.normal(size=rows.size)
        spread = fd.Kronecker(fd.Exponential("t", TIMESCALE), fd.Exponential(["y", "x"], LENGTH)).with_std(PRIOR_STD)
        errors, forward = fd.Independent().with_std(ERROR), fd.Operator(model, rows, state)
        problem = fd.Problem(fd.Vector(1.0, state), spread, fd.Vector(observed, rows), errors, forward)
        region = 4 * t + 2 * (2 * y // height) + 2 * x // width
        totals = fd.Operator(np.eye(4 * PERIODS)[region].T, fd.Space({"total": range(4 * PERIODS)}), state)
        return cls(model, problem, totals, root)

    def ours(self, tolerance: float | None) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the products, with those of the check of the adjoint, and the totals' means and stds."""
        self.model.runs = 0
        posterior = fd.solve(self.problem, tolerance=tolerance)
        stds = posterior.uncertainty(self.totals)["posterior_std"].to_numpy()
        return self.model.runs, (self.totals @ posterior.mean).values, stds

    def by_cg(self, means: np.ndarray, stds: np.ndarray) -> tuple[int, int]:
        """Return the products if each solve stops at the error bound, and if it could stop once it is right.

        No user can do the second, which needs the answer.
        """
        whitened = LinearOperator(self.model.shape, self.model.matvec, self.model.rmatvec, dtype=float) @ self.root
        precision = LinearOperator(self.root.shape, lambda u: u + whitened.T @ (whitened @ u) / ERROR**2, dtype=float)
        weights, prior = self.totals.dense(), self.problem.prior.values
        sides = [self.root.T @ row for row in weights]

        def iterates(right: np.ndarray, allowed: float) -> np.ndarray:
            found: list[np.ndarray] = []
            cg(precision, right, rtol=0, atol=allowed, callback=lambda u: found.append(u.copy()))
            return np.array(found)

        steps = iterates(whitened.T @ (self.problem.obs.values - self.model @ prior) / ERROR**2, ACCURACY)
        errors = [np.abs((weights @ prior + steps @ np.transpose(sides) - means) / stds).max(axis=1)]
        for side, std in zip(sides, stds, strict=True):
            variances = iterates(side, np.sqrt(2 * ACCURACY) * std) @ side
            errors.append(np.abs(np.sqrt(variances) / std - 1))
        if max(each[-1] for each in errors) > ACCURACY:
            raise AssertionError("The answers differ.")
        bounded, right = sum(map(len, errors)), sum(1 + int(np.argmax(each <= ACCURACY)) for each in errors)
        return 2 + 2 * bounded, 2 + 2 * right


def matrix_free(setting: Setting) -> None:
    """The runs of an advection-diffusion model and its adjoint for 24 totals to 1%, against SciPy's CG."""
    case = Case.of(setting)
    (by_default, means, stds), (ours, rough_means, rough_stds) = case.ours(None), case.ours(ACCURACY)
    np.testing.assert_allclose(rough_stds, stds, rtol=ACCURACY)
    np.testing.assert_allclose((rough_means - means) / stds, 0, atol=ACCURACY)
    bounded, right = case.by_cg(means, stds)
    for name, count, theirs, how in (
        ("matrix-free, 1%", ours, bounded, "CG to the same bound"),
        ("matrix-free, 1%", ours, right, "CG stopped by the true answer"),
        ("matrix-free, default", by_default, bounded, "CG to 1%"),
    ):
        report(
            name, f"{theirs / count:.2f}x: {count:,} products against {theirs:,} of {how}", "2x", theirs >= 2 * count
        )

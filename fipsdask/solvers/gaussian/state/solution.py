"""The state method. With B = LLᵀ and G = HᵀR⁻¹H, factor P = D + γLᵀGL = CCᵀ. Then Ŝ = LP⁻¹Lᵀ.

D is the identity, but for a zero at each flat element. B is never inverted, so zero stds and singular kernels need
no care.
"""

from dataclasses import dataclass

import numpy as np

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import Floats, ValueOrRef, column_dots, fetch, unit_panel
from fipsdask.linalg.covariances.roots import Root, times_in_place
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.tiles import Lower, Symmetric
from fipsdask.solvers.gaussian.protocol import (
    Solution,
)
from fipsdask.solvers.statistics.triangles import upper_triangle

CORRECTIONS = 3


@dataclass(frozen=True, eq=False)
class StateSolution(Solution):
    root: Root  # L
    proper: Floats  # D
    factor: Lower  # C
    gram: Symmetric | ValueOrRef[Floats]  # G, or in the square-root form rows [T, Td] with TᵀT = G
    misfit: float

    def spread(self, panel: Floats) -> Floats:
        half = self.factor.solve(self.root.T @ panel, overwrite=True)
        return column_dots(half, half)

    def covariance_times(self, panel: Floats) -> Floats:
        return self.root @ self.factor.solve_both(self.root.T @ panel)

    def kernel_times(self, panel: Floats) -> Floats:
        if isinstance(self.gram, Symmetric):
            return self.covariance_times(self.gamma * self.gram.times(panel))
        triangle = fetch(self.gram).reshape(-1, len(self.shift) + 1)[:, :-1]
        # A @ panel is the estimate from the data T @ panel. Each correction regains what P⁻¹ loses of its digits.
        step = np.zeros((self.factor.size, panel.shape[1]))
        for _ in range(1 + CORRECTIONS):
            pull = self.root.T @ (self.gamma * triangle.T @ (triangle @ (panel - self.root @ step)))
            step += self.factor.solve_both(pull - self.proper[:, None] * step)
        return self.root @ step

    def deviates(self, noise: RandomStreams) -> Floats:
        normals = noise.normal("posterior", self.factor.size)
        return times_in_place(self.root, self.factor.solve(normals, transposed=True, overwrite=True))

    def root_columns(self, columns: slice) -> Floats:
        """Return some columns of LC⁻ᵀ, a root of Ŝ."""
        return self.root @ self.factor.solve(unit_panel(self.factor.size, columns), transposed=True, overwrite=True)

    def dofs(self, columns: slice | None = None) -> float:
        """Return tr A = tr(I - DP⁻¹), or some columns' part of it."""
        columns = columns or slice(0, self.factor.size)
        half = self.factor.solve(unit_panel(self.factor.size, columns), overwrite=True)
        return float((1 - self.proper[columns] * column_dots(half, half)).sum())


def factor_by_qr(rows: Floats, root: Root, proper: Floats) -> tuple[Lower, Floats, float]:
    """Return C, the step L⁻¹(mean - prior) and the misfit, from the QR of [TL, Td; D, 0] for the rows [T, Td]."""
    width = root.shape[1]
    data = np.column_stack([(root.T @ rows[:, :-1].T).T, rows[:, -1]])
    prior_rows = np.eye(width, width + 1) * proper[:, None]
    upper = upper_triangle(np.concatenate([data, prior_rows]))
    if not (pivots := np.diagonal(upper)[:-1]).all():
        raise NotPositiveError(int(np.abs(pivots).argmin()))
    upper[:-1] *= np.sign(pivots)[:, None]
    lower = Lower([0, width], {(0, 0): np.ascontiguousarray(upper[:-1, :-1].T)})
    return lower, lower.solve(upper[:-1, -1:], transposed=True)[:, 0], float(upper[-1, -1] ** 2)

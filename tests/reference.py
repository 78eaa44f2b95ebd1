"""The textbook solution of y = Hx + c + e in dense matrices, which shares no code with the package."""

import numpy as np


class Dense:
    """The posterior of x ~ N(x0, B) given y = Hx + offset + e, with e ~ N(0, R / gamma).

    It works in observation space, so B may be singular or indefinite. Rows where y is NaN are left out.
    """

    def __init__(self, H, B, R, x0, y, offset=0, gamma=1):
        H, B, R, x0, y = (np.asarray(array, dtype=float) for array in (H, B, R, x0, y))
        used = ~np.isnan(y)
        d = (y - H @ x0 - offset)[used]
        H, R = H[used], R[np.ix_(used, used)] / gamma
        S = H @ B @ H.T + R
        gain = np.linalg.solve(S, H @ B).T
        misfit = d @ np.linalg.solve(S, d)
        sign, logdet = np.linalg.slogdet(S)

        self.mean = x0 + gain @ d
        self.kernel = gain @ H
        self.cov = B - self.kernel @ B
        self.dofs = np.trace(self.kernel)
        self.reduced_chi2 = misfit / len(d) if len(d) else np.nan
        self.log_evidence = -0.5 * (misfit + logdet + len(d) * np.log(2 * np.pi)) if sign > 0 else np.nan

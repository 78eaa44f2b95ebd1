"""Tables that describe a posterior which chains have sampled."""

import numpy as np
import pandas as pd

from fipsdask.model.vector import Vector
from fipsdask.solvers.lognormal.solver import Samples
from fipsdask.solvers.unknowns.mixture import SUMMARY_QUANTILES


def diagnostics(samples: Samples, variances: Vector) -> pd.DataFrame:
    r_hat, size = samples.r_hat[: len(variances)], samples.effective_size[: len(variances)]
    error = np.sqrt(variances.values / np.nan_to_num(size, nan=np.inf))
    return pd.DataFrame({"r_hat": r_hat, "effective_size": size, "mean_error": error}, variances.space.index)


def unknowns(samples: Samples, labels: pd.Index) -> pd.DataFrame:
    values, own = samples.unknowns, slice(-len(labels), None)
    columns = {"mean": values.mean(axis=0), "std": values.std(axis=0, ddof=1)}
    columns |= {f"q{q}": np.quantile(values, q, axis=0) for q in SUMMARY_QUANTILES}
    return pd.DataFrame(columns | {"r_hat": samples.r_hat[own], "effective_size": samples.effective_size[own]}, labels)

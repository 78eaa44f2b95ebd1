"""Means of a site's receptors over windows of time. Observations, footprints and baselines all get the same weights."""

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.linalg.arrays import Sparse
from fipsdask.study.observations.filters import LeftOut, without

SAME = ["species", "units", "site", "is_held", "time"]  # which a mean takes from its first receptor
AVERAGED = ["lat", "lon", "height", "value", "signal", "baseline", "offset"]


def _windows(rows: pd.DataFrame) -> pd.Series:
    """Number the means. A receptor that lies in no window is a mean of its own."""
    alone = np.where(rows["window"].isna(), np.arange(len(rows)), -1)
    keys = rows[["species", "is_held", "site", "window"]].assign(alone=alone)
    return keys.groupby(list(keys), dropna=False, sort=False).ngroup()


def well_covered(rows: pd.DataFrame, left_out: LeftOut) -> pd.DataFrame:
    """Leave out the means of fewer receptors than their section asks for."""
    if not (rows["least"] > 1).any():
        return rows
    groups = rows["least"].groupby(_windows(rows))
    return without(rows, groups.transform("size") < groups.transform("max"), "too few for a mean", left_out)


def averaged(rows: pd.DataFrame) -> tuple[pd.DataFrame, Sparse]:
    """Return the means of rows that are in order of site and time, and the matrix that takes those means.

    The model has each receptor's own footprint, so the spread between receptors is signal, and no error. With the
    correlation r between their measurements' errors, the mean's variance is (1 - r) Σσ² / n² + r (Σσ / n)².
    """
    numbers = _windows(rows).to_numpy() if rows["window"].notna().any() else np.arange(len(rows))
    sizes = np.bincount(numbers)
    weights = sparse.csr_array((1 / sizes[numbers], (numbers, np.arange(len(rows)))), (len(sizes), len(rows)))
    if len(sizes) == len(rows):
        means = rows[[*SAME, "begin", "end", *AVERAGED, "std", "count"]]
        return means.assign(footprints=1).reset_index(drop=True), weights
    turns = ((rows["lon"] - rows["lon"].groupby(numbers).transform("first")) / 360).round()
    groups = rows.assign(lon=rows["lon"] - 360 * turns).groupby(numbers)  # so that a track may cross 180°
    means = groups.agg(
        dict.fromkeys(SAME, "first") | {"begin": "min", "end": "max"} | dict.fromkeys(AVERAGED, "mean"),
    )
    stds, shared = rows["std"].to_numpy(), weights @ rows["correlation"].to_numpy()
    variance = (1 - shared) * (weights @ stds**2) / sizes + shared * (weights @ stds) ** 2
    return means.assign(std=np.sqrt(variance), count=groups["count"].sum(), footprints=sizes), weights

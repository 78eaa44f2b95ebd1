"""Means of each receptor's observations, and of a site's receptors over windows of time."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Sparse
from fipsdask.study.observations.filters import LeftOut, without
from fipsdask.study.observations.matching import NEAR_METRES, NEAR_SHARE

SAME = ["species", "units", "site", "is_held", "time"]  # which a mean takes from its first receptor
AVERAGED = ["lat", "lon", "height", "value", "signal", "baseline", "offset"]


def by_receptor(obs: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each receptor of some observations. Its `std` combines the stated ones and the spread."""
    if len(long := obs[obs["duration"] > 1.01 * obs["period"]]):
        row = long.iloc[0]
        raise InputError(
            f"The observation at {row['site']!r} at {row['time']} is a mean over {row['duration']}, but its footprint "
            f"is for {row['period']}. Give finer observations, or the footprints' true 'period'."
        )
    groups = obs.assign(variance=obs["std"] ** 2).groupby("receptor")
    low, high = groups["height"].min(), groups["height"].max()
    if len(mixed := low.index[high - low > np.maximum(NEAR_METRES, NEAR_SHARE * high)]):
        raise InputError(
            f"Observations at {groups['site'].first()[mixed[0]]!r} from {low[mixed[0]]:g} m and {high[mixed[0]]:g} m "
            "would be averaged for one footprint. Pick its inlet under [[observations]], with height = ..."
        )
    means = groups[["value", "background", "variance"]].mean()
    std = np.sqrt(means.pop("variance").fillna(0) + groups["value"].var(ddof=0))
    window = groups["window"].quantile(0.5, interpolation="lower")  # a receptor goes where most of its samples do
    means = means.assign(window=window, least=groups["least"].max(), correlation=0.0)
    return means.assign(std=std, count=groups.size(), kernel_sum=1.0, site=groups["site"].first())


def super_observations(obs: pd.DataFrame) -> pd.DataFrame:
    """Return what `by_receptor` does, for soundings, whose errors are correlated."""
    rows = by_receptor(obs)
    stds = obs["std"].fillna(obs.groupby("receptor")["value"].transform("std")).fillna(0)
    groups = obs.assign(std=stds, variance=stds**2).groupby("receptor")
    means = groups[["std", "variance", "correlation", "kernel_sum", "prior_terms"]].mean()
    std = _std_of_mean(means["std"], means["variance"], rows["count"], means["correlation"])
    return rows.assign(std=std, **means[["kernel_sum", "prior_terms", "correlation"]])


def _std_of_mean(mean_std: Any, mean_variance: Any, count: Any, correlation: Any) -> Any:
    """Errors with the correlation r give a mean the variance (1 - r) Σσ² / n² + r (Σσ / n)²."""
    return np.sqrt((1 - correlation) * mean_variance / count + correlation * mean_std**2)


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


def by_window(rows: pd.DataFrame) -> tuple[pd.DataFrame, Sparse]:
    """Return the means of rows that are in order of site and time, and the matrix that takes those means.

    The model has each receptor's own footprint, so the spread between receptors is signal, and no error.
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
    std = _std_of_mean(weights @ stds, weights @ stds**2, sizes, shared)
    return means.assign(std=std, count=groups["count"].sum(), footprints=sizes), weights

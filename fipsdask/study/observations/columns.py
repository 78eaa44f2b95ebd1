"""Observations of whole columns of air, as a footprint sees them: one super-observation for each footprint."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.readers.footprint_files.catalog import File
from fipsdask.study.observations.matching import NEAR_KM, match, match_soundings
from fipsdask.study.observations.means import by_receptor, super_observations
from fipsdask.study.settings.measurements import Footprints
from fipsdask.study.steps import Period

REMOVED = "prior_terms_removed = true under [[observations]]"


def with_extent(receptors: pd.DataFrame, section: Footprints, files: Sequence[File]) -> pd.DataFrame:
    """Add what a run file says of its footprints: how far up their columns reach, and how far around."""
    top = None if section.top is None else units.required(section.top, "m", "top")
    for key, given in (("max_level", section.max_level), ("top", top)):
        if given is None:
            continue
        if len(other := receptors[(receptors[key] - given).abs() > 0.5]):
            raise InputError(
                f"{files[other['file'].iloc[0]].path} states that its {key!r} is {other[key].iloc[0]:g}, and the run "
                f"file {given:g}. Remove the key."
            )
        receptors = receptors.assign(**{key: float(given)}, is_column=True)
    radius = NEAR_KM if section.radius is None else units.required(section.radius, "km", "radius")
    if radius <= 0 or (top is not None and top <= 0):
        raise InputError("A column's 'radius' and 'top' must be above zero.")
    if section.radius is not None and not receptors["is_column"].any():
        raise InputError(f"'radius' is for columns, and {files[0].path} holds footprints of points. Remove the key.")
    return receptors.assign(radius=radius)


def observed(
    receptors: pd.DataFrame, obs: pd.DataFrame, period: Period, files: Sequence[File]
) -> tuple[pd.DataFrame, Counter[str]]:
    """Return a row for each receptor that has observations, and a count of the other observations.

    Soundings meet footprints of columns, and all other observations meet footprints of points. A row's `background`
    holds the retrieval's prior terms too, and `kernel_sum` is what one unit more of the background adds to it.
    """
    is_sounding, is_column = obs["is_column"].astype(bool), receptors["is_column"]
    if is_sounding.any() and len(receptors) and not is_column.any():
        raise InputError(
            f"{obs['origin'][is_sounding].iloc[0].path} holds means over columns of air, but "
            f"{files[receptors['file'].iloc[0]].path} is the footprint of a point. Give footprints of columns. If "
            'these are, say how far up they reach under [[footprints]], like max_level = 17 or top = "3 km". If the '
            'values are from an inlet, write format = "netcdf" under [[observations]].'
        )
    points, left_out = match(receptors[~is_column], obs[~is_sounding], period)
    if is_column.any() and not is_sounding.any() and left_out["no footprint at its site"]:
        strays = obs[~obs["key"].isin(points["key"])]
        raise _without_kernel((strays if len(strays) else obs).iloc[0], files[receptors["file"][is_column].iloc[0]])
    rows = by_receptor(points)
    if not is_sounding.any():
        return rows, left_out
    soundings, unmatched = match_soundings(receptors[is_column], obs[is_sounding], period)
    left_out += unmatched
    if not len(soundings):
        return rows, left_out
    soundings = pd.concat([_weighted(own, receptors, files) for _, own in soundings.groupby("file")])
    left_out["a gap in its kernel or prior profile"] = int(soundings["prior_terms"].isna().sum())
    columns = super_observations(soundings.dropna(subset="prior_terms"))
    # A spectrometer beside a tower has errors and offsets of its own.
    columns["site"] = columns["site"].mask(columns["site"].isin(rows["site"]), columns["site"] + "-column")
    return pd.concat([rows, columns]), left_out


def _without_kernel(row: pd.Series, footprints: File) -> InputError:
    return InputError(
        f"{footprints.path} holds footprints of columns, but {row['origin'].path} has no averaging kernel, so the "
        "retrieval's prior cannot be accounted for. Give the retrieval's own files or, if the values have lost their "
        f"prior terms already, write {REMOVED}."
    )


def _weighted(obs: pd.DataFrame, receptors: pd.DataFrame, files: Sequence[File]) -> pd.DataFrame:
    """Give the soundings of one file their `prior_terms` and `kernel_sum`, and weight their background."""
    origin, own = obs["origin"].iloc[0], receptors.loc[obs["receptor"], ["file", "max_level", "top"]]
    retrieval, source = origin.retrieval, origin.source
    is_reduced = source.prior_terms_removed or retrieval.is_reduced
    if is_reduced and retrieval and len(other := own[(own["max_level"] - retrieval.max_level).abs() > 0]):
        raise InputError(
            f"{origin.path} has lost the prior terms for the 'max_level' {retrieval.max_level:g}, but that of "
            f"{files[other['file'].iloc[0]].path} is {other['max_level'].iloc[0]:g}. Give the retrieval's own files."
        )
    if retrieval and retrieval.has_kernel:
        if len(silent := own["file"][own["max_level"].isna() & own["top"].isna()]):
            raise InputError(
                f"{files[silent.iloc[0]].path} does not say how far up its column reaches. Say so under "
                '[[footprints]], like max_level = 17 for the retrieval\'s levels or top = "3 km" above the ground.'
            )
        terms, sums = retrieval.terms(obs["sounding"].to_numpy(), own["max_level"].to_numpy(), own["top"].to_numpy())
        terms = terms * (0.0 if is_reduced else origin.factor)
    elif is_reduced:
        terms, sums = 0.0, source.kernel_sum or np.nan
        if source.kernel_sum is None and obs["background"].any():
            raise InputError(
                f"A column holds only a share of the background, which is unknown since {origin.path} has no "
                "averaging kernel. Give it under [[observations]], like kernel_sum = 0.96, or 1 if the background "
                "is weighted already."
            )
    else:
        raise _without_kernel(obs.iloc[0], files[own["file"].iloc[0]])
    background = obs["background"] * np.nan_to_num(sums) + terms
    return obs.assign(prior_terms=terms, kernel_sum=sums, background=background, correlation=source.error_correlation)

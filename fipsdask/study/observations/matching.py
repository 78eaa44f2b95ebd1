"""Find each observation's receptor, by site or place, then by height, and then by time."""

from collections import Counter

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, cut
from fipsdask.linalg.covariances.lattice import on_unit_sphere
from fipsdask.model.covariances.correlation import EARTH_RADIUS_KM
from fipsdask.study.steps import Period

NEAR_KM = 1.0
CANDIDATES = 16  # places near an observation, of which one may be of its time
NEAR_METRES, NEAR_SHARE = 5.0, 0.1  # of a height: models release particles at a rounded one
SOUNDINGS = 2**16  # that are matched at a time
ROUNDED_SECONDS, SAME_PLACE_KM = 1.0, 0.05  # by which a footprint's time and place may differ from its sounding's


def match(receptors: pd.DataFrame, obs: pd.DataFrame, period: Period) -> tuple[pd.DataFrame, Counter[str]]:
    """Return the observations that have a `receptor`, with its `period`, and a count of the others.

    A receptor's period runs from `begin` to `end`.
    """
    # A period that ends at its stamp holds that instant, and not the one at which it begins.
    nudge = (receptors["time"] == receptors["end"]).astype(int) * pd.Timedelta("1ms")
    receptors = receptors.assign(begin=receptors["begin"] + nudge, end=receptors["end"] + nudge)
    stations, at = _stations(receptors, obs)
    _check_names(obs.assign(station=at)[at >= 0])
    inlets, through = _inlets(receptors.assign(station=stations), obs.assign(station=at))
    obs = obs.join(_latest_begun(receptors.assign(inlet=inlets), obs.assign(inlet=through)))
    is_matched = obs["middle"] < obs["end"]
    reasons = np.select(
        [~period.holds(obs["middle"].to_numpy()), at < 0, through < 0],
        ["outside the period", "no footprint at its site", "no footprint at its height"],
        "no footprint at its time",
    )
    return obs[is_matched].astype({"receptor": int}), Counter(reasons[~is_matched].tolist())


def match_soundings(receptors: pd.DataFrame, obs: pd.DataFrame, period: Period) -> tuple[pd.DataFrame, Counter[str]]:
    """Return what `match` does, for columns. Names count only where a sounding or a footprint states no place."""
    placed = receptors.dropna(subset=["lat", "lon"])
    names = receptors["site"].drop(placed.index).fillna(receptors["folder"]).map(str.casefold)
    is_placed = obs[["lat", "lon"]].notna().all(axis=1) & ~obs["key"].isin(names) & (len(placed) > 0)
    named, left_out = match(receptors, obs[~is_placed].assign(height=np.nan), period)
    _check_together(named, receptors)
    if not len(obs := obs[is_placed]):
        return named, left_out
    found = np.concatenate([_own_footprints(placed, obs.iloc[some]) for some in cut(len(obs), SOUNDINGS)])
    is_inside = period.holds(obs["middle"].to_numpy())
    left_out.update(np.where(is_inside, "no footprint at its place and time", "outside the period")[found < 0].tolist())
    own = placed.iloc[found[found >= 0]]
    obs = obs[found >= 0].assign(receptor=own.index, period=own["period"].to_numpy())
    return pd.concat([named, obs]), left_out


def _own_footprints(receptors: pd.DataFrame, obs: pd.DataFrame) -> Ints:
    """Return each sounding's nearest receptor within its `radius` and period, or -1. At one place, time decides."""
    time, begin, end = (_seconds(receptors[name]) for name in ("time", "begin", "end"))
    times, radius = _seconds(obs["middle"])[:, None], receptors["radius"].to_numpy()
    own, theirs = _points(receptors[["lat", "lon"]]), _points(obs[["lat", "lon"]])
    # Time is a fourth axis, or the passes of other days would crowd out the right one.
    speed = radius.max() / ((end - begin).max() + ROUNDED_SECONDS)
    tree, count = KDTree(np.column_stack([own, speed * time])), min(CANDIDATES, len(own))
    near = tree.query(np.hstack([theirs, speed * times]), range(1, count + 1), distance_upper_bound=2 * radius.max())[1]
    near = np.minimum(near, len(own) - 1)
    distances = np.linalg.norm(own[near] - theirs[:, None], axis=2)
    fits = (distances <= radius[near]) & (times >= begin[near] - ROUNDED_SECONDS)
    fits &= np.where(time[near] == end[near], times <= end[near], times < end[near])
    distances = np.where(fits, distances, np.inf)
    is_nearest = fits & (distances <= distances.min(axis=1, keepdims=True) + SAME_PLACE_KM)
    best = np.where(is_nearest, np.abs(times - time[near]), np.inf).argmin(axis=1)
    return np.where(fits.any(axis=1), near[np.arange(len(near)), best], -1)


def _seconds(times: pd.Series) -> Floats:
    return np.asarray(times.to_numpy("M8[us]").astype(np.int64) / 1e6)


def _check_together(obs: pd.DataFrame, receptors: pd.DataFrame) -> None:
    """A footprint that states no place would take all of a satellite's track during its period."""
    first = obs.groupby("receptor")[["lat", "lon"]].transform("first")
    distances = np.linalg.norm(_points(obs[["lat", "lon"]]) - _points(first), axis=1)
    if len(far := obs[distances > 2 * receptors["radius"][obs["receptor"]].to_numpy()]):
        raise InputError(
            f"Soundings in {far['origin'].iloc[0].path} up to {np.nanmax(distances):.0f} km apart would share the "
            f"footprint at {receptors['time'][far['receptor'].iloc[0]]}, which states no place. Give the footprints "
            "'release_lat' and 'release_lon', or a larger 'radius'."
        )


def _check_names(obs: pd.DataFrame) -> None:
    """Files that state no site lend it their names. One tower in several would get an offset and errors for each."""
    stations = obs.groupby("station")
    if len(mixed := obs[obs["is_unnamed"] & (stations["key"].transform("nunique") > 1)]):
        names = obs["site"][obs["station"] == mixed["station"].iloc[0]].unique()
        raise InputError(
            f"The observations of {names[0]!r} and {names[1]!r} are at one place, and a file that states no site is "
            'taken for one of its own. Name it under [[observations]], like site = "TAC".'
        )


def _latest_begun(receptors: pd.DataFrame, obs: pd.DataFrame) -> pd.DataFrame:
    """Return for each observation the last `receptor` of its inlet to have begun, with its `end` and `period`."""
    own = receptors.sort_values("time", kind="stable").reset_index(names="receptor")
    # Periods that overlap share the time between their receptors, so that none takes a nearer one's observations.
    gap = own.groupby("inlet")["time"].diff()
    if len(same := own[gap == pd.Timedelta(0)]):
        raise InputError(
            f"Several footprints at {same['time'].iloc[0]} would take the same observations. "
            "Give the observations a 'lat' and a 'lon', or give each receptor once."
        )
    lead = (own["time"] - own["begin"]).astype("m8[ns]") * (gap / own["period"]).fillna(1).clip(upper=1)
    own = own[["inlet", "receptor", "end", "period"]].assign(middle=(own["time"] - lead).astype("M8[ns]"))
    theirs = obs[["inlet", "middle"]].astype({"middle": "M8[ns]"}).sort_values("middle")
    found = pd.merge_asof(theirs, own.sort_values("middle"), on="middle", by="inlet")
    return found[["receptor", "end", "period"]].set_axis(theirs.index)


def _stations(receptors: pd.DataFrame, obs: pd.DataFrame) -> tuple[Ints, Ints]:
    """Number the receptors' sites and places. Return the number of each receptor, and of each observation or -1."""
    folders = receptors["folder"].str.casefold()
    keys = receptors["site"].fillna(folders.where(folders.isin(obs["key"].unique()))).map(str.casefold, "ignore")
    # A satellite or a vehicle has one name for many places, so the place decides if the observations state it.
    is_located = obs[["lat", "lon"]].notna().all(axis=1)
    counts = receptors.groupby(keys)[["lat", "lon"]].nunique().max(axis=1)
    moving = counts.index[counts > 1].intersection(obs["key"][is_located].unique())
    keys = keys.mask(keys.isin(moving) & receptors["lat"].notna())
    stations, names = pd.factorize(keys)
    at = names.get_indexer(obs["key"])
    if (is_placed := stations < 0).any():
        numbers, places = pd.MultiIndex.from_frame(receptors.loc[is_placed, ["lat", "lon"]]).factorize()
        stations[is_placed] = len(names) + numbers
        seeking = np.flatnonzero((at < 0) & is_located)
        nearest = _nearest(places.to_frame(), receptors[is_placed].assign(place=numbers), obs.iloc[seeking])
        at[seeking] = np.where(nearest < 0, -1, len(names) + nearest)
    if len(obs) and len(receptors) and (at < 0).all() and not (is_placed.any() and obs["lat"].notna().any()):
        theirs = f"have the sites {list(names[:5])}" if len(names) else "are named by place"
        raise InputError(
            f"No observation is at a footprint's site. The observations have the sites {list(obs['site'].unique()[:5])}"
            f", and the footprints {theirs}. Give both the same 'site', or give the observations a 'lat' and a 'lon'."
        )
    return stations, at


def _nearest(places: pd.DataFrame, receptors: pd.DataFrame, obs: pd.DataFrame) -> Ints:
    """Return each observation's nearest place that has a receptor at its time, or else its nearest, or -1.

    A vehicle or a satellite passes nearly the same place on other days.
    """
    count = min(CANDIDATES, len(places))
    distances, near = KDTree(_points(places)).query(_points(obs[["lat", "lon"]]), range(1, count + 1))
    near = np.where(distances <= NEAR_KM, near, -1)
    spans = receptors[["place", "begin", "end"]].astype({"begin": "M8[ns]"}).sort_values("begin")
    times, best = obs["middle"].to_numpy("M8[ns]"), near[:, 0].copy()
    waiting = np.argsort(times)
    for candidates in near.T:
        waiting = waiting[candidates[waiting] >= 0]
        asked = pd.DataFrame({"place": candidates[waiting], "begin": times[waiting]})
        fits = (asked["begin"] < pd.merge_asof(asked, spans, on="begin", by="place")["end"]).to_numpy()
        best[waiting[fits]], waiting = candidates[waiting[fits]], waiting[~fits]
    return np.asarray(best)


def _points(places: pd.DataFrame) -> Floats:
    return EARTH_RADIUS_KM * on_unit_sphere(*places.to_numpy(np.float64).T)


def _inlets(receptors: pd.DataFrame, obs: pd.DataFrame) -> tuple[Ints, Ints]:
    """Number the heights of the stations, as `_stations` numbers those."""
    where, heights = ["station", "height"], receptors.groupby("station")["height"]
    receptors = receptors.assign(height=heights.transform("max").mask(heights.transform("nunique") > 1, heights.obj))
    own, theirs = (frame.groupby(where, dropna=False, sort=False).ngroup().to_numpy() for frame in (receptors, obs))
    inlets, sampled = (frame[where].drop_duplicates(ignore_index=True).reset_index() for frame in (receptors, obs))
    pairs = sampled.merge(inlets, on="station", suffixes=("", "_inlet"))
    if len(unsure := pairs[pairs["height"].isna() & pairs.duplicated("index")]):
        site = obs["site"][obs["station"] == unsure["station"].iloc[0]].iloc[0]
        raise InputError(f"{site!r} has footprints at several heights, and observations at none. Add height = ...")
    pairs["gap"] = (pairs["height"] - pairs["height_inlet"]).abs()
    near = pairs[~(pairs["gap"] > np.maximum(NEAR_METRES, NEAR_SHARE * pairs["height"]))]
    best = near.sort_values("gap", kind="stable").drop_duplicates("index").set_index("index")["index_inlet"]
    return own, best.reindex(range(len(sampled)), fill_value=-1).to_numpy(np.int64)[theirs]

"""The rows of one gas: each receptor that has observations, is of a wanted site, and passes the filters."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask import gases
from fipsdask.errors import InputError, within
from fipsdask.model.names import suggestion
from fipsdask.readers.footprint_files.catalog import File, places
from fipsdask.runtime.sharing import shared
from fipsdask.study.observations import columns, filters
from fipsdask.study.observations.filters import MEASURED, LeftOut, without
from fipsdask.study.observations.interpolation import interpolated
from fipsdask.study.observations.series import read_series
from fipsdask.study.observations.sites import are_among, by_site, check_known
from fipsdask.study.observations.unobserved import Offered
from fipsdask.study.settings.choosing import Filter
from fipsdask.study.settings.schema import Settings
from fipsdask.study.settings.values import spelled_out
from fipsdask.study.steps import Period

# Within one period, scenarios that differ only in these keys match the same observations to the same footprints.
BESIDE_MATCHES = {"sites", "validation", "sectors", "state", "errors", "gamma", "method", "totals", "scenarios"}


@dataclass(frozen=True)
class Chosen:
    rows: pd.DataFrame  # in the order of their labels, each with its `receptor` and whether it `is_held` out
    left_out: LeftOut
    offered: Offered
    sites: Collection[str]  # of all the files, whether they are used or not
    labels: Collection[str]  # of the sites that have footprints, with their inlets
    local: Mapping[str, Filter]  # the filters that wait for the footprints' values


def choose(settings: Settings, receptors: pd.DataFrame, files: Sequence[File], period: Period) -> Chosen:
    every, tests = _matched(settings, receptors, files, period), _filters_of(settings)
    rows = _of_sites(settings, every.rows, left_out := every.left_out.copy())
    on_weather = {name: test for name, test in tests.items() if test.of == "footprints" and not test.is_local}
    return replace(every, rows=filters.of_footprints(on_weather, rows, files, left_out), left_out=left_out)


def _bearing_on_matches(settings: Settings, _: pd.DataFrame, files: Sequence[File], period: Period) -> Hashable:
    keys = [(key, spelled_out(value)) for key, value in settings if key not in BESIDE_MATCHES]
    return repr(keys), settings.is_further, tuple(files), period


@shared(_bearing_on_matches)
def _matched(settings: Settings, receptors: pd.DataFrame, files: Sequence[File], period: Period) -> Chosen:
    """Return the rows of all sites, before the filters on footprints."""
    tests, scales = _filters_of(settings), dict[Path, str]()
    with within(settings.section("observations")):
        own = {name: test for name, test in tests.items() if test.of == "observations"}
        obs, skipped, sites = read_series(settings.observations, settings.obs_units, settings.gas, scales, own)
    with within(settings.section("background")):
        obs = obs.assign(background=_background(settings, obs, scales))
    skipped["no background at its time"] += int(obs["background"].isna().sum())
    offered, obs = Offered.of(obs, period), obs.dropna(subset="background").reset_index(drop=True)
    matched = []
    for is_held in (False, True) if obs["is_held"].any() else (False,):  # which can share a receptor
        some = obs[obs["is_held"] == is_held].reset_index(drop=True)
        observed, unmatched = columns.observed(receptors, some, period, files)
        matched.append(observed.assign(is_held=is_held))
        skipped += unmatched
    left_out = Counter({("observations", reason): count for reason, count in skipped.items()})
    rows = _labelled(pd.concat(matched), receptors).assign(species=str(settings.species), units=settings.obs_units)
    left_out["footprints", "no observation"] = len(receptors) - rows["receptor"].nunique()
    labels = set(rows["site"].unique())
    local = {name: test for name, test in tests.items() if test.is_local}
    return Chosen(rows, left_out, offered, sites, labels, local)


def check_names(settings: Settings, each: Sequence[Chosen]) -> None:
    """Refuse the names of sites and gases that the run does not have."""
    of_files = {site for own in each for site in own.sites}
    sites = of_files.union(*(own.labels for own in each))
    check_known(settings.sites or [], sites)
    with within("validation"):
        check_known(settings.validation.sites if settings.validation else [], sites)
    known = [str(settings.species), *settings.gases]
    for name, test in settings.filters.items():
        with within(f"filters.{name}"):
            check_known(test.sites or [], of_files if test.of == "observations" else sites)
            if strays := [gas for gas in test.species or [] if gases.key(gas) not in map(gases.key, known)]:
                raise InputError(f"The run has no gas {strays[0]!r}. {suggestion(strays[0], known)}")


def _filters_of(settings: Settings) -> dict[str, Filter]:
    """Return the filters of a gas. One on the measured values is the main gas's, unless it says otherwise."""

    def applies(test: Filter) -> bool:
        if test.species is not None:
            return gases.key(settings.species) in map(gases.key, test.species)
        return not (settings.is_further and test.of == "observations" and test.variable.casefold() in MEASURED)

    return {name: test for name, test in settings.filters.items() if applies(test)}


def _background(settings: Settings, obs: pd.DataFrame, scales: dict[Path, str]) -> pd.Series | np.ndarray | float:
    section, unit = settings.background, settings.obs_units
    assert section is not None
    if section.series is not None:
        series, _, _ = read_series([section.series], unit, settings.gas, scales)
        return interpolated(series, obs, section.series.longest_gap)
    return 0.0 if section.value is None else by_site(section.value, obs["site"], unit, "value")


def _labelled(observed: pd.DataFrame, receptors: pd.DataFrame) -> pd.DataFrame:
    rows = observed.rename_axis("receptor").reset_index().join(receptors.drop(columns="site"), on="receptor")
    # Heights go into the names of towers with several inlets, and not into those of aircraft.
    is_tower = rows.groupby("site")["lat"].transform("nunique") <= 1
    rows["site"] = places(rows.assign(height=rows["height"].where(is_tower)))
    return rows.sort_values(["site", "time", "lat", "lon"], ignore_index=True)


def _of_sites(settings: Settings, rows: pd.DataFrame, left_out: LeftOut) -> pd.DataFrame:
    if settings.validation is not None:
        is_listed = are_among(rows["site"], settings.validation.sites)
        if (rows.duplicated("receptor") & is_listed).any():
            raise InputError(
                f"{rows['site'][is_listed & rows['is_held']].iloc[0]!r} is held out under [validation], and some of "
                "its files also by validation = true. Keep one of the two."
            )
        rows = rows.assign(is_held=rows["is_held"] | is_listed)
    if settings.sites is not None:
        is_wanted = are_among(rows["site"], settings.sites) | rows["is_held"]
        rows = without(rows, ~is_wanted, "not among the 'sites'", left_out)
    return rows

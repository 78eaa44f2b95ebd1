"""The vertical profiles of a column retrieval, and the part of a column that a transport model does not give.

With pressure weights w, the averaging kernel A and the retrieval's prior profile xa, a true profile x is retrieved as
Σ w xa + Σ wA (x - xa). A footprint covers the lower levels, and the air above it is taken to hold the prior.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.readers import netcdf
from fipsdask.readers.fills import HUGE

KERNELS = ("x{}_averaging_kernel", "ak_x{}", "x{}_column_averaging_kernel", "column_averaging_kernel")
PRIORS = ("{}_profile_apriori", "prior_{}", "methane_profile_apriori")
WEIGHTS = ("pressure_weights", "pressure_weight", "integration_operator", "dry_air_subcolumns")
PRESSURES = ("pressure_levels", "pressure_level", "pressure", "pressure_grid", "air_pressure", "plev", "sigma_levels")
HEIGHTS = ("altitude_levels", "altitude", "height")
SURFACE_EXCESS = 1.15  # a prior's ratio between its two ends which shows that the larger is at the surface
SLAB = 2**15  # soundings whose profiles are in memory at a time
LOWEST = -90.0  # below which lie the fills -99, -999 and -9999.99
WEIGHT_GAP = 0.02  # the most by which the pressure weights of a whole column miss 1
TROPOPAUSE = 11_000.0  # metres, in the standard atmosphere


@dataclass(frozen=True)
class Profiles:
    """Soundings by levels, from the surface up. `prior` is a mole fraction in dry air, in the soundings' units."""

    weights: Floats
    kernel: Floats
    prior: Floats

    def terms(self, max_level: Floats, top: Floats) -> tuple[Floats, Floats]:
        """Return the prior terms Σw xa - Σ wA xa and the sum ΣwA, where wA counts only within the footprint.

        Each footprint holds `max_level` levels or, where that is NaN, the air up to `top` metres above the ground.
        A sounding with a gap in its profiles gets NaN.
        """
        w = self.weights
        if (max_level > w.shape[1]).any():
            raise InputError(f"The soundings have {w.shape[1]} levels, and 'max_level' is {np.nanmax(max_level):g}.")
        below_top = (share_below(top)[:, None] - (w.cumsum(axis=1) - w)).clip(0, w)
        below_level = w * (np.arange(w.shape[1]) < max_level[:, None])
        lacks_level = np.isnan(max_level)[:, None]
        below = np.where(lacks_level, below_top, below_level)
        seen = self.kernel * below
        terms = ((w - seen) * self.prior).sum(axis=1)
        is_whole = np.isfinite(terms) & (np.abs(w.sum(axis=1) - 1) <= WEIGHT_GAP)
        return np.where(is_whole, terms, np.nan), np.where(is_whole, seen.sum(axis=1), np.nan)


@dataclass(frozen=True, eq=False)
class Retrieval:
    """What a file of columns holds beside its values. Its profiles stay in the file until they are wanted."""

    path: Path
    gas: str
    variable: str  # of the values
    positions: Ints  # of the good soundings, in that variable when flattened
    has_kernel: bool
    is_reduced: bool  # whether the values have lost their prior terms already
    max_level: float  # for which they have, if the file says

    def _profiles(self, found: Mapping[str, Any], positions: Ints) -> Iterator[tuple[Ints, Profiles]]:
        """Yield the profiles of some soundings, a slab at a time, each with its places among `positions`."""
        shape = found[self.variable].shape
        axis = next((k for k, size in enumerate(shape) if size > 1), 0)
        inner = prod(shape[axis + 1 :])
        step = max(SLAB // inner, 1)
        slabs, offsets = np.divmod(positions, step * inner)
        for slab in np.unique(slabs):
            own = np.flatnonzero(slabs == slab)
            which = {found[self.variable].dimensions[axis]: slice(slab * step, (slab + 1) * step)}
            yield own, _Slab(found, self, which, offsets[own]).profiles()

    def terms(self, positions: Ints, max_level: Floats, top: Floats) -> tuple[Floats, Floats]:
        """Return what `Profiles.terms` does, for any number of soundings."""
        terms, sums = np.empty((2, len(positions)))
        with netcdf.opened(self.path) as file:
            for own, profiles in self._profiles(variables(file), positions):
                terms[own], sums[own] = profiles.terms(max_level[own], top[own])
        return terms, sums


def share_below(metres: Floats) -> Floats:
    """Return the share of the standard atmosphere's mass that lies below a height."""
    lower = (1 - 2.25577e-5 * np.minimum(metres, TROPOPAUSE)) ** 5.25588
    return np.asarray(1 - lower * np.exp(-np.maximum(metres - TROPOPAUSE, 0) / 6341.6))


def variables(group: Any) -> dict[str, Any]:
    """Return the variables of a file and of all its groups. Of two with one name, the outer one counts."""
    inner = [variables(each) for each in group.groups.values()]
    return {name: each for own in (*reversed(inner), group.variables) for name, each in own.items()}


def first_of(found: Mapping[str, Any], names: tuple[str, ...], gas: str = "") -> str | None:
    return next((name.format(gas) for name in names if name.format(gas) in found), None)


@dataclass(frozen=True)
class _Slab:
    found: Mapping[str, Any]
    retrieval: Retrieval
    which: Mapping[str, slice]
    rows: Ints

    def profiles(self) -> Profiles:
        weighing, profile = self.name(WEIGHTS), self.name(PRIORS)
        weights, kernel, prior = (self.read(name) for name in (weighing, self.name(KERNELS), profile))
        if not weights.shape == kernel.shape == prior.shape:
            raise InputError(f"{weighing!r}, {profile!r} and the averaging kernel differ in their number of levels.")
        own = netcdf.attribute(self.found[self.retrieval.variable], "units")
        if weighing == "dry_air_subcolumns":  # TROPOMI's layers come top first, and its prior is an amount in each
            weights = np.where(weights > 0, weights, np.nan)
            prior = prior / weights * units.factor(units.MOLE_FRACTION, own or "ppb", repr(profile))
            return Profiles(_normalised(weights)[:, ::-1], kernel[:, ::-1], prior[:, ::-1])
        if (stated := netcdf.attribute(self.found[profile], "units")) and own and stated != own:
            prior = prior * units.factor(stated, own, repr(profile))
        if weighing == "integration_operator":  # TCCON's operator and prior are for wet air, from the surface up
            water = self.name(("prior_h2o",))
            dry = 1 - self.read(water) * units.factor(netcdf.attribute(self.found[water], "units") or "1", "1", water)
            return Profiles(_normalised(weights * dry), kernel, prior / dry)
        order = slice(None, None, -1 if self.is_top_first(prior) else 1)
        return Profiles(weights[:, order], kernel[:, order], prior[:, order])

    def is_top_first(self, prior: Floats) -> bool:
        """Ask the levels' pressures or heights, and without them the prior, which for most gases is lower aloft."""
        along = set(self.found[self.retrieval.variable].dimensions)
        for name in (*PRESSURES, *HEIGHTS):
            if name in self.found and len(set(self.found[name].dimensions) - along) == 1:
                return bool(np.nansum(np.diff(self.read(name), axis=1)) > 0) == (name in PRESSURES)
        return bool(np.nansum(prior[:, -1] - SURFACE_EXCESS * prior[:, 0]) > 0)

    def name(self, names: tuple[str, ...]) -> str:
        if (name := first_of(self.found, names, self.retrieval.gas)) is None:
            raise InputError(f"It has an averaging kernel, but no {names[0].format(self.retrieval.gas)!r}. Add that.")
        return name

    def read(self, name: str) -> Floats:
        """Return a row of levels for each sounding. One profile may serve them all."""
        source, along = self.found[name], self.found[self.retrieval.variable].dimensions
        levels = [each for each in source.dimensions if each not in along]
        if len(levels) != 1 or source.ndim not in (1, len(along) + 1):
            raise InputError(f"{name!r} has the dimensions {source.dimensions}, not {along} and one of levels.")
        if source.ndim == 1:
            values = np.tile(netcdf.values(source), (len(self.rows), 1))
        else:
            values = netcdf.values(source, [*along, *levels], self.which)
            values = values.reshape(-1, values.shape[-1])[self.rows]
        largest = 1e30 if "dry_air_subcolumns" in self.found else HUGE  # SRON counts molecules
        return np.where((values > LOWEST) & (values < largest), values.astype(np.float64), np.nan)


def _normalised(weights: Floats) -> Floats:
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))

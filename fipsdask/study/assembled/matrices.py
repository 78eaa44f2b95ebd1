"""The problem of a run file's [matrices] section."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.covariances.correlation import Independent
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector, as_floats
from fipsdask.problem import Problem
from fipsdask.readers.fills import without_fills
from fipsdask.readers.matrix_files import assembled, bare
from fipsdask.runtime.places import Store
from fipsdask.study.built import Built
from fipsdask.study.settings.assembled import Matrices
from fipsdask.study.unknowns import prior_of, with_bounds, with_tails, with_unknown
from fipsdask.units import ratio


@dataclass(frozen=True)
class _Source:
    """H, and how to read a variable in the order of its rows or of its columns."""

    forward: Operator
    per_row: Callable[[str], Floats]
    per_column: Callable[[str], Floats]
    obs_units: str = ""


def build(settings: Matrices, workdir: Store | None = None) -> Built:
    """A compressed npz is unpacked under `workdir`."""
    source = _named(settings) if bare.has_dimensions(settings.file) else _bare(settings, workdir)

    def values(given: str | float | None, read: Callable[[str], Floats]) -> Floats | float | None:
        return read(given) if isinstance(given, str) else given

    def per_row(name: str) -> Floats:
        return without_fills(source.per_row(name))

    mean, std = (values(given, source.per_column) for given in (settings.prior, settings.prior_std))
    spread = prior_of(Independent(), std, mean, settings.lognormal, settings.prior_std_factor, "prior_std_factor")
    noise = Independent().with_std(values(settings.obs_std, per_row))
    problem = Problem(
        prior=Vector(mean, source.forward.cols),
        prior_cov=with_bounds(spread, *(values(own, source.per_column) for own in (settings.lower, settings.upper))),
        obs=Vector(per_row(settings.obs), source.forward.rows),
        obs_cov=with_tails(with_unknown(noise, settings.obs_std_factor, "obs_std_factor"), settings.student_df),
        forward=source.forward,
        offset=values(settings.offset, per_row),
    )
    missing = problem.left_out.size
    return Built(problem, {("observations", "no observed value"): missing} if missing else {}, source.obs_units)


def _named(settings: Matrices) -> _Source:
    with assembled.opened(settings.file) as data:
        obs = assembled.variable_in(data, settings.file, settings.obs)
        forward = assembled.variable_in(data, settings.file, settings.forward)
        own = _shared_units(data, settings.file, settings.obs, settings.obs_std, settings.offset)
        state = _shared_units(data, settings.file, settings.prior, settings.prior_std, settings.lower, settings.upper)
        each = _shared_units(data, settings.file, settings.forward)
    modelled = f"({each}) ({state or 1})"
    # Units that are missing, or that UDUNITS cannot read, prove nothing.
    are_known = all(stated and ratio(stated, stated) for stated in (own, state, each))
    if own and each not in ("", "1") and ratio(modelled, own) not in ((1,) if are_known else (None, 1)):
        raise InputError(
            f"In {settings.file}, {settings.forward!r} times the state is in {modelled}, but {settings.obs!r} is in "
            f"{own!r}. Save them in units that fit, or correct their attributes."
        )
    if not obs.dims or not set(obs.dims) < set(forward.dims):
        raise InputError(
            f"In {settings.file}, {settings.obs!r} has the dimensions {list(obs.dims)} and {settings.forward!r} has "
            f"{list(forward.dims)}. H needs those of the observations, and at least one more for the state."
        )
    layout = assembled.Flattening.find(settings.file, settings.forward, list(map(str, obs.dims)))
    operator = layout.operator([*settings.obs_labels, *settings.state_labels], "obs", "flux")
    return _Source(
        operator, partial(layout.values, sizes=layout.down), partial(layout.values, sizes=layout.across), own
    )


def _shared_units(data: xr.Dataset, path: Path, *given: str | float | None) -> str:
    """Return the units that some variables state, which may differ only in spelling."""
    names = [name for name in given if isinstance(name, str)]
    units = {name: str(assembled.variable_in(data, path, name).attrs.get("units", "")).strip() for name in names}
    stated = [(name, own) for name, own in units.items() if own]
    for (first, own), (name, theirs) in pairwise(stated):
        if theirs != own and ratio(theirs, own) != 1:
            raise InputError(f"In {path}, {name!r} is in {theirs!r} but {first!r} is in {own!r}. Save both in one.")
    return stated[0][1] if stated else ""


def _bare(settings: Matrices, workdir: Store | None) -> _Source:
    path = settings.file
    matrix = bare.matrix_in(path, settings.forward, workdir)
    height, width = matrix.shape

    def along(name: str, size: int) -> np.ndarray:
        values = np.squeeze(bare.values_in(path, name))
        if values.shape not in ((), (size,)):
            raise InputError(
                f"{name!r} in {path} has shape {values.shape}, but needs {size:,} values, since "
                f"{settings.forward!r} has {height:,} rows (observations) and {width:,} columns (state elements)."
            )
        return np.broadcast_to(values, size)

    def numbers(name: str, size: int) -> Floats:
        return as_floats(along(name, size), f"{name!r} in {path}")

    def index(level: str, size: int, names: list[str]) -> pd.Index:
        levels = {level: np.arange(size)} | {name: assembled.as_labels(along(name, size)) for name in names}
        return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))

    rows = Space({"obs": index("obs", height, settings.obs_labels)})
    cols = Space({"flux": index("state", width, settings.state_labels)})
    return _Source(Operator(matrix, rows, cols), partial(numbers, size=height), partial(numbers, size=width))

"""The output of the Integrated Methane Inversion (IMI), as a Problem in ppb."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.correlation import Independent
from fipsdask.model.labels import counted
from fipsdask.model.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.problem import Problem
from fipsdask.readers import netcdf
from fipsdask.readers.imi_errors import Errors
from fipsdask.readers.imi_output import Files, Output, read_merged, read_orbits
from fipsdask.readers.npz import Workdir
from fipsdask.store.memo import FORGETFUL, Memo

EDGES = ["north", "south", "east", "west"]
PRIORS = {"flux": 1.0, "boundary": 0.0, "oh": 1.0}
OTHER_UNITS = 1e4  # sizes that differ by more than this are in different units, such as mol/mol and ppb


@dataclass(frozen=True)
class Run:
    arguments: Mapping[str, Any]  # of a Problem, with a model for each block of the prior
    left_out: Mapping[str, int]  # observations, by reason
    notes: list[str]


def imi(
    folder: str | os.PathLike[str],
    prior_error: float = Errors.prior_error,
    obs_error: float | None = Errors.obs_error,
    boundary_error: float = Errors.boundary_error,
    oh_error: float = Errors.oh_error,
    retrieval_correlation: float = Errors.retrieval_correlation,
    transport_error: float = Errors.transport_error,
    workdir: Workdir = None,
) -> Problem:
    """Return the problem of an IMI run, from its npz files or else its orbit files. K is never loaded whole.

    `obs_error` chooses among the variances in so_super.npz. For orbit files it is the std of one retrieval, 15 ppb
    by default. A compressed K is unpacked under `workdir`.
    """
    errors = Errors(prior_error, obs_error, boundary_error, oh_error, retrieval_correlation, transport_error)
    return Problem(**read_run(Path(folder).expanduser(), errors, workdir).arguments)


def state_vector(path: str | os.PathLike[str]) -> xr.DataArray:
    """Return the element, from 1, of each cell of a StateVector.nc on (lat, lon), and NaN outside."""
    path = Path(path).expanduser()
    with netcdf.opened(path) as file:
        source = netcdf.variable(file, ["StateVector"])
        axes = {name: netcdf.values(netcdf.variable(file, [name])) for name in ("lat", "lon")}
        numbers = netcdf.values(source, list(axes)).astype(np.float64)
    cells = xr.DataArray(np.where(numbers > 0, numbers, np.nan), axes, list(axes), "element")
    found = np.unique(cells.values[cells.notnull()])
    wrong = np.flatnonzero(found != np.arange(1, len(found) + 1))
    if len(wrong) or not len(found):
        fault = f"{found[wrong[0]]:g} stands where {wrong[0] + 1} should" if len(wrong) else "it has none"
        raise InputError(f"The elements in {path} must count up from 1, but {fault}. Give the run's own file.")
    return cells


def read_run(folder: Path, errors: Errors, workdir: Workdir = None, memo: Memo = FORGETFUL) -> Run:
    files = Files.find(folder)
    cells = state_vector(files.state_vector)
    elements = int(cells.max())
    if files.merged:
        output, source = read_merged(files.merged, elements, errors.obs_error, workdir), "the npz files"
    else:
        output = read_orbits(files.orbits, elements, errors, memo)
        source = counted(len(files.orbits), "orbit file")
    state = _state(output.forward.shape[1], cells, files.state_vector)
    prior = np.concatenate([np.full(len(index), PRIORS[block]) for block, index in state.blocks.items()])
    with np.errstate(invalid="ignore"):
        enhancement = output.digest @ np.append(PRIORS["flux"], prior[elements:])
        offset = output.simulated - enhancement  # the simulation is the prior's, so it holds K x0 already
    used, left_out = _usable(output)
    _check_units(output.observed[used], output.simulated[used], enhancement[used], folder)
    rows = Space({"xch4": output.labels})
    stds = {"flux": errors.prior_error, "boundary": errors.boundary_error, "oh": errors.oh_error}
    arguments = {
        "prior": Vector(prior, state),
        "prior_cov": {block: Independent().with_std(stds[block]) for block in state.blocks},
        "obs": Vector(np.where(used, output.observed, np.nan), rows),
        "obs_cov": Independent().with_std(output.std),
        "forward": Operator(output.forward, rows, state),
        "offset": np.where(used, offset, np.nan),
    }
    nouns = {"flux": "emission scale factor", "boundary": "boundary offset", "oh": "OH scale factor"}
    columns = ", then ".join(counted(len(index), nouns[block]) for block, index in state.blocks.items())
    return Run(arguments, left_out, [f"K was read from {source}. Its columns were taken for {columns}."])


def _state(width: int, cells: xr.DataArray, path: Path) -> Space:
    """Return the blocks of K's columns, from how many there are beyond the emission elements."""
    elements = int(cells.max())
    boundary, oh = {"boundary": pd.Index(EDGES, name="edge")}, {"oh": pd.Index(["both"], name="hemisphere")}
    layouts = {0: {}, 1: oh, 4: boundary, 5: boundary | oh}
    if np.diff(np.sort(np.append(cells.lon % 360, (cells.lon % 360).min() + 360))).max() < 15:  # all round the globe
        layouts[2] = {"oh": pd.Index(["north", "south"], name="hemisphere")}
    if width - elements not in layouts:
        raise InputError(
            f"K has {counted(width, 'column')}, and {path} has {counted(elements, 'element')}. After the elements "
            "may come 4 boundary offsets and 1 column for OH, or 2 for OH on a global grid. "
            "Take K and the state vector from one run."
        )
    return Space({"flux": pd.RangeIndex(1, elements + 1, name="element"), **layouts[width - elements]})


def _usable(output: Output) -> tuple[np.ndarray, dict[str, int]]:
    """Return which observations can be used, and a count of the others by their first fault."""
    used, left_out = np.ones(len(output.observed), bool), {}
    for reason, good in (
        ("no observed value", np.isfinite(output.observed)),
        ("no simulated value", np.isfinite(output.simulated)),
        ("no positive error variance", np.isfinite(output.std) & (output.std > 0)),
        ("NaN or infinity in its row of K", np.isfinite(output.digest).all(axis=1)),
    ):
        if count := int((used & ~good).sum()):
            left_out[reason] = count
        used &= good
    return used, left_out


def _check_units(observed: Floats, simulated: Floats, enhancement: Floats, folder: Path) -> None:
    if not len(observed):
        return
    seen, modelled, added = (np.median(np.abs(values)) for values in (observed, simulated, enhancement))
    if max(seen, modelled, added) > OTHER_UNITS * min(seen, modelled):
        raise InputError(
            f"The units in {folder} disagree: typically the observations are {seen:.4g}, the simulation "
            f"{modelled:.4g} and 1e9 K x0 {added:.4g}. Save the first two in ppb and K in mol/mol, as IMI does."
        )

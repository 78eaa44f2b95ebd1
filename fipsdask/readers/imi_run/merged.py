"""The npz files into which IMI merges its orbits for a lognormal inversion."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Positions
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.matrices import Matrix, MatrixSize, ReadCache
from fipsdask.readers.fills import without_fills
from fipsdask.readers.imi_run.errors import Choices
from fipsdask.readers.imi_run.folder import BACKGROUND, OBSERVED, VARIANCES, Folder, K
from fipsdask.readers.imi_run.rows import SuperObservations, digest_of, in_ppb, labels_of, rescaling
from fipsdask.readers.matrix_files import npz

PLACE = ["lat", "lon"]


@dataclass(frozen=True, eq=False)
class Merged(Matrix):
    raw: npz.Dense
    factors: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return self.raw.shape

    @property
    def weight(self) -> MatrixSize:
        return self.raw.weight

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        return Block.of(in_ppb(self.raw.member[rows], self.factors))


def read_merged(folder: Folder, elements: int, choices: Choices, workdir: npz.Workdir) -> SuperObservations:
    def column(path: Path, name: str) -> Floats:
        values = npz.load(path, name)
        if values.dtype.kind not in "iuf" or values.size != height or np.squeeze(values).ndim > 1:
            raise InputError(
                f"{name!r} in {path} holds {values.dtype} of shape {values.shape}, but K has {height:,} rows. "
                "Take all the files from one run."
            )
        return without_fills(values.astype(np.float64).ravel())

    def std(obs_error: float | None) -> Floats:
        if (path := folder.find(VARIANCES)) is not None:
            with np.errstate(invalid="ignore"):
                return np.sqrt(column(path, _variances_name(path, obs_error, folder.config.obs_error)))
        if choices.obs_error is None:
            raise InputError(f"There is no {VARIANCES}. Put it beside {K}, or give all observations one obs_error.")
        return np.full(height, choices.obs_error, np.float64)

    files = folder.require(*OBSERVED), folder.require(*BACKGROUND)
    forward = Merged(npz.dense(folder.require(K), "K", workdir), rescaling(folder, elements))
    height, width = forward.shape
    observed, simulated = (column(path, main_name(path)) for path in files)
    places = {name: column(files[0], name) for name in PLACE if name in npz.names(files[0])}
    digests = [digest_of(block.values, elements) for _, block in forward.blocks()]
    digest = np.vstack([digest_of(np.zeros((0, width)), elements), *digests])
    return SuperObservations(
        labels_of({"position": np.arange(height)}, places), observed, simulated, std, forward, digest
    )


def main_name(path: Path) -> str:
    """Return the only member that is not a coordinate, or else the one that is named like the file."""
    others = [name for name in npz.names(path) if name not in PLACE]
    return others[0] if len(others) == 1 else path.stem


def _variances_name(path: Path, obs_error: float | None, configured: list[float] | None) -> str:
    names = npz.names(path)
    if obs_error is None and len(names) == 1:
        return names[0]
    if obs_error is None:
        raise InputError(f"{path} holds the variances {names}. Choose one by its number, such as obs_error = 15.")
    for name in names:
        is_configured = name == "so" and configured == [obs_error]  # IMI 2.0 has one set, with no number
        if is_configured or pd.to_numeric(name.removeprefix("so_"), errors="coerce") == obs_error:
            return name
    raise InputError(f"{path} has no variances for obs_error = {obs_error:g}, only {names}. Choose one of those.")

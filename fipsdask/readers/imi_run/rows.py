"""The observations of an IMI run and their rows of K, from whichever files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.operators.matrices import Matrix
from fipsdask.readers.imi_run.folder import RESCALING, Folder
from fipsdask.readers.matrix_files import npz

PPB = 1e9  # K is in mol/mol
NO_PLACE = -9999.0  # labels cannot be NaN
EXTRA_COLUMNS = 6  # the most that follow the emission elements
OTHER_UNITS = 1e4  # sizes that differ by more than this are in different units, such as mol/mol and ppb


@dataclass(frozen=True)
class SuperObservations:
    """A row per observation, in ppb."""

    labels: pd.Index
    observed: Floats
    simulated: Floats
    std: Callable[[float | None], Floats]  # given the error of one retrieval
    forward: Matrix
    # Each row's sum over the emission elements, and then its other entries: enough for K x0, whatever those are.
    digest: Floats
    faults: dict[str, np.ndarray] = field(default_factory=dict)  # the rows that IMI leaves out, by reason

    def usable(self, std: Floats) -> tuple[np.ndarray, dict[str, int]]:
        """Return which observations can be used, and a count of the others by their first fault."""
        faults = self.faults | {
            "no observed value": ~np.isfinite(self.observed),
            "no simulated value": ~np.isfinite(self.simulated),
            "no positive error variance": ~(np.isfinite(std) & (std > 0)),
            "NaN or infinity in its row of K": ~np.isfinite(self.digest).all(axis=1),
        }
        used, left_out = np.ones(len(std), bool), {}
        for reason, is_faulty in faults.items():
            if count := int((used & is_faulty).sum()):
                left_out[reason] = count
            used &= ~is_faulty
        return used, left_out

    def check_units(self, used: np.ndarray, folder: Path) -> None:
        if not used.any():
            return
        columns = self.observed, self.simulated, self.digest[:, 0]
        magnitudes = [np.abs(values[used]) for values in columns]
        seen, modelled, added = (np.median(values) for values in magnitudes)
        if max(seen, modelled, added) > OTHER_UNITS * min(seen, modelled):
            raise InputError(
                f"The units in {folder} disagree: typically the observations are {seen:.4g}, the simulation "
                f"{modelled:.4g} and 1e9 K x0 {added:.4g}. Save the first two in ppb and K in mol/mol, as IMI does."
            )


def digest_of(values: np.ndarray, elements: int) -> Floats:
    with np.errstate(invalid="ignore"):
        total = values[:, :elements].sum(axis=1, dtype=np.float64)
    return np.column_stack([total, values[:, elements : elements + EXTRA_COLUMNS]])


def labels_of(levels: dict[str, np.ndarray], places: dict[str, Floats]) -> pd.Index:
    levels = levels | {name: np.where(np.isfinite(values), values, NO_PLACE) for name, values in places.items()}
    return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))


def rescaling(folder: Folder, elements: int) -> Floats:
    """Return the factors that fit the emission columns of another run's K to this run's prior, or else ones."""
    if not folder.is_precomputed:
        return np.ones(elements)
    with npz.reading(path := folder.require_for("PrecomputedJacobian", RESCALING)):
        factors = np.asarray(np.load(path), np.float64).ravel()
    if len(factors) != elements or not np.isfinite(factors).all():
        raise InputError(
            f"{path} holds {np.isfinite(factors).sum():,} finite factors of {len(factors):,}, but "
            f"{folder.state_vector} has {elements:,} elements. Take both from one run."
        )
    return factors


def in_ppb(values: np.ndarray, factors: Floats) -> Floats:
    """Return rows of K in ppb, with their first columns times the factors."""
    each = np.full(values.shape[1], PPB)
    each[: len(factors)] *= factors[: len(each)]
    with np.errstate(invalid="ignore"):
        return np.asarray(values * each)

"""The state of an IMI run, and its prior."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.covariances.blockwise import Lognormal
from fipsdask.model.covariances.correlation import Independent
from fipsdask.model.covariances.covariance import Covariance, CovarianceModel
from fipsdask.model.labels import counted
from fipsdask.model.space import Space
from fipsdask.readers.imi_run.domain import Domain
from fipsdask.readers.imi_run.errors import Hyperparameters, log_std
from fipsdask.readers.imi_run.folder import CORRELATIONS, Folder
from fipsdask.readers.matrix_files import npz

EDGES = ["north", "south", "east", "west"]
TOTAL, SOIL = "EmisCH4_Total", "EmisCH4_SoilAbsorb"


@dataclass(frozen=True)
class RunPrior:
    """K's columns are the emission elements, then the boundary's, then those of OH."""

    domain: Domain
    edges: int
    hemispheres: int
    spread: Floats  # each element's std, as a multiple of its error. It is negative for a net sink
    correlations: Floats | None

    @classmethod
    def read(cls, folder: Folder, domain: Domain, width: int | None) -> RunPrior:
        """`width` is K's count of columns, if it has any rows. IMI's lognormal script knows no soil or correlation."""
        config = folder.config
        spread: Floats = np.ones(domain.elements)
        correlations = None
        if config.optimizes_soil and not config.is_lognormal:
            spread = _soil_spread(folder, domain)
        if config.is_correlated and not config.is_lognormal:
            correlations = _correlations(folder, domain) * np.outer(np.sign(spread), np.sign(spread))
        return cls(domain, *_layout(folder, domain, width), spread, correlations)

    def space(self, is_lognormal: bool) -> Space:
        """A block has one kind of prior, so beside lognormal elements the buffer's are a block of their own."""
        elements = pd.RangeIndex(1, self.domain.elements + 1, name="element")
        split = self.domain.of_interest if is_lognormal else len(elements)
        blocks = {
            "flux": elements[:split],
            "buffer": elements[split:],
            "boundary": pd.Index(EDGES[: self.edges], name="edge"),
            "oh": pd.Index([[], ["both"], ["north", "south"]][self.hemispheres], name="hemisphere"),
        }
        return Space({name: index for name, index in blocks.items() if len(index)})

    @property
    def mean(self) -> Floats:
        return np.repeat([1.0, 0.0, 1.0], [self.domain.elements, self.edges, self.hemispheres])

    @property
    def oh_weight(self) -> float:
        """What IMI multiplies the variance of OH by, so that its few elements weigh as much as all the others."""
        domain = self.domain
        if domain.config.is_lognormal and domain.config.release in ("2.0", "2.1"):
            return 1.0
        others = domain.elements + self.edges - domain.of_interest * domain.config.is_lognormal
        return self.hemispheres / others if others else 1.0

    def stds(self, errors: Hyperparameters) -> Floats:
        buffer = errors.prior_error if errors.buffer_error is None else errors.buffer_error
        oh = errors.prior_error if errors.oh_error is None else errors.oh_error * self.oh_weight**0.5
        stds = np.repeat(
            [errors.prior_error, buffer, errors.boundary_error, oh],
            [self.domain.of_interest, self.domain.elements - self.domain.of_interest, self.edges, self.hemispheres],
        )
        stds[: self.domain.elements] *= np.abs(self.spread)
        return stds

    def models(
        self, errors: Hyperparameters, is_lognormal: bool, adjust: Callable[[CovarianceModel], CovarianceModel]
    ) -> dict[str, CovarianceModel]:
        """Return each block's covariance. `adjust` changes that of `flux`, or of its logs if it is lognormal."""
        space, stds, models = self.space(is_lognormal), self.stds(errors), {}
        for block, own in space.slices.items():
            model: CovarianceModel = Independent()
            if self.correlations is not None and block in ("flux", "buffer"):
                model = Covariance(self.correlations[own, own], Space({block: space[block]}))
            if block != "flux":
                models[block] = model.with_std(stds[own])
            elif is_lognormal:
                models[block] = Lognormal(adjust(model.with_std(log_std(stds[own]))))
            else:
                models[block] = adjust(model.with_std(stds[own]))
        return models


def _layout(folder: Folder, domain: Domain, width: int | None) -> tuple[int, int]:
    """Return how many columns the boundary and OH have. What the config does not say follows from K's width."""
    config, oh = folder.config, 1 if domain.is_regional else 2
    edges = [0, len(EDGES)] if config.has_boundary is None else [len(EDGES) * config.has_boundary]
    hemispheres = sorted({0, 1, oh}) if config.has_oh is None else [oh * config.has_oh]
    layouts = {domain.elements + one + other: (one, other) for one in edges for other in hemispheres}
    if width is not None and width not in layouts:
        keys = f"by OptimizeBCs and OptimizeOH in {folder.config_file}" if folder.config_file else "as a run may have"
        raise InputError(
            f"K has {counted(width, 'column')}, and {folder.state_vector} has {counted(domain.elements, 'element')}. "
            f"With the boundary and OH, {keys}, K needs {' or '.join(map(str, layouts))} columns. "
            "Take all the files from one run."
        )
    return layouts[width or min(layouts)]


def _soil_spread(folder: Folder, domain: Domain) -> Floats:
    """Where an element scales emissions less the soil's uptake, the errors of those two add in quadrature."""
    if domain.is_cubed or not (files := folder.prior_emissions(folder.config.start, folder.config.end)):
        raise InputError(
            f"{folder.config_file} has OptimizeSoil: true, so the prior errors come from the period's "
            f"HEMCO_sa_diagnostics files in {folder.root / 'hemco_prior_emis/OutputDir'}. Put them there. "
            "With UseGCHP, such a run cannot be read."
        )

    def by_element(variable: str) -> Floats:
        cells = sum(domain.on_cells(path, variable) for path in files) / len(files)
        return pd.Series(np.ravel(cells)).groupby(domain.cells.values.ravel()).mean().to_numpy()

    net, soil = by_element(TOTAL), by_element(SOIL)
    spread, has_flux = np.hypot(net - soil, soil), np.abs(net) > 0
    return np.divide(spread, net, out=np.zeros(len(net)), where=has_flux)


def _correlations(folder: Folder, domain: Domain) -> Floats:
    path = folder.require_for("OffDiagonalPriorCov", CORRELATIONS)
    matrix, numbers = npz.load(path, "covariance"), npz.load(path, "state_vector_ids")
    if not np.array_equal(numbers, np.arange(1, domain.elements + 1)) or matrix.shape != (len(numbers),) * 2:
        raise InputError(
            f"{path} holds a matrix of shape {matrix.shape} for {numbers.size:,} elements, which are not the "
            f"{domain.elements:,} of {folder.state_vector}. Take both from one run."
        )
    return matrix.astype(np.float64)

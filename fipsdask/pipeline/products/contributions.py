"""What each sector and the baseline add to the modelled observations, from one pass over H.

Each is its own columns of H times the state, plus its share of the problem's offset. So they sum to Hx + offset.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.matrices import Array
from fipsdask.model.operators.operator import Operator
from fipsdask.model.row_pass import RowPass
from fipsdask.posterior.posterior import Posterior
from fipsdask.runtime.staging import stream
from fipsdask.solvers.statistics.sample import share_of
from fipsdask.study.built import Built
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.validation import HeldOut

MOST_ROWS, MOST_SOLVES = 2500, 500  # that get exact stds; the second in the iterative method
MOST_ENTRIES = 2**24  # of rows times elements for exact stds, and of the draws that are kept otherwise
FEWEST_DRAWS, MOST_DRAWS = 16, 200


@dataclass(frozen=True)
class Contributions:
    """Of some observations, in their own units."""

    sectors: Floats  # row x (prior, posterior) x sector
    baseline: Floats  # row x (prior, posterior)
    std: Floats  # the posterior's, of their sum
    draws: int = 0  # from how many draws `std` is estimated, unless it is exact

    @property
    def total(self) -> Floats:
        return np.asarray(self.baseline + self.sectors.sum(axis=2))


def draws_to_keep(elements: int) -> int:
    """Return how many draws may lie in memory, to go through H beside the mean."""
    return min(max(MOST_ENTRIES // elements, FEWEST_DRAWS), MOST_DRAWS)


def of_fitted(built: Built, posterior: Posterior, deviations: Floats | None) -> Contributions:
    """`deviations` are those of some draws from the mean, draw x element, unless nothing can be drawn."""
    assert built.emissions is not None and built.rows is not None
    problem = posterior.problem
    if share_of(problem.row_pass) == 1 and len(posterior.sample.rows) == len(problem.obs):
        return _on_client(posterior.sample.forward, built.rows, built.emissions, posterior, deviations)
    states = _states(built.emissions, posterior)
    with problem.naming_faults():
        shares = posterior.inference.data.by_shares("model observations", _of_share, states, deviations)
    found = np.empty((len(problem.obs), states.shape[1] + 1))
    found[problem.row_pass.order] = np.vstack(shares)
    return _assembled(found, built.rows, built.emissions, deviations)


def of_held_out(held: HeldOut, emissions: Emissions, posterior: Posterior, deviations: Floats | None) -> Contributions:
    return _on_client(held.forward, held.rows, emissions, posterior, deviations)


def _on_client(
    forward: Operator, rows: pd.DataFrame, emissions: Emissions, posterior: Posterior, deviations: Floats | None
) -> Contributions:
    states, is_exact = _states(emissions, posterior), _is_exact(posterior, len(rows))
    deviations = None if is_exact else deviations
    blocks = [_of_block(block, states, deviations) for _, block in forward.matrix.blocks()]
    found = np.vstack([np.zeros((0, states.shape[1] + 1)), *blocks])
    if is_exact and len(rows):
        W = Operator(Array.of(forward.matrix.whole()), forward.rows, forward.cols)
        found[:, -1] = posterior.uncertainty(W)["posterior_std"]
    return _assembled(found, rows, emissions, deviations)


def _is_exact(posterior: Posterior, rows: int) -> bool:
    """Return whether exact stds are cheap, since each takes a product with Ŝ."""
    most = min(MOST_SOLVES if posterior.method == "iterative" else MOST_ROWS, MOST_ENTRIES // posterior.space.size)
    return rows <= most and not posterior.problem.parameters and not posterior.is_sampled


def _owners(emissions: Emissions) -> np.ndarray:
    """Return the number of each element's sector. The background's elements get the number after the last."""
    space = emissions.prior.space
    owners = np.full(space.size, len(emissions.sectors))
    for number, sector in enumerate(emissions.recipe.sectors):
        if sector.count:
            owners[space.slices[sector.name]] = number
    return owners


def _states(emissions: Emissions, posterior: Posterior) -> Floats:
    """Return the prior and then the posterior mean, each with a column for every owner's elements alone."""
    is_own = _owners(emissions)[:, None] == np.arange(len(emissions.sectors) + 1)
    return np.hstack([state.values[:, None] * is_own for state in (posterior.problem.prior, posterior.mean)])


def _constants(emissions: Emissions, rows: pd.DataFrame) -> tuple[Floats, Floats]:
    """Return the parts of the offset that belong to each sector, and to the baseline."""
    rests = rows[emissions.recipe.rests].to_numpy(float)
    return rests, rows["offset"].to_numpy(float) - rests.sum(axis=1)


def _of_share(share: slice, row_pass: RowPass, states: Floats, deviations: Floats | None) -> Floats:
    return np.vstack([_of_block(block, states, deviations) for _, block in stream(row_pass, share)])


def _of_block(block: Block, states: Floats, deviations: Floats | None) -> Floats:
    """Return H times the states, and in a last column the root mean square of H times the deviations."""
    if deviations is None:
        return np.column_stack([block.times(states), np.full(block.height, np.nan)])
    squares = np.zeros(block.height)
    for first in range(0, len(deviations), FEWEST_DRAWS):  # a block of short rows can be very high
        modelled = block.times(deviations[first : first + FEWEST_DRAWS].T)
        squares += (modelled**2).sum(axis=1)
    return np.column_stack([block.times(states), np.sqrt(squares / len(deviations))])


def _assembled(found: Floats, rows: pd.DataFrame, emissions: Emissions, deviations: Floats | None) -> Contributions:
    rests, constant = _constants(emissions, rows)
    parts = found[:, :-1].reshape(len(rows), 2, len(emissions.sectors) + 1)
    sectors, baseline = parts[:, :, :-1] + rests[:, None], parts[:, :, -1] + constant[:, None]
    return Contributions(sectors, baseline, found[:, -1], 0 if deviations is None else len(deviations))

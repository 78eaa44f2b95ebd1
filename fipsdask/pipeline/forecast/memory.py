"""The memory of a run's own process, which holds labels, vectors and tables, but never H or a whole file."""

from typing import NamedTuple

from distributed.system import MEMORY_LIMIT

from fipsdask.errors import PlanError
from fipsdask.pipeline.forecast.demand import Demand
from fipsdask.runtime.resources import in_bytes
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.study.settings.schema import RunFile

IDLE_BYTES = 350e6  # the libraries, Dask's scheduler and the slabs on their way to a file
RECEPTOR_BYTES, OBSERVATION_BYTES, ELEMENT_BYTES, WEIGHT_BYTES = 1000, 100, 200, 60
CELL_BYTES = 250  # in each sector
ROW_BYTES, QUANTILE_BYTES = 200, 40  # of a table, and for each quantile of a row


class Need(NamedTuple):
    nbytes: float
    what: str
    remedy: str


def needs(settings: RunFile, sizes: Sizes, demand: Demand) -> list[Need]:
    m, n, quantiles = sizes.observations, sizes.elements, len(settings.draws.quantiles) if settings.draws else 0
    rows = demand.rows + demand.derived_rows + (m * len(settings.prediction.noise) if settings.prediction else 0)
    return [
        Need(
            m * (RECEPTOR_BYTES if settings.footprints else OBSERVATION_BYTES),
            f"{m:,} observations",
            "Use a shorter period or fewer of them",
        ),
        Need(
            n * ELEMENT_BYTES,
            f"{n:,} state elements",
            "Use longer steps, or fewer elements in a step by 'coarsen' or a 'basis'",
        ),
        Need(demand.cells * demand.sectors * CELL_BYTES, f"maps of {demand.cells:,} cells", "Use a smaller domain"),
        Need(
            rows * (ROW_BYTES + QUANTILE_BYTES * quantiles) + demand.weights * WEIGHT_BYTES,
            f"tables of {rows:,} rows",
            "Ask for fewer tables, rows or quantiles, or leave out [prediction]",
        ),
    ]


def client_bytes(parts: list[Need]) -> float:
    return IDLE_BYTES + sum(part.nbytes for part in parts)


def check_fits(parts: list[Need]) -> None:
    if (total := client_bytes(parts)) > MEMORY_LIMIT:
        largest = max(parts)
        raise PlanError(
            f"The run's own process would need {in_bytes(total)}, and this machine has {in_bytes(MEMORY_LIMIT)}. "
            f"Its {largest.what} take {in_bytes(largest.nbytes)} of that. {largest.remedy}, or start the run on a "
            "machine with more memory."
        )

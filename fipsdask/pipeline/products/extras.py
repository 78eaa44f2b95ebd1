"""What the results share that a run adds without being asked: when it may, and how they name the rows of tables."""

from collections.abc import Sequence

import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError, StoreExistsError
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import BLOCK, Space
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.sheets import as_text, labels_of, shortened
from fipsdask.posterior.posterior import Posterior

MOST_ROWS = 200  # of a table
CHEAP_ELEMENTS = 2000


def is_cheap(posterior: Posterior) -> bool:
    """Return whether a product with Ŝ for every element or observation would add little to the run."""
    problem = posterior.problem
    if problem.parameters or problem.indefinite or posterior.inference.holdout is None or not len(problem.obs):
        return False
    return posterior.method != "iterative" and problem.shape[1] <= CHEAP_ELEMENTS


def is_free(job: Job, name: str) -> bool:
    """Return whether a table of this name would replace nothing of the user's."""
    try:
        job.output.check([name], [])
    except InputError, StoreExistsError:
        return False
    return name not in map(str.casefold, [*job.aggregates, *job.derived])


def chosen_tables(job: Job, named: Sequence[str] | None, is_asked: bool) -> list[str]:
    """Return the tables that are named, or else the small ones, or else all if the run file asks for any."""
    small = [name for name, W in job.aggregates.items() if 0 < W.rows.size <= MOST_ROWS]
    return list(named or small or (job.aggregates if is_asked else []))


def stacked(job: Job, names: Sequence[str]) -> Operator:
    """Return several tables as one W, with a block for each."""
    matrix = sparse.vstack([job.aggregates[name].matrix.whole().csr() for name in names], format="csr")
    rows = Space({name: pd.RangeIndex(job.aggregates[name].rows.size, name="row") for name in names})
    return Operator(matrix, rows, job.problem.prior.space)


def row_names(job: Job, table: str) -> pd.Index:
    """Return the labels of each row of a table as one text, with countries by their short names."""
    return _joined(shortened(labels_of(job.aggregates[table].rows), job.known.get(table, {})))


def text_of(index: pd.Index) -> pd.Index:
    return _joined(as_text(index).fillna(""))


def _joined(labels: pd.DataFrame) -> pd.Index:
    if labels.shape[1] > 1 and labels[BLOCK].nunique() == 1:
        labels = labels.drop(columns=BLOCK)
    return pd.Index([", ".join(filter(None, row)) for row in labels.to_numpy()])

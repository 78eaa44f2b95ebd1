"""The problem of a run file's [regression] section."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.covariances.correlation import Independent
from fipsdask.model.covariances.covariance import CovarianceModel
from fipsdask.model.names import match, suggestion
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.unknown import Flat
from fipsdask.model.vector import Vector
from fipsdask.problem import Problem
from fipsdask.readers.tables.cells import BLANKS, Column
from fipsdask.readers.tables.delimited import TextFile
from fipsdask.study.built import Built
from fipsdask.study.settings.assembled import Regression
from fipsdask.study.settings.unknowns import UnknownFactor
from fipsdask.study.unknowns import with_tails, with_unknown


def build(settings: Regression) -> Built:
    """The state is the block "coefficient", by `term`. Observations are labelled by their line in the table."""
    measured = [settings.response, *settings.predictors]
    by = settings.noise_std_factor.by if settings.noise_std_factor else None
    labels = list(dict.fromkeys([*settings.labels, *filter(None, [by])]))
    columns = _columns(settings.table, [*measured, *labels])
    if len({columns[name].name for name in measured}) < len(measured):
        raise InputError(f"The response and the predictors {measured} name a column twice. Name each once.")
    numbers = pd.DataFrame({name: _numbers(columns[name]) for name in measured})
    _refuse_totals(numbers, settings.table)
    first_gaps = numbers.isna().idxmax(axis=1)[numbers.isna().any(axis=1)]
    left_out = {("rows", f"no value in {name!r}"): int(count) for name, count in first_gaps.value_counts().items()}
    numbers = numbers.dropna()
    if numbers.empty:
        raise InputError(f"{settings.table} has no row with a value in each of {measured}. Fill them in.")

    levels = [columns[name].groups().loc[numbers.index].fillna("").to_numpy() for name in labels]
    rows = Space({settings.response: pd.MultiIndex.from_arrays([numbers.index, *levels], names=["line", *labels])})
    state = Space({"coefficient": pd.Index(["intercept"] * settings.intercept + settings.predictors, name="term")})
    design = np.column_stack([np.ones((len(numbers), int(settings.intercept))), numbers[settings.predictors]])
    problem = Problem(
        prior=Vector(0.0, state),
        prior_cov=_spread(settings),
        obs=Vector(numbers[settings.response].to_numpy(), rows),
        obs_cov=with_tails(_noise(settings), settings.student_df),
        forward=Operator(design, rows, state),
    )
    return Built(problem, left_out)


def _spread(settings: Regression) -> CovarianceModel | Flat:
    if settings.prior_std == "flat":
        return Flat()
    return with_unknown(Independent().with_std(settings.prior_std), settings.prior_std_factor, "prior_std_factor")


def _noise(settings: Regression) -> CovarianceModel:
    if settings.noise_std is None:
        unknown = settings.noise_std_factor or UnknownFactor.model_validate({"prior": "flat"})
        return with_unknown(Independent(), unknown, "noise_std")
    return with_unknown(Independent().with_std(settings.noise_std), settings.noise_std_factor, "noise_std_factor")


def _numbers(column: Column) -> pd.Series:
    numbers = column.numbers(BLANKS)
    column.refuse(np.isinf(numbers), "is infinite. Write a number, or leave the cell empty")
    return numbers


def _refuse_totals(numbers: pd.DataFrame, path: Path) -> None:
    """A spreadsheet's row of totals would pass for an observation, and outweigh all the others."""
    last, above = numbers.iloc[-1], numbers.iloc[:-1]
    if len(above) > 2 and last.any() and np.allclose(last, above.sum(), rtol=1e-3, atol=0):
        raise InputError(
            f"{path}, line {last.name}: {last.tolist()} are the totals of the rows above. "
            "Remove the row or, if it is an observation, move it up."
        )


def _columns(path: Path, names: Sequence[str]) -> dict[str, Column]:
    """Return columns under the names by which they were asked for."""
    if (table := TextFile.read(path).search(names)) is None:
        raise InputError(
            f"{path} has no header that names the columns {list(names)}. Give it one, with commas, semicolons or "
            "tabs between the names."
        )
    own = {name: match(name, set(table.header)) or "" for name in names}
    if absent := [name for name in names if not own[name]]:
        raise InputError(f"{path} has no column {absent[0]!r}. {suggestion(absent[0], table.header)}")
    columns = table.columns(set(own.values()))
    return {name: columns[own[name]] for name in names}

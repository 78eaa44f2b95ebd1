"""The sections of a run file that describe a problem whose H is already assembled."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from fipsdask.readers.imi_run.errors import Choices
from fipsdask.study.settings.unknowns import UnknownFactor
from fipsdask.study.settings.values import Names, OneFile, Place, Positive, Section, Stamp, Word


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _name_or_number(value: Any) -> str | float:
    if not isinstance(value, str) and not _is_number(value):
        raise ValueError("must be a variable's name in quotes, or a number")
    return value if isinstance(value, str) else float(value)


def _std_or_flat(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "flat":
        return "flat"
    if not _is_number(value) or value <= 0:
        raise ValueError('must be a number above 0, or "flat"')
    return float(value)


NameOrNumber = Annotated[str | float, PlainValidator(_name_or_number)]


class Imi(Section):
    """The folder of an IMI run. A key that is None is taken from the run's own config and files."""

    folder: Place
    prior_error: Positive | None = None
    buffer_error: Positive | None = None
    obs_error: Positive | None = None
    boundary_error: Positive | None = None
    oh_error: Positive | None = None
    retrieval_correlation: Annotated[float, Field(ge=0, le=1)] = Choices.retrieval_correlation
    transport_error: Annotated[float, Field(ge=0)] = Choices.transport_error
    lognormal: bool | None = None
    prior_error_factor: UnknownFactor | None = None
    obs_error_factor: UnknownFactor | None = None
    inventory: OneFile | None = None
    variable: str | None = None
    units: str | None = None
    stamp: Stamp | None = None
    positive: Word[Literal["up", "down"]] | None = None

    @property
    def inputs(self) -> set[Path]:
        from fipsdask.readers.imi_run.folder import Folder  # slow to import

        return Folder.open(self.folder).paths | ({self.inventory} if isinstance(self.inventory, os.PathLike) else set())


class Matrices(Section):
    """A NetCDF, Zarr or npz file, and the names of its variables."""

    file: OneFile
    forward: str
    obs: str
    obs_std: NameOrNumber
    prior: NameOrNumber
    prior_std: NameOrNumber
    offset: NameOrNumber | None = None
    obs_labels: Names = []
    state_labels: Names = []
    lognormal: bool = False
    prior_std_factor: UnknownFactor | None = None
    obs_std_factor: UnknownFactor | None = None

    @property
    def inputs(self) -> set[Path]:
        return {self.file}


class Regression(Section):
    """A CSV table and the names of its columns. Without `noise_std`, that is inferred."""

    table: OneFile
    response: str
    predictors: Names = []
    intercept: bool = True
    labels: Names = []
    prior_std: Annotated[float | Literal["flat"], PlainValidator(_std_or_flat)] = "flat"
    noise_std: Positive | None = None
    prior_std_factor: UnknownFactor | None = None
    noise_std_factor: UnknownFactor | None = None

    @model_validator(mode="after")
    def _is_a_model(self) -> Self:
        if not self.predictors and not self.intercept:
            raise ValueError('has nothing to estimate, so it needs predictors = ["NAME"] or an intercept')
        if self.prior_std == "flat" and self.prior_std_factor is not None:
            raise ValueError("has a prior_std_factor, so it needs a number to multiply, such as prior_std = 1")
        return self

    @property
    def inputs(self) -> set[Path]:
        return {self.table}

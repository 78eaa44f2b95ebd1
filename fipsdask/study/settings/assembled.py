"""The sections of a run file that describe a problem whose H is already assembled."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from fipsdask.readers.imi_run.errors import Choices
from fipsdask.study.settings.describing import written_as
from fipsdask.study.settings.unknowns import Freedoms, UnknownFactor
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


NameOrNumber = Annotated[
    str | float, PlainValidator(_name_or_number), written_as("a variable or a number", "string", "number")
]


class Imi(Section):
    """A run of the Integrated Methane Inversion (IMI), to be solved again.

    A key that you leave out is taken from the run's own config and files.

    Examples
    --------
    >>> imi = fd.study.Imi(folder="imi_output_dir/Test_Permian_1week", obs_error=20)
    >>> fd.Study({"imi": imi})
    Study(imi)
    """

    folder: Place
    """The folder of the IMI run or, for a Kalman filter, that of one period."""
    prior_error: Positive | None = None
    """The std of an emission scale factor. It is always a plain std, also for a lognormal prior. By default it is the
    config's `PriorError`, or 0.5 where there is no config."""
    buffer_error: Positive | None = None
    """The std of a scale factor in the buffer. By default it is the config's `PriorErrorBufferElements` in a lognormal
    run, and `prior_error` in a Gaussian one."""
    obs_error: Positive | None = None
    """The std of one retrieval, in ppb. By default it is the config's `ObsError`, or 15 where there is no config."""
    boundary_error: Positive | None = None
    """The std of a boundary offset, in ppb. By default it is the config's `PriorErrorBCs`, or 10 where there is no
    config."""
    oh_error: Positive | None = None
    """The std of an OH scale factor, before IMI's weight tightens it. By default it is the config's `PriorErrorOH`, or
    0.1 where there is no config."""
    retrieval_correlation: Annotated[float, Field(ge=0, le=1)] = Choices.retrieval_correlation
    """The correlation between the errors of the retrievals that are averaged into one observation."""
    transport_error: Annotated[float, Field(ge=0)] = Choices.transport_error
    """The std of the transport model's error, in ppb. It does not shrink when retrievals are averaged."""
    lognormal: bool | None = None
    """Whether the region of interest has a lognormal prior. By default this follows the config's `LognormalErrors`, and
    is false where there is no config."""
    lower: float | None = None
    """The least scale factor of the emissions, at which their Gaussian prior is cut off. With 0, none is negative."""
    upper: float | None = None
    """The greatest scale factor of the emissions."""
    prior_error_factor: UnknownFactor | None = None
    """A factor on the prior std of the emissions, which is inferred from the data."""
    obs_error_factor: UnknownFactor | None = None
    """A factor on the std of the observations, which is inferred from the data."""
    student_df: Freedoms | None = None
    """The degrees of freedom of Student-t errors, such as 4, so that outliers do not drag the result. The stds of
    the observations are then their scales. By default errors are Gaussian."""
    inventory: OneFile | None = None
    """A file of the prior emissions that the elements scale. By default they scale HEMCO's files in the run's
    folder."""
    variable: str | None = None
    """The variable that holds the prior emissions. `"EmisCH4_Total"` gives totals that are net of the soil sink."""
    units: str | None = None
    """The units of the prior emissions, where their files lack them or have them wrong."""
    stamp: Stamp | None = None
    """Where in its step each time of the prior emissions lies, if the files give no bounds."""
    positive: Word[Literal["up", "down"]] | None = None
    """`"up"` if positive numbers in the prior emissions are emission, or `"down"` if they are uptake. By default this
    is as the files state."""

    @property
    def inputs(self) -> set[Path]:
        from fipsdask.readers.imi_run.folder import Folder  # slow to import

        return Folder.open(self.folder).paths | ({self.inventory} if isinstance(self.inventory, os.PathLike) else set())


class Matrices(Section):
    """A problem whose H and vectors are variables of one NetCDF, Zarr or npz file.

    A variable is repeated along the dimensions that it lacks. Units that the file states must agree, in any spelling:
    among `obs`, `obs_std` and `offset`, between `prior` and `prior_std`, and between `obs` and H times the prior.

    Examples
    --------
    >>> data = xr.Dataset({"H": (("obs", "cell"), np.eye(2)), "y": ("obs", [2.0, 4.0])})
    >>> matrices = fd.study.Matrices(file=data, forward="H", obs="y", obs_std=1, prior=0, prior_std=1)
    >>> fd.solve(fd.Study({"matrices": matrices}).problem()).mean.values.round(2)
    array([1., 2.])
    """

    file: OneFile
    """The file that holds all the variables."""
    forward: str
    """The variable that holds H."""
    obs: str
    """The variable that holds the observations. Its dimensions are the rows of H. Values that are NaN, a usual fill or
    outside a stated valid range are left out and counted."""
    obs_std: NameOrNumber
    """The std of the observations' errors."""
    prior: NameOrNumber
    """The prior mean of the state."""
    prior_std: NameOrNumber
    """The prior std of the state."""
    offset: NameOrNumber | None = None
    """A known part of the observations, such as a background, which is added to H times the state."""
    obs_labels: Names = []
    """Variables to add to the labels of the observations, so that `by` can group on them."""
    state_labels: Names = []
    """Variables to add to the labels of the state, so that `by` can group on them."""
    lognormal: bool = False
    """Whether the state has a lognormal prior. Its mean is then `prior`, which must be above zero, and its std is
    `prior_std`."""
    lower: NameOrNumber | None = None
    """The least value of the state, at which its Gaussian prior is cut off: a number, or a variable with one for each
    element. An infinite value in the variable is no bound."""
    upper: NameOrNumber | None = None
    """The greatest value of the state, which is given as `lower` is."""
    prior_std_factor: UnknownFactor | None = None
    """A factor on `prior_std`, which is inferred from the data."""
    obs_std_factor: UnknownFactor | None = None
    """A factor on `obs_std`, which is inferred from the data."""
    student_df: Freedoms | None = None
    """The degrees of freedom of Student-t errors, such as 4, so that outliers do not drag the result. `obs_std` is
    then their scale. By default errors are Gaussian."""

    @property
    def inputs(self) -> set[Path]:
        return {self.file}


class Regression(Section):
    """A linear regression on the columns of a CSV table.

    The state is the block `coefficient`, with the level `term`.

    Examples
    --------
    >>> table = pd.DataFrame({"heat": [0.0, 1.0, 2.0], "flux": [1.0, 3.0, 5.0]})
    >>> regression = fd.study.Regression(table=table, response="flux", predictors="heat", noise_std=0.1)
    >>> fd.solve(fd.Study({"regression": regression}).problem()).mean["coefficient"].round(2).to_dict()
    {'intercept': 1.0, 'heat': 2.0}
    """

    table: OneFile
    """The CSV file."""
    response: str
    """The column that is to be explained."""
    predictors: Names = []
    """The columns of numbers that explain it."""
    intercept: bool = True
    """Whether to add a constant term, named `intercept`."""
    labels: Names = []
    """Columns that label the rows, beside their `line` in the file."""
    prior_std: Annotated[float | Literal["flat"], PlainValidator(_std_or_flat, Positive | Literal["flat"])] = "flat"
    """The prior std of every coefficient, about zero. A flat prior gives the least-squares mean."""
    noise_std: Positive | None = None
    """The std of the response's errors. By default it is inferred, as the Unknown `noise_std`."""
    prior_std_factor: UnknownFactor | None = None
    """A factor on `prior_std`, which is inferred from the data."""
    noise_std_factor: UnknownFactor | None = None
    """A factor on `noise_std`, which is inferred from the data. Without a `noise_std`, this is the prior of the std
    itself, which is otherwise flat."""
    student_df: Freedoms | None = None
    """The degrees of freedom of Student-t errors, such as 4, so that outliers do not drag the result. `noise_std`
    is then their scale. By default errors are Gaussian."""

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

"""The keys of a prior's spread: its std, its timescale and an unknown factor."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from fipsdask.study.settings.values import Amount, Duration, Section, Word

Freedoms = Annotated[float, Field(ge=1, allow_inf_nan=False)]  # of Student-t errors


class UnknownFactor(Section):
    """A factor on a std that is inferred from the data, such as `{ prior = "lognorm", s = 0.5 }`.

    Any further keys are the arguments of the distribution. On a lognormal prior, the factor multiplies the std of the
    logs.

    Examples
    --------
    >>> factor = fd.study.UnknownFactor(prior="lognorm", s=0.5, by="site")
    >>> errors = fd.study.Errors(std="10 ppb", unknown=factor)
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    prior: Word[str]
    """The name of a distribution of `scipy.stats`, or `"flat"`."""
    by: str | None = None
    """A level such as `"site"`, each of whose values gets a factor of its own."""


class Spread(Section):
    """The prior covariance of a block."""

    std: Amount | None = None
    """The prior std of each element: a share such as `"2%"` for factors, or an amount such as `"20 ppb"` for
    offsets."""
    timescale: Duration | None = None
    """The time over which the prior's errors are correlated. The correlation falls exponentially. By default there is
    none."""
    unknown: UnknownFactor | None = None
    """A factor on the prior std, which is inferred from the data. It is named after the block, as in `farms_std`."""

    @model_validator(mode="after")
    def _has_a_std(self) -> Self:
        if self.std is None and (idle := sorted({"timescale", "unknown"} & self.model_fields_set)):
            raise ValueError(f"has the key {idle[0]!r}, so it needs a 'std' too")
        return self

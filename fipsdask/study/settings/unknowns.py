"""The keys of a prior's spread: its std, its timescale and unknown factors on those."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from fipsdask.study.settings.values import Amount, Duration, Section, Word

Freedoms = Annotated[float, Field(ge=1)]  # of Student-t errors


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


class UnknownScale(Section):
    """A factor on a correlation's length or timescale that is inferred from the data.

    Give it as `unknown_length` or `unknown_timescale`, beside the `length` or `timescale` that it multiplies. An
    example is `{ prior = "lognorm", s = 0.7 }`, where the keys after `prior` are the arguments of the distribution. The
    results give the length or the timescale itself, in the unit that its name states.

    Examples
    --------
    >>> factor = fd.study.UnknownScale(prior="lognorm", s=0.7)
    >>> errors = fd.study.Errors(std="10 ppb", timescale="6h", unknown_timescale=factor)
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    prior: Word[str]
    """The name of a distribution of `scipy.stats`."""

    @model_validator(mode="before")
    @classmethod
    def _is_one_proper_number(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("by") is not None:
            raise ValueError("is one number, so remove its key 'by'")
        if isinstance(given, dict) and str(given.get("prior")).strip().lower() == "flat":
            raise ValueError('cannot be flat. Give it a proper prior, such as { prior = "lognorm", s = 0.7 }')
        return given


def check_scales(section: Section) -> None:
    """Refuse a factor on a length or a timescale that is not given."""
    for key, example in ("length", "100km"), ("timescale", "2D"):
        if getattr(section, f"unknown_{key}", None) is not None and getattr(section, key) is None:
            raise ValueError(f"has the key 'unknown_{key}', so it needs a {key!r} to multiply, such as {example!r}")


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
    unknown_timescale: UnknownScale | None = None
    """A factor on `timescale`, which is inferred from the data. The results give the timescale itself, named after the
    block, as in `farms_timescale_days`."""

    @model_validator(mode="after")
    def _has_a_std(self) -> Self:
        if self.std is None and (idle := sorted({"timescale", "unknown"} & self.model_fields_set)):
            raise ValueError(f"has the key {idle[0]!r}, so it needs a 'std' too")
        check_scales(self)
        return self

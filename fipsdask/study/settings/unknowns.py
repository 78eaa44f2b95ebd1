"""The keys of a prior's spread: its std, its timescale and an unknown factor."""

from typing import Self

from pydantic import ConfigDict, model_validator

from fipsdask.study.settings.values import Amount, Duration, Section, Word


class UnknownFactor(Section):
    """`prior` is "flat" or a distribution of scipy.stats. The other keys, but for `by`, are its arguments."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    prior: Word[str]
    by: str | None = None


class Spread(Section):
    """The prior covariance of a block."""

    std: Amount | None = None
    timescale: Duration | None = None
    unknown: UnknownFactor | None = None

    @model_validator(mode="after")
    def _has_a_std(self) -> Self:
        if self.std is None and (idle := sorted({"timescale", "unknown"} & self.model_fields_set)):
            raise ValueError(f"has the key {idle[0]!r}, so it needs a 'std' too")
        return self

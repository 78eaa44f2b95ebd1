"""A std's unknown factor, as a run file gives it."""

from pydantic import ConfigDict

from fipsdask.study.settings.values import Section, Word


class UnknownFactor(Section):
    """`prior` is "flat" or a distribution of scipy.stats. The other keys, but for `by`, are its arguments."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    prior: Word[str]
    by: str | None = None

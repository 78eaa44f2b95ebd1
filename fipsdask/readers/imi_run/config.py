"""The settings of an IMI run that change its answer, from the copy of config.yml in its folder."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat, PositiveFloat, ValidationError

from fipsdask.errors import InputError

Resolution = Literal["0.125x0.15625", "0.25x0.3125", "0.5x0.625", "2.0x2.5", "4.0x5.0"]


def day(value: Any) -> datetime:
    """Read a date as IMI writes it, 20180501."""
    return datetime.strptime(str(value).replace("-", ""), "%Y%m%d")


Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Day = Annotated[datetime, BeforeValidator(day)]
Positives = Annotated[list[PositiveFloat], Field(min_length=1), Listed]
Stds = Annotated[list[NonNegativeFloat], Field(min_length=1), Listed]


class Config(BaseModel):
    """What a config lacks has IMI's default, or is None where the run's files tell."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    release: str | None = None  # such as "2.2", from the comment that IMI 2 puts below its copy
    name: str = Field(default="", alias="RunName")
    species: str = Field(default="CH4", alias="Species")
    start: Day | None = Field(default=None, alias="StartDate")
    end: Day | None = Field(default=None, alias="EndDate")
    resolution: Resolution | None = Field(default=None, alias="Res")
    is_regional: bool | None = Field(default=None, alias="isRegional")
    is_nested: bool | None = Field(default=None, alias="NestedGrid")
    buffer_count: int = Field(default=0, alias="nBufferClusters", ge=0)
    buffer_rings: int | None = Field(default=None, alias="BufferRings", ge=0)

    has_boundary: bool | None = Field(default=None, alias="OptimizeBCs")
    has_oh: bool | None = Field(default=None, alias="OptimizeOH")
    optimizes_soil: bool = Field(default=False, alias="OptimizeSoil")
    is_lognormal: bool = Field(default=False, alias="LognormalErrors")
    is_correlated: bool = Field(default=False, alias="OffDiagonalPriorCov")
    is_precomputed: bool = Field(default=False, alias="PrecomputedJacobian")
    is_kalman: bool = Field(default=False, alias="KalmanMode")

    prior_error: Positives = Field(default=[0.5], alias="PriorError")
    buffer_error: Stds = Field(default=[0.5], alias="PriorErrorBufferElements")
    boundary_error: Stds = Field(default=[10.0], alias="PriorErrorBCs")
    oh_error: Stds = Field(default=[0.1], alias="PriorErrorOH")
    obs_error: Positives | None = Field(default=None, alias="ObsError")
    gamma: Positives = Field(default=[1.0], alias="Gamma")

    @property
    def is_release_1(self) -> bool:
        """IMI 2 renamed NestedGrid to isRegional."""
        return self.is_nested is not None and self.is_regional is None

    @classmethod
    def read(cls, path: Path) -> Config:
        try:
            content = yaml.safe_load(text := path.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"Cannot read {path}: {error}\nRestore the config that the run was made with.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} holds no settings. Restore the config that the run was made with.")
        stated = re.search(rb"IMI version: (?:imi-)?(\d+\.\d+)", text)
        content["release"] = stated and stated[1].decode()
        # Since IMI 2.3 some keys stand in a section for each gas.
        section = content.get(str(content.get("Species", "CH4")).upper())
        try:
            config = cls.model_validate(content | (section if isinstance(section, dict) else {}))
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"In {path}, {fault['loc'][0]} is {fault['input']!r}. {fault['msg']}.") from None
        if config.species.upper() != "CH4":
            raise InputError(f"{path} has Species: {config.species}, but only IMI's runs of methane can be read.")
        return config

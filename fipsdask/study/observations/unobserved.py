"""Why a run has no observations. A period that has none gives the prior, and inputs that miss each other an error."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.readers.paths import expand, netcdf_files
from fipsdask.study.settings.schema import Settings
from fipsdask.study.steps import Period

FAULTS = ("no time", "no position", "from another inlet")  # if they take every row of the files
CHOICES = ("the filter", "the 'sites'", "held out", "too few")  # words of the reasons that a run file gives itself


@dataclass(frozen=True)
class Offered:
    """The good observations of a run, before they meet the footprints."""

    span: str | None  # of them all
    inside: Sequence[Path]  # the files that have some in the period

    @classmethod
    def of(cls, obs: pd.DataFrame, period: Period) -> Offered:
        origins = obs[period.holds(obs["middle"].to_numpy())].drop_duplicates("file")["origin"]
        span = f"{obs['time'].min():%Y-%m-%d %H:%M} to {obs['time'].max():%Y-%m-%d %H:%M}" if len(obs) else None
        return cls(span, [origin.path for origin in origins])

    def explain(
        self, settings: Settings, period: Period, footprints: Sequence[Path], left_out: Counter[tuple[str, str]]
    ) -> str:
        """Return why the period has no observations, or raise if it has some and all were lost."""
        lost = {reason: count for (what, reason), count in left_out.most_common() if what == "observations" and count}
        counts = "; ".join(f"{reason}: {count:,}" for reason, count in lost.items())
        if self.inside:
            background = settings.background
            advice = f"Check that {_named(footprints)} is for these places, heights and times."
            if "no background at its time" in lost and background and background.series:
                advice = f"Check that the background in {_named(expand(background.series.files))} covers them."
            elif "its footprint has no boundary values" in lost and background and background.boundary:
                edges = _named(netcdf_files(background.boundary.files))
                advice = f"Check the particle_locations_* in {_named(footprints)}, and the values in {edges}."
            elif any(word in reason for reason in lost for word in CHOICES):
                advice = "Choose more of them."
            raise InputError(f"No observation in {_named(self.inside)} can be used ({counts}). {advice}")
        files = _named([path for source in settings.observations for path in expand(source.files)])
        if self.span:
            return f"The observations in {files} run from {self.span}, and none is in the period {period}."
        if any(reason in FAULTS or "the filter" in reason for reason in lost):
            raise InputError(f"No observation in {files} can be used ({counts}). Check the file and its keys.")
        return f"There is no good observation in {files} ({counts or 'no rows'})."


def _named(paths: Sequence[Path]) -> str:
    return "the footprints" if not paths else f"{paths[0]}" + (f" and {len(paths) - 1:,} more" * (len(paths) > 1))

"""How far the whole run has come, judged by the seconds that its plan gives each phase."""

from collections.abc import Mapping
from dataclasses import dataclass

NEARLY = 0.95  # of a phase, which is as far as one that overruns its plan is shown to be


@dataclass(frozen=True)
class Phase:
    name: str
    began: float
    planned: Mapping[str, float]  # the seconds of all phases, in order

    @property
    def number(self) -> int:
        return list(self.planned).index(self.name)

    def outlook(self, now: float, stage_left: float) -> tuple[float, float | None]:
        """Return the share of the run that is done, and the seconds left, unless the phase has outrun all estimates.

        A phase lasts as planned, or longer if its current stage needs `stage_left` seconds and the plan has fewer.
        """
        seconds, spent = list(self.planned.values()), now - self.began
        before, own, after = sum(seconds[: self.number]), seconds[self.number], sum(seconds[self.number + 1 :])
        left = max(own - spent, stage_left)
        within = min(spent / (spent + left), NEARLY) if left else NEARLY
        return (before + within * own) / sum(seconds), left + after if left else None

"""A Plan for a whole run."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fipsdask.model.labels import counted
from fipsdask.pipeline.forecast import memory, times
from fipsdask.pipeline.forecast.demand import Demand
from fipsdask.runtime.resources import in_bytes
from fipsdask.solvers.planning.plan import Plan, duration
from fipsdask.study.settings.schema import RunFile


@dataclass(frozen=True, kw_only=True, repr=False)
class RunPlan(Plan):
    """The plan of the solve, whose `seconds` are those of all the run's `stages`."""

    stages: Mapping[str, float]
    client_bytes: float  # the memory of the run's own process
    demand: Demand

    @classmethod
    def of(cls, solve: Plan, settings: RunFile, demand: Demand) -> RunPlan:
        stages = times.stages(settings, solve, demand)
        own: dict[str, Any] = {field.name: getattr(solve, field.name) for field in fields(Plan)} | {
            "seconds": sum(stages.values())
        }
        held = memory.client_bytes(memory.needs(settings, solve.sizes, demand))
        return cls(**own, stages=stages, client_bytes=held, demand=demand)

    def phases(self, scenarios: int) -> dict[str, float]:
        """Return the seconds of the four parts of a run. A scenario is taken to be like the main problem."""
        solve = sum(self.stages.get(name, 0.0) for name in ("solve", "sampling", "Unknowns"))
        first = {"start": self.stages["start"], "reading": self.stages["reading"], "solve": solve}
        further = scenarios * (solve + self.stages.get("draws", 0.0))
        return first | {"solve": solve + further, "results": self.seconds - sum(first.values())}

    @property
    def facts(self) -> dict[str, str]:
        facts, reading = super().facts, self.demand.reading
        facts["peak memory"] += f", and {in_bytes(self.client_bytes)} in this process"
        source = "of H" if reading.files is None else f"in {counted(reading.files, 'footprint file')}"
        facts["still to read"] = f"{in_bytes(reading.nbytes)} {source}" if reading.nbytes else "nothing"
        facts["time"] = facts.pop("time")  # which stays next to its parts
        return facts | {"by stage": ", ".join(f"{name} {duration(each)}" for name, each in self.stages.items())}

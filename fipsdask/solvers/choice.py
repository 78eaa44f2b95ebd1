"""Choose a method for a problem and a cluster, or say why none fits."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fipsdask.errors import InputError, PlanError
from fipsdask.model.inputs import Inputs
from fipsdask.runtime.resources import Resources, in_bytes
from fipsdask.runtime.shelf import Shelf
from fipsdask.solvers import projections
from fipsdask.solvers.indefinite import IndefiniteSolver
from fipsdask.solvers.plan import Plan
from fipsdask.solvers.protocol import Solver, Statistics
from fipsdask.solvers.sizes import Sizes
from fipsdask.solvers.state import StateSolver

METHODS: dict[str, tuple[Callable[[Sizes, Resources], Plan], type[Solver]]] = {
    "state": (projections.state, StateSolver),
}


def choose(inputs: Inputs, method: str, resources: Resources, scratch: Path | None) -> Plan:
    """Return the fastest plan that fits the memory, and the free space of the folder `scratch` if one is given."""
    if method != "auto" and method not in METHODS:
        raise InputError(f"The method must be 'auto' or one of {list(METHODS)}, not {method!r}.")
    sizes = Sizes.of(inputs, resources)
    plans = [METHODS[name][0](sizes, resources) for name in (METHODS if method == "auto" else [method])]
    free = float("inf") if scratch is None else _free_bytes(scratch)
    fitting = [plan for plan in plans if plan.task_bytes <= resources.task_bytes and plan.disk_bytes <= free]
    if not fitting:
        reasons = "\n".join(_reason(plan, free, scratch) for plan in plans)
        raise PlanError(f"The problem does not fit {resources} each.\n{reasons}")
    return min(fitting, key=lambda plan: plan.seconds)


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free


def _reason(plan: Plan, free: float, scratch: Path | None) -> str:
    resources, sizes, needs = plan.resources, plan.sizes, []
    while (tried := METHODS[plan.method][0](sizes, resources)).task_bytes > resources.task_bytes:
        resources = replace(resources, memory=resources.memory * 1.1)
    if resources != plan.resources:
        needs.append(f"{in_bytes(resources.memory * 1.05)} per worker")
        if sizes.whitening_bytes > tried.task_bytes / 2:
            needs[-1] += f" (or smaller groups of correlated observations than {sizes.largest_group:,}, by within=)"
        elif sizes.reading_bytes > tried.task_bytes / 2:
            needs[-1] += " (or H in smaller chunks)"
    if tried.disk_bytes > free or not needs:
        needs.append(f"a workdir with {in_bytes(tried.disk_bytes)} free ({scratch} has {in_bytes(free)})")
    return f"The {plan.method} method needs {' and '.join(needs)}."


def solver_for(inputs: Inputs, plan: Plan, shelf: Shelf, saved: Statistics | None = None) -> Solver:
    kind = IndefiniteSolver if inputs.indefinite else METHODS[plan.method][1]
    return kind(inputs, plan, shelf, saved)

"""Choose a method for a problem and a cluster, or say why none fits."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fipsdask.errors import InputError, PlanError
from fipsdask.model.inputs import Inputs
from fipsdask.runtime.places import Store, free_bytes
from fipsdask.runtime.resources import Resources, in_bytes
from fipsdask.solvers.methods import METHODS
from fipsdask.solvers.planning import chains, unknowns
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.sizes import Sizes

LITTLE_DISK = 1e9  # a disk with less is full, which must not change the method and with it the draws


def choose(inputs: Inputs, method: str, resources: Resources, scratch: Store | None, kept: Store | None = None) -> Plan:
    return fastest(Sizes.of(inputs, resources), method, resources, scratch, kept)


def fastest(sizes: Sizes, method: str, resources: Resources, scratch: Store | None, kept: Store | None = None) -> Plan:
    """Return the fastest plan that fits the memory, and the free space of the folder `scratch` if one is given.

    `kept` is the folder of the problem's checkpoints.
    """
    if method != "auto" and method not in METHODS:
        raise InputError(f"The method must be 'auto' or one of {list(METHODS)}, not {method!r}.")
    names = chains.methods_for(sizes, method) if sizes.is_sampled else _gaussian_methods(sizes, method)
    plans = [_less_kept(project(name, sizes, resources), kept) for name in names]
    free = float("inf") if scratch is None else free_bytes(scratch)
    fitting = [p for p in plans if p.task_bytes <= resources.task_bytes and p.disk_bytes <= max(free, LITTLE_DISK)]
    best = min(fitting, key=_charge, default=None)
    if best is None or best.disk_bytes > free:
        reasons = "\n".join(_reason(plan, free, scratch) for plan in (plans if best is None else [best]))
        raise PlanError(f"The problem does not fit {resources} each.\n{reasons}")
    if not sizes.is_sampled:
        unknowns.check_affordable(best)
    return best


def _gaussian_methods(sizes: Sizes, method: str) -> list[str]:
    """Return the methods that can solve a problem that is Gaussian given its Unknowns, of those asked for."""
    names = [name for name in METHODS if METHODS[name].suits(sizes)] if method == "auto" else [method]
    if sizes.is_indefinite:  # which decides the method, whichever was asked for
        names = [name for name in METHODS if METHODS[name].indefinite]
    if sizes.is_indefinite and (sizes.unknowns or sizes.flat):
        raise InputError(f"The {sizes.indefinite[0]} is not positive semidefinite, so nothing may be Flat or Unknown.")
    if sizes.unknowns and not (names := [name for name in names if METHODS[name].is_exact]):
        *others, last = (name for name in METHODS if METHODS[name].is_exact)
        raise PlanError(
            f"Unknowns need the exact evidence, which only the {', '.join(others)} and {last} methods give."
        )
    return names


def _charge(plan: Plan) -> float:
    return chains.charge(plan) if plan.sizes.is_sampled else METHODS[plan.method].charge(plan.seconds)


def _less_kept(plan: Plan, kept: Store | None) -> Plan:
    """A method's own checkpoints are reused or replaced, so an update must not be refused for the room they take."""
    if not isinstance(kept, Path) or plan.sizes.unknowns:
        return plan
    held = sum(file.stat().st_size for file in (kept / plan.method / "factor").glob("*/*/*/c.*"))
    return replace(plan, disk_bytes=max(plan.disk_bytes - held, 0.0))


def fallback_for(plan: Plan, scratch: Store | None) -> Plan | None:
    """Return the plan that "auto" moves to if this one turns out not to suit the problem."""
    plans = []
    for name in METHODS[plan.method].fallbacks:
        with suppress(PlanError):
            plans.append(fastest(plan.sizes, name, plan.resources, scratch))
    return min(plans, key=_charge, default=None)


def project(method: str, sizes: Sizes, resources: Resources) -> Plan:
    """Return one method's plan, whether it fits or not."""
    if sizes.is_sampled:
        return chains.project(method, sizes, resources)
    plan = METHODS[method].project(sizes, resources)
    if sizes.classes not in (1, None) and plan.task_bytes > resources.task_bytes:
        plan = METHODS[method].project(replace(sizes, classes=None), resources)
    return unknowns.with_unknowns(plan) if sizes.unknowns else plan


def _reason(plan: Plan, free: float, scratch: Store | None) -> str:
    resources, sizes, needs = plan.resources, plan.sizes, []
    while (tried := project(plan.method, sizes, resources)).task_bytes > resources.task_bytes:
        resources = replace(resources, memory=resources.memory * 1.1)
    if resources != plan.resources:
        needs.append(f"{in_bytes(resources.memory * 1.05)} per worker")
        if sizes.whitening_bytes > tried.task_bytes / 2:
            needs[-1] += f" (or smaller groups of correlated observations than {sizes.largest_group:,}, by within=)"
        elif sizes.reading_bytes > tried.task_bytes / 2:
            needs[-1] += " (or H in smaller chunks)"
    if tried.disk_bytes > free or not needs:
        needs.append(f"a workdir with {in_bytes(tried.disk_bytes)} free ({scratch} has {in_bytes(free)})")
    return f"The {plan.method} method needs {' and '.join(needs)}.{METHODS[plan.method].hindrance(sizes)}"

"""Everything that can be checked before a cluster starts."""

from collections.abc import Mapping
from dataclasses import dataclass

from fipsdask.api import InputError, Operator, Plan, Problem, open_problem, plan
from fipsdask.config.schema import RunFile
from fipsdask.pipeline import aggregates
from fipsdask.pipeline.output import Output
from fipsdask.runtime.cluster import local_resources


@dataclass(frozen=True)
class Job:
    settings: RunFile
    problem: Problem
    aggregates: Mapping[str, Operator]
    plan: Plan
    output: Output


def prepare(settings: RunFile) -> Job:
    """Return a job that fits its cluster and its output folder. Nothing is written, and H is not read."""
    problem = open_problem(settings.problem)
    output = Output(settings.output, settings.inputs)
    output.check(settings.aggregates)
    operators = {name: aggregates.build(name, one, problem.prior.space) for name, one in settings.aggregates.items()}
    if settings.draws is not None and problem.indefinite:
        raise InputError(f"The {problem.indefinite[0]} is not positive semidefinite, so remove [draws] or repair it.")
    size = local_resources(settings.cluster.workers, settings.cluster.memory, settings.cluster.threads)
    chosen = plan(
        problem,
        settings.method,
        workers=size.workers,
        memory=size.memory,
        threads=size.threads,
        workdir=settings.workdir or settings.output,
    )
    return Job(settings, problem, operators, chosen, output)

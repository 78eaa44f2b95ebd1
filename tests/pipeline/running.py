"""A job's last stages, without a cluster of its own."""

from fipsdask.pipeline.stages import publish, solve


def execute(job):
    return publish(job, solve(job))

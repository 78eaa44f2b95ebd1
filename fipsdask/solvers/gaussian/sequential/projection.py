"""The sequential method's plan. How far back the rows see is known only once H is read, so the front is a guess."""

from math import ceil

from fipsdask.linalg.covariances.markov import LONG_CHAIN
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.gaussian.sequential import schedule
from fipsdask.solvers.planning import projections
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.sizes import Sizes

FEWEST_STEPS = 12  # for which "auto" considers the method
FRONT_COPIES = 8
VARIABLE_BYTES, ROW_BYTES = 160, 100  # of the vectors that describe each
ENTRY_SECONDS, ROW_SECONDS, WINDOW_SECONDS = 3e-8, 3e-6, 2e-3  # that one thread spends outside BLAS


def is_long(sizes: Sizes) -> bool:
    return sizes.record.steps >= FEWEST_STEPS


def hindrance(sizes: Sizes) -> str:
    """Return what keeps the method from working a few steps at a time, as a sentence, or nothing."""
    if sizes.record.unchained:
        return f" The prior of block {sizes.record.unchained[0]!r} is neither Exponential nor independent in time."
    return " No block of the state has steps in time." if sizes.record.steps == 1 else ""


def guessed_front(sizes: Sizes) -> int:
    """A row is taken to see two steps more than its entries fill."""
    record, m = sizes.record, max(sizes.observations, 1)
    seen = 2 + sizes.entries / m * record.steps / sizes.elements
    if sizes.largest_factored > LONG_CHAIN:  # a group of errors that is no chain comes in all at once
        seen += record.steps * sizes.largest_factored / m
    return max(min(ceil(seen * record.step_width) + record.lasting + schedule.WINDOW_VARIABLES, record.variables), 1)


def front_bytes(front: int) -> float:
    return FRONT_COPIES * 8.0 * front**2


def project(sizes: Sizes, resources: Resources) -> Plan:
    record, m, front = sizes.record, sizes.observations, guessed_front(sizes)
    windows = max(min(record.steps, record.variables / schedule.WINDOW_VARIABLES), 1)
    factor = 8.0 * record.variables * front
    assembled = 8.0 * front * min(m, windows * front)
    vectors = VARIABLE_BYTES * max(record.variables, sizes.elements) + ROW_BYTES * m
    held = front_bytes(front) + 4 * min(schedule.SPAN_BYTES, factor + 8.0 * m * front) + vectors
    whitening = 8.0 * sizes.largest_factored**2 + 32.0 * front * max(
        sizes.largest_factored, sizes.largest_group / windows
    )
    fixed = held + sizes.reading_bytes + whitening
    height = max(sizes.panel_height, record.variables)
    panel, panel_bytes = projections.panel_for(height, resources.task_bytes - fixed)

    # Rows are assembled on all threads, and the front is eliminated on one.
    assembling, eliminating = m * front * (front + 2.0 * record.step_width), record.variables * float(front) ** 2
    shared = assembling / projections.BLAS_FLOPS + ENTRY_SECONDS * sizes.entries + ROW_SECONDS * m
    shared += 2 * (sizes.forward_bytes + assembled) / projections.DISK_BYTES
    alone = eliminating / projections.BLAS_FLOPS + factor / projections.DISK_BYTES + WINDOW_SECONDS * windows
    return Plan(
        "sequential",
        sizes,
        resources,
        front,
        panel,
        shares=2 * resources.slots,
        task_bytes=fixed + panel_bytes,
        disk_bytes=1.3 * factor + assembled + sizes.staged_bytes,
        flops=assembling + eliminating,
        passes=2,
        seconds=alone + shared / min(resources.slots, windows),
        panel_height=height,
    )

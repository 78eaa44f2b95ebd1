"""The iterative method's plan."""

from fipsdask.runtime.resources import Resources
from fipsdask.solvers.gaussian.factorization import ROOT_TILE
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.projections import (
    BLAS_FLOPS,
    DISK_BYTES,
    SPARSE_FLOPS,
    TYPICAL_ITERATIONS,
    bytes_of_prior,
    grid_root_bytes,
    panel_for,
    root_flops,
)
from fipsdask.solvers.planning.sizes import Sizes

CG_COPIES = 14
WIDEST_BLOCK = 64  # of block CG, whose dense work grows with the square of this


def _product_seconds(sizes: Sizes) -> float:
    """Return one thread's time for H times one column of a panel."""
    return 2 * sizes.entries / (BLAS_FLOPS if sizes.is_dense else SPARSE_FLOPS)


def project(sizes: Sizes, resources: Resources) -> Plan:
    prior_bytes, root_bytes = bytes_of_prior(sizes)
    fixed = sizes.reading_bytes + sizes.whitening_bytes + prior_bytes + 32.0 * sizes.observations
    panel, panel_bytes = panel_for(sizes.longest, resources.task_bytes - fixed, CG_COPIES, WIDEST_BLOCK)
    flops = TYPICAL_ITERATIONS * (4 * sizes.entries + 2 * sizes.prior_flops) + root_flops(sizes)
    iteration = 2 * _product_seconds(sizes) + sizes.forward_bytes / DISK_BYTES
    whitened = (
        sizes.forward_bytes
        if sizes.largest_group == 1
        else 8.0 * min(sizes.entries * sizes.largest_group, 1.0 * sizes.observations * sizes.elements)
    )
    return Plan(
        "iterative",
        sizes,
        resources,
        min(ROOT_TILE, sizes.elements),
        panel,
        shares=resources.slots,
        task_bytes=max(fixed + panel_bytes, grid_root_bytes(sizes)),
        disk_bytes=root_bytes + sizes.staged_bytes + (0 if sizes.is_ready_to_iterate else whitened),
        flops=flops,
        passes=TYPICAL_ITERATIONS,
        panel_height=sizes.longest,
        is_iterated=True,
        seconds=TYPICAL_ITERATIONS * (iteration / resources.slots + 2 * sizes.prior_flops / BLAS_FLOPS)
        + root_flops(sizes) / BLAS_FLOPS / resources.slots,
    )

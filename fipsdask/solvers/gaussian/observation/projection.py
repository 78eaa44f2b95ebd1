"""The observation method's plan."""

from fipsdask.linalg.spreading import DENSE_ABOVE
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.gaussian.factorization import looks_ahead
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.projections import (
    BLAS_FLOPS,
    DISK_BYTES,
    TILE_COPIES,
    bytes_of_prior,
    factoring_seconds,
    grid_root_bytes,
    panel_for,
    spectrum_flops,
    tile_for,
)
from fipsdask.solvers.planning.sizes import Sizes


def project(sizes: Sizes, resources: Resources) -> Plan:
    m, n, slots = sizes.observations, sizes.elements, resources.slots
    tile = tile_for(m, resources)
    prior_bytes, root_bytes = bytes_of_prior(sizes)
    fixed = sizes.reading_bytes + prior_bytes + TILE_COPIES * 8.0 * tile**2 + 32.0 * m * sizes.flat
    panel, panel_bytes = panel_for(sizes.longest, resources.task_bytes - fixed)

    # How local the rows are is known only once H is read. A window is taken to be 30 times a row's entries.
    window = min(n, 30 * sizes.entries / max(m, 1))
    transformed = max([window, *(grid.cells for grid in sizes.grids)])  # a transform takes a whole step
    flops = m * transformed * sizes.prior_flops / n + m * m * min(window / 4, sizes.entries / max(m, 1) * 20)
    factoring = m**3 / 3
    triangle = 4.0 * m * (m + tile)
    # H is written as it comes, and again in panels for each term, dense where that multiplies faster.
    panels = 8.0 * min(sizes.entries / DENSE_ABOVE, 1.0 * m * sizes.panel_height)
    written = triangle + max(triangle, sizes.forward_bytes + 2 * panels) + sizes.kept_bytes + root_bytes
    written += triangle * looks_ahead(slots, m / tile)
    return Plan(
        "observation",
        sizes,
        resources,
        tile,
        panel,
        shares=2 * slots,
        task_bytes=max(fixed + panel_bytes, grid_root_bytes(sizes)),
        disk_bytes=written + sizes.staged_bytes,
        flops=flops + factoring,
        passes=3,
        panel_height=sizes.longest,
        seconds=(flops / BLAS_FLOPS + (sizes.forward_bytes + 3 * triangle + 3 * sizes.kept_bytes) / DISK_BYTES) / slots
        + spectrum_flops(sizes) / BLAS_FLOPS
        + 2 * sizes.forward_bytes / DISK_BYTES
        + factoring_seconds(factoring, m / tile, slots),
    )

"""What the methods' plans share: the rates of a thread, tiles and panels that fit the memory, and the prior's costs."""

from math import ceil, inf, sqrt

from fipsdask.linalg.covariances.nodes import WAVE_ENTRIES
from fipsdask.linalg.covariances.structures import STRIP_WIDTH
from fipsdask.linalg.quadratic import ENTRY_COST
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.gaussian.factorization import ROOT_TILE, dense_root_bytes
from fipsdask.solvers.planning.sizes import Sizes

# The rates of one thread behind time estimates.
BLAS_FLOPS = 40e9
SPARSE_FLOPS = 2e9
DISK_BYTES = 1e9
SUMMED_BYTES = 7e8  # of tiles that are sent to another worker and added there

PANEL_BYTES = 2**27
PANEL_COPIES = 7  # of a panel that a task may hold at once
WIDEST_PANEL = 1000  # no power of two, at which rows collide in the cache and BLAS slows by a tenth
TILE_COPIES = 8
SMALLEST_TILE, USUAL_TILE, LARGEST_TILE = 256, 1024, 2048
FEW_WRITERS = 4  # tasks that may each write the same tile. More add their tiles up between workers.
LARGEST_FIT_FLOPS = 1e11  # beyond a few seconds, a fit is better solved on the cluster
TYPICAL_ITERATIONS = 300


def clip(value: float, low: float, high: float) -> int:
    return int(max(low, min(value, high)))


def tile_for(size: int, resources: Resources) -> int:
    """Tiles small enough that every thread has some to factor, and large enough for BLAS."""
    fitting = sqrt(max(resources.task_bytes, 0) / (3 * 8 * TILE_COPIES))
    wanted = clip(size / (6 * resources.slots), USUAL_TILE, LARGEST_TILE)
    return max(min(clip(wanted, 0, max(fitting, SMALLEST_TILE)), size), 1)


def gram_tile_for(sizes: Sizes, resources: Resources) -> int:
    """Even tiles of HᵀR⁻¹H, of which a task can hold a dozen for each class of observations."""
    fitting = sqrt(max(resources.task_bytes, 0) / (12 * 8 * (sizes.classes or 1)))
    return ceil(sizes.elements / ceil(sizes.elements / clip(fitting, SMALLEST_TILE, LARGEST_TILE)))


def bytes_of_prior(sizes: Sizes) -> tuple[float, float]:
    """Return the memory that applying the prior takes beside its panels, and the disk that its root takes."""
    side = max(sizes.dense_sides, default=0)
    strips = max(5 * 8.0 * STRIP_WIDTH * side, 5 * 8.0 * min(side, ROOT_TILE) ** 2)
    waves = max((grid.spectrum_bytes + 8.0 * WAVE_ENTRIES for grid in sizes.grids), default=0)
    roots = sum(map(dense_root_bytes, sizes.dense_sides)) + sum(grid.root_bytes for grid in sizes.grids)
    return max(strips, waves) + 64.0 * sizes.panel_height, roots


def grid_root_bytes(sizes: Sizes) -> float:
    """Return the memory of the task that takes the root of a kernel on a grid."""
    return max((1.1 * grid.root_bytes for grid in sizes.grids), default=0)


def root_flops(sizes: Sizes) -> float:
    return sum(side**3 / 3 for side in sizes.dense_sides) + spectrum_flops(sizes)


def spectrum_flops(sizes: Sizes) -> float:
    return ENTRY_COST * sum(grid.spectrum_bytes / 8 for grid in sizes.grids)


def panel_for(height: int, memory: float, copies: int = PANEL_COPIES, widest: float = inf) -> tuple[int, float]:
    """Return the columns of a panel of this height, and the memory that a task needs for it."""
    width = clip(min(PANEL_BYTES, memory / copies) / (8 * height), 1, min(widest, WIDEST_PANEL))
    return width, copies * 8.0 * height * width


def factoring_seconds(flops: float, tiles: float, slots: int) -> float:
    return flops / BLAS_FLOPS / min(slots, max(tiles / 3, 1))


def dense_fit(sizes: Sizes, resources: Resources) -> float | None:
    """Return the work of one conditional posterior within a task, or None if it is too large for one.

    Without classes of observations, whose statistics serve for every value, each fit reduces H anew.
    """
    m, n, group, classes = sizes.observations, sizes.elements, sizes.largest_factored, sizes.classes
    flops = (
        n**3 / 3 + (170.0 + 30 * (classes or 1)) * n**2 + (0 if sizes.is_prior_diagonal else 4 * n * sizes.prior_flops)
    )
    memory = 8.0 * n**2 * (8 + (classes or 1))
    if classes is None:
        flops += m * (n**2 + 200.0 * (n + group) + group * (n + group / 3))
        memory += 2 * sizes.forward_bytes + sizes.reading_bytes + sizes.whitening_bytes
    is_small = flops <= (LARGEST_FIT_FLOPS if classes else LARGEST_FIT_FLOPS / 10)
    return flops if is_small and memory <= resources.task_bytes else None

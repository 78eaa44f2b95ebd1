"""The arithmetic of each method's plan: tiles that fit the memory, and the costs that follow."""

from math import ceil, sqrt

from fipsdask.linalg import gram
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.plan import WIDEST_ROOT, Plan
from fipsdask.solvers.sizes import Sizes

# The rates of one thread behind time estimates.
BLAS_FLOPS = 40e9
SPARSE_FLOPS = 2e9
DISK_BYTES = 1e9

PANEL_BYTES = 2**27
PANEL_COPIES = 7  # of a panel that a task may hold at once
WIDEST_PANEL = 512
TILE_COPIES = 8
SMALLEST_TILE, USUAL_TILE, LARGEST_TILE = 256, 1024, 2048
BATCH_ENTRY_BYTES = 32
LEAST_BATCH, LARGEST_BATCH = 2**20, 2**25
MANY_SLOTS = 16


def _clip(value: float, low: float, high: float) -> int:
    return int(max(low, min(value, high)))


def _tile(size: int, resources: Resources) -> int:
    """Tiles small enough that every thread has some to factor, and large enough for BLAS."""
    fitting = sqrt(max(resources.task_bytes, 0) / (3 * 8 * TILE_COPIES))
    wanted = _clip(size / (6 * resources.slots), USUAL_TILE, LARGEST_TILE)
    return max(min(_clip(wanted, 0, max(fitting, SMALLEST_TILE)), size), 1)


def _panel(height: int, memory: float) -> tuple[int, float]:
    """Return the columns of a panel of this height, and the memory that a task needs for it."""
    width = _clip(min(PANEL_BYTES, memory / PANEL_COPIES) / (8 * height), 1, WIDEST_PANEL)
    return width, PANEL_COPIES * 8.0 * height * width


def state(sizes: Sizes, resources: Resources) -> Plan:
    m, n, slots, memory = sizes.observations, sizes.elements, resources.slots, resources.task_bytes
    width = sizes.root_width if sizes.root_width <= WIDEST_ROOT * n else n
    tile = _tile(n, resources)
    gram_tile = ceil(n / ceil(n / _clip(sqrt(max(memory, 0) / (12 * 8)), SMALLEST_TILE, LARGEST_TILE)))
    tile_bytes = 8.0 * gram_tile**2
    triangle = 4.0 * n * (n + gram_tile)
    factor_bytes = TILE_COPIES * 8.0 * tile**2 + tile_bytes
    panel, panel_bytes = _panel(max(sizes.panel_height, width), memory - factor_bytes)

    # A task of the pass holds its patch of the triangle. If the whole does not fit, each patch takes a pass.
    buffers = 1.6 * max(min(gram.PANEL_BYTES, 8 * n * m), 8 * n * gram.PANEL_ROWS) + 3 * tile_bytes
    working = sizes.reading_bytes + sizes.whitening_bytes + buffers
    least_batch = BATCH_ENTRY_BYTES * LEAST_BATCH
    room = memory - working - least_batch
    passes = 1 if triangle <= room else ceil(triangle / max(room - 2 * tile_bytes, tile_bytes))
    if slots >= MANY_SLOTS:  # then writing a triangle per thread would cost more than reading H again
        passes = max(passes, _clip(sqrt(2 * slots * triangle / max(sizes.forward_bytes, 1)), 1, slots))
    if passes > slots:
        passes = slots * ceil(passes / slots)
    passes = min(passes, ceil(n / gram_tile) * (ceil(n / gram_tile) + 1) // 2)
    patch = triangle if passes == 1 else triangle / passes + 2 * tile_bytes
    spare = (memory - working - patch) / BATCH_ENTRY_BYTES
    batch = _clip(min(spare, sizes.entries + gram.ROW_OVERHEAD * m), LEAST_BATCH, LARGEST_BATCH)

    # Sparse rows pack into panels some three times as wide as a row.
    pass_flops = m * min(n, 3 * sizes.entries / max(m, 1)) ** 2
    pass_seconds = pass_flops / BLAS_FLOPS + passes * sizes.forward_bytes / DISK_BYTES
    # More tasks than threads show progress and even out slow workers, but each writes its patch.
    shares = ceil(slots / passes)
    shares *= _clip(min(pass_seconds / shares / (1 + 150 * triangle / DISK_BYTES), 4e9 / (shares * triangle)), 1, 16)

    whitening = 0 if sizes.is_prior_diagonal else 2 * n * min(sizes.prior_flops, float(n) ** 2)
    factoring = width**3 / 3
    written = triangle * (shares + 1 if sizes.is_prior_diagonal else max(shares + 1, 5))
    needs = [working + patch + BATCH_ENTRY_BYTES * batch, panel_bytes + factor_bytes]
    if sizes.is_indefinite:
        needs.append(7 * 8.0 * n * n + working)
    return Plan(
        "state",
        sizes,
        resources,
        tile,
        panel,
        shares,
        task_bytes=max(needs),
        disk_bytes=written + sizes.staged_bytes,
        flops=pass_flops + whitening + factoring,
        passes=passes,
        seconds=(pass_seconds + whitening / BLAS_FLOPS + 2 * written / DISK_BYTES) / slots
        + factoring / BLAS_FLOPS / min(slots, max(width / tile / 3, 1)),
        gram_tile=gram_tile,
        batch_entries=batch,
    )

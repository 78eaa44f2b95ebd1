"""The arithmetic of each method's plan: tiles that fit the memory, and the costs that follow."""

from dataclasses import replace
from math import ceil, inf, log2, sqrt

from fipsdask.linalg import gram
from fipsdask.linalg.covariances.markov import LONG_CHAIN
from fipsdask.linalg.covariances.nodes import WAVE_ENTRIES
from fipsdask.linalg.covariances.structures import STRIP_WIDTH
from fipsdask.linalg.quadratic import ENTRY_COST
from fipsdask.linalg.spreading import DENSE_ABOVE
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.gaussian.factorization import ROOT_TILE, dense_root_bytes, looks_ahead
from fipsdask.solvers.planning.plan import WIDEST_ROOT, Plan
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.solvers.statistics.sample import MOST_ENTRIES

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
BATCH_ENTRY_BYTES = 32
LEAST_BATCH, LARGEST_BATCH = 2**20, 2**25
FEW_WRITERS = 4  # tasks that may each write the same tile. More add their tiles up between workers.
PATCH_COPIES = 4  # that such a worker may hold: its own, two that it adds, and their sum
ROUND_SECONDS, SUMMING_SHARE = 300, 0.02  # the least time of a round, and the most of it that adding up may take
SPARSE_READING = 4  # what grouping sparse rows multiplies the time of reading them by
LARGEST_FIT_FLOPS = 1e11  # beyond a few seconds, a fit is better solved on the cluster
CG_COPIES = 14
WIDEST_BLOCK = 64  # of block CG, whose dense work grows with the square of this
TYPICAL_ITERATIONS = 300


def _clip(value: float, low: float, high: float) -> int:
    return int(max(low, min(value, high)))


def _tile(size: int, resources: Resources) -> int:
    """Tiles small enough that every thread has some to factor, and large enough for BLAS."""
    fitting = sqrt(max(resources.task_bytes, 0) / (3 * 8 * TILE_COPIES))
    wanted = _clip(size / (6 * resources.slots), USUAL_TILE, LARGEST_TILE)
    return max(min(_clip(wanted, 0, max(fitting, SMALLEST_TILE)), size), 1)


def _with_square_roots(sizes: Sizes) -> Sizes:
    """Return the sizes for a method that factors a kernel on a grid like any other, to keep its root narrow."""
    return replace(sizes, dense_sides=(*sizes.dense_sides, *(grid.cells for grid in sizes.grids)), grids=())


def _prior_bytes(sizes: Sizes) -> tuple[float, float]:
    """Return the memory that applying the prior takes beside its panels, and the disk that its root takes."""
    side = max(sizes.dense_sides, default=0)
    strips = max(5 * 8.0 * STRIP_WIDTH * side, 5 * 8.0 * min(side, ROOT_TILE) ** 2)
    waves = max((grid.spectrum_bytes + 8.0 * WAVE_ENTRIES for grid in sizes.grids), default=0)
    roots = sum(map(dense_root_bytes, sizes.dense_sides)) + sum(grid.root_bytes for grid in sizes.grids)
    return max(strips, waves) + 64.0 * sizes.panel_height, roots


def _grid_root_bytes(sizes: Sizes) -> float:
    """Return the memory of the task that takes the root of a kernel on a grid."""
    return max((1.1 * grid.root_bytes for grid in sizes.grids), default=0)


def _root_flops(sizes: Sizes) -> float:
    return sum(side**3 / 3 for side in sizes.dense_sides) + _spectrum_flops(sizes)


def _spectrum_flops(sizes: Sizes) -> float:
    return ENTRY_COST * sum(grid.spectrum_bytes / 8 for grid in sizes.grids)


def panel_for(height: int, memory: float, copies: int = PANEL_COPIES, widest: float = inf) -> tuple[int, float]:
    """Return the columns of a panel of this height, and the memory that a task needs for it."""
    width = _clip(min(PANEL_BYTES, memory / copies) / (8 * height), 1, min(widest, WIDEST_PANEL))
    return width, copies * 8.0 * height * width


def _factoring_seconds(flops: float, tiles: float, slots: int) -> float:
    return flops / BLAS_FLOPS / min(slots, max(tiles / 3, 1))


def _product_seconds(sizes: Sizes) -> float:
    """Return one thread's time for H times one column of a panel."""
    return 2 * sizes.entries / (BLAS_FLOPS if sizes.is_dense else SPARSE_FLOPS)


def _summing_seconds(triangle: float, passes: int, slots: int) -> float:
    """Return the time in which teams add up their patches, pair by pair, and write them."""
    return triangle / passes * (log2(max(slots / passes, 1)) / SUMMED_BYTES + 1 / DISK_BYTES)


def _team_passes(sizes: Sizes, triangle: float, slots: int, choices: range) -> int:
    """Return the fastest count of patches. With more, H is read more often, but the sums to send are smaller."""
    reading = sizes.forward_bytes * (1 if sizes.is_dense else SPARSE_READING) / DISK_BYTES / slots
    return min(choices, key=lambda passes: passes * reading + _summing_seconds(triangle, passes, slots))


def state(sizes: Sizes, resources: Resources) -> Plan:
    m, n, slots, memory = sizes.observations, sizes.elements, resources.slots, resources.task_bytes
    width = sizes.root_width if sizes.root_width <= WIDEST_ROOT * n else n
    tile = _tile(n, resources)
    gram_tile = ceil(
        n / ceil(n / _clip(sqrt(max(memory, 0) / (12 * 8 * (sizes.classes or 1))), SMALLEST_TILE, LARGEST_TILE))
    )
    tile_bytes = 8.0 * gram_tile**2 * (sizes.classes or 1)
    triangle = 4.0 * n * (n + gram_tile) * (sizes.classes or 1)
    squared = _with_square_roots(sizes)
    prior_bytes, root_bytes = _prior_bytes(squared)
    if width != sizes.root_width:
        root_bytes = triangle
    factor_bytes = TILE_COPIES * 8.0 * tile**2 + tile_bytes + prior_bytes
    panel, panel_bytes = panel_for(sizes.panel_height, memory - factor_bytes)

    # A task of the pass holds its patch of the triangle. If the whole does not fit, each patch takes a pass.
    buffers = 1.6 * max(min(gram.PANEL_BYTES, 8 * n * m), 8 * n * gram.PANEL_ROWS) + 3 * tile_bytes
    working = sizes.reading_bytes + sizes.whitening_bytes + buffers
    least_batch = BATCH_ENTRY_BYTES * LEAST_BATCH
    room = memory - working - least_batch
    passes = 1 if triangle <= room else ceil(triangle / max(room - 2 * tile_bytes, tile_bytes))
    tiles, has_teams = ceil(n / gram_tile) * (ceil(n / gram_tile) + 1) // 2, False
    if slots > FEW_WRITERS * passes:
        team_room = room / PATCH_COPIES
        least = 1 if triangle <= team_room else ceil(triangle / max(team_room - 2 * tile_bytes, 1))
        without_teams = ceil(slots / FEW_WRITERS)
        choices = range(least, min(without_teams, tiles + 1))
        has_teams = bool(choices)
        passes = _team_passes(sizes, triangle, slots, choices) if has_teams else without_teams
    if passes > slots:
        passes = slots * ceil(passes / slots)
    passes = min(passes, tiles)
    patch = triangle if passes == 1 else triangle / passes + 2 * tile_bytes
    patch *= PATCH_COPIES if has_teams else 1
    spare = (memory - working - patch) / BATCH_ENTRY_BYTES
    batch = _clip(min(spare, sizes.entries + gram.ROW_OVERHEAD * m), LEAST_BATCH, LARGEST_BATCH)

    # Sparse rows pack into panels some three times as wide as a row.
    pass_flops = m * min(n, 3 * sizes.entries / max(m, 1)) ** 2
    pass_seconds = pass_flops / BLAS_FLOPS + passes * sizes.forward_bytes / DISK_BYTES
    if sizes.largest_group > LONG_CHAIN:  # whitening fills each row in with what its whole group sees
        filled = min(n, sizes.largest_group * sizes.entries / m)
        pass_flops = max(pass_flops, m * filled**2)
        pass_seconds = pass_flops / BLAS_FLOPS + passes * (sizes.forward_bytes + 8 * m * filled) / DISK_BYTES
    # More tasks than threads show progress and even out slow workers, but each writes its patch.
    shares = ceil(slots / passes)
    shares *= _clip(min(pass_seconds / shares / (1 + 150 * triangle / DISK_BYTES), 4e9 / (shares * triangle)), 1, 16)
    writers, rounds, summing = shares, 0, 0.0
    if has_teams:
        summing = _summing_seconds(triangle, passes, slots)
        rounds = max(int(pass_seconds / slots / max(ROUND_SECONDS, summing / SUMMING_SHARE)), 1)
        writers = (FEW_WRITERS if passes == 1 else 1) * min(rounds, 2)  # a round replaces the last one's sums
        shares = max(shares, slots)  # for the other passes over H

    on_grids = sum(2.0 * n * grid.cells for grid in sizes.grids)
    whitening = 0 if sizes.is_prior_diagonal else 2 * n * min(sizes.prior_flops + on_grids, float(n) ** 2)
    factoring = width**3 / 3 + (_root_flops(squared) if width == sizes.root_width else width**3 / 3)
    written = triangle * (writers + 1 if sizes.is_prior_diagonal else max(writers + 1, 5))
    written += 4.0 * width**2 * looks_ahead(slots, width / tile)
    written += min(sizes.forward_bytes, 12.0 * MOST_ENTRIES)  # the sample of rows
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
        disk_bytes=written + root_bytes + sizes.staged_bytes,
        flops=pass_flops + whitening + factoring,
        passes=passes,
        seconds=(pass_seconds + whitening / BLAS_FLOPS + 2 * written / DISK_BYTES) / slots
        + rounds * summing
        + _factoring_seconds(factoring, width / tile, slots),
        panel_height=sizes.panel_height,
        gram_tile=gram_tile,
        patch_count=passes,
        rounds=rounds,
        batch_entries=batch,
    )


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


def observation(sizes: Sizes, resources: Resources) -> Plan:
    m, n, slots = sizes.observations, sizes.elements, resources.slots
    tile = _tile(m, resources)
    prior_bytes, root_bytes = _prior_bytes(sizes)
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
        task_bytes=max(fixed + panel_bytes, _grid_root_bytes(sizes)),
        disk_bytes=written + sizes.staged_bytes,
        flops=flops + factoring,
        passes=3,
        panel_height=sizes.longest,
        seconds=(flops / BLAS_FLOPS + (sizes.forward_bytes + 3 * triangle + 3 * sizes.kept_bytes) / DISK_BYTES) / slots
        + _spectrum_flops(sizes) / BLAS_FLOPS
        + 2 * sizes.forward_bytes / DISK_BYTES
        + _factoring_seconds(factoring, m / tile, slots),
    )


def iterative(sizes: Sizes, resources: Resources) -> Plan:
    prior_bytes, root_bytes = _prior_bytes(sizes)
    fixed = sizes.reading_bytes + sizes.whitening_bytes + prior_bytes + 32.0 * sizes.observations
    panel, panel_bytes = panel_for(sizes.longest, resources.task_bytes - fixed, CG_COPIES, WIDEST_BLOCK)
    flops = TYPICAL_ITERATIONS * (4 * sizes.entries + 2 * sizes.prior_flops) + _root_flops(sizes)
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
        task_bytes=max(fixed + panel_bytes, _grid_root_bytes(sizes)),
        disk_bytes=root_bytes + sizes.staged_bytes + (0 if sizes.is_ready_to_iterate else whitened),
        flops=flops,
        passes=TYPICAL_ITERATIONS,
        panel_height=sizes.longest,
        is_iterated=True,
        seconds=TYPICAL_ITERATIONS * (iteration / resources.slots + 2 * sizes.prior_flops / BLAS_FLOPS)
        + _root_flops(sizes) / BLAS_FLOPS / resources.slots,
    )

"""The state method's plan: how the pass deals out rows and tiles, and what that and the factorization cost."""

from dataclasses import replace
from math import ceil, log2

from fipsdask.linalg import gram
from fipsdask.linalg.covariances.markov import LONG_CHAIN
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.gaussian.factorization import looks_ahead
from fipsdask.solvers.planning.plan import WIDEST_ROOT, Plan
from fipsdask.solvers.planning.projections import (
    BLAS_FLOPS,
    DISK_BYTES,
    FEW_WRITERS,
    SUMMED_BYTES,
    TILE_COPIES,
    bytes_of_prior,
    clip,
    factoring_seconds,
    gram_tile_for,
    panel_for,
    root_flops,
    tile_for,
)
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.solvers.statistics.sample import MOST_ENTRIES

BATCH_ENTRY_BYTES = 32
LEAST_BATCH, LARGEST_BATCH = 2**20, 2**25
PATCH_COPIES = 4  # that such a worker may hold: its own, two that it adds, and their sum
ROUND_SECONDS, SUMMING_SHARE = 300, 0.02  # the least time of a round, and the most of it that adding up may take
SPARSE_READING = 4  # what grouping sparse rows multiplies the time of reading them by


def _with_square_roots(sizes: Sizes) -> Sizes:
    """Return the sizes for a method that factors a kernel on a grid like any other, to keep its root narrow."""
    return replace(sizes, dense_sides=(*sizes.dense_sides, *(grid.cells for grid in sizes.grids)), grids=())


def _summing_seconds(triangle: float, passes: int, slots: int) -> float:
    """Return the time in which teams add up their patches, pair by pair, and write them."""
    return triangle / passes * (log2(max(slots / passes, 1)) / SUMMED_BYTES + 1 / DISK_BYTES)


def _team_passes(sizes: Sizes, triangle: float, slots: int, choices: range) -> int:
    """Return the fastest count of patches. With more, H is read more often, but the sums to send are smaller."""
    reading = sizes.forward_bytes * (1 if sizes.is_dense else SPARSE_READING) / DISK_BYTES / slots
    return min(choices, key=lambda passes: passes * reading + _summing_seconds(triangle, passes, slots))


def project(sizes: Sizes, resources: Resources) -> Plan:
    m, n, slots, memory = sizes.observations, sizes.elements, resources.slots, resources.task_bytes
    width = sizes.root_width if sizes.root_width <= WIDEST_ROOT * n else n
    tile = tile_for(n, resources)
    gram_tile = gram_tile_for(sizes, resources)
    tile_bytes = 8.0 * gram_tile**2 * (sizes.classes or 1)
    triangle = 4.0 * n * (n + gram_tile) * (sizes.classes or 1)
    squared = _with_square_roots(sizes)
    prior_bytes, root_bytes = bytes_of_prior(squared)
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
    batch = clip(min(spare, sizes.entries + gram.ROW_OVERHEAD * m), LEAST_BATCH, LARGEST_BATCH)

    # Sparse rows pack into panels some three times as wide as a row.
    pass_flops = m * min(n, 3 * sizes.entries / max(m, 1)) ** 2
    pass_seconds = pass_flops / BLAS_FLOPS + passes * sizes.forward_bytes / DISK_BYTES
    if sizes.largest_group > LONG_CHAIN:  # whitening fills each row in with what its whole group sees
        filled = min(n, sizes.largest_group * sizes.entries / m)
        pass_flops = max(pass_flops, m * filled**2)
        pass_seconds = pass_flops / BLAS_FLOPS + passes * (sizes.forward_bytes + 8 * m * filled) / DISK_BYTES
    # More tasks than threads show progress and even out slow workers, but each writes its patch.
    shares = ceil(slots / passes)
    shares *= clip(min(pass_seconds / shares / (1 + 150 * triangle / DISK_BYTES), 4e9 / (shares * triangle)), 1, 16)
    writers, rounds, summing = shares, 0, 0.0
    if has_teams:
        summing = _summing_seconds(triangle, passes, slots)
        rounds = max(int(pass_seconds / slots / max(ROUND_SECONDS, summing / SUMMING_SHARE)), 1)
        writers = (FEW_WRITERS if passes == 1 else 1) * min(rounds, 2)  # a round replaces the last one's sums
        shares = max(shares, slots)  # for the other passes over H

    on_grids = sum(2.0 * n * grid.cells for grid in sizes.grids)
    whitening = 0 if sizes.is_prior_diagonal else 2 * n * min(sizes.prior_flops + on_grids, float(n) ** 2)
    factoring = width**3 / 3 + (root_flops(squared) if width == sizes.root_width else width**3 / 3)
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
        + factoring_seconds(factoring, width / tile, slots),
        panel_height=sizes.panel_height,
        gram_tile=gram_tile,
        patch_count=passes,
        rounds=rounds,
        batch_entries=batch,
    )

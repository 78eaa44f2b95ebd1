"""Statistics behave as the dense sums that they stand for, and so do the checkpoints that hold arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fipsdask.linalg.arrays import fetch, spans
from fipsdask.linalg.tiles import Symmetric, lower_triangle
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.checkpoints import Checkpoints, read_checkpoints, write_checkpoint

EDGES = [0, 2, 5]


def dense(rows, reference):
    """Return [H d]ᵀ[H d] for the rows [H y]."""
    both = np.column_stack([rows[:, :-1], rows[:, -1] - rows[:, :-1] @ reference])
    return both.T @ both


def statistics(classes, reference):
    sums, parts = np.array([dense(rows, reference) for rows in classes]), spans(EDGES)
    grams = [Symmetric(EDGES, {(i, j): own[parts[i], parts[j]].copy() for i, j in lower_triangle(2)}) for own in sums]
    return Statistics(grams, reference, sums[:, -1, :-1], sums[:, -1, -1], np.ones(len(classes)))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(1, 3))
def test_statistics_add_across_references_and_weigh_their_classes(seed, count):
    rng = np.random.default_rng(seed)
    (first, second), (here, there) = rng.normal(size=(2, count, 4, 6)), rng.normal(size=(2, 5))
    weights, a, b = rng.uniform(0.1, 10, count), statistics(first, here), statistics(second, there)
    rows = (np.sqrt(weights)[:, None, None] * np.hstack([first, second])).reshape(-1, 6)
    with Scratch() as scratch:
        found = (a + b).weighted(weights, np.full(count, 8)).computed(scratch).about(there)
        np.testing.assert_allclose(fetch(found.stacked(scratch)), [dense(rows, there)], atol=1e-9)
        np.testing.assert_array_equal(fetch(a.stacked(scratch)), [dense(own, here) for own in first])
    np.testing.assert_allclose((a + b).diagonal(weights), (rows[:, :-1] ** 2).sum(axis=0))
    assert found.log_det == pytest.approx(2 * count - 8 * np.log(weights).sum())


@pytest.mark.parametrize(
    ("count", "by_class", "prefixes"), [(1, False, [""]), (1, True, ["class0."]), (2, False, ["class0.", "class1."])]
)
def test_statistics_are_saved_under_the_names_that_stores_have(tmp_path, count, by_class, prefixes):
    saved = statistics(np.random.default_rng(0).normal(size=(count, 4, 6)), np.arange(5.0))
    write_checkpoint(tmp_path, saved.to_arrays(by_class), {})
    (checkpoint,) = read_checkpoints(tmp_path)
    names = ["gram-0-0", "gram-1-0", "gram-1-1", "edges", "reference", "gradient", "sums"]
    assert set(checkpoint.arrays) == {prefix + name for prefix in prefixes for name in names}
    with Scratch() as scratch:
        opened = Statistics.from_arrays(checkpoint.arrays)
        np.testing.assert_array_equal(fetch(opened.stacked(scratch)), fetch(saved.stacked(scratch)))
    assert opened.log_det == count


def test_a_damaged_checkpoint_is_computed_again_and_kept(tmp_path):
    checkpoints = Checkpoints.start(tmp_path, "key")
    checkpoints.get("step", lambda: np.ones(2))
    assert checkpoints.get("step", lambda: np.zeros(2)).tolist() == [1, 1]
    (chunk,) = tmp_path.rglob("c.0")
    chunk.write_bytes(b"!" + chunk.read_bytes()[1:])
    assert checkpoints.get("step", lambda: np.full(2, 2.0)).tolist() == [2, 2]
    assert checkpoints.get("step", lambda: np.zeros(2)).tolist() == [2, 2]

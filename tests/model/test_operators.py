"""Every source of H, in any chunks and any order of labels, against the dense array."""

from collections import Counter

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import fipsdask as fd
from tests.cases import assert_close, assert_solves, blocks_of, labelled, line, small, stored

M, N = 30, 9


def chunked(H, rng):
    """Return ragged chunks, some of them empty."""
    cuts = [np.sort(rng.integers(0, size + 1, 3)) for size in H.shape]
    return da.from_array(
        H, tuple(tuple(np.diff([0, *c, size]).tolist()) for c, size in zip(cuts, H.shape, strict=True))
    )


def with_repeats(H, rng):
    """Return CSR that holds each entry as two halves, in no order."""
    halves = sparse.csr_array(np.hstack([H, H]) / 2)
    return sparse.csr_array((halves.data, halves.indices % H.shape[1], halves.indptr), H.shape)


DATA = {
    "numpy": lambda H, rng: H,
    "float32, by columns": lambda H, rng: np.asfortranarray(H, np.float32),
    "csc": lambda H, rng: sparse.csc_matrix(H),
    "csr with repeats": with_repeats,
    "dask": chunked,
    "dask, rechunked": lambda H, rng: da.from_array(H.T, (2, 11)).T.rechunk((4, 5)),
    "dask of sparse": lambda H, rng: da.from_array(H, (7, 4)).map_blocks(sparse.csr_array),
    "zarr": lambda H, rng: zarr.create_array({}, data=H, chunks=(11, 5)),
}


def shuffled(kind, H, rows, cols, rng):
    """Return H as an operator whose labels stand in another order."""
    (down, row_labels), (across, col_labels) = *rows.blocks.items(), *cols.blocks.items()
    i, j = rng.permutation(len(rows)), rng.permutation(len(cols))
    return fd.Operator(DATA[kind](H[i][:, j], rng), fd.Space({down: row_labels[i]}), fd.Space({across: col_labels[j]}))


def source(kind, H, rng):
    rows, cols = line("obs", M), line("flux", N)
    if kind == "product":
        inner, (left, right) = line("inner", N), rng.choice(list(DATA), 2)
        mix = np.triu(np.ones((N, N)))
        return shuffled(left, H @ np.linalg.inv(mix), rows, inner, rng) @ shuffled(right, mix, inner, cols, rng)
    if kind.endswith("frame"):
        frame = pd.DataFrame(H, rows["obs"], cols.index).iloc[rng.permutation(M), rng.permutation(N)]
        return fd.Operator.from_frame(frame if kind == "frame" else frame.astype(pd.SparseDtype(float, 0)), "obs")
    return shuffled(kind, H, rows, cols, rng)


def patchy(seed):
    """Return a problem whose H has empty rows and columns, and entries that float32 holds exactly."""
    arrays, rng = small(M, N, seed), np.random.default_rng(seed)
    arrays["H"] = np.round(8 * arrays["H"]) / 8 * (rng.random((M, N)) < rng.choice([0.15, 0.9]))
    arrays["H"][10:18], arrays["H"][:10, 2:5] = 0, 0
    arrays["y"][rng.random(M) < rng.choice([0, 0.3])] = np.nan
    return arrays | {"offset": rng.normal(size=M)}, rng


@pytest.mark.parametrize("kind", [*DATA, "product", "frame", "sparse frame"])
@settings(max_examples=settings().max_examples // 4)
@given(seed=st.integers(0, 1000), size=st.sampled_from([400, 900, 2**24]), store=st.booleans(), grouped=st.booleans())
def test_every_source_gives_the_dense_answer(tmp_path_factory, kind, seed, size, store, grouped):
    arrays, rng = patchy(seed)
    if grouped:
        arrays["R"] += np.equal.outer(np.arange(M) % 7, np.arange(M) % 7)
    with blocks_of(size):
        problem = labelled(arrays, forward=source(kind, arrays["H"], rng))
        problem = stored(problem, tmp_path_factory.mktemp("h")) if store else problem
        used = arrays["H"][~np.isnan(arrays["y"])]
        assert_solves(fd.solve(problem), arrays)
        assert_close(problem.forward.dense(), used)
        assert_close((problem.forward @ problem.prior).values, used @ arrays["x0"])


@settings(max_examples=settings().max_examples // 2)
@given(
    seed=st.integers(0, 1000), kinds=st.lists(st.sampled_from(list(DATA)), min_size=3, max_size=3), store=st.booleans()
)
def test_blocks_join_by_label(tmp_path_factory, seed, kinds, store):
    arrays, rng = patchy(seed)
    H = arrays["H"]
    H[:12, 6:] = 0
    tower, plane, flux, bias = line("tower", 12), line("plane", M - 12), line("flux", 6), line("bias", N - 6)
    parts = [(H[12:, 6:], plane, bias), (H[12:, :6], plane, flux), (H[:12, :6], tower, flux)]
    forward = fd.Operator.from_blocks(shuffled(kind, *part, rng) for kind, part in zip(kinds, parts, strict=True))
    rows, cols = fd.Space(tower.blocks | plane.blocks), fd.Space(flux.blocks | bias.blocks)
    prior, obs = fd.Vector(arrays["x0"], cols), fd.Vector(arrays["y"], rows)
    B, R = fd.Covariance(arrays["B"], cols), fd.Covariance(arrays["R"], rows)
    with blocks_of(500):
        problem = fd.Problem(prior, B, obs, R, forward, arrays["offset"])
        assert_solves(fd.solve(stored(problem, tmp_path_factory.mktemp("h")) if store else problem), arrays)


@pytest.mark.parametrize("layout", ["in order", "shuffled", "scattered groups", "shuffled in a block", "right factor"])
def test_a_solve_computes_each_chunk_once(layout):
    arrays, reads = small(60, 5), Counter()
    rows, cols, order = line("obs", 60), line("flux", 5), np.random.default_rng(0).permutation(60)

    def lazy(values):
        def read(chunk, block_id=None):
            reads[block_id] += 1
            return chunk

        return da.from_array(values, (len(values) // 5, 5)).map_blocks(read, meta=np.empty((0, 0)))

    forward = fd.Operator(lazy(arrays["H"]), rows, cols)
    if layout.startswith("shuffled"):
        forward = fd.Operator(lazy(arrays["H"][order]), fd.Space({"obs": rows["obs"][order]}), cols)
    if layout == "shuffled in a block":
        forward = fd.Operator.from_blocks([forward], rows, cols)
    if layout == "right factor":
        forward = fd.Operator(arrays["H"], rows, cols) @ fd.Operator(lazy(np.eye(5)), cols, cols)
    if layout == "scattered groups":
        arrays["R"] += np.equal.outer(np.arange(60) % 20, np.arange(60) % 20)
    with blocks_of(400):
        problem = labelled(arrays, forward=forward)
        assert not reads
        post = fd.solve(problem)
        assert list(reads.values()) == [1] * 5
        assert_solves(post, arrays)


def test_a_stored_operator_serves_a_problem_in_another_order(tmp_path):
    arrays, _ = patchy(1)
    arrays["y"] = np.arange(M, dtype=float)
    with blocks_of(400):
        forward = stored(
            labelled(arrays, forward=source("csc", arrays["H"], np.random.default_rng(0))), tmp_path
        ).forward
    backwards = fd.Space({"flux": forward.cols["flux"][::-1]})
    post = fd.solve(labelled(arrays, forward=forward, prior=fd.Vector(arrays["x0"][::-1], backwards)))
    assert_solves(post, arrays | {"H": arrays["H"][:, ::-1], "B": arrays["B"][::-1, ::-1], "x0": arrays["x0"][::-1]})


def test_using_a_sparse_operator_in_another_order_leaves_it_unchanged():
    arrays, weights = small(), np.arange(10.0).reshape(2, 5)
    post = fd.solve(labelled(arrays))
    W = fd.Operator(sparse.csr_array(weights), line("w", 2), fd.Space({"flux": post.space["flux"][::-1]}))
    first = post.uncertainty(W)
    assert_close(W.dense(), weights)
    pd.testing.assert_frame_equal(post.uncertainty(W), first)

"""Rows of H for means of receptors. They are made from the stored rows, so no footprint is read again."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Ints, Sparse, as_run, cut, inverse_order
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.matrices import Matrix
from fipsdask.runtime.places import Store
from fipsdask.runtime.scratch import Scratch
from fipsdask.store.arrays import Entry
from fipsdask.store.forward import StoredForward, write_block
from fipsdask.store.parts import writing_part
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.footprints.ingest import Ingested


def mean_forward(
    ingested: Ingested, rows: Ints, weights: Sparse, emissions: Emissions, added: Sparse, is_shared: bool
) -> Matrix:
    """Return `weights` times some of the stored `rows`, which have `added` to them."""
    if weights.shape[0] == weights.shape[1]:
        return ingested.forward(rows, emissions, added, is_shared)
    single = ingested.forward(rows, emissions, sparse.csr_array(added.shape), is_shared)
    # In the order of the store, so that a task loads few blocks.
    firsts: Ints = weights.indices[weights.indptr[:-1]]
    order = np.argsort(rows[firsts], kind="stable")
    height = max(single.block_height * weights.shape[0] // weights.shape[1], 1)
    with Scratch() as scratch:
        shares = [weights[order[some]] for some in cut(len(order), height)]
        blocks = scratch.map("average footprints", _write_means, shares, single, ingested.store)
    stored = StoredForward(ingested.store, blocks, added.shape[1], is_shared)
    return arrange(replace(stored, added=(weights @ added)[order]) if added.nnz else stored, inverse_order(order))


def _write_means(weights: Sparse, single: Matrix, store: Store) -> Entry:
    used = np.unique(weights.indices)
    means = weights[:, used] @ single.read(as_run(used), {}).csr()
    means.sort_indices()
    with writing_part(store) as writer:
        return write_block(writer, 0, Block.of(means))

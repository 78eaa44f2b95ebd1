"""Checksums of what a solve's work depends on, so that work is reused only where it would come out the same."""

from importlib.metadata import version

import numpy as np
from pandas.util import hash_array, hash_pandas_object

from fipsdask.linalg.arrays import Floats, Ints, spans
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.model.inputs import Aligned
from fipsdask.model.space import Space
from fipsdask.store.arrays import digest
from fipsdask.store.forward import source_of
from fipsdask.store.manifest import checksum


def names_of(space: Space) -> np.ndarray:
    """Return a number for each label, which does not depend on the others or on their order."""
    salts = hash_array(np.array(list(space.blocks), object))
    # The factor keeps a label from cancelling its block's name, which is hashed alike.
    return np.concatenate(
        [3 * hash_pandas_object(i).to_numpy() + s for i, s in zip(space.blocks.values(), salts, strict=True)]
    )


def probed(matrix: CovarianceMatrix, probe: Floats) -> Floats:
    """Return numbers that change if any of a covariance's entries do."""
    return matrix.diagonal() if isinstance(matrix, Diagonal) else matrix.times(probe[:, None])[:, 0]


def block_keys(inputs: Aligned, names: np.ndarray, classes: Ints | None = None) -> list[str] | None:
    """Return a key for each block of the pass: of its rows of H, its values and its errors. H must be stored."""
    (stored, rows), row_pass = source_of(inputs), inputs.row_pass
    if stored is None:
        return None
    blocks = [row_pass.order[own] for own in spans(row_pass.edges)]
    probe = np.empty(len(rows))
    for own in blocks:  # no correlation crosses a block, so what lies outside it has no effect
        probe[own] = 2 + np.sin(np.arange(len(own)))
    vectors = (
        row_pass.values,
        probed(row_pass.noise, probe),
        np.zeros(len(rows), np.int64) if classes is None else classes,
    )
    forward = stored.fingerprints((rows[own] for own in blocks), names)
    return [
        checksum([found, [digest(each[own]) for each in vectors]]) for own, found in zip(blocks, forward, strict=True)
    ]


def whole_key(inputs: Aligned) -> str | None:
    """Return a key of all the inputs, in their order."""
    names = names_of(inputs.prior.space)
    if (keys := block_keys(inputs, names)) is None:
        return None
    prior = probed(inputs.prior_cov.matrix, 2 + np.sin(np.arange(len(names))))
    return checksum([keys, *map(digest, (names, prior, inputs.prior_cov.flat, inputs.row_pass.order))])


def model_key(inputs: Aligned) -> str:
    """Return a key of all that a posterior depends on: the prior's mean too. H must be stored."""
    return checksum([version("fipsdask"), whole_key(inputs), digest(np.ascontiguousarray(inputs.prior.values))])

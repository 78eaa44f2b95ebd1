"""Draws from the prior: first the Unknowns, and then the state given them."""

import os
from functools import partial

from fipsdask.draws.chunks import CHUNK_ENTRIES, Sample, default_chunk
from fipsdask.draws.deviates import deviates, require_semidefinite
from fipsdask.draws.draws import Draws, generate
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.sampling import Noise
from fipsdask.model.covariance import flat_blocks
from fipsdask.model.inputs import Inputs
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.shelf import Shelf, check_visible


def prior_draws(
    inputs: Inputs, count: int, seed: int | None, chunk: int | None, workdir: str | os.PathLike[str] | None
) -> Draws:
    prior, parameters = inputs.prior_cov.matrix, inputs.parameters
    improper = [f"block {block!r}" for block in flat_blocks(inputs.prior_cov, inputs.prior.space)]
    improper += [f"the Unknown {name!r}" for name, unknown in parameters.unknowns.items() if unknown.is_flat]
    if improper:
        raise InputError(
            f"The prior of {' and of '.join(improper)} is Flat(), which is improper, so it cannot be drawn from. "
            "Give a proper prior, or draw from the posterior."
        )
    require_semidefinite(prior, "The prior covariance (prior_cov)")
    if chunk is None:
        panel = CHUNK_ENTRIES // max(prior.panel_height, prior.root_width)
        chunk = default_chunk(count, prior.size, panel, Resources.current().slots)
    shelf = Shelf(workdir)
    check_visible(shelf.folder, "Give a workdir that every worker can see.")
    sample = partial(_about, inputs.prior.values, deviates(prior, parameters, "prior state", shelf))
    return generate(
        sample, inputs, count, seed, chunk, shelf, lambda seed, n: parameters.prior_draws(Noise(seed, slice(0, n)))
    )


def _about(mean: Floats, sample: Sample, noise: Noise) -> Floats:
    return mean[:, None] + sample(noise)

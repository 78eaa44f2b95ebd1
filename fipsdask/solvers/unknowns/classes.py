"""Find out whether Unknowns only rescale a covariance, class of rows by class, so that statistics can be reused."""

from dataclasses import dataclass

import numpy as np

from fipsdask.linalg import composites, varying
from fipsdask.linalg.arrays import Floats, Ints, combine, representatives
from fipsdask.linalg.structures import Diagonal, Structure
from fipsdask.linalg.varying import Values
from fipsdask.model.unknown import Parameters

MOST_CLASSES = 256


@dataclass(frozen=True, eq=False)
class Scaling:
    """The factor on each class's covariance, relative to where every Unknown is 1."""

    sample: Structure  # one row of each class
    counts: Ints

    def factors(self, values: Values) -> Floats:
        return varying.at(self.sample, values).diagonal() / self.sample.diagonal()


def classes_of(covariance: Structure, parameters: Parameters) -> tuple[Ints, Scaling] | None:
    """Return each row's class and their scaling, or None if the Unknowns change the matrix in other ways.

    It tries random values, which holds for any model: sums of known and unknown errors have a class for each
    distinct known error, for instance.
    """
    if varying.scales_of(covariance):
        return None
    rng, variances = np.random.default_rng(0), covariance.diagonal()
    varied = varying.at(covariance, parameters.values(rng.uniform(1.5, 4, len(parameters))))
    used = np.flatnonzero(variances)
    ratios = np.ones(covariance.size)
    ratios[used] = varied.diagonal()[used] / variances[used]
    distinct = np.unique(ratios[used])
    firsts = distinct[np.diff(distinct, prepend=0.0) > 1e-13 * distinct]
    if not 0 < len(firsts) <= MOST_CLASSES:
        return None
    classes = np.maximum(np.searchsorted(firsts, ratios, side="right") - 1, 0)
    if not isinstance(varied, Diagonal) and varying.keys_of(covariance):
        groups, probe = covariance.groups()[used], rng.standard_normal((covariance.size, 1))
        expected = ratios[:, None] * covariance.times(probe)
        if combine([groups, classes[used]])[1] > combine([groups])[1] or not np.allclose(
            varied.times(probe), expected, rtol=1e-9, atol=1e-12 * np.abs(expected).max()
        ):
            return None
    first = used[representatives(classes[used], len(firsts))]
    classes = np.argsort(np.argsort(first))[classes]
    return classes, Scaling(composites.submatrix(covariance, np.sort(first)), np.bincount(classes))

"""Find out whether Unknowns only rescale a covariance, class of rows by class, so that statistics can be reused."""

from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, combine, representatives
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.dependence import Variances, is_correlation_fixed
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.covariances.varying import Values

MOST_CLASSES = 256


@dataclass(frozen=True, eq=False)
class Scaling:
    """The factor on each class's covariance, relative to where every Unknown is 1."""

    sample: CovarianceMatrix  # one row of each class
    counts: Ints

    @classmethod
    def of(cls, covariance: CovarianceMatrix, classes: Ints) -> Scaling:
        """The classes are those of `Variances.classes`."""
        used = np.flatnonzero(classes >= 0)
        counts = np.bincount(classes[used])
        return cls(composites.submatrix(covariance, used[representatives(classes[used], len(counts))]), counts)

    def factors(self, values: Values) -> Floats:
        return varying.at(self.sample, values).diagonal() / self.sample.diagonal()


def classes_of(covariance: CovarianceMatrix) -> tuple[Ints, Scaling] | None:
    """Return each row's class and their scaling, or None if the Unknowns change the matrix in other ways.

    A sum of known and unknown errors has a class for each distinct known error, for instance.
    """
    if not is_correlation_fixed(covariance):
        return None
    classes = Variances.of(covariance).classes()
    count, used = classes.max(initial=-1) + 1, classes >= 0
    if not 0 < count <= MOST_CLASSES:
        return None
    if count > 1 and combine([groups := covariance.groups()[used], classes[used]])[1] > combine([groups])[1]:
        return None  # correlated rows are whitened together, so they must share a factor
    return np.maximum(classes, 0), Scaling.of(covariance, classes)

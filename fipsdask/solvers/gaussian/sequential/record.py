"""What the labels and the prior tell of the sequential method's work, before H is read."""

from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Ints
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.space import Space
from fipsdask.solvers.gaussian.sequential.terms import Clock, terms_of


@dataclass(frozen=True)
class Record:
    steps: int  # of the term that has most
    variables: int
    step_width: int  # the variables in one step of every term that has several
    lasting: int  # the variables of the terms that have one step
    unchained: tuple[str, ...]  # the blocks with a time, along which such a term is correlated

    @classmethod
    def of(cls, prior: CovarianceMatrix, flat: Ints, space: Space) -> Record:
        if not (clock := Clock.of(space)).blocks:
            return cls(1, space.size, 0, space.size, ())
        terms = terms_of(prior, flat, space, clock)
        lasting = [term for term in terms if len(term.widths) == 1]
        starts = np.array([term.elements[0] for term in lasting if term.across and term.first[0] < term.last[0]])
        return cls(
            steps=max((len(term.widths) for term in terms), default=1),
            variables=sum(int(term.widths.sum()) for term in terms),
            step_width=sum(int(term.widths.max()) for term in terms if len(term.widths) > 1),
            lasting=sum(int(term.widths[0]) for term in lasting),
            unchained=tuple(
                b for b, own in clock.blocks.items() if ((own.start <= starts) & (starts < own.stop)).any()
            ),
        )

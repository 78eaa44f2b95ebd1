"""The iterative method scales by P's diagonal only where that saves iterations."""

from dataclasses import replace

import numpy as np
import pytest

import fipsdask as fd
from fipsdask.linalg.sampling import RandomStreams
from tests.solvers.test_matrix_free import plumes, with_forward


def local(problem):
    """Each observation sees one element, some far more than others."""
    H = np.eye(200) * np.geomspace(0.1, 100, 200)
    return with_forward(problem, H, prior_cov=fd.Independent())


@pytest.mark.parametrize("change", [lambda problem: problem, local], ids=["smooth", "local"])
def test_the_choice_takes_fewer_iterations_than_the_other(change):
    chosen = fd.solve(change(plumes(200, 200, noise=0.05)[0]), "iterative").inference.solution
    other = replace(chosen, preconditioner=chosen.diagonal if (chosen.preconditioner == 1).all() else None)
    right = chosen.perturbed(RandomStreams(0, slice(0, 2)))
    assert 1.5 * chosen.solve(right).iterations < other.solve(right).iterations

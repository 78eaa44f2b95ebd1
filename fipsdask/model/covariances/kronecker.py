"""The product of correlations over different levels."""

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import combine
from fipsdask.model import grouping
from fipsdask.model.covariances.correlation import Constant, Correlation, Decay, Factor, Independent, is_white, names_in


class Kronecker(Correlation):
    r"""The product of correlations over different levels, such as one in time and one in space.

    .. math:: \rho = \rho_1 \, \rho_2 \cdots

    The labels may fill a whole grid or any subset of it, such as the cells on land. Give the stds to the product, with
    `with_std`.

    Parameters
    ----------
    *parts : correlation models
        The factors. A bare ``Independent()`` stands for the levels that no other factor has.

    Examples
    --------
    >>> days = pd.date_range("2024-01-01", periods=2)
    >>> state = fd.Space({"flux": pd.MultiIndex.from_product([days, [0.0, 50.0]], names=["time", "km"])})
    >>> model = fd.Kronecker(fd.Exponential("time", "2D"), fd.Exponential("km", 50))
    >>> model.build(state).dense()[0].round(2)
    array([1.  , 0.37, 0.61, 0.22])
    """

    def __init__(self, *parts: Correlation) -> None:
        if not parts or not all(isinstance(part, Correlation) for part in parts):
            raise TypeError("Kronecker takes correlation models. Give the stds to the product, with with_std.")
        self.parts: tuple[Correlation, ...] = tuple(
            leaf for part in parts for leaf in (part.parts if isinstance(part, Kronecker) else [part])
        )

    @property
    def crossed(self) -> list[str]:
        """The levels that some factor's `across` names."""
        return [name for part in self.parts if isinstance(part, Decay) for name in part.crossed]

    def _spelled_out(self, block: str, index: pd.Index) -> list[Correlation]:
        """Return the factors, with a bare Independent() on the levels that no other has."""
        named = [part for part in self.parts if not is_white(part)]
        if len(named) == len(self.parts):
            return named
        taken = {*self.crossed, *(name for part in named for name in names_in(getattr(part, "levels", [])))}
        shared = [key for part in named if isinstance(part, Constant) for key in part.group_keys(block, index)]
        covered = taken | grouping.levels_of(tuple(shared), block, index)
        return [*named, Independent([name for name in index.names if name not in covered])]

    def group_keys(self, block: str, index: pd.Index) -> tuple[grouping.Key, ...]:
        return tuple(key for part in self._spelled_out(block, index) for key in part.group_keys(block, index))

    def factors(self, block: str, index: pd.Index) -> list[Factor]:
        factors = [factor for part in self._spelled_out(block, index) for factor in part.factors(block, index)]
        is_open = not any(isinstance(part, Constant) or is_white(part) for part in self.parts)
        if is_open and combine([codes for _, codes in factors])[1] < len(index):
            named = {name for part in self.parts for name in part.named(block, index)}
            if tie := grouping.tied(index, named):
                raise InputError(
                    f"No factor of the Kronecker product covers the levels {tie[1]} of block {block!r}. Add "
                    "Independent() for no correlation along them, or name them in across= for perfect correlation."
                )
        return factors

    def __repr__(self) -> str:
        return f"Kronecker({', '.join(map(repr, self.parts))})"

"""The public names, from which the site builds its reference and whose docstrings the tests check."""

import inspect
from functools import cached_property

import fipsdask as fd
from fipsdask.model.covariances.covariance import CovarianceModel

# Members that serve the package's other modules. Any other member of these classes is public, so a new one needs
# either a full docstring or a place here.
INTERNAL = {
    "Space": "from_index locate only order_in quote slices where",
    "Vector": "on",
    "Operator": "on",
    "Problem": "at improper indefinite naming_faults on_rows row_pass units with_obs",
    "Posterior": "",
    "Draws": "",
    "Study": "",
    "HeldOut": "",
    "Run": "job",
}
# Classes that offer users only a few of their members.
OFFERED = {
    fd.Covariance: ["variances", "aggregate", "dense", "to_frame", "with_std"],
    fd.Lognormal: [],
    fd.Bounded: [],
    CovarianceModel: ["with_std", "build"],
    fd.Plan: ["peak_bytes"],
}
# Classes that users are given and never make, so that their arguments are not described.
RESULTS = (fd.Draws, fd.Plan, fd.Posterior, fd.study.HeldOut)


def names():
    """Return each public class and function by what follows `fd.`, such as "Space" or "readers.flux"."""
    found = {}
    for name in fd.__all__:
        if inspect.ismodule(own := getattr(fd, name)):
            found |= {f"{name}.{below}": getattr(own, below) for below in own.__all__}
        else:
            found[name] = own
    del found["study.Study"]  # which is fd.Study
    return found


def members(owner):
    """Return the names of the public methods and properties of a class."""
    if not inspect.isclass(owner):
        return []
    if owner.__name__ not in INTERNAL:
        return next((offered for kind, offered in OFFERED.items() if issubclass(owner, kind)), [])
    kinds = property | cached_property | classmethod | staticmethod
    found = {name: own for base in reversed(owner.__mro__) for name, own in vars(base).items()}
    return [
        name
        for name, own in found.items()
        if (inspect.isfunction(own) or isinstance(own, kinds))
        and not name.startswith("_")
        and name not in INTERNAL[owner.__name__].split()
    ]

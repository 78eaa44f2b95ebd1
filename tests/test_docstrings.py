"""Every public name has a docstring that describes its parameters, and an example that prints what it shows."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpydoc.docscrape import NumpyDocString
from scipy import stats

import fipsdask as fd
from docs.tools import public

NAMES = public.names()
IMPORTED = {"fd": fd, "np": np, "pd": pd, "xr": xr, "stats": stats}
SLOW = ["Run"]


def with_members(name):
    own = NAMES[name]
    return {name: own} | {f"{name}.{member}": getattr(own, member) for member in public.members(own)}


def docstring(own):
    """A method may inherit its docstring, but a class needs its own."""
    return inspect.cleandoc(own.__doc__ or "") if inspect.isclass(own) else inspect.getdoc(own) or ""


def parameters_of(own):
    if not callable(own) or own in public.RESULTS or (inspect.isclass(own) and issubclass(own, Exception)):
        return []
    return [name for name in inspect.signature(own).parameters if name != "self"]


def faults_of(own):
    text = docstring(own)
    parts = NumpyDocString(text)
    described = {name.strip(" *") for row in parts["Parameters"] if row.desc for name in row.name.split(",")}
    if not parts["Summary"]:
        yield "has no docstring"
    if differing := described ^ set(parameters_of(own)):
        yield f"and its docstring differ in the parameters {sorted(differing)}"
    if (
        callable(own)
        and not inspect.isclass(own)
        and own.__annotations__["return"] is not None
        and not parts["Returns"]
    ):
        yield "does not say what it returns"
    if ">>>" not in "".join(parts["Examples"]) or "+SKIP" in text:
        yield "has no example that runs"


def test_every_name_is_described():
    every = {title: own for name in NAMES for title, own in with_members(name).items()}
    assert {"Exponential", "Posterior.dofs", "Vector.concat", "readers.flux", "study.Sector"} <= set(every)
    faults = [f"{title} {fault}" for title, own in every.items() for fault in faults_of(own)]
    assert not faults, "\n".join(faults)


def test_the_reference_lists_every_name():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text("utf-8")
    assert sorted(re.findall(r"(?m)^   (\w[\w.]*)$", page)) == sorted(NAMES)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in NAMES])
def test_examples(name, tmp_path, monkeypatch):
    """The examples of a class and of its members run one after the other."""
    monkeypatch.chdir(tmp_path)
    text = "\n\n".join(map(docstring, with_members(name).values()))
    examples = doctest.DocTestParser().get_doctest(text, dict(IMPORTED), name, None, 0)
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS).run(examples).failed

"""The names that docstring examples take for granted."""

import doctest
from functools import cache

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_geode as pmg

matplotlib.use("Agg")


@cache
def _gp_fit():
    """The fit that ``GPFit``'s docstring makes for its methods."""
    names = {"np": np, "pd": pd, "pmg": pmg}
    exec(doctest.script_from_examples(pmg.GPFit.__doc__), names)
    return names["gp_fit"]


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace, request):
    doctest_namespace.update(np=np, pd=pd, pm=pm, pmg=pmg)
    if hasattr(request.node, "dtest") and ">>> gp_fit =" not in (
        text := request.node.dtest.docstring
    ):
        doctest_namespace["gp_fit"] = _gp_fit() if "gp_fit" in text else None

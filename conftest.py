"""The names that docstring examples take for granted."""

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_geode as pmg

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace):
    doctest_namespace.update(np=np, pd=pd, pm=pm, pmg=pmg)

"""What a piecewise GP fit saves."""

from pymc_geode.gp.design import Axis, Design
from pymc_geode.gp.fit import GPFit
from pymc_geode.storage.layout import (
    Array,
    Data,
    Groups,
    Labels,
    Layout,
    Maybe,
    Plain,
    Record,
    Value,
)

AXIS = Record(
    Axis,
    origin=Array("coordinate"),
    unit=Array("coordinate"),
    dated=Value(bool),
    frequencies=Array(None),
    regressor_names=Maybe(Labels("regressor")),
    regressor_centre=Array("regressor"),
    regressor_scale=Array("regressor"),
)

DESIGN = Record(
    Design,
    table=Data(),
    axis=AXIS,
    x=Array("row", "coordinate"),
    labels=Maybe(Array("row", within="row")),
    kernels=Value(),
    offset=Array("column"),
    scale=Array("column"),
    loadings=Array("column", "loading"),
    optimism=Value(float),
    loading_sd=Array(2, "loading"),
    local_sd=Array(2),
    regressors=Array("row", "term"),
    coefficient_sd=Array("term", None),
    regimes=Value(int),
)


def _from_format_1(design: Plain, groups: Groups) -> Plain:
    """Format 1 holds the items of ``DESIGN`` and ``AXIS`` under the same names."""
    return design


LAYOUT = Layout(GPFit, DESIGN, posterior={"theta": [None]}, from_format_1=_from_format_1)

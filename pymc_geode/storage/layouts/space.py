"""What a spatial GP fit saves."""

from pymc_geode.gp.space.fit import SpaceFit
from pymc_geode.gp.space.survey import Survey
from pymc_geode.storage.layout import Array, Layout, Record, Value
from pymc_geode.storage.layouts.panel import PANEL

SURVEY = Record(
    Survey,
    panel=PANEL,
    offset=Array("column"),
    scale=Array("column"),
    rows=Array(None, within="row"),
    outputs=Array("column", within="column"),
    anchors=Value(int),
    shape_mean=Array("parameter"),
    shape_root=Array("parameter", "parameter"),
    cells=Value(int),
)

LAYOUT = Layout(
    SpaceFit, SURVEY, posterior={"sigma": ["column"], "length_scale": ["coordinate", "column"]}
)

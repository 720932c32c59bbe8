"""What a fit of the line model saves. Its kept states are the ArviZ group ``states``."""

from pymc_geode.gp.line.design import Design
from pymc_geode.gp.line.fit import LineFit
from pymc_geode.storage.layout import Array, Layout, Record, Value
from pymc_geode.storage.layouts.panel import PANEL

DESIGN = Record(
    Design,
    panel=PANEL,
    offset=Array("column"),
    scale=Array("column"),
    floor=Array("column"),
    shared_size=Array("loading"),
    centre=Array("part", "process"),
    span=Value(float),
    regimes=Value(int),
)

LAYOUT = Layout(LineFit, DESIGN, posterior={"theta": [5], "sigma": ["column"]})

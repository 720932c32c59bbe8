"""What every GP fit saves: its data, its inputs, and how to read new ones."""

from pymc_geode.gp.calendars import Calendar, Season
from pymc_geode.gp.inputs import Axis, Inputs, Panel
from pymc_geode.storage.layout import Array, Data, Labels, Many, Maybe, Record, Value
from pymc_geode.storage.layouts.columns import MAPS

AXIS = Record(
    Axis,
    origin=Array("coordinate"),
    unit=Array("coordinate"),
    columns=Labels("coordinate"),
    dated=Array("coordinate", of=bool),
    zone=Maybe(Labels(1)),
    calendar=Record(Calendar, month_day=Maybe(Value(str)), slots=Array(None, of=int)),
    step=Value(float),
    seasons=Many(
        Record(Season, period=Value(float), clock=Value(str), length=Value(float)), "season"
    ),
    regressor_names=Maybe(Labels("regressor")),
    regressor_centre=Array("regressor"),
    regressor_scale=Array("regressor"),
)

PANEL = Record(
    Panel,
    table=Data(),
    axis=AXIS,
    inputs=Record(
        Inputs,
        x=Array("row", "coordinate"),
        phase=Array("row", "season"),
        regressors=Array("row", "regressor"),
        labels=Labels("row"),
    ),
    partition=Maybe(Array("row", within="row")),
    maps=Maybe(MAPS),
)

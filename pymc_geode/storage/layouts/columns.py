"""The maps from the caller's columns to latent ones, which any model may save."""

from pymc_geode.columns.curves import Curves
from pymc_geode.columns.intervals import Gaussian
from pymc_geode.columns.kinds import Support
from pymc_geode.columns.layer import Columns
from pymc_geode.columns.maps import Maps
from pymc_geode.columns.steps import Steps
from pymc_geode.columns.tiles import Tiles
from pymc_geode.storage.layout import Array, Data, Many, Maybe, Record, Value

EACH = Array("column")

MAPS = Record(
    Maps,
    support=Record(
        Support,
        kind=Array("column", of=int),
        floor=EACH,
        ceiling=EACH,
        knee=EACH,
        whole=Array("column", of=bool),
    ),
    curves=Maybe(Record(Curves, low=EACH, high=EACH, rate=EACH, start=EACH, slope=EACH)),
    steps=Many(Record(Steps, column=Value(int), levels=Array("level"), cuts=Array(None))),
    heaped=Maybe(Array(2, "column", of=bool)),
)

GAUSSIAN = Record(Gaussian, mean=Array("run"), precision=Array("run", "run"), dof=Value(float))

COLUMNS = Record(
    Columns,
    table=Data(),
    maps=MAPS,
    hashes=Array("row", of=int),
    limits=Maybe(EACH),
    usual=Maybe(Array(2, "column")),
    tiles=Maybe(
        Record(
            Tiles,
            models=Many(GAUSSIAN),
            wide=Value(bool),
            centre=EACH,
            scale=EACH,
            dof=Value(float),
        )
    ),
    drawn=Maybe(Array(None)),
    offsets=Maybe(Array("row")),
)

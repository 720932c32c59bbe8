"""The basis, which both density models save."""

import numpy as np

from pymc_geode.density.basis import Basis
from pymc_geode.density.cells import Cells
from pymc_geode.density.covariates import Covariates
from pymc_geode.density.noise import Noise
from pymc_geode.density.statistics import Projection
from pymc_geode.storage.layout import Array, Data, Labels, Many, Maybe, Plain, Record, Sparse, Value
from pymc_geode.storage.layouts.columns import COLUMNS

PROJECTION = Record(
    Projection,
    fold=Value(int),
    rows=Array("held", within="row"),
    entries=Array("held"),
    length=Array("held"),
    scores=Array("held", "axis"),
    gaps=Sparse("held", "gappy"),
    mean=Array("gappy"),
    axes=Array("gappy", "axis"),
    columns=Array("gappy", within="column"),
    offset=Array("held"),
    nu=Value(float),
)

BASIS = Record(
    Basis,
    table=Data(),
    mean=Array("column"),
    axes=Array("column", "axis"),
    noise=Record(
        Noise, scale=Array("column"), nu=Value(float), dof=Array("column"), reach=Array("column")
    ),
    replication=Array("axis"),
    wild=Record(
        Cells,
        rows=Array("wild", within="row"),
        columns=Array("wild", within="column"),
        values=Array("wild"),
    ),
    covariates=Record(
        Covariates,
        names=Labels("covariate"),
        labelled=Value(bool),
        baselines=Labels(),
        centre=Array("covariate"),
        values=Array("row", "covariate"),
    ),
    effects=Array("column", "covariate"),
    units=Array("row", of=int),
    folds=Array("row", within="row", least=-1),
    held_out=Many(PROJECTION),
    hashes=Array("row", of=int),
    varying=Array("column", of=bool),
    capped=Value(bool),
    columns=Maybe(COLUMNS),
)


def basis_from_format_1(basis: Plain) -> Plain:
    """Format 1 has the paper's noise, no covariates, and no record of which axes replicate."""
    table, (width, d) = basis["table"], basis["axes"].shape

    def part(old: Plain) -> Plain:
        rows, columns = old["rows"], np.arange(len(old["mean"]))
        if 0 < len(columns) < width:  # It kept the columns in which its rows have gaps.
            columns = np.unique(table.scan.gaps[rows].indices)
        return old | {"columns": columns, "offset": np.zeros(len(rows)), "nu": np.inf}

    return basis | {
        "noise": vars(Noise.isotropic(width)),
        "replication": np.full(d, np.nan),
        "wild": vars(Cells.none()),
        "covariates": vars(Covariates.none(table.shape[0])),
        "effects": np.empty((width, 0)),
        "columns": None,
        "units": basis["hashes"],
        "held_out": list(map(part, basis["held_out"])),
    }

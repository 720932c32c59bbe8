"""The basis, which both density models save."""

from pymc_geode.density.basis import Basis
from pymc_geode.density.statistics import Projection
from pymc_geode.storage.layout import Array, Data, Many, Plain, Record, Sparse, Value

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
)

BASIS = Record(
    Basis,
    table=Data(),
    mean=Array("column"),
    axes=Array("column", "axis"),
    folds=Array("row", within="row", least=-1),
    held_out=Many(PROJECTION),
    hashes=Array("row", of=int),
    varying=Array("column", of=bool),
    capped=Value(bool),
)


def basis_from_format_1(basis: Plain) -> Plain:
    """Format 1 holds table, mean, axes, folds, held_out, hashes, varying and capped."""
    return basis

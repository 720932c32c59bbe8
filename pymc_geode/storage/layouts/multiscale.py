"""What a multiscale fit saves."""

from pymc_geode.multiscale.fit import MultiscaleFit
from pymc_geode.multiscale.nodes import Node, Subspace
from pymc_geode.multiscale.tree import Tree
from pymc_geode.storage.layout import Array, Groups, Layout, Many, Maybe, Plain, Record, Value
from pymc_geode.storage.layouts.basis import BASIS, basis_from_format_1

NODE = Record(
    Node,
    parent=Value(int),
    scale=Value(int),
    rows=Array(None, within="row"),
    subspace=Record(
        Subspace, centre=Array("axis"), rotation=Array("axis", "rank"), spread=Array("rank")
    ),
    used=Value(int),
    sigma2=Value(float),
    u=Array(None),
)

TREE = Record(
    Tree,
    basis=BASIS,
    nodes=Many(NODE, "node"),
    coordinates=Many(Array("row", "axis"), "fold"),
    borrowed=Value(float),
    max_dim=Maybe(Value(int)),
)


def _from_format_1(tree: Plain, groups: Groups) -> Plain:
    """Format 1 holds basis, nodes, coordinates, borrowed and max_dim."""
    return tree | {"basis": basis_from_format_1(tree["basis"])}


LAYOUT = Layout(
    MultiscaleFit,
    TREE,
    posterior={"alpha2": ["band"], "sigma2": ["node"], "weight": ["node"]},
    from_format_1=_from_format_1,
)

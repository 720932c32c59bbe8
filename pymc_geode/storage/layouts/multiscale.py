"""What a multiscale fit saves."""

import numpy as np

from pymc_geode.multiscale.fit import MultiscaleFit
from pymc_geode.multiscale.nodes import Cloud, Node, Subspace, Support
from pymc_geode.multiscale.tree import Tree
from pymc_geode.storage.layout import Array, Groups, Layout, Many, Maybe, Plain, Record, Value
from pymc_geode.storage.layouts.basis import BASIS, basis_from_format_1

NODE = Record(
    Node,
    parent=Value(int),
    scale=Value(int),
    rows=Array(None, within="row"),
    support=Record(
        Support, rows=Array("shared", within="row"), shares=Array("shared"), shrink=Value(float)
    ),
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
    cloud=Record(
        Cloud,
        row_weight=Array("row"),
        neighbours=Array("row", None, within="row"),
        borrowed=Value(float),
    ),
    max_dim=Maybe(Value(int)),
)


def _from_format_1(tree: Plain, groups: Groups) -> Plain:
    """In format 1 a node has just its own rows, all of equal weight, and no neighbours."""
    n = len(tree["basis"]["folds"])

    def node(old: Plain) -> Plain:
        rows = old["rows"]
        return old | {"support": {"rows": rows, "shares": np.ones(len(rows)), "shrink": 1.0}}

    return {
        "coordinates": tree["coordinates"],
        "max_dim": tree["max_dim"],
        "basis": basis_from_format_1(tree["basis"]),
        "nodes": list(map(node, tree["nodes"])),
        "cloud": {
            "row_weight": np.ones(n),
            "neighbours": np.zeros((n, 0), np.int32),
            "borrowed": tree["borrowed"],
        },
    }


LAYOUT = Layout(
    MultiscaleFit,
    TREE,
    posterior={"alpha2": ["band"], "sigma2": ["node"], "weight": ["node"]},
    from_format_1=_from_format_1,
)

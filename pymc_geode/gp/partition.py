"""The ``Partition`` distribution."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import RoundHalfToEven
from pytensor.tensor import TensorVariable

from pymc_geode import kernels
from pymc_geode.gp.locations import Sites, as_numbers
from pymc_geode.modelling.graphs import DrawnRV
from pymc_geode.tables.inputs import whole_number

EXPECTED_CHANGES = 2.0


class LabelsFromMarks(kernels.KernelOp):
    library, kernel = kernels.gp, "labels_from_marks"


class ReadLabels(kernels.KernelOp):
    library, kernel = kernels.gp, "read_labels"


class PieceCentres(kernels.KernelOp):
    library, kernel = kernels.gp, "piece_centres"


@node_rewriter([ReadLabels])
def _refuse_rounded_labels(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """``pm.sample_smc`` moves integers by rounding normal proposals. Those are almost never a
    partition, so its particles would stand still, and it would return a few prior draws."""
    labels = node.inputs[-1]
    steps = (getattr(v.owner.op, "scalar_op", None) for v in ancestors([labels]) if v.owner)
    if not any(isinstance(step, RoundHalfToEven) for step in steps):
        return None
    message = "pm.sample_smc cannot move a Partition. Use pm.sample, or fix the partition."
    never, refuse = labels.min() > labels.max(), CheckAndRaise(NotImplementedError, message)
    return [refuse(pt.zeros(out.type.shape, out.dtype), never) for out in node.outputs]


optdb.register(
    "refuse_rounded_labels",
    in2out(_refuse_rounded_labels),
    "fast_run",
    "fast_compile",
    position=0.5,
)


class PartitionRV(DrawnRV):
    extended_signature = "[rng],[size],(l,p),(n),(),(),(n)->[rng],(n)"

    @classmethod
    def draw(
        cls, rng: Variable, batch: tuple[TensorVariable, ...], *params: TensorVariable
    ) -> tuple[Variable, TensorVariable]:
        sites, site_of, regimes, sparsity, start = params
        n, options = sites.shape[0], {"return_next_rng": True}
        rng, rate = pt.random.beta(1.0, sparsity, size=(*batch, 1), rng=rng, **options)
        rng, first = pt.random.integers(0, n, size=(*batch, 1), rng=rng, **options)
        rng, chance = pt.random.uniform(size=(*batch, n), rng=rng, **options)
        rng, regime = pt.random.integers(0, regimes, size=(*batch, n), rng=rng, **options)
        on = (chance < rate) | pt.eq(pt.arange(n), first * (sites.shape[1] > 1))
        marks = pt.where(on, regime, -1)
        labels = pt.vectorize(lambda m: LabelsFromMarks()(sites, site_of, regimes, m), "(l)->(n)")
        return rng, labels(marks).astype(start.dtype)


class Partition(pm.Discrete):
    """A partition of the inputs into an unknown number of pieces, as one label per input.

    On one input dimension the pieces are intervals, labelled 0, 1, ... in order. On more, they are
    the cells nearest to some of the inputs, labelled by that centre. With several regimes, a label
    is that number times ``regimes``, plus the piece's regime: ``z % regimes``.

    Parameters
    ----------
    x : array of shape (N,) or (N, P)
        Numbers or dates. Equal inputs always share a piece.
    expected_changes : float
        The prior mean number of pieces beyond the first. Their rate is learned.
    regimes : int
        How many regimes a piece may belong to, each equally likely.

    Examples
    --------
    >>> z = pmg.Partition.dist(np.arange(6), expected_changes=1)
    >>> float(pm.logp(z, [0, 1, 0, 0, 0, 0]).eval(mode="FAST_COMPILE"))  # Not intervals.
    -inf
    """

    rv_type, rv_op = PartitionRV, PartitionRV.rv_op

    @classmethod
    def dist(
        cls,
        x: object,
        expected_changes: float = EXPECTED_CHANGES,
        regimes: int = 1,
        **kwargs: object,
    ) -> TensorVariable:
        """The unnamed distribution."""
        sites, regimes = Sites.of(as_numbers(x)), whole_number(regimes, "regimes")
        if not 0 < expected_changes < np.inf:
            raise ValueError(
                f"expected_changes must be positive and finite, got {expected_changes!r}."
            )
        sparsity = sparsity_for(len(sites.at), expected_changes)
        # A draw holds a label per input, so small integers matter.
        start = np.zeros(
            len(sites.of_input), "int16" if len(sites.at) * regimes < 2**15 else "int32"
        )
        params = sites.at, sites.of_input, np.int64(regimes), np.float64(sparsity), start
        return super().dist([pt.constant(param) for param in params], **kwargs)

    def support_point(rv: TensorVariable, *params: TensorVariable) -> TensorVariable:
        """One piece."""
        return pt.zeros_like(rv)

    def logp(value: TensorVariable, *params: TensorVariable) -> TensorVariable:
        """-inf for labels that are no partition."""
        sites, site_of, regimes, sparsity, _ = params

        def one(z: TensorVariable) -> TensorVariable:
            found = ReadLabels().named(sites, site_of, regimes, sparsity, z.astype("int64"))
            return pt.where(pt.eq(z, z.astype("int64")).all(), found.logp, -np.inf)

        return one(value) if value.ndim == 1 else pt.vectorize(one, "(n)->()")(value)


def sparsity_for(n_sites: int, expected_changes: float) -> float:
    """The b for which a Beta(1, b) rate gives that many changes on average."""
    return max((n_sites - 1) / expected_changes - 1, 1.0)

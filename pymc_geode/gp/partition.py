"""The ``Partition`` distribution."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_geode import kernels
from pymc_geode.gp.locations import Sites, as_numbers
from pymc_geode.modelling.graphs import DrawnRV
from pymc_geode.tables.inputs import whole_number

EXPECTED_CHANGES = 2.0


class LabelsFromMarks(kernels.KernelOp):
    library, kernel, shapes = kernels.gp, "labels_from_marks", ([(1, 0)],)


class ReadLabels(kernels.KernelOp):
    library, kernel, shapes = kernels.gp, "read_labels", ([], [(0, 0)])


class PieceCentres(kernels.KernelOp):
    library, kernel, shapes = kernels.gp, "piece_centres", ([(0, 0), (0, 1)], [])


class PartitionRV(DrawnRV):
    extended_signature = "[rng],[size],(l,p),(n),(),(),(n)->[rng],(n)"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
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
    """

    rv_type, rv_op = PartitionRV, PartitionRV.rv_op

    @classmethod
    def dist(
        cls, x: Any, expected_changes: float = EXPECTED_CHANGES, regimes: int = 1, **kwargs: Any
    ) -> Any:
        """The unnamed distribution."""
        sites, regimes = Sites.of(as_numbers(x)), whole_number(regimes, "regimes")
        if not expected_changes > 0:
            raise ValueError(f"expected_changes must be positive, got {expected_changes!r}.")
        sparsity = sparsity_for(len(sites.at), expected_changes)
        # A draw holds a label per input, so small integers matter.
        start = np.zeros(
            len(sites.of_input), "int16" if len(sites.at) * regimes < 2**15 else "int32"
        )
        params = sites.at, sites.of_input, np.int64(regimes), np.float64(sparsity), start
        return super().dist([pt.constant(param) for param in params], **kwargs)

    def support_point(rv: Any, size: Any, *params: Any) -> Any:
        """One piece."""
        return pt.zeros_like(rv)

    def logp(value: Any, *params: Any) -> Any:
        """-inf for labels that are no partition."""
        return pt.vectorize(lambda z: ReadLabels()(*params[:4], z)[0], "(n)->()")(value)


def sparsity_for(n_sites: int, expected_changes: float) -> float:
    """The b for which a Beta(1, b) rate gives that many changes on average."""
    return max((n_sites - 1) / expected_changes - 1, 1.0)

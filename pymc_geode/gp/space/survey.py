"""What defines a spatial fit's model, and the arrays that its kernels read."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pymc_geode.gp.design import interpolated
from pymc_geode.gp.inputs import Panel
from pymc_geode.gp.space.graph import Graph

# The normal priors of the log spreads of the weights on other outputs, on a component's own, and
# on regressors and cells: means, then deviations.
SPREAD_PRIOR = np.array([[-1.0, 0.5, 0.0], [0.8, 1.0, 1.5]])
LEAST_PRECISION, LEAST_NOISE = 1e-6, 1e-8  # As in the kernels.


class Mixing(NamedTuple):
    """One draw's outputs, in standard units and the survey's order, from its components."""

    shared: np.ndarray  # (anchors, D): every output's part of each anchor's component
    own: np.ndarray  # (D,): and of its own component, which is 0 for an anchor
    means: np.ndarray  # (D, terms): each component's weights on the regressors and the cells

    def outputs(self, components: np.ndarray, power: int = 1) -> np.ndarray:
        """(..., D) from components less their means. With ``power=2``, variances from variances."""
        anchors = components[..., : self.shared.shape[-2]]
        return anchors @ self.shared**power + components * self.own**power


@dataclass(frozen=True, eq=False)
class Survey:
    """A panel as the spatial model sees it. It holds the record of that name in the kernels."""

    panel: Panel
    offset: np.ndarray  # (D,)
    scale: np.ndarray  # (D,)
    rows: np.ndarray  # (n,) those that hold data, in the order of conditioning
    outputs: np.ndarray  # (D,) the anchors, and then the others
    anchors: int
    shape_mean: np.ndarray  # (P + 2,) of a component's normal prior
    shape_root: np.ndarray  # The lower triangular root of its covariance.
    cells: int  # How many are learned: 0, or at least 2.

    @property
    def piece(self) -> np.ndarray | None:
        """(n,) under a given partition, whose pieces are independent."""
        return None if self.panel.partition is None else self.panel.partition[self.rows]

    @cached_property
    def graph(self) -> Graph:
        """Of the rows that hold data."""
        return Graph.of(self.panel.inputs.x[self.rows], self.lengths, self.piece)

    @cached_property
    def values(self) -> np.ndarray:
        """(n, D) in standard units, with NaN for gaps."""
        return np.ascontiguousarray(
            ((self.panel.values - self.offset) / self.scale)[self.rows][:, self.outputs]
        )

    @cached_property
    def filled(self) -> np.ndarray:
        """With each gap taken from the nearest site that has a value."""
        return interpolated(self.graph.x / self.lengths, self.values)

    def mean_terms(self, regressors: np.ndarray, piece: np.ndarray | None) -> np.ndarray:
        """A constant, the regressors, and an indicator of each given piece."""
        given = self.panel.partition
        count = 0 if given is None or not given.any() else given.max() + 1
        indicators = np.equal.outer(
            piece if count and piece is not None else np.zeros(len(regressors)), np.arange(count)
        )
        return np.column_stack([np.ones(len(regressors)), regressors, indicators])

    @cached_property
    def regressors(self) -> np.ndarray:
        """(n, q)."""
        return self.mean_terms(self.panel.inputs.regressors[self.rows], self.piece)

    @property
    def means(self) -> int:
        """How many of a component's terms make up its mean."""
        return self.regressors.shape[1] + self.cells

    @property
    def terms(self) -> int:
        """How many weights a component has."""
        return self.means + self.anchors + 1

    @property
    def taps(self) -> int:
        """How many entries a component's filters have."""
        return self.graph.taps.size

    @cached_property
    def children(self) -> np.ndarray:
        """Site by site, the places in the filters that multiply it."""
        taps = self.graph.taps.ravel()
        return np.argsort(taps, kind="stable")[np.count_nonzero(taps < 0) :]

    @cached_property
    def first_child(self) -> np.ndarray:
        """(n + 1,) where each site's children start."""
        return np.searchsorted(
            self.graph.taps.ravel()[self.children], np.arange(len(self.rows) + 1)
        )

    @cached_property
    def parent_share(self) -> np.ndarray:
        """(n, parents)."""
        return self.graph.parent_share(self.lengths)

    @cached_property
    def _gaps(self) -> np.ndarray:
        """Those of the anchors together, and then each other output's. Near sites come together."""
        site, output = np.nonzero(np.isnan(self.values))
        place = np.argsort(KDTree(self.graph.x / self.lengths, leafsize=4).indices)
        order = np.lexsort([place[site], np.maximum(output, self.anchors - 1)])
        return np.stack([site[order], output[order]])

    @property
    def gap_site(self) -> np.ndarray:
        """(gaps,)."""
        return self._gaps[0]

    @property
    def gap_output(self) -> np.ndarray:
        """(gaps,)."""
        return self._gaps[1]

    @cached_property
    def lengths(self) -> np.ndarray:
        """(P,) the outputs' usual length scales, in which nearness is measured."""
        return np.exp(self.shape_mean[:-2])

    spread_prior = SPREAD_PRIOR

    def mixing(self, weights: np.ndarray) -> Mixing:
        """Invert one draw's weights (D, terms)."""
        count, on_anchors = self.anchors, weights[:, self.means : -1]
        inverse, own = np.linalg.inv(on_anchors[:count]).T, 1 / weights[count:, -1]
        shared = np.hstack([inverse, -inverse @ on_anchors[count:].T * own])
        return Mixing(shared, np.append(np.zeros(count), own), weights[:, : self.means])

    def components(self, weights: np.ndarray, values: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """(n, D) at the sites, from complete values."""
        terms = np.hstack(
            [
                self.regressors,
                np.equal.outer(cell, np.arange(self.cells)),
                values[:, : self.anchors],
            ]
        )
        own = np.where(np.arange(len(weights)) < self.anchors, 0, weights[:, -1])
        return terms @ weights[:, :-1].T + values * own


def signal_share(shape: np.ndarray) -> np.ndarray:
    """The part of a component's unit variance that is not noise."""
    return 1 / (1 + LEAST_NOISE + np.exp(shape[..., -2]))

"""The neighbour graph, and cutting it in two with METIS."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from pymc_geode.density.statistics import squared_lengths
from pymc_geode.runtime import n_threads, parallel_map
from pymc_geode.tables.blocks import spans

NEIGHBOURS = 30
MAX_EXACT_ROWS = 10_000
SEARCH_AXES = 12
MAX_WEIGHT = 1000
MAX_TOTAL_WEIGHT = 2**30  # METIS may be built with 32-bit sums.


def nearest(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point's nearest, itself included, with their squared distances in rising order."""
    k = min(NEIGHBOURS + 1, len(points))
    if len(points) > MAX_EXACT_ROWS:
        leading = points[:, :SEARCH_AXES]
        distances, found = KDTree(leading).query(leading, k, eps=3, workers=n_threads())
        return found, distances**2
    lengths = squared_lengths(points)

    def search(span: slice) -> tuple[np.ndarray, np.ndarray]:
        squares = lengths - 2 * points[span] @ points.T
        found = np.argpartition(squares, k - 1, axis=1)[:, :k]
        squares = np.take_along_axis(squares, found, axis=1) + lengths[span, None]
        order = np.argsort(squares, axis=1)
        return np.take_along_axis(found, order, 1), np.take_along_axis(squares, order, 1).clip(0)

    parts = parallel_map(search, spans(len(points), 500), "Finding neighbours")
    found, squares = map(np.concatenate, zip(*parts))
    return found, squares


def neighbour_graph(found: np.ndarray, squares: np.ndarray) -> sparse.csr_array:
    """Symmetric, with no loops, and with positive integer weights whose sum cannot overflow."""
    n, k = found.shape
    radius = np.maximum(squares[:, k // 2, None], 1e-12 * squares.max() + 1e-300)
    parts = np.exp(-np.minimum(squares / radius, 50)).ravel(), found.ravel(), k * np.arange(n + 1)
    graph = sparse.csr_array(parts, shape=(n, n))
    graph = sparse.triu(graph + graph.T, k=1, format="csr")
    scale = min(MAX_WEIGHT, MAX_TOTAL_WEIGHT // (4 * graph.nnz + 1))
    graph.data = np.maximum(np.round(scale * graph.data / 2), 1)
    return sparse.csr_array(graph + graph.T, dtype=np.int64)


def bisect(graph: sparse.csr_array, rows: np.ndarray, seed: int) -> np.ndarray:
    """Whether each of some rows goes right. The first row always goes left."""
    part = graph[rows][:, rows]
    if part.nnz == 0:
        return np.arange(len(rows)) >= len(rows) / 2
    import pymetis  # Only here, as it has no wheel for some systems.

    # Sides may be as uneven as 3 to 7, so that a cut can pass between clusters.
    options = pymetis.Options(seed=seed, ufactor=400, ncuts=4 if len(rows) < 5000 else 1)
    adjacency = pymetis.CSRAdjacency(part.indptr, part.indices)
    _, sides = pymetis.part_graph(2, adjacency, eweights=part.data, recursive=True, options=options)
    return np.asarray(sides) != sides[0]

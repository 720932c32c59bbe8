"""What is chosen before the spatial chains run: anchors, a measure of nearness, and any cells."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, qr
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

from pymc_geode.gp.design import interpolated
from pymc_geode.gp.inputs import Panel
from pymc_geode.gp.space.chain import Chain, Trace
from pymc_geode.gp.space.graph import PARENTS, apart, spread_order
from pymc_geode.gp.space.survey import Survey, signal_share

MAX_ANCHORS = 16
PILOT_SITES = 600
PILOT_SWEEPS = 60
TRIAL_SWEEPS = 40
# Beyond what the outputs show, the prior deviations of a component's log lengths: together, and apart.
SIZE_SD, SHAPE_SD = 0.6, 0.25
NOISE_SD = 2.0
MAX_CELLS = 12
MIN_CELL = 8  # Sites. Fewer are outliers, and no region.


def output_shapes(survey: Survey, shape: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(P + 2, D): the mean of the components' shapes, by their shares of each output's signal."""
    mixing, signal = survey.mixing(weights), signal_share(shape)
    return mixing.outputs(signal * shape.T, 2) / mixing.outputs(signal, 2)


def _pooled(survey: Survey, each: np.ndarray) -> Survey:
    """With the prior on lengths and smoothness centred on the outputs' own, (P + 2, D)."""
    mean, lengths = each.mean(axis=1), each[:-2]
    mean[-2] = survey.shape_mean[-2]
    spread = SIZE_SD**2 + SHAPE_SD**2 * np.eye(len(lengths)) + np.cov(lengths, ddof=0)
    root = block_diag(np.linalg.cholesky(spread), NOISE_SD, np.hypot(SHAPE_SD, each[-1].std()))
    return ordered(replace(survey, shape_mean=mean, shape_root=root))


def _anchors_first(filled: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """In turn, the output that those before it explain least, with gaps counting against it."""
    return qr(
        filled * seen.mean(axis=0) * (1 - 1e-6 * np.arange(filled.shape[1]) / filled.shape[1]),
        mode="r",
        pivoting=True,
    )[1].astype(np.int64)


def ordered(survey: Survey) -> Survey:
    """With every row that holds data, in an order that suits the survey's lengths."""
    panel = survey.panel
    rows = np.flatnonzero(~np.isnan(panel.values).all(axis=1))
    return replace(
        survey,
        rows=rows[spread_order(apart(panel.inputs.x / survey.lengths, panel.partition)[rows])],
    )


def first_survey(panel: Panel, anchors: int | None) -> Survey:
    """With no cells, and every dimension alike."""
    (offset, scale), x = panel.units, panel.inputs.x
    # An output seen once shows no unit of its own, and takes the others'.
    scan = panel.table.scan
    scale = np.where(scan.count > 1, scale, np.median(scale[scan.spread > 0]))
    values, (n, width) = (panel.values - offset) / scale, panel.table.shape
    count = anchors or min(width, MAX_ANCHORS, max(n // 4, 1))
    outputs = (
        np.arange(width)
        if count == width
        else _anchors_first(interpolated(x, values), ~np.isnan(values))
    )
    # A length is expected between the sites' spacing and their span.
    mean = np.array([*np.full(x.shape[1], np.log(10 * panel.axis.step) / 2), -1.5, 1.3])
    root = block_diag(np.linalg.cholesky(1 + np.eye(x.shape[1])), NOISE_SD, 0.8)
    return ordered(Survey(panel, offset, scale, np.arange(n), outputs, count, mean, root, 0))


def _anchors_alone(survey: Survey, most: int | None = None) -> Survey:
    """Of the anchors, at some of the sites: a smaller survey on which to try things."""
    chosen, table = survey.outputs[: survey.anchors], survey.panel.table
    table = replace(table, values=survey.panel.values[:, chosen], columns=table.columns[chosen])
    seen, rows = ~np.isnan(survey.panel.values[survey.rows][:, chosen]), survey.rows
    # The first sites are spread evenly. The last add near pairs, which tell noise from signal.
    wanted = (
        np.ones(len(rows), bool)
        if most is None
        else (np.arange(len(rows)) + most // 2) % len(rows) < most
    )
    wanted[seen.argmax(axis=0)] = True
    parts = {"offset": survey.offset[chosen], "scale": survey.scale[chosen], "rows": rows[wanted]}
    return replace(
        survey, panel=replace(survey.panel, table=table), outputs=np.arange(len(chosen)), **parts
    )


def _outlines(chain: Chain) -> Iterator[np.ndarray]:
    """Tables (n, anchors) whose columns, cut at some height, may outline a region."""
    survey, state = chain.survey, chain.state
    columns = np.hstack([survey.components(state.weights, state.values, state.cell), state.values])
    near = survey.graph.neighbours[:, : 2 * PARENTS]
    later, slot = np.nonzero(near >= 0)
    earlier, x, n = near[later, slot], survey.graph.x / survey.lengths, len(near)
    distance = np.linalg.norm(x[later] - x[earlier], axis=1)
    short = distance <= np.quantile(distance, 0.85)
    short[slot == 0] = True  # Keeps the graph in one piece.
    later, earlier, distance = (
        later[short],
        earlier[short],
        distance[short] + np.median(distance) + 1e-9,
    )
    edges = sparse.eye_array(n, format="csr")
    steps = sparse.diags_array(1 / distance) @ (edges[later] - edges[earlier])
    smoothing = steps.T @ steps
    yield columns
    yield splu((edges + 3 * smoothing / smoothing.diagonal().mean()).tocsc()).solve(columns)
    # Keep the steps between neighbours that are far larger than most, and add those up again.
    slopes = steps @ columns
    sharp = np.abs(slopes) > 3 * 1.48 * np.median(np.abs(slopes), axis=0)
    yield splu((smoothing + 1e-9 * smoothing.diagonal().mean() * edges).tocsc()).solve(
        steps.T @ (slopes * sharp)
    )


def _are_regions(survey: Survey, inside: np.ndarray) -> np.ndarray:
    """For sets of sites (n, sets): whether half of a set's sites have only its own around them."""
    x, sizes = survey.graph.x / survey.lengths, inside.sum(axis=0)
    inner = inside[KDTree(x).query(x, PARENTS + 1)[1]].all(axis=1).sum(axis=0)
    return (sizes >= MIN_CELL) & (inner >= sizes / 2)


def _best_splits(chain: Chain) -> Iterator[np.ndarray]:
    """From each kind of outline, the cells with the one new region that promises most."""
    survey, state, n = chain.survey, chain.state, len(chain.state.cell)
    components = survey.components(state.weights, state.values, state.cell)
    filters = [survey.graph.whitening(shape) for shape in state.shape]
    parents, fresh = survey.graph.neighbours[:, :PARENTS], max(survey.cells, 1)
    for table in _outlines(chain):
        regions = []
        for column in table.T:
            for k in range(fresh):
                within = state.cell == k
                heights = np.sort(column[within])[MIN_CELL - 1 : 1 - MIN_CELL]
                if len(heights) > 1:
                    widest = np.diff(heights).argmax()
                    cuts = [heights[widest], *np.linspace(heights[0], heights[-1], 7)[1:-1]]
                    above = column > np.reshape(
                        cuts, (-1, 1)
                    )  # The smaller part is the new region.
                    regions += [min(side & within, ~side & within, key=np.sum) for side in above]
        inside = np.reshape(regions, (-1, n)).T.astype(bool)
        if not inside.size or not (inside := inside[:, _are_regions(survey, inside)]).size:
            continue
        same = np.einsum("na,nac->nc", survey.parent_share, inside[parents] == inside[:, None])
        promise = np.log(same[1:] + 1 / n).sum(axis=0)
        for whiten, component in zip(filters, components.T):
            white = whiten @ inside.astype(float)
            promise += (whiten @ component @ white) ** 2 / (2 * np.square(white).sum(axis=0) + 1e-9)
        yield np.where(inside[:, promise.argmax()], fresh, state.cell)


def _trial(chain: Chain) -> Trace:
    chain.tune(TRIAL_SWEEPS)
    return chain.run(TRIAL_SWEEPS)


def find_cells(chain: Chain) -> Chain:
    """Add regions one at a time, for as long as each raises the evidence beyond its own scatter."""
    evidence = None
    while (count := max(chain.survey.cells, 1) + 1) <= MAX_CELLS:
        rivals, tried = [], list[np.ndarray]()
        for cell in _best_splits(chain):
            if any(np.array_equal(cell, other) for other in tried):
                continue
            tried.append(cell)
            evidence = _trial(chain).evidence if evidence is None else evidence
            rival = Chain(replace(chain.survey, cells=count), chain.rng, chain)
            rival.state.cell[:], rival.state.values[:] = cell, chain.state.values
            rival.state.log_spread[:, -1] = 1.5
            found = _trial(rival)
            if _are_regions(rival.survey, np.equal.outer(rival.state.cell, range(count))).all():
                rivals.append((found.evidence, rival))
        best = max(rivals, key=lambda pair: pair[0].mean(), default=None)
        if (
            best is None
            or evidence is None
            or best[0].mean() < evidence.mean() + 2 * np.hypot(best[0].std(), evidence.std())
        ):
            break
        evidence, chain = best
    return chain


def pilot(survey: Survey, rng: np.random.Generator) -> Chain:
    """A chain that has settled, on a survey with fitted lengths and the cells that earn a place."""
    small = Chain(_anchors_alone(survey, PILOT_SITES), rng)
    small.tune(PILOT_SWEEPS)
    trace = small.run(PILOT_SWEEPS // 2)
    each = [output_shapes(small.survey, *draw) for draw in zip(trace.shape, trace.weights)]
    survey = _pooled(survey, np.mean(each, axis=0))
    found = Chain(_anchors_alone(survey), rng, small)
    found.tune(PILOT_SWEEPS // 2)
    if survey.panel.partition is None:
        found = find_cells(found)
    chain = Chain(replace(survey, cells=found.survey.cells), rng, found)
    chain.state.cell[:] = found.state.cell
    chain.tune(PILOT_SWEEPS // 2)
    return chain

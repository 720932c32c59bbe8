"""The spatial model as an ordinary PyMC model. The kernels sample exactly this density.

A site's outputs y, in standard units, and its mean terms t give components u = W y + B t. Each
component is an independent field (``kernels/field.h``), so that y = W^-1 (u - B t) is a linear
model of coregionalisation (Gelfand, Schmidt, Banerjee and Sirmans 2004). In W, every component
weighs the anchors, and each further output enters one component of its own.
"""

from collections.abc import Hashable
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.sparse.linalg import spsolve_triangular

from pymc_geode.gp.space.survey import LEAST_NOISE, LEAST_PRECISION, Survey
from pymc_geode.gp.unknowns import Unobserved
from pymc_geode.modelling.graphs import observation, register

SPREADS = ["other outputs", "own output", "mean"]


def coordinates(survey: Survey) -> dict[str, list[str] | np.ndarray]:
    """Of the model's own dimensions."""
    lengths = [f"log length {name}" for name in survey.panel.axis.columns]
    return {
        "component": np.arange(len(survey.outputs)),
        "parameter": [*lengths, "log noise ratio", "smoothness"],
        "term": np.arange(survey.terms),
        "spread": SPREADS,
    }


def _weights_sd(survey: Survey, log_spread: TensorVariable) -> TensorVariable:
    width, none = len(survey.outputs), len(SPREADS)
    kind = np.full((width, survey.terms), SPREADS.index("other outputs"))
    kind[:, 1 : survey.means], kind[:, [0, -1]] = SPREADS.index("mean"), none
    kind[np.arange(width), survey.means + np.minimum(np.arange(width), survey.anchors)] = (
        SPREADS.index("own output")
    )
    sd = pt.concatenate(
        [(pt.exp(-2 * log_spread) + LEAST_PRECISION) ** -0.5, pt.ones((width, 1))], axis=1
    )
    return sd[np.arange(width)[:, None], kind]


def _cells_logp(survey: Survey, z: TensorVariable, *_: TensorVariable) -> TensorVariable:
    """Each site takes the cell of one of its nearest earlier neighbours, or, once in n sites, any."""
    share, count = survey.parent_share, survey.cells
    same = (share * pt.eq(z[survey.graph.neighbours[:, : share.shape[1]]], z[:, None])).sum(axis=1)
    stray = np.where(share.any(axis=1), 1 / len(share), 1.0)
    return pt.where(
        (z >= 0) & (z < count), pt.log((1 - stray) * same + stray / count), -np.inf
    ).sum()


def _draw_cells(
    survey: Survey, *_: np.ndarray, rng: np.random.Generator, size: tuple[int, ...] | None
) -> np.ndarray:
    z = rng.integers(survey.cells, size=(len(survey.rows), int(np.prod(size or ()))))
    for site, (share, near) in enumerate(zip(survey.parent_share, survey.graph.neighbours)):
        if share.any():
            taken = z[near[rng.choice(len(share), z.shape[1], p=share)], np.arange(z.shape[1])]
            z[site] = np.where(rng.random(z.shape[1]) < 1 / len(z), z[site], taken)
    return z.T.reshape(*(size or ()), -1)


def _table_logp(
    survey: Survey,
    y: TensorVariable,
    shape: TensorVariable,
    weights: TensorVariable,
    z: TensorVariable,
    gaps: TensorVariable,
) -> TensorVariable:
    graph, count, (n, width) = survey.graph, survey.anchors, survey.values.shape
    values = ((y - survey.offset) / survey.scale)[survey.rows][:, survey.outputs]
    values = values[survey.gap_site, survey.gap_output].set(gaps)
    terms = pt.concatenate(
        [survey.regressors, pt.eq(z[:, None], np.arange(survey.cells)), values[:, :count]], axis=1
    )
    components = terms @ weights[:, :-1].T + values * weights[:, -1] * (np.arange(width) >= count)

    # For each component and site, the covariance of the site's neighbours and itself.
    at, real, eye = graph.x[graph.taps], graph.taps >= 0, np.eye(graph.taps.shape[1])
    squared = pt.tensordot(
        pt.exp(-2 * shape[:, :-2]), np.square(at[:, :, None] - at[:, None]), [[1], [3]]
    )
    t = pt.clip(shape[:, -1], 0, 2)[:, None, None, None]
    r = pt.sqrt((1 + 2 * t) * squared + 1e-300)
    matern = pt.exp(-r) * (1 + pt.minimum(t, 1) * r + pt.maximum(t - 1, 0) * r**2 / 3)
    signal = 1 / (1 + LEAST_NOISE + pt.exp(shape[:, -2]))[:, None, None, None]
    factor = pt.linalg.cholesky(
        eye + signal * matern * (real[:, :, None] & real[:, None]) * (1 - eye)
    )
    white = pt.linalg.solve_triangular(factor, components.T[:, graph.taps], lower=True, b_ndim=1)[
        ..., -1
    ]
    logp = -(white**2 / 2 + pt.log(factor[..., -1, -1]) + np.log(2 * np.pi) / 2).sum()

    stretch = (
        pt.log(abs(pt.linalg.det(weights[:count, survey.means : -1])))
        + pt.log(abs(weights[count:, -1])).sum()
    )
    units = (~np.isnan(survey.values) @ np.log(survey.scale[survey.outputs])).sum()
    return (
        logp + n * stretch - units - pm.Normal.logp(gaps, pt.constant(0.0), pt.constant(3.0)).sum()
    )


def draw_table(
    survey: Survey, shape: np.ndarray, weights: np.ndarray, z: np.ndarray, *_: np.ndarray,
    rng: np.random.Generator, size: tuple[int, ...] | None,
) -> np.ndarray:  # fmt: skip
    """Rows that held no data are no part of the model, and are NaN."""
    shape, weights = (part.reshape(part.shape[-2:]) for part in (shape, weights))
    count, (n, width), mixing = (
        int(np.prod(size or ())),
        survey.values.shape,
        survey.mixing(weights),
    )
    fields = [
        spsolve_triangular(survey.graph.whitening(own), rng.standard_normal((n, count)))
        for own in shape
    ]
    components = np.transpose(fields) - survey.components(weights, np.zeros((n, width)), z.ravel())
    tables = np.full((count, *survey.panel.table.shape), np.nan)
    tables[:, survey.rows[:, None], survey.outputs] = mixing.outputs(components)
    return (survey.offset + survey.scale * tables).reshape(*(size or ()), *tables.shape[1:])


def add_space(survey: Survey, dims: tuple[Hashable, Hashable]) -> None:
    """Add the priors and the data to the model in context. Gaps are in standard units."""
    pm.modelcontext(None).add_coords(coordinates(survey))
    shape = pm.MvNormal(
        "shape", survey.shape_mean, chol=survey.shape_root, dims=("component", "parameter")
    )
    log_spread = pm.Normal("log_spread", *survey.spread_prior, dims=("component", "spread"))
    start = np.zeros((len(survey.outputs), survey.terms))
    start[
        np.arange(len(start)), survey.means + np.minimum(np.arange(len(start)), survey.anchors)
    ] = 1
    weights = pm.Normal(
        "weights", 0, _weights_sd(survey, log_spread), dims=("component", "term"), initval=start
    )
    z, gaps = pt.zeros(len(survey.rows), "int64"), pt.zeros(len(survey.gap_site))
    if survey.cells:
        functions = {"logp": partial(_cells_logp, survey), "random": partial(_draw_cells, survey)}
        z = pm.CustomDist("z", z, **functions, signature="(n)->(n)", dtype="int64")
    if count := len(survey.gap_site):
        gaps = register(Unobserved, "y_unobserved", np.zeros(count), np.full(count, 3.0))

    def logp(y: TensorVariable, *params: TensorVariable) -> TensorVariable:
        return _table_logp(survey, y, *params[:-1])

    table = survey.panel.table
    pm.CustomDist(
        "y", shape, weights, z, gaps, pt.zeros(table.shape),  # The last only carries the shape.
        logp=logp, random=partial(draw_table, survey), signature="(d,s),(d,t),(n),(g),(i,d)->(i,d)",
        observed=observation(table), dims=dims,
    )  # fmt: skip

"""A ``MultiOutputGP`` in any model, given values of that model's variables: as a solver."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_geode.gp.arguments import Mean, read_mean
from pymc_geode.gp.calendars import ELAPSED
from pymc_geode.gp.covariance import covariance_graph, is_independent, level_graph
from pymc_geode.gp.density import MultiOutputGPRV, split
from pymc_geode.gp.inputs import Axis, choose_axis
from pymc_geode.gp.locations import Sites, as_numbers, piece_centres
from pymc_geode.gp.partition import PartitionRV
from pymc_geode.gp.placement import Placement
from pymc_geode.gp.solver import Covariance, Solver
from pymc_geode.modelling.evaluation import DrawFunction, Values
from pymc_geode.modelling.graphs import constant_value, parameters, value_of
from pymc_geode.tables.alignment import Side


class Draw(NamedTuple):
    """The GP under one setting of the model's variables. Its solver works in standard units."""

    solver: Solver  # Over the fitted inputs.
    residual: np.ndarray  # (N, D): the completed data less the mean
    mean: np.ndarray  # (N, D) or (1, D), in the data's units
    scale: np.ndarray  # (D,)
    coefficients: np.ndarray  # (Q, D)


class Extended(NamedTuple):
    """The same over the fitted inputs and then some new ones."""

    solver: Solver
    mean: np.ndarray  # (n, D) or (1, D), at the new inputs
    level_cross: np.ndarray | None  # (n, K) of a new piece's level, unless levels are independent
    level_variance: np.ndarray  # (n, 1) or (1, 1)


@dataclass(frozen=True, eq=False)
class ModelGP:
    """One ``MultiOutputGP`` of a model."""

    model: pm.Model
    rv: TensorVariable

    def __post_init__(self) -> None:
        ours = self.rv.owner and isinstance(self.rv.owner.op, MultiOutputGPRV)
        if not (ours and self.rv in self.model.basic_RVs and self.rv.ndim == 2):
            raise TypeError(f"{self.rv} is not one table from a MultiOutputGP of this model.")

    def __getstate__(self) -> dict[str, object]:
        return {"model": self.model, "rv": self.rv}

    @cached_property
    def x(self) -> np.ndarray:
        """(N, P)."""
        return as_numbers(self.rv.owner.op.source.inputs)

    @cached_property
    def sites(self) -> Sites:
        """The distinct inputs."""
        return Sites.of(self.x)

    @property
    def regimes(self) -> int:
        """How many."""
        return len(split(parameters(self.rv))[0].orders.data)

    @property
    def loadings(self) -> np.ndarray:
        """(D, R), orthonormal."""
        return split(parameters(self.rv))[1].loadings.data

    @property
    def is_dense(self) -> bool:
        """Whether the solver holds a matrix over each piece."""
        covariance = split(parameters(self.rv))[0]
        return (
            self.x.shape[1] > 1 or covariance.orders.data.min() < 0 or bool(covariance.local.owner)
        )

    @property
    def partition_name(self) -> str | None:
        """Of the variable that is the partition, if that is free."""
        z = split(parameters(self.rv))[1].labels
        return z.name if z in self.model.free_RVs else None

    @cached_property
    def axis(self) -> Axis:
        """Reads new inputs as the distribution read its own: dates in days, and nothing rescaled."""
        written = self.rv.owner.op.source
        return choose_axis(written.inputs, None, written.regressors, ELAPSED).unscaled()

    def place(self, x: np.ndarray) -> Placement:
        """Where some new inputs lie."""
        z, sparsity = split(parameters(self.rv))[1].labels, None
        if z.owner and isinstance(z.owner.op, PartitionRV):
            _, site_of, _, prior, _ = map(constant_value, parameters(z))
            sparsity = float(prior) if np.array_equal(site_of, self.sites.of_input) else None
        return Placement(self.x, self.sites, sparsity, self.regimes, x)

    @cached_property
    def _fitted(self) -> DrawFunction:
        covariance, p = split(parameters(self.rv))
        data = value_of(self.model, self.rv)
        return DrawFunction(self.model, covariance._asdict() | p._asdict() | {"data": data})

    @cached_property
    def _labels(self) -> DrawFunction:
        return DrawFunction(self.model, {"z": split(parameters(self.rv))[1].labels})

    @property
    def needs(self) -> list[str]:
        """The names of the variables that it depends on."""
        return self._fitted.names

    def labels(self, values: Values) -> np.ndarray:
        """(N,) the partition."""
        return self._labels(values)["z"].astype(np.int64)

    def draw(self, values: Values, rng: np.random.Generator) -> Draw:
        """Gaps that the model integrates out are drawn here."""
        *params, data = self._fitted(values).values()
        covariance, p = split(params)
        solver = Solver(covariance, p.labels.astype(np.int64), p.level, p.loadings)
        data, gaps = np.array(data, float), np.isnan(data)
        if len(p.unobserved) == gaps.sum():
            data[gaps] = p.unobserved
        residual = (data - p.mean()) / p.scale
        if len(p.unobserved) != gaps.sum():
            residual[gaps] = solver.draw_gaps_afresh(rng, residual)
        return Draw(solver, residual, p.mean(), p.scale, p.coefficients)

    def _mean_at(self, x: np.ndarray, mu: Mean | None) -> TensorVariable:
        own = split(parameters(self.rv))[1].mu
        mu = self.rv.owner.op.source.mean_function if mu is None else mu
        if mu is not None:
            return read_mean(mu, x, Side(len(x)), Side(len(self.loadings), noun="output"))
        if own.type.shape[0] != 1 and not np.array_equal(x, self.x):
            raise ValueError(
                "mu has a row for each fitted input, and so has no value at new ones. Give "
                "MultiOutputGP `mu` as a function of the inputs, or use `conditional(..., mu=)`."
            )
        return own

    def extension(
        self, x: np.ndarray, regressors: np.ndarray, repeated: np.ndarray | None = None,
        mu: Mean | None = None,
    ) -> "Extension":  # fmt: skip
        """To some new inputs. Those at the positions ``repeated`` follow the rest a second time."""
        written, weights = self.rv.owner.op.source, split(parameters(self.rv))[0].weights
        every = np.vstack([self.x, x, x[:0] if repeated is None else x[repeated]])
        kernels = written.cov_local, written.cov_shared, written.sigma
        centres, level = pt.matrix(dtype="float64"), written.cov_level
        outputs = covariance_graph(every, *kernels, weights, written.solver)._asdict()
        outputs |= {"level": level_graph(level, centres), "mu": self._mean_at(x, mu)}
        if not is_independent(level):
            outputs |= {"cross": level(x, centres), "own": level(x, diag=True)[:, None]}
        return Extension(DrawFunction(self.model, outputs, centres), every, regressors)


@dataclass(frozen=True, eq=False)
class Extension:
    """From a draw, and labels for the new inputs, to a solver that covers them too."""

    function: DrawFunction
    x: np.ndarray  # The fitted inputs, then the new ones.
    regressors: np.ndarray  # (n, Q)

    def __call__(self, values: Values, draw: Draw, new_labels: np.ndarray) -> Extended:
        old = draw.solver
        labels, n = np.append(old.labels, new_labels), len(old.labels)
        # A piece with data keeps its centre. Any other has that of its new inputs.
        counted = np.append(np.ones(n, bool), ~np.isin(new_labels, old.labels))
        centres = piece_centres(self.x[counted], np.arange(counted.sum()), labels[counted])
        found = self.function(values, centres)
        covariance = Covariance(*(found[name] for name in Covariance._fields))
        solver = Solver(
            covariance, labels, found["level"], old.loadings, np.arange(len(labels)) < n
        )
        mean = found["mu"] + self.regressors @ draw.coefficients * draw.scale
        return Extended(solver, mean, found.get("cross"), found.get("own", found["level"]))


def path_drawer(
    gp: ModelGP, place: Placement, extension: Extension, noise: bool
) -> Callable[[Values, np.random.Generator], np.ndarray]:
    """A function that gives one joint draw (n, D) at the new inputs."""

    def path(values: Values, rng: np.random.Generator) -> np.ndarray:
        draw = gp.draw(values, rng)
        whole = extension(values, draw, place.draw_labels(rng, draw.solver.labels))
        return whole.mean + draw.scale * whole.solver.draw_unobserved(rng, draw.residual, noise)

    return path


def add_conditional(
    name: str,
    gp: TensorVariable,
    x_new: object,
    *,
    pred_noise: bool = False,
    mu: Mean | None = None,
    regressors: object = None,
    dims: tuple[str, str] | None = None,
) -> TensorVariable:
    """The GP at new inputs, given its data, as a variable for ``pm.sample_posterior_predictive``.

    Add it to the model after sampling, as with ``pm.gp``.

    Parameters
    ----------
    name : str
    gp : MultiOutputGP variable
        Observed or latent.
    x_new : array of shape (n,) or (n, P)
    pred_noise : bool
        Whether to include the noise.
    mu : tensor_like that broadcasts to (n, D), optional
        The mean there, if the GP's own ``mu`` has a row for each input.
    regressors : array of shape (n, Q), optional
    dims : (str, str), optional

    Returns
    -------
    TensorVariable
        Of shape (n, D).
    """
    whole = ModelGP(pm.modelcontext(None), gp)
    frame = whole.axis.frame(x_new)
    new = whole.axis.inputs(frame, regressors, Side.of_rows(len(frame), x_new))
    extension = whole.extension(new.x, new.regressors, mu=mu)
    path = path_drawer(whole, whole.place(new.x), extension, pred_noise)
    names = list(dict.fromkeys([*whole.needs, *extension.function.names]))
    # The last parameter only carries the shape.
    params = [*(whole.model[name] for name in names), pt.zeros((len(new), len(whole.loadings)))]
    axes = [",".join(f"a{i}_{k}" for k in range(p.ndim)) for i, p in enumerate(params)]

    def random(
        *values: np.ndarray, rng: np.random.Generator, size: tuple[int, ...] | None
    ) -> np.ndarray:
        count, given = int(np.prod(size or ())), dict(zip(names, values))
        return np.reshape(
            [path(given, rng) for _ in range(count)], (*(size or ()), *values[-1].shape[-2:])
        )

    signature = ",".join(f"({own})" for own in axes) + f"->({axes[-1]})"
    return pm.CustomDist(name, *params, random=random, signature=signature, dims=dims)

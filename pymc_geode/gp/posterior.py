"""A fitted GP's draws, one at a time, as solvers."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from pymc_geode.gp.covariance import covariance_graph, is_independent, level_graph
from pymc_geode.gp.design import Design
from pymc_geode.gp.locations import piece_centres, rising
from pymc_geode.gp.model import Hyperparameters
from pymc_geode.gp.solver import Covariance, Solver
from pymc_geode.modelling.interpreter import INTERPRETED
from pymc_geode.runtime import parallel_map


@dataclass(frozen=True, eq=False)
class Draw:
    """One posterior draw."""

    turn: int  # Its place among those asked for.
    solver: Solver
    residual: np.ndarray  # (N, D): the completed data less the regression, in standard units
    coefficients: np.ndarray  # (Q, D)
    new_level: tuple[Any, Any]  # As `predict.py` takes it.


@dataclass(frozen=True, eq=False)
class Draws:
    """A design with its posterior, chains end to end."""

    design: Design
    values: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.values["theta"])

    def labels(self, draw: Any) -> np.ndarray:
        """The partition."""
        return self.values["z"][draw] if self.design.labels is None else self.design.labels

    def _kernels(self, x: np.ndarray, new: np.ndarray) -> Callable[[int, np.ndarray], list[Any]]:
        """From a draw and its pieces' centres to its covariance's arrays over ``x``."""
        theta, centres = pt.vector(), pt.matrix()
        arguments = Hyperparameters(self.design).arguments(theta)
        level = arguments["cov_level"]
        graph = covariance_graph(
            x, arguments["cov_local"], None, None, arguments["amplitudes"] ** 2
        )
        outputs = [*graph[3:], level_graph(level, centres)]
        if not is_independent(level):
            outputs += [level(new, centres), level(new, diag=True)[:, None]]
        function = pytensor.function(
            [theta, centres], outputs, mode=INTERPRETED, on_unused_input="ignore"
        )
        return lambda draw, at: [*graph[:3], *function(self.values["theta"][draw], at)]

    def map[T](
        self, work: Callable[[Draw], T], positions: np.ndarray, label: str, place: Any = None
    ) -> Iterator[T]:
        """Yield ``work`` of some draws. With a Placement, solvers cover its new inputs too."""
        design, order = self.design, rising(self.design.x)
        x = design.x if place is None else place.all_inputs
        kernels = self._kernels(x, design.x[:1] if place is None else place.x)
        observed = None if place is None else np.arange(len(x)) < len(design.x)
        gaps, lock = np.isnan(design.values), threading.Lock()

        def run(turn: int) -> T:
            position = positions[turn]
            z = self.labels(position).astype(np.int64)
            with lock:  # A compiled function keeps its inputs in shared storage.
                arrays = kernels(position, piece_centres(design.x, order, z))
            labels = z if place is None else place.labels(z)
            solver = Solver(Covariance(*arrays[:7]), labels, arrays[7], design.loadings, observed)
            residual, coefficients = design.values.copy(), np.zeros((0, gaps.shape[1]))
            if "y_unobserved" in self.values:
                columns = gaps.nonzero()[1]
                filled = self.values["y_unobserved"][position]
                residual[gaps] = (filled - design.offset[columns]) / design.scale[columns]
            if "y_coefficients" in self.values:
                coefficients = self.values["y_coefficients"][position]
                residual -= design.regressors @ coefficients
            new_level = (arrays[8], arrays[9]) if arrays[8:] else (None, arrays[7])
            return work(Draw(turn, solver, residual, coefficients, new_level))

        return parallel_map(run, range(len(positions)), label)

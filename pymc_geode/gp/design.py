"""What the piecewise fit reads off the data before sampling: units, loadings and priors' scales."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from pymc_geode.gp.inputs import Inputs, Panel
from pymc_geode.gp.locations import Sites, rising

MAX_HARMONICS = 3
FOLDS = 5  # Neighbouring inputs resemble each other, so each fold is a run of them.
# The model takes its loadings as known. That holds while they leave little more variance in
# held-out inputs than in those that they were fitted to.
MAX_OVERFIT = 1.25


def interpolated(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A copy with each gap filled from its own output's neighbours."""
    filled, order = values.copy(), rising(x)
    for column in np.flatnonzero(np.isnan(values).any(axis=0)):
        gaps = np.isnan(values[:, column])
        seen = order[~gaps[order]]
        if x.shape[1] == 1:
            filled[gaps, column] = np.interp(x[gaps, 0], x[seen, 0], values[seen, column])
        else:
            filled[gaps, column] = values[seen[KDTree(x[seen]).query(x[gaps])[1]], column]
    return filled


def _differences(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Between neighbouring inputs, scaled so that white noise keeps its variance."""
    if x.shape[1] == 1:
        return np.diff(values[rising(x)], axis=0) / np.sqrt(2)
    return (values - values[KDTree(x).query(x, 2)[1][:, 1]]) / np.sqrt(2)


def _coefficient_sd(
    regressors: np.ndarray, values: np.ndarray, loadings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The size of the least-squares coefficients beyond their own error, and the residuals."""
    inverse = np.linalg.inv(regressors.T @ regressors + 0.1 * np.eye(regressors.shape[1]))
    coefficients = inverse @ regressors.T @ values
    residual = values - regressors @ coefficients

    def by_direction(matrix: np.ndarray) -> np.ndarray:
        along = np.square(matrix @ loadings)
        rest = np.square(matrix).sum(axis=1) - along.sum(axis=1)
        return np.column_stack([along, rest.clip(0) / max(len(loadings) - loadings.shape[1], 1)])

    error = inverse.diagonal()[:, None] * by_direction(residual).mean(axis=0) + 1e-12
    few = np.append(np.ones(loadings.shape[1]), len(loadings) - loadings.shape[1]).clip(1)
    return np.sqrt(
        np.maximum(by_direction(coefficients) - error, 0) + error / np.sqrt(few)
    ), residual


def _choose_loadings(x: np.ndarray, filled: np.ndarray, wanted: int | str | None) -> np.ndarray:
    """Principal axes: by default as many as count as known, if they beat equal loadings."""
    n, width = filled.shape
    equal = np.full((width, 1), width**-0.5)
    if wanted == "equal" or width == 1:
        return equal
    _, sizes, axes = np.linalg.svd(filled, full_matrices=False)
    if wanted is None:
        most, total = max(min(width // 2, n // 4), 1), np.square(filled).sum()
        held_out = np.full(most, total)
        for fold in np.array_split(rising(x), min(FOLDS, n)):
            others = np.linalg.svd(np.delete(filled, fold, axis=0), full_matrices=False)[2][:most]
            held_out -= np.cumsum(np.square(filled[fold] @ others.T).sum(axis=0))
        fitted = total - np.cumsum(sizes[:most] ** 2)
        wanted = max(int(np.cumprod(held_out <= MAX_OVERFIT * fitted).sum()), 1)
        if total - np.square(filled @ equal).sum() < MAX_OVERFIT * held_out[wanted - 1]:
            return equal
    chosen = axes[: int(wanted)].T
    return chosen * np.where(chosen.sum(axis=0) < 0, -1, 1)


def seasonal_terms(inputs: Inputs, harmonics: np.ndarray) -> np.ndarray:
    """(n, Q): the caller's regressors, then the cosines and sines of each season's harmonics."""
    multiples = np.array([k for count in harmonics for k in range(1, count + 1)])
    angle = 2 * np.pi * np.repeat(inputs.phase, harmonics, axis=1) * multiples
    return np.hstack([inputs.regressors, np.cos(angle), np.sin(angle)])


@dataclass(frozen=True, eq=False)
class Design:
    """Everything that defines a piecewise fit's model, besides its priors' fixed shapes."""

    panel: Panel
    kernels: tuple[str, str, str | None]  # local, shared, level
    harmonics: np.ndarray  # (S,) how many each season has
    offset: np.ndarray  # (D,)
    scale: np.ndarray  # (D,)
    loadings: np.ndarray  # (D, R)
    loading_sd: np.ndarray  # (2, R): each shared column's deviation, and that of its differences
    local_sd: np.ndarray  # (2,): the same, in the other directions
    coefficient_sd: np.ndarray  # (Q, R + 1)
    regimes: int = 1
    # Factors on the outputs' own variance in predictions, and on the deviation of the gaps. Only
    # files of format 1 have any but 1: their loadings were fitted more closely than they could bear.
    own_factor: float = 1.0
    gap_factor: float = 1.0

    @property
    def x(self) -> np.ndarray:
        """(N, P)."""
        return self.panel.inputs.x

    @property
    def labels(self) -> np.ndarray | None:
        """(N,) of a fixed partition."""
        return self.panel.partition

    @property
    def sites(self) -> Sites:
        """The distinct inputs."""
        return self.panel.sites

    @cached_property
    def regressors(self) -> np.ndarray:
        """(N, Q)."""
        return seasonal_terms(self.panel.inputs, self.harmonics)

    @cached_property
    def spacing(self) -> float:
        """The usual distance between neighbouring inputs."""
        at = self.sites.at
        return float(np.median(np.linalg.norm(at - at[self.sites.neighbours[:, 0]], axis=1)))

    @cached_property
    def values(self) -> np.ndarray:
        """The data in standard units."""
        return (self.panel.values - self.offset) / self.scale


def choose_design(
    panel: Panel, kernels: tuple[str, str, str | None], loadings: int | str | None
) -> Design:
    """Make every choice that was left to the data."""
    x, axis, (offset, scale) = panel.inputs.x, panel.axis, panel.units
    filled = interpolated(x, (panel.values - offset) / scale)
    found = _choose_loadings(x, filled, loadings)
    harmonics = np.minimum(axis.periods / axis.step / 1.99, MAX_HARMONICS).astype(int)
    coefficient_sd, residual = _coefficient_sd(
        seasonal_terms(panel.inputs, harmonics), filled, found
    )

    parts, others = (residual, _differences(x, residual)), len(found) - found.shape[1]
    along = np.stack([np.square(part @ found).mean(axis=0) for part in parts])
    whole = np.array([np.square(part).sum(axis=1).mean() for part in parts])
    rest = (whole - along.sum(axis=1)) / others if others else whole / len(found)
    loading_sd, local_sd = np.sqrt(along + 1e-8), np.sqrt(rest.clip(0) + 1e-8)
    return Design(
        panel, kernels, harmonics, offset, scale, found, loading_sd, local_sd, coefficient_sd
    )

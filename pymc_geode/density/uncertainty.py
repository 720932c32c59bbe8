"""The uncertainty in each column's mean, effects and loadings.

Given the rows' scores, a column is a small conjugate regression on them, under a prior that is
learned across columns. Compare FABLE (Chattopadhyay, Zhang and Dunson 2024).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from pymc_geode import kernels
from pymc_geode.density.basis import Basis
from pymc_geode.density.pilot import VAGUE, fixed_penalties, noise_shares
from pymc_geode.density.regression import Ridge
from pymc_geode.density.statistics import Projection, squared_lengths
from pymc_geode.tables.blocks import BLOCK_ENTRIES, spans

MAX_AXES = 64
NEGLIGIBLE_LEVERAGE = 1e-3


def completed_scores(rows: Projection, u: np.ndarray) -> np.ndarray:
    """The rows' expected scores (n, d) on the leading axes, given their gaps."""
    return np.vstack(
        [part.statistics().moments(u, 1.0)[2] for part in rows.leading(len(u)).chunks()]
    )


@dataclass(frozen=True, eq=False)
class ColumnRegressions:
    """Every column's regression on a one, the covariates and the scores on d leading axes."""

    basis: Basis
    used: np.ndarray  # (N,) whether each training row has data
    ridge: Ridge  # Its design has the used rows, weighted and turned to be orthonormal.
    turn: np.ndarray  # (1 + q + d, k) from a row's regressors to its row of that design
    u: np.ndarray  # (d,)
    mean_weight: float

    @classmethod
    def of(cls, basis: Basis) -> "ColumnRegressions":
        """Reads the training table once."""
        _, sigma2, u = basis.estimates
        u, used = u[:MAX_AXES], basis.folds >= 0
        scores = completed_scores(basis.project(basis.table, aside=True), u)
        own = basis.training_statistics  # The weights must not depend on the row's own fit.
        weights = own.weights(own.moments(basis.estimates[2], sigma2)[1] / sigma2)[used]
        roots = np.sqrt(weights / (mean_weight := float(weights.mean())))[:, None]
        known = np.column_stack([np.ones(len(used)), basis.covariates.values])[used] * roots
        fixed, triangle = np.linalg.qr(known)
        shared = fixed.T @ (scores := scores[used] * roots)
        left, sizes, right = np.linalg.svd(scores - fixed @ shared, full_matrices=False)
        kept = sizes > 1e-7 * sizes[0]
        to_fixed, to_left = np.linalg.inv(triangle), right[kept].T / sizes[kept]
        nothing = np.zeros((len(u), len(to_fixed)))
        turn = np.block([[to_fixed, -to_fixed @ shared @ to_left], [nothing, to_left]])
        prior = noise_shares(sizes[kept] ** 2 / sigma2, len(left), basis.varying.sum())[1]
        fixed_prior, fixed_blur = fixed_penalties(*fixed.shape)
        blur, prior = np.append(fixed_blur, 0 * prior), np.append(fixed_prior, prior)
        return cls(
            basis, used, Ridge(np.hstack([fixed, left[:, kept]]), prior, blur), turn, u, mean_weight
        )

    def design(self, rows: Projection, covariates: np.ndarray) -> np.ndarray:
        """(n, k) for rows on the full subspace."""
        scores = completed_scores(rows, self.u)
        return np.column_stack([np.ones(len(scores)), covariates, scores]) @ self.turn

    def gaps(self, columns: np.ndarray) -> sparse.csc_array:
        """Where some columns were not observed in the used rows."""
        basis = self.basis
        return basis.wild.added_to(basis.table.scan.gaps)[:, columns][self.used].tocsc()

    def _patterns(self, columns: np.ndarray) -> list[tuple[slice, sparse.csc_array]]:
        gaps = self.gaps(columns)
        return [(s, gaps[:, s]) for s in spans(len(columns), BLOCK_ENTRIES // gaps.shape[0] + 1)]

    def leverage(self, columns: np.ndarray) -> np.ndarray:
        """The mean variance of each column's fitted values, over that of its noise."""
        lines = (np.where(gaps.toarray(), np.nan, 0.0) for _, gaps in self._patterns(columns))
        return np.concatenate([np.empty(0), *(self.ridge.fit(block).leverage for block in lines)])

    def effect_variances(self) -> tuple[np.ndarray, np.ndarray]:
        """For unit noise, the variance of each covariate's effect (q,) on a complete column, and
        by how much a column's gaps raise it (q, D)."""
        q, ridge, counts = len(self.basis.covariates), self.ridge, self.basis.table.scan.count
        directions = self.turn[1 : 1 + q, : 1 + q]
        raised, gappy = np.ones((q, len(counts))), np.flatnonzero(counts < self.used.sum())
        flat = np.arange(len(ridge.prior)) <= q
        ridge = replace(ridge, prior=np.where(flat, VAGUE, ridge.prior), blur=0 * ridge.blur)
        for direction, own in zip(directions, raised):
            turn = np.linalg.qr(np.column_stack([direction, np.eye(1 + q)]))[0]
            design = np.hstack([ridge.design[:, : 1 + q] @ turn, ridge.design[:, 1 + q :]])
            for span, gaps in self._patterns(gappy):
                lines = np.where(gaps.T.toarray(), np.nan, 0.0)
                found = kernels.density.regress_lines(lines, replace(ridge, design=design))
                own[gappy[span]] = np.maximum(found.variance[:, 0], 1)
        return squared_lengths(directions) / self.mean_weight, raised

    def uncertain(self, columns: np.ndarray) -> np.ndarray:
        """Those of some columns that were seen too few times for this to be negligible."""
        counts = self.basis.table.scan.count[columns]
        return columns[counts * NEGLIGIBLE_LEVERAGE < len(self.ridge.prior)]

    def draw_errors(self, rng: np.random.Generator, columns: np.ndarray) -> np.ndarray:
        """(c, k): each column's coefficients less their posterior mean, if its noise is 1.

        These are the coefficients of pure noise, with the prior as k more rows of it.
        """
        prior = self.ridge.prior
        shrink = 1 / np.sqrt(1 + prior)
        design = np.vstack([self.ridge.design, np.diag(np.sqrt(prior))]) * shrink
        ridge, errors = Ridge(design, 0 * prior, 0 * prior), np.empty((len(columns), len(prior)))
        for span, gaps in self._patterns(columns):
            noise = rng.standard_normal((len(design), gaps.shape[1]))
            noise[gaps.nonzero()] = np.nan
            errors[span] = ridge.fit(noise).coefficients.T * shrink
        return errors


class SharedErrors:
    """Makes draws of gaps share the errors of their column's regression, as repeated fits would.

    A predictive distribution includes those errors already, but as if each gap had its own. That
    part of each draw is exchanged for one that the column's gaps have in common, which is the
    variance between imputations that Rubin's rules need.
    """

    def __init__(
        self,
        regressions: ColumnRegressions,
        design: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
    ) -> None:
        """For the gaps at some rows and columns. ``design`` has every row of their table."""
        self.regressions, self.design = regressions, design
        self.columns = regressions.uncertain(np.unique(columns))
        self.at = np.flatnonzero(np.isin(columns, self.columns))
        self.row, self.column = rows[self.at], np.searchsorted(self.columns, columns[self.at])
        self.shrink = 1 / np.sqrt(1 + regressions.leverage(self.columns))[self.column]

    def __call__(
        self, rng: np.random.Generator, draw: np.ndarray, mean: np.ndarray, sd: np.ndarray
    ) -> np.ndarray:
        """A draw of the gaps, whose predictive distributions have this mean and deviation."""
        errors, at = self.regressions.draw_errors(rng, self.columns), self.at
        shared = np.zeros(len(at))
        for of_row, of_column in zip(self.design.T, errors.T):
            shared += of_row[self.row] * of_column[self.column]
        dof = self.regressions.basis.noise.dof[self.columns].clip(3, 1e12)
        spread = np.sqrt((dof - 2) / rng.chisquare(dof))[self.column] * self.shrink
        draw[at] = mean[at] + spread * (draw[at] - mean[at] + sd[at] * shared)
        return draw

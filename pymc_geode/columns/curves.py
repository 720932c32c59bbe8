"""Curves that take the skew out of columns, and the held-out test that they must pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_ndtr, ndtri

from pymc_geode.columns.intervals import ROUGH, Box, Gaussian, spreads

# A bend is the log of the ratio between a curve's slopes at its two ends.
BENDS = np.arange(-8, 14.1, 0.5)
STRENGTHS = (1.0, 0.75, 0.5)  # Shares of each column's own best bend that are tried together.
MIN_ENTRIES = 20
LAST_FEW = 0.01
NEARLY_NORMAL = 0.06  # A mean squared distance between quantiles, in standard deviations.
ROUNDS = 4  # Of EM. Enough to compare curves, all of which start alike.

type Columns = np.ndarray | slice


@dataclass(frozen=True, eq=False)
class Curves:
    """For each column, z = start + slope log(1 + rate (y - low)) / rate, from ``low`` to ``high``.

    Beyond those ends a curve runs straight on. So every value has a finite density, and tails that
    are heavy in z still have a mean in y. Rate 0 is the column as it is.
    """

    low: np.ndarray
    high: np.ndarray
    rate: np.ndarray
    start: np.ndarray
    slope: np.ndarray

    @classmethod
    def of(cls, low: np.ndarray, high: np.ndarray, rate: np.ndarray) -> "Curves":
        """With slope 1 at ``low``."""
        low, high = np.where(rate != 0, low, 0.0), np.where(rate != 0, high, 0.0)
        return cls(low, high, rate, low, np.ones(rate.shape))

    @classmethod
    def bending(cls, least: np.ndarray, greatest: np.ndarray, bend: np.ndarray) -> "Curves":
        """Curves between two ends whose slopes there have the log ratio ``bend``."""
        rate = np.expm1(bend) / np.where(greatest > least, greatest - least, np.inf)
        return cls.of(least, greatest, rate)

    @classmethod
    def logarithms(cls, least: np.ndarray, greatest: np.ndarray, offset: np.ndarray) -> "Curves":
        """log(y + offset), from half the least value to twice the greatest, if offset is finite."""
        bent = np.isfinite(offset)
        low, high, rate = least / 2 * bent, 2 * greatest * bent, 1 / (least / 2 + offset)
        slope = np.where(bent, rate, 1)
        return cls(low, high, rate, -np.log(slope), slope)

    def bent(self, values: np.ndarray, at: Columns = slice(None)) -> np.ndarray:
        """z for y, in the columns ``at``."""
        low, rate = self.low[at], self.rate[at]
        inside = np.clip(values, low, self.high[at])
        growth = rate * (inside - low)
        rise = np.log1p(growth) / np.where(rate != 0, rate, 1) + (values - inside) / (1 + growth)
        return self.start[at] + self.slope[at] * rise

    def log_slope(self, values: np.ndarray, at: Columns = slice(None)) -> np.ndarray:
        """log dz/dy."""
        inside = np.clip(values, self.low[at], self.high[at])
        return np.log(self.slope[at]) - np.log1p(self.rate[at] * (inside - self.low[at]))

    def unbent(self, latent: np.ndarray, at: Columns = slice(None)) -> np.ndarray:
        """y for z."""
        low, rate = self.low[at], self.rate[at]
        rise, divisor = (latent - self.start[at]) / self.slope[at], np.where(rate != 0, rate, 1)
        inside = np.clip(rise, 0, np.log1p(rate * (self.high[at] - low)) / divisor)
        growth = np.expm1(rate * inside)
        return low + growth / divisor + (rise - inside) * (1 + growth)

    def in_units_of(self, values: np.ndarray) -> "Curves":
        """Moved and stretched so that each column of ``values`` keeps its mean and spread."""
        at = np.flatnonzero(self.rate)
        before, start, slope = values[:, at], self.start.copy(), self.slope.copy()
        after = self.bent(before, at)
        stretch = np.nanstd(before, axis=0) / np.nanstd(after, axis=0)
        start[at] = np.nanmean(before, axis=0) + stretch * (start[at] - np.nanmean(after, axis=0))
        slope[at] *= stretch
        return replace(self, start=start, slope=slope)


def _ends(box: Box, margin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each column's curve ends. In the long tail, the last few values can't say how it bends."""
    ordered = np.sort(box.guess(), axis=0)
    last = np.maximum((~np.isnan(ordered)).sum(axis=0) - 1, 0)
    ranks = np.round(np.outer([0, LAST_FEW, 0.5, 1 - LAST_FEW, 1], last)).astype(int)
    least, low, middle, high, greatest = np.nan_to_num(np.take_along_axis(ordered, ranks, 0))
    right, left = high - middle > middle - low, high - middle < middle - low
    return np.where(left, low, least) - margin, np.where(right, high, greatest) + margin


def _all_bends(least: float, greatest: float) -> Curves:
    return Curves.bending(np.full(len(BENDS), least), np.full(len(BENDS), greatest), BENDS)


def _best_bend(scores: np.ndarray, n: int, rivals: int = 1) -> float:
    """The most likely bend if it is worth BIC's price and a nat, and that of so many tries."""
    gain = scores - scores[BENDS == 0]
    return float(BENDS[gain.argmax()]) if gain.max() > np.log(n) / 2 + 1 + np.log(rivals) else 0.0


def own_bends(box: Box, margin: np.ndarray, eligible: np.ndarray, rivals: int = 1) -> np.ndarray:
    """The bend that makes each column most nearly normal by itself, allowing for heaps at its ends.

    ``margin`` is how far past its values a column's curve must reach: half a step if they are whole.
    """
    bends, exact, intervals = np.zeros(len(margin)), box.exact, box.intervals
    least, greatest = _ends(box, margin)
    for j in np.flatnonzero(eligible & (exact.sum(axis=0) >= MIN_ENTRIES)):
        values = np.sort(box.lower[exact[:, j], j])
        heaps = [
            end[intervals[:, j] & np.isfinite(end)] for end in (box.upper[:, j], box.lower[:, j])
        ]
        total = len(values) + sum(map(len, heaps))
        # One odd value earns no curve, and a few hundred quantiles say as much as all the values.
        ranks = np.arange(1, len(values) - 1, len(values) // 300 + 1)
        normal, values = ndtri((len(heaps[0]) + ranks + 0.5) / total), values[ranks, None]
        if values[0] == values[-1]:
            continue
        curves = _all_bends(least[j], greatest[j])
        latent = curves.bent(values)
        sd = latent.std(axis=0) / normal.std()
        mean = latent.mean(axis=0) - sd * normal.mean()
        density = curves.log_slope(values) - np.log(sd) - np.square((latent - mean) / sd) / 2
        scores = density.mean(axis=0) * exact[:, j].sum()
        for heap, sign in zip(heaps, (1, -1)):
            if len(heap):
                scores += len(heap) * log_ndtr(sign * (curves.bent(heap[0]) - mean) / sd)
        # A column of clusters is skewed too, but no curve takes away most of what is wrong with it.
        misfit = np.square((latent - mean) / sd - normal[:, None]).mean(axis=0)
        if misfit.min() < max(misfit[BENDS == 0].item() / 4, NEARLY_NORMAL):
            bends[j] = _best_bend(scores, total, rivals)
    return bends


def bends_given_others(box: Box, margin: np.ndarray, eligible: np.ndarray) -> np.ndarray:
    """The bend that suits each column's regression on the others as they are.

    Columns that are skewed only because they share a skewed factor get none (Box and Cox 1964).
    """
    bends, values, exact = np.zeros(len(margin)), box.guess(), box.exact
    (least, greatest), filled = (
        _ends(box, margin),
        Gaussian.learn(box, values, ROUNDS).given(box).means,
    )
    filled = (filled - filled.mean(axis=0)) / spreads(filled)
    enough = exact.sum(axis=0) >= MIN_ENTRIES + 2 * len(margin)
    for j in np.flatnonzero(eligible & enough & ~box.intervals.any(axis=0)):
        design, own = filled[exact[:, j]], values[exact[:, j], j, None]
        design[:, j], curves = 1, _all_bends(least[j], greatest[j])
        latent, gram = curves.bent(own), design.T @ design + 1e-6 * np.eye(len(margin))
        latent -= latent.mean(axis=0)
        noise = (latent - design @ np.linalg.solve(gram, design.T @ latent)).std(axis=0) + 1e-300
        bends[j] = _best_bend(
            curves.log_slope(own).sum(axis=0) - len(own) * np.log(noise), len(own)
        )
    return bends


def held_out(box: Box, propose: Callable[[Box], Sequence[Curves]]) -> tuple[np.ndarray, np.ndarray]:
    """For each proposal and row: its log density, and the squared error of filling some entries.

    Curves and a Gaussian are learned on each half of the rows, and judged on the other. Errors are
    in the columns' own units, over their standard deviations.
    """
    rng, (n, width) = np.random.default_rng(0), box.lower.shape
    halves, values = np.array_split(rng.permutation(n), 2), box.guess()
    hidden = box.exact & (rng.random((n, width)) < 0.25)
    sd, found = spreads(values), []
    for learned, judged in (halves, halves[::-1]):
        training, test, results = box.take(learned), box.take(judged), []
        for curves in propose(training):
            latent = Box(*map(curves.bent, training))
            model, latent = (
                Gaussian.learn(latent, latent.guess(), ROUNDS),
                Box(*map(curves.bent, test)),
            )
            jacobian = np.where(test.exact, curves.log_slope(values[judged]), 0).sum(axis=1)
            ends = zip(latent, (-np.inf, np.inf))
            gappy = Box(*(np.where(hidden[judged], nowhere, end) for end, nowhere in ends))
            guess = model.given(gappy, tolerance=ROUGH)
            reach = np.sqrt(guess.variances)
            fills = (curves.unbent(guess.means - reach) + curves.unbent(guess.means + reach)) / 2
            error = np.where(hidden[judged], np.square((fills - values[judged]) / sd), 0)
            results.append([model.score(latent) + jacobian, error.sum(axis=1)])
        found.append(results)
    density, error = np.concatenate(found, axis=2).transpose(1, 0, 2)
    return density, error


def clearly(gain: np.ndarray, errors: float) -> np.ndarray:
    """Whether gains (..., n) add up to more than so many of their standard errors."""
    return gain.sum(axis=-1) > errors * gain.std(axis=-1) * np.sqrt(gain.shape[-1])


def earned_curves(box: Box, margin: np.ndarray, eligible: np.ndarray) -> Curves | None:
    """Curves for the skewed columns of a narrow table, if held-out rows are likelier for them.

    Of those that are, the likeliest is taken, unless milder ones clearly fill gaps better.
    """
    bends = own_bends(box, margin, eligible)
    if not own_bends(box, margin, bends != 0, rivals=len(margin)).any():
        return None

    def propose(rows: Box) -> list[Curves]:
        own = own_bends(rows, margin, bends != 0) if rows is not box else bends
        tried = [0 * own, bends_given_others(rows, margin, own != 0), *np.outer(STRENGTHS, own)]
        return [Curves.bending(*_ends(rows, margin), bend) for bend in tried]

    density, error = held_out(box, propose)
    earned = np.flatnonzero(clearly(density - density[0], 1))
    if not len(earned):
        return None
    best = earned[density[earned].sum(axis=1).argmax()]
    if len(better := earned[clearly(error[best] - error[earned], 2)]):
        best = better[error[better].sum(axis=1).argmin()]
    curves = propose(box)[best]
    return curves.in_units_of(box.guess()) if curves.rate.any() else None

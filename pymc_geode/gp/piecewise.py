"""``fit_gp`` with kernels of the caller's choice: a ``MultiOutputGP`` under priors set by the data."""

from functools import cached_property

import numpy as np
import pymc as pm

from pymc_geode.gp.answers import GPFit
from pymc_geode.gp.covariance import check_dense_size
from pymc_geode.gp.design import Design, choose_design, seasonal_terms
from pymc_geode.gp.inputs import Inputs, Panel
from pymc_geode.gp.model import add_gp
from pymc_geode.gp.model_fit import ModelFit
from pymc_geode.gp.posterior import ModelGP
from pymc_geode.gp.sampler import TUNE, find_modes, sample_from_modes
from pymc_geode.gp.space.sampler import MAX_HOURS
from pymc_geode.runtime import require_memory


class PiecewiseFit(ModelFit):
    """A model that ``fit_gp`` wrote. It answers as one written by hand does, and can be saved."""

    def __init__(self, design: Design) -> None:
        self.design, self.panel, self._own_factor = design, design.panel, design.own_factor

    def _state(self) -> Design:
        return self.design

    def _build_model(self) -> pm.Model:
        with self._empty_model() as model:
            add_gp(self.design, self.dims)
        return model

    @cached_property
    def _gp(self) -> ModelGP:  # type: ignore[override]
        return ModelGP(self.model, self.model["y"])

    def _terms(self, new: Inputs) -> np.ndarray:
        return seasonal_terms(new, self.design.harmonics)

    def _gap_draws(self, positions: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        draws = self._posterior["y_unobserved"]
        return draws.mean(axis=0) + self.design.gap_factor * (draws[positions] - draws.mean(axis=0))

    def _updated(self, panel: Panel, rng: np.random.Generator) -> GPFit:
        design, sizes = self.design, self.idata["posterior"].sizes
        equal = design.loadings.shape[1] == 1 and np.ptp(design.loadings) == 0
        options = design.kernels, "equal" if equal else design.loadings.shape[1], design.regimes
        return fit_piecewise(panel, *options, sizes["draw"], None, sizes["chain"], rng, False)

    def _watched(self) -> dict[str, np.ndarray]:
        theta = self.idata["posterior"]["theta"]
        watched = dict(
            zip(theta["hyperparameter"].values.tolist(), theta.values.transpose(2, 0, 1))
        )
        return watched | {"the log density": self.idata["sample_stats"]["lp"].values}

    def _findings(self) -> dict[str, str]:
        noise = ", ".join(f"{sigma:.2g}" for sigma in self._flat("sigma").mean(axis=0))
        return super()._findings() | {
            "Shared": f"{self.design.loadings.shape[1]} process(es) common to the outputs",
            "Noise": f"{noise} of each output's standard deviation",
        }


def _check_time(design: Design, iterations: int) -> None:
    """The dense solver factorises each piece once per loading, about ten times an iteration."""
    if design.sites.on_a_line and "expquad" not in design.kernels[:2]:
        return
    sizes = np.bincount(np.zeros(len(design.x), int) if design.labels is None else design.labels)
    check_dense_size(int(sizes.max()), "a piece")
    operations = 10.0 * iterations * (design.loadings.shape[1] + 1) * (sizes**3.0).sum()
    if (hours := operations / 2e10 / 3600) > MAX_HOURS:
        raise ValueError(
            f"The dense solver would take about {hours:,.0f} hours on {sizes.max():,} inputs, past "
            f"the limit of {MAX_HOURS:.0f}. Leave out the kernel arguments: the default models are "
            "linear in the inputs."
        )


def fit_piecewise(
    panel: Panel,
    kernels: tuple[str, str, str | None],
    loadings: int | str | None,
    regimes: int | None,
    draws: int,
    tune: int | None,
    chains: int,
    rng: np.random.Generator,
    progressbar: bool,
) -> PiecewiseFit:
    """``kernels`` names the local, the shared and the levels' kernel."""
    design, (n, width) = choose_design(panel, kernels, loadings), panel.table.shape
    per_draw = 8 * (panel.table.scan.gaps.nnz + design.regressors.shape[1] * width) + 4 * n
    require_memory(3.0 * per_draw * draws * chains, "The trace", "Ask for fewer draws.")
    _check_time(design, chains * (draws + (TUNE if tune is None else tune)))
    modes = find_modes(design, lambda design: PiecewiseFit(design).model, regimes, chains, rng)
    fit = PiecewiseFit(modes[0].design)
    fit.model = modes[0].model
    return fit._finish(sample_from_modes(modes, draws, tune, rng, progressbar))

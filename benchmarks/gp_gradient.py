"""The GP's density and gradient, and its sampling, beside the same model in stock PyTensor.

python benchmarks/gp_gradient.py DATA_FOLDER [gradient] [sampling]
"""

import sys

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from common import QUIET, best, load, row

import pymc_geode as pmg

CASES = {"dc_crime_monthly": 4, "eeg_seizure_bandpower": 10, "ieeg_pt01_onset": 20}


def stock_logp(x, z, Y, level, local, sigma):
    """The marginal likelihood with N x N Cholesky factors."""
    (n, d), members, mean = Y.shape, np.eye(z.max() + 1)[z], Y.mean(axis=1)
    S = local(x) * (z[:, None] == z) + sigma**2 * pt.eye(n)
    factor = pt.linalg.cholesky(S)
    whitened = pt.linalg.solve_triangular(factor, Y - mean[:, None], lower=True)
    between = members @ level(members.T @ x / members.sum(axis=0)[:, None]) @ members.T
    rest = -(d - 1) * (pt.log(pt.diag(factor)).sum() + n / 2 * np.log(2 * np.pi)) - n / 2 * np.log(
        d
    )
    return (
        rest
        - (whitened**2).sum() / 2
        + pm.MvNormal.logp(pt.as_tensor(mean), pt.zeros(n), S / d + between)
    )


def build(Y, pieces, kind):
    x, z = np.arange(float(len(Y)))[:, None], np.arange(len(Y)) * pieces // len(Y)
    with pm.Model() as model:
        h = pm.LogNormal("h", np.log([0.5, len(Y) / pieces, 0.5, 5, 0.7]), 0.7)
        level, local = (
            h[0] ** 2 * pm.gp.cov.Matern32(1, h[1]),
            h[2] ** 2 * pm.gp.cov.Matern32(1, h[3]),
        )
        if kind == "stock":
            pm.Potential("y", stock_logp(x, z, Y, level, local, h[4]))
        else:
            z = pmg.Partition("z", x) if kind == "learned" else z
            pmg.MultiOutputGP(
                "y",
                x,
                z,
                level,
                local,
                h[4],
                solver="dense" if kind == "dense" else None,
                observed=Y,
            )
    return model


def marginal(Y):
    """One piece, as PyMC's own GP over every entry."""
    X = np.indices(Y.shape, dtype=float).reshape(2, -1).T
    with pm.Model() as model:
        h = pm.LogNormal("h", np.log([0.5, 15, 0.5, 5, 0.7]), 0.7)
        shared, local = (
            h[i] ** 2 * pm.gp.cov.Matern32(2, h[i + 1], active_dims=[0]) for i in (0, 2)
        )
        gp = pm.gp.Marginal(cov_func=shared + local * (X[:, 1:] == X[:, 1]))
        gp.marginal_likelihood("y", X, Y.ravel(), sigma=h[4])
    return model


def standard(name):
    Y = load(sys.argv[1], name, "Y")
    return (Y - Y.mean(axis=0)) / Y.std(axis=0)


def gradient_time(model):
    function, at = model.logp_dlogp_function(ravel_inputs=True), model.initial_point()["h_log__"]
    function.set_extra_values({})
    logp = float(function(at)[0])
    return best(lambda: function(at), 0.5), logp


def gradient():
    row("data", "stock (ms)", "state space (ms)", "times faster", "dense (ms)", "times faster")
    for name, pieces in CASES.items():
        times, logps = zip(
            *(gradient_time(build(standard(name), pieces, k)) for k in ("stock", "fixed", "dense"))
        )
        np.testing.assert_allclose(logps, logps[0], rtol=1e-6)
        row(
            name,
            1e3 * times[0],
            1e3 * times[1],
            times[0] / times[1],
            1e3 * times[2],
            times[0] / times[2],
        )
    Y = standard("dc_crime_monthly")[:, :50]
    row("pm.gp.Marginal, 50 outputs of crime", 1e3 * gradient_time(marginal(Y))[0])
    raw = standard("eeg_seizure")
    for n in (5000, 50_000):
        row(f"eeg_seizure, {n:,} inputs", "", 1e3 * gradient_time(build(raw[:n], 20, "fixed"))[0])


def sampling():
    Y = standard("dc_crime_monthly")
    row("crime", "sampling (s)", "least ESS per second", "greatest R-hat")
    for kind, sampler in (("stock", "nutpie"), ("fixed", "nutpie"), ("learned", "pymc")):
        options = {"nuts_sampler": sampler, "model": build(Y, 4, kind), "quiet": True, **QUIET}
        pm.sample(5, tune=5, chains=1, **options)
        idata = pm.sample(tune=1000, chains=4, cores=2, **options)
        seconds, h = idata["posterior"].sampling_time, idata["posterior"]["h"]
        row(
            f"{kind}, {sampler}",
            seconds,
            float(az.ess(h).min() / seconds),
            f"{float(az.rhat(h).max()):.3f}",
        )


if __name__ == "__main__":
    for suite in sys.argv[2:] or ["gradient", "sampling"]:
        {"gradient": gradient, "sampling": sampling}[suite]()

"""Time every public feature, beside a peer or a floor from the same run.

    python benchmarks/speed.py [small] [usual] [large] [shapes] [headline] [million]

"First" is the first call in this process, and "warm" the best of later ones. For a machine that
has never compiled anything, set PYTENSOR_FLAGS=base_compiledir=<an empty folder>.
"""

import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from common import QUIET, best, curved, factors, hide, panel, row, timed, with_memory
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

import pymc_geode as pmg

PYMC = {"chains": 4, "cores": 1, "quiet": True, "compute_convergence_checks": False, **QUIET}


def measure(name, work, against="", other=None):
    first, result, memory = with_memory(work)
    warm = best(work, 0.6) if first < 4 else first
    reference = [against, (seconds := best(other, 0.4)), warm / seconds] if other else [""] * 3
    row(name, first, warm, round(memory), *reference)
    return result


def pca(Y, rank=20):
    return "PCA", lambda: PCA(rank, svd_solver="randomized").fit(Y)


def plot(name, function, fit):
    def draw():
        function(fit).viz["figure"].item().canvas.draw()
        plt.close("all")

    measure(f"{name} {function.__name__}", draw)


def storing(name, fit):
    with tempfile.TemporaryDirectory() as folder:
        path, raw = Path(folder) / "fit.nc", Path(folder) / "data.npy"
        measure(
            f"{name} save",
            lambda: fit.save(path),
            "np.save of the data",
            lambda: np.save(raw, fit.table.values),
        )
        return measure(
            f"{name} load", lambda: pmg.load(path), "np.load of the data", lambda: np.load(raw)
        )


def density(name, make, Y, peer, plots):
    fit, gappy = measure(f"{name} fit", lambda: make(Y, **QUIET), *peer), hide(Y[:100], 0.2)
    measure(f"{name} pmg.sample", lambda: pmg.sample(model=fit.model, **QUIET))
    measure(f"{name} pm.sample", lambda: pm.sample(model=fit.model, **PYMC))
    floor = "centring and projecting", lambda: (Y - fit.basis.mean) @ fit.basis.axes
    measure(f"{name} logpdf", lambda: fit.logpdf(Y), *floor)
    measure(f"{name} transform", lambda: fit.transform(Y), *floor)
    measure(f"{name} impute 100 rows", lambda: fit.impute(gappy))
    normals = "as many normals", lambda: np.random.default_rng(0).standard_normal(gappy.shape)
    measure(f"{name} sample 100 rows", lambda: fit.sample(100), *normals)
    measure(f"{name} loo", fit.loo)
    for function in plots:
        plot(name, function, fit)
    loaded = storing(name, fit)
    measure(f"{name} logpdf, one row", lambda: loaded.logpdf(Y[:1]))
    measure(f"{name} impute, one row", lambda: loaded.impute(gappy[:1]))
    _, times, memory = with_memory(
        lambda: [timed(lambda: loaded.impute(gappy[:1]))[0] for _ in range(200)]
    )
    early, late = np.median(times[:50]), np.median(times[-50:])
    row(f"{name} last 50 of 200", "", late, round(memory), "the first 50", early, late / early)


def features(geode, mixture, gp):
    Y = factors(*geode)
    plots = pmg.plot_dimension, pmg.plot_embedding, pmg.plot_unusual_rows
    density(f"GEODE {geode}", pmg.fit_geode, Y, pca(Y), plots)
    Y = curved(*mixture)
    peer = "GaussianMixture(16)", lambda: GaussianMixture(16, random_state=0).fit(Y)
    density(f"mixture {mixture}", pmg.fit_multiscale, Y, peer, (pmg.plot_tree, pmg.plot_partitions))
    (x, Y), name = panel(*gp), f"GP {gp}"
    fit = measure(f"{name} fit", lambda: pmg.fit_gp(x, Y, **QUIET))
    measure(f"{name} predict", lambda: fit.predict(x[-1] + x[:24]))
    measure(f"{name} sample_latent", fit.sample_latent)
    measure(f"{name} loo", fit.loo)
    plot(name, pmg.plot_gp, fit)
    storing(name, fit)


def fit_beside_pca(name, Y, rank=20, complete=None):
    peer = pca(Y if complete is None else complete, rank)
    if complete is None:
        return measure(name, lambda: pmg.fit_geode(Y, rank, **QUIET), *peer)
    return measure(name, lambda: pmg.fit_geode(Y, rank, **QUIET).impute(), *peer)


def with_few_gaps(name, Y):
    """The paper's case: 25 rows miss 5 entries each."""
    seconds = best(lambda: pmg.fit_geode(Y, 20, **QUIET))
    Y[np.arange(25)[:, None], np.random.default_rng(0).integers(Y.shape[1], size=(25, 5))] = np.nan
    ours = best(lambda: pmg.fit_geode(Y, 20, **QUIET))
    row(f"{name}, 125 gaps", "", ours, "", "the complete fit", seconds, ours / seconds)


def headline():
    for width in (10_000, 100_000):
        Y = factors(500, width, 10)
        model = fit_beside_pca(f"GEODE 500 x {width:,}", Y).model
        with_few_gaps(f"GEODE 500 x {width:,}", Y)
    sweeps = best(lambda: pmg.sample(1, tune=100_000, chains=1, model=model, **QUIET))
    row("100,000 sweeps at 20 axes", "", sweeps)
    Y = factors(500, 10_000)
    fit_beside_pca("fit and impute 500 x 10,000, 20% gaps", hide(Y, 0.2), 10, Y)

    import arviz as az

    with pmg.fit_geode(Y, 10, **QUIET).model as shared:
        idle = pmg.GeodeGibbs()
        idle.blocks = []
        steps = {"our step": pmg.GeodeGibbs(), "a step that does nothing": idle}
        steps["NUTS and Metropolis"] = [
            pm.NUTS(shared.continuous_value_vars),
            pm.Metropolis([shared["intrinsic_dim"]]),
        ]
        for name, step in steps.items():
            pm.sample(5, tune=5, step=step, **PYMC)
            posterior = pm.sample(tune=500, step=step, **PYMC)["posterior"]
            ess = min(az.ess(posterior["sigma2"].values), az.ess(posterior["u"].values[..., 0]))
            row(
                f"pm.sample, {name}",
                "",
                posterior.sampling_time,
                "",
                "ESS per second",
                float(ess / posterior.sampling_time),
            )


def shapes():
    fit_beside_pca("tall 100,000 x 100", factors(100_000, 100))
    fit_beside_pca("square 2,000 x 2,000", factors(2000, 2000))
    fit_beside_pca("square 5,000 x 5,000", factors(5000, 5000))
    fit_beside_pca("float32 500 x 50,000", factors(500, 50_000, dtype="float32"))
    fit_beside_pca("Fortran order 500 x 50,000", np.asfortranarray(factors(500, 50_000)))
    for shape, share in (((500, 5000), 0.8), ((20, 200_000), 0.05)):
        Y = factors(*shape)
        fit_beside_pca(f"fit and impute {shape}, {share:.0%} gaps", hide(Y, share), 10, Y)
    for name, size in {
        "one output": (500, 1),
        "2,000 outputs": (60, 2000),
        "40 pieces": (800, 10, 40),
    }.items():
        measure(f"GP, {name}", lambda size=size: pmg.fit_gp(*panel(*size), **QUIET))


def million():
    Y = factors(500, 1_000_000, 10)
    measure(
        "GEODE 500 x 1,000,000", lambda: pmg.fit_geode(Y, 20, **QUIET), "Y @ Y.T", lambda: Y @ Y.T
    )
    with_few_gaps("GEODE 500 x 1,000,000", Y)


SUITES = {
    "headline": headline,
    "small": lambda: features((50, 1000), (200, 50), (40, 5)),
    "usual": lambda: features((500, 10_000), (2000, 50), (200, 30)),
    "large": lambda: features((500, 100_000), (20_000, 50), (2000, 30)),
    "shapes": shapes,
    "million": million,
}

if __name__ == "__main__":
    plt.switch_backend("Agg")
    row("case", "first (s)", "warm (s)", "peak (MB)", "beside", "its time (s)", "ratio")
    row("first fit in the process", timed(lambda: pmg.fit_geode(factors(50, 100), **QUIET))[0])
    for suite in sys.argv[1:] or SUITES:
        SUITES[suite]()

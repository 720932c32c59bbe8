import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.gradient import NullTypeGradError
from reference import evaluate, gp_covariance, kernel, normal_logpdf

import pymc_geode as pmg

N, D = 5, 3
X, Z, Y = np.arange(5.0), np.array([0, 0, 0, 1, 1]), np.random.default_rng(0).normal(size=(N, D))
KERNELS = pm.gp.cov.WhiteNoise(2.0), pm.gp.cov.Matern32(1, 2.0)
USUAL = {"z": Z, "sigma": 1.0, "mu": 0.0, "scale": 1.0, "amplitudes": 1.0, "observed": Y}


def dense_logp(z, sigma, mu, scale, amplitudes, observed):
    """Raises ValueError for shapes that mean nothing."""
    if np.shape(z) != (N,) or np.shape(observed) != (N, D) or np.shape(sigma) not in ((), (1,)):
        raise ValueError
    level = np.broadcast_to(amplitudes, (3, 1))[0, 0] ** 2 * 4 * np.eye(len(set(z)))
    local, units = (
        kernel("Matern32", 1, 2, X) + sigma**2 * np.eye(N),
        np.tile(np.broadcast_to(scale, D), N),
    )
    cov = gp_covariance(z, level, local, 0, np.ones((D, 1))) * np.outer(units, units)
    return normal_logpdf(observed.ravel(), np.broadcast_to(mu, (N, D)).ravel(), cov)


def model_logp(**given):
    with pm.Model() as model:
        options = USUAL | {
            name: value() if callable(value) else value for name, value in given.items()
        }
        pmg.MultiOutputGP("y", X, options.pop("z"), *KERNELS, **options)
    return model, pytensor.function(model.value_vars, model.logp(), mode="FAST_COMPILE")


@settings(max_examples=60)
@given(
    st.sampled_from(list(USUAL)), st.lists(st.sampled_from([1, 2, D, N, 40]), max_size=2),
    st.sampled_from(["constant", "data", "set_data"]), st.integers(0, 99),
)  # fmt: skip
def test_any_shape_gives_the_dense_density_or_is_refused(name, shape, way, seed):
    rng = np.random.default_rng(seed)
    value = (
        rng.integers(-(2**30), 2**30, 3)[rng.integers(3, size=shape)]
        if name == "z"
        else rng.uniform(0.5, 2, shape)
    )
    first = np.ones(np.shape(value), np.asarray(value).dtype)
    if way == "set_data":
        first = np.resize(
            first,
            {"z": (N,), "amplitudes": (3, 1), "sigma": (1, 1)}.get(name, (N, D))[-len(shape) :]
            if shape
            else (),
        )
    try:
        model, logp = model_logp(
            **{
                name: value
                if way == "constant"
                else lambda: pm.Data("v", first if way == "set_data" else value)
            }
        )
        if way == "set_data":
            model.set_data("v", value)
        found = logp()
    except (ValueError, TypeError):
        return
    if name == "observed" and np.shape(value) != (N, D):
        assert way != "set_data"  # The data sets the number of outputs.
    else:
        assert found == pytest.approx(dense_logp(**USUAL | {name: value}))


def test_known_misreadings():
    assert model_logp(z=lambda: pm.Data("z", Z - 1))[1]() == pytest.approx(dense_logp(**USUAL))
    for wrong in (
        {"sigma": np.ones(D)},
        {"amplitudes": np.ones(N)},
        {"scale": np.ones((N, D))},
        {"mu": np.nan},
    ):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            model_logp(**wrong)
    assert model_logp(sigma=-1.0)[1]() == -np.inf
    model, _ = model_logp(z=lambda: pm.Data("z", Z))
    model.set_data("z", np.zeros(600, int))
    with pytest.raises(ValueError, match="each of the 5 inputs"):
        pm.draw(model["y"], mode="FAST_COMPILE")
    with pytest.raises(ValueError, match="finite"):
        pmg.Partition.dist(X, np.inf)


def test_labels_line_up_the_arguments_and_pm_observe():
    frame, scale = pd.DataFrame(Y, list("vwxyz"), list("abc")), pd.Series([1.0, 2, 3], list("abc"))
    expected, shuffled = (
        dense_logp(**USUAL | {"scale": scale.values}),
        frame.iloc[[3, 1, 4, 0, 2], ::-1],
    )
    x, z = pd.Series(X, frame.index), pd.Series(Z, frame.index)
    with pm.Model() as model:
        pmg.MultiOutputGP("y", x, z, *KERNELS, 1.0, scale=scale, observed=shuffled)
    assert evaluate(model.logp()) == pytest.approx(expected)
    with pm.Model(coords={"t": frame.index, "shop": frame.columns}) as model:
        pmg.MultiOutputGP("y", x, z, *KERNELS, 1.0, scale=scale, dims=("t", "shop"))
    assert evaluate(pm.observe(model, {"y": shuffled}).logp()) == pytest.approx(expected)


def test_second_derivatives_raise():
    with pm.Model() as model:
        pmg.MultiOutputGP("y", X, Z, *KERNELS, pm.LogNormal("s"), observed=Y)
    with pytest.raises((NotImplementedError, NullTypeGradError), match="first derivatives"):
        model.d2logp()


def test_smc_integrates_sampled_gaps_and_refuses_a_partition():
    options = {"chains": 1, "cores": 1, "random_seed": 0, "progressbar": False}
    options |= {"compute_convergence_checks": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    gappy = np.where(np.arange(15).reshape(N, D) == 4, np.nan, Y)
    idata = pm.sample_smc(300, model=model_logp(observed=gappy, gaps="sample")[0], **options)
    evidence = np.ravel(idata["sample_stats"]["log_marginal_likelihood"].values.tolist())[-1]
    assert evidence == pytest.approx(dense_logp(**USUAL | {"observed": gappy}), abs=0.2)
    with pm.Model(), pytest.raises(NotImplementedError, match="cannot move a Partition"):
        pmg.MultiOutputGP("y", X, pmg.Partition("z", X), *KERNELS, 1.0, observed=Y)
        pm.sample_smc(50, **options)

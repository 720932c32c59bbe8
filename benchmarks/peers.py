"""Slow peers, on the protocols of the other scripts. Each needs only NumPy, psutil and itself.

python benchmarks/peers.py DATA_FOLDER ppca       # ppca-rs, under Python 3.10
python benchmarks/peers.py DATA_FOLDER vbpca      # vbpca-py
python benchmarks/peers.py DATA_FOLDER multitask  # GPyTorch
"""

import sys

import numpy as np
from common import SERIES, best, factors, hide, hide_runs, load, rmse, row, split_rows, timed

FOLDER = sys.argv[1]


def ppca():
    from ppca_rs import Dataset, PPCAMixTrainer, PPCATrainer

    def filled(trainer, train, gappy, **sizes):
        model = trainer(Dataset(train)).train(n_iters=20, quiet=True, **sizes)
        return model.extrapolate(Dataset(gappy)).numpy()

    truth = factors(500, 10_000)
    Y = hide(truth, 0.2)
    seconds, found = timed(lambda: filled(PPCATrainer, Y, Y, state_size=10))
    row("500 x 10,000, 20% gaps", seconds, "RMSE", rmse(found, truth, np.isnan(Y)))
    train, test, gappy = split_rows(load(FOLDER, "frey_faces", "X"), 1000)
    mean = train.mean(axis=0)  # The mixture fails on raw pixels.
    scaled = (train - mean) / 255, (gappy - mean) / 255
    seconds, found = timed(lambda: filled(PPCAMixTrainer, *scaled, n_models=8, state_size=20))
    errors = np.abs(mean + 255 * found - test)[np.isnan(gappy)]
    row("frey_faces", seconds, "error", float(errors.mean()))


def vbpca():
    from vbpca_py import VBPCA

    row("data, 20% hidden", "axes", "seconds", "RMSE")
    for name, axes in {"mice_protein": 40, "nci60": 10, "olivetti_faces": 40}.items():
        X = load(FOLDER, name, "X")
        Y, model = hide(X, 0.2), VBPCA(axes, maxiters=60, random_state=0)
        seconds, scores = timed(lambda Y=Y, model=model: model.fit_transform(Y))
        row(
            name, axes, seconds, rmse(model.inverse_transform(scores), X, np.isnan(Y) > np.isnan(X))
        )


def multitask():
    import gpytorch as gp
    import torch

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)

    class Model(gp.models.ExactGP):
        def __init__(self, Y):
            width = Y.shape[1]
            noise = gp.likelihoods.MultitaskGaussianLikelihood(width, has_task_noise=False)
            super().__init__(torch.linspace(0, 10, len(Y)), torch.tensor(Y), noise)
            self.kernel = gp.kernels.MultitaskKernel(gp.kernels.MaternKernel(1.5), width, rank=1)

        def forward(self, x):
            zeros = torch.zeros(len(x), self.train_targets.shape[1])
            return gp.distributions.MultitaskMultivariateNormal(zeros, self.kernel(x))

        def gradient(self):
            self.zero_grad()
            evidence = gp.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
            evidence(self(*self.train_inputs), self.train_targets).neg().backward()

    def standard(Y):
        return (Y - np.nanmean(Y, axis=0)) / np.nanstd(Y, axis=0)

    def filled(Y):
        """Fifty steps of Adam. Masking the gaps breaks the Kronecker form."""
        model = Model(standard(Y))
        optimiser = torch.optim.Adam(model.parameters(), lr=0.15)
        with gp.settings.observation_nan_policy("mask"):
            for _ in range(50):
                model.gradient()
                optimiser.step()
            with torch.no_grad(), gp.settings.skip_posterior_variances():
                mean = model.eval()(*model.train_inputs).mean.numpy()
        return np.nanmean(Y, axis=0) + np.nanstd(Y, axis=0) * mean

    model = Model(standard(load(FOLDER, SERIES[0], "Y")))
    row("crime, one gradient (ms)", 1e3 * best(model.gradient, 2))
    for name in SERIES:
        truth = load(FOLDER, name, "Y")
        Y = hide_runs(truth)
        seconds, found = timed(lambda Y=Y: filled(Y))
        row(name, seconds, "RMSE", rmse(found, truth, np.isnan(Y), truth.std(axis=0)))


if __name__ == "__main__":
    {"ppca": ppca, "vbpca": vbpca, "multitask": multitask}[sys.argv[2]]()

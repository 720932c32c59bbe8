"""The tree on a swiss roll and on a hemisphere."""

import numpy as np
from sklearn.datasets import make_swiss_roll

import pymc_geode as pmg

rng = np.random.default_rng(0)
sphere = rng.standard_normal((1500, 3))
sphere[:, 2] = np.abs(sphere[:, 2])
sphere = sphere / np.linalg.norm(sphere, axis=1, keepdims=True) + rng.normal(0, 0.01, sphere.shape)
roll = make_swiss_roll(1500, noise=0.1, random_state=0)[0][:, [0, 2, 1]]

for name, points in {"swiss_roll": roll, "hemisphere": sphere}.items():
    fit = pmg.fit_multiscale(points, draws=300, random_seed=0)
    print(fit)
    pmg.plot_partitions(fit, points=points[:, :2]).savefig(f"{name}_partitions.png")
    pmg.plot_tree(fit).savefig(f"{name}_tree.png")

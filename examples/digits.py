"""Inpaint handwritten digits, and classify them by one density per class."""

import warnings

import numpy as np
from sklearn.datasets import load_digits

import pymc_geode as pmg

images, digit = load_digits(return_X_y=True)
train = np.arange(len(images)) % 3 > 0

fit = pmg.fit_multiscale(images[train], draws=500, random_seed=0)
damaged = np.where(np.random.default_rng(0).random((8, 64)) < 0.4, np.nan, images[~train][:8])
pmg.plot_imputation(fit, damaged, image_shape=(8, 8)).savefig("digits.png")

# The same few axes and one noise level keep rarely inked pixels from deciding between classes.
warnings.filterwarnings("ignore", "Most nodes use all")
options = {"max_dim": 20, "noise": "isotropic", "draws": 100, "chains": 1, "random_seed": 0}
classes = [pmg.fit_multiscale(images[train & (digit == k)], **options) for k in range(10)]
guess = np.argmax([density.logpdf(images[~train]) for density in classes], axis=0)
print(f"{np.mean(guess == digit[~train]):.1%} of new digits classified correctly. Saved digits.png")

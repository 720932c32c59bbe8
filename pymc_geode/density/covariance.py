"""The covariance of some columns, from that of their latent values."""

import numpy as np
from scipy.special import ndtri

from pymc_geode.columns.maps import Maps
from pymc_geode.tables.blocks import spans

QUANTILES = 1000  # Equally likely latent values, which stand for a normal distribution.
TERMS = 12


def mapped_covariance(
    maps: Maps, columns: np.ndarray, mean: np.ndarray, latent: np.ndarray
) -> np.ndarray:
    """Of the values that a normal with this mean and covariance stands for.

    By Mehler's formula it is the sum over m of a_im a_jm rho_ij^m, where rho is the latent
    correlation and a_im the coefficient of the m-th Hermite polynomial in column i's map.
    """
    points, sd = ndtri((np.arange(QUANTILES) + 0.5) / QUANTILES), np.sqrt(latent.diagonal())
    powers, triangle = np.linalg.qr(np.polynomial.hermite_e.hermevander(points, TERMS))
    polynomials = (powers * np.sign(triangle.diagonal()))[:, 1:] / np.sqrt(QUANTILES)
    coefficients, variance = np.empty((TERMS, len(mean))), np.empty(len(mean))
    for span in spans(len(mean), 500):
        values = maps.from_latent(mean[span] + points[:, None] * sd[span], columns[span])
        values -= values.mean(axis=0)
        coefficients[:, span], variance[span] = polynomials.T @ values, values.var(axis=0)
    correlation, found = latent / np.maximum(np.outer(sd, sd), 1e-300), np.zeros(latent.shape)
    for term in coefficients[::-1]:
        found += np.outer(term, term)
        found *= correlation
    np.fill_diagonal(found, variance)
    return found

"""The piecewise multi-output GP: inputs, covariance, distributions, steps, fit."""

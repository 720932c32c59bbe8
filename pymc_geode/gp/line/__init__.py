"""The default GP on one input dimension: prior, design, chain, distributions, step, fit."""

"""GEODE: prior, distribution, step, fit."""

"""GEODE: basis, statistics, distributions, step, fit."""

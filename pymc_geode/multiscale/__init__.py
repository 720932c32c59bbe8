"""Multiscale GEODE: tree, distributions, step, fit."""

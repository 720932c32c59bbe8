"""Columns that are not Gaussian: a layer between the caller's table and the models' latent one."""

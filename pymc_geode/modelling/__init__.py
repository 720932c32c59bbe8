"""Working with PyMC: graphs, step methods and whole chains."""

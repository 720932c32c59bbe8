"""The C inner loops, by library. Each is compiled by PyTensor on first use."""

from pymc_geode.kernels.bridge import KernelOp, Library

density = Library("tables.c", "rows.c", "geode.c", "multiscale.c")
gp = Library("gp.c", "partition.c", "moves.c")

__all__ = ["KernelOp", "density", "gp"]

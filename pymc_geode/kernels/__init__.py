"""The C inner loops, by library. Each is compiled by PyTensor on first use."""

from pymc_geode.kernels.bridge import library_of
from pymc_geode.kernels.ops import KernelOp

columns = library_of("intervals.c")
density = library_of("tables.c", "rows.c", "geode.c")
mixture = library_of("mixture.c", "multiscale.c")
gp = library_of("gp.c", "partition.c", "moves.c")
line = library_of("line.c")
space = library_of("space.c")

__all__ = ["KernelOp", "columns", "density", "gp", "line", "mixture"]

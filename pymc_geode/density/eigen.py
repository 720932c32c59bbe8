"""Leading eigenvectors of symmetric positive semi-definite matrices, stored or not."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg

KRYLOV_BLOCKS = 5
OVERSAMPLING = 10
NEGLIGIBLE = 1e-13

# Eigenvalues (k,) from the greatest down, and their vectors (n, k). Past the rank both are zero.
type Eigen = tuple[np.ndarray, np.ndarray]


def _tidy(values: np.ndarray, vectors: np.ndarray, k: int) -> Eigen:
    rank = min(k, int((values > NEGLIGIBLE * values[-1]).sum()) if values[-1] > 0 else 0)
    padded_values, padded = np.zeros(k), np.zeros((len(vectors), k))
    padded_values[:rank], padded[:, :rank] = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    return padded_values, padded


def krylov_eigen(
    products: Callable[[list[np.ndarray]], Sequence[np.ndarray]], size: int, count: int, k: int
) -> list[Eigen]:
    """Randomized block Krylov iteration on ``count`` matrices at once.

    ``products`` multiplies each matrix by its own block, so one pass over the data serves all.
    The start is random and never another matrix's answer, which would leak across folds.
    """
    width = min(k + OVERSAMPLING, size)
    start = np.linalg.qr(np.random.default_rng(0).standard_normal((size, width)))[0]
    bases, blocks = [start] * count, [start] * count
    # Each matrix within its basis. It is symmetric, so one triangle is enough.
    within = np.zeros((count, *[width * min(KRYLOV_BLOCKS, size // width)] * 2))
    for step in range(steps := min(KRYLOV_BLOCKS, size // width)):
        blocks = list(products(blocks))
        for i, block in enumerate(blocks):
            end = (step + 1) * width
            within[i, end - width : end, :end] = block.T @ bases[i]
            if step < steps - 1:
                for _ in range(2):  # Once is not enough when the block is nearly in the span.
                    block = np.linalg.qr(block - bases[i] @ (bases[i].T @ block))[0]
                blocks[i], bases[i] = block, np.hstack([bases[i], block])
    small = map(np.linalg.eigh, within)
    return [_tidy(s[0][-width:], b @ s[1][:, -width:], k) for b, s in zip(bases, small)]


def leading_eigen(matrix: np.ndarray, k: int) -> Eigen:
    """The k leading eigenpairs: exact, unless the matrix is large and k is small beside it."""
    size = len(matrix)
    if size > 400 and 2.5 * KRYLOV_BLOCKS * (k + OVERSAMPLING) < size:
        return krylov_eigen(lambda blocks: [matrix @ blocks[0]], size, 1, k)[0]
    if 6 * k < size:
        subset = [size - k, size - 1]
        values, vectors = linalg.eigh(matrix, subset_by_index=subset, check_finite=False)
    else:
        values, vectors = np.linalg.eigh(matrix)
    return _tidy(values, vectors, k)


def leading_singular(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The k leading left vectors, squared singular values and right vectors. Past the rank, zeros."""
    short = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    if len(short) > 8 * KRYLOV_BLOCKS * (k + OVERSAMPLING):
        [(squares, vectors)] = krylov_eigen(lambda b: [short @ (short.T @ b[0])], len(short), 1, k)
    else:
        squares, vectors = leading_eigen(short @ short.T, k)
    other = short.T @ (vectors / np.sqrt(np.where(squares > 0, squares, np.inf)))
    return (vectors, squares, other) if short is matrix else (other, squares, vectors)

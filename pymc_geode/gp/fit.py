"""``fit_gp``: reads the data, chooses the model, and samples it."""

from pymc.util import RandomGenerator, get_random_generator

from pymc_geode.columns.kinds import Kinds
from pymc_geode.gp.answers import GPFit
from pymc_geode.gp.inputs import read_panel
from pymc_geode.gp.line.design import has_intervals
from pymc_geode.gp.line.fit import fit_line
from pymc_geode.gp.long import Given
from pymc_geode.gp.model import kernel_name
from pymc_geode.gp.piecewise import fit_piecewise
from pymc_geode.gp.space.fit import MAX_PIECES, fit_space
from pymc_geode.modelling.sampling import check_sampling
from pymc_geode.runtime import progress_bars, require_memory
from pymc_geode.tables.inputs import whole_number


def _check_loadings(loadings: int | str | None, n: int, width: int) -> None:
    if isinstance(loadings, str):
        if loadings != "equal":
            raise ValueError(f"loadings must be None, 'equal' or a number, got {loadings!r}.")
    elif loadings is not None and whole_number(loadings, "loadings") > max(1, min(n - 1, width)):
        raise ValueError(f"{n} inputs by {width} outputs cannot hold {loadings} loadings.")


def fit_gp(
    x: object,
    Y: object = None,
    partition: object = None,
    *,
    series: object = None,
    data: object = None,
    loadings: int | str | None = None,
    regimes: int | None = None,
    period: object = None,
    regressors: object = None,
    kinds: Kinds = None,
    local_kernel: str | type | None = None,
    shared_kernel: str | type | None = None,
    level_kernel: str | type | None = None,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: RandomGenerator = None,
    progressbar: bool = True,
) -> GPFit:
    """Fit many series over time, or many fields over space, that share changes and structure.

    Parameters
    ----------
    x : array of shape (N,) or (N, P)
        Numbers or dates, in any order, repeats allowed. Dates may be text, such as "2024-01".
    Y : array, DataFrame or DataArray of shape (N, D) or (N,)
        Inputs by outputs, with NaN for gaps. Each output may have its own offset and units.
    partition : array of shape (N,), optional
        A label for each input's piece. By default the partition is learned.
    series : array of shape (N,), optional
        For long data: the series that each value of ``Y`` belongs to. Their inputs may differ.
    data : DataFrame, optional
        Lets ``x``, ``Y``, ``partition``, ``series`` and ``regressors`` be names of its columns.
    loadings : int or "equal", optional
        How many processes the outputs share. By default the data decides; ``"equal"`` is one that
        all follow alike.
    regimes : int, optional
        How many kinds of piece there are, each with its own variances. By default the data decides.
    period : number, Timedelta or a list of them, optional
        Of a season, in the units of ``x``. With dates, a number counts steps between inputs.
    regressors : array or DataFrame of shape (N, Q), optional
        Covariates, with coefficients for each output.
    kinds : str or dict, optional
        As for :func:`fit_basis`. By default, counts and positive outputs are known by their values,
        and their predictions are kept in range. ``"real"`` turns that off.
    local_kernel, shared_kernel, level_kernel : str or pm.gp.cov class, optional
        Matern12, Matern32, Matern52, Exponential or ExpQuad. Any of these, or ``loadings="equal"``,
        selects the model of :class:`MultiOutputGP`, in which all outputs have the same kernels:
        Matern32 and independent levels, unless named here.
    draws, tune, chains, cores, random_seed, progressbar
        As for ``pm.sample``.

    Returns
    -------
    GPFit

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> years = np.arange(1980, 2020)
    >>> Y = 4.0 * (years >= 2005)[:, None] + rng.normal(size=(40, 3))
    >>> fit = pmg.fit_gp(years, Y, draws=100, chains=2, random_seed=0, progressbar=False)
    >>> int(fit.change_probability().idxmax())
    2005
    """
    check_sampling(draws, tune, chains, cores)
    whole_number(1 if regimes is None else regimes, "regimes")
    kernels = (
        kernel_name(local_kernel or "matern32", "local_kernel"),
        kernel_name(shared_kernel or "matern32", "shared_kernel"),
        None if level_kernel is None else kernel_name(level_kernel, "level_kernel"),
    )
    if partition is not None and regimes not in (None, 1):
        raise ValueError(
            "Regimes are learned with the partition. For fixed ones, use pmg.MultiOutputGP."
        )
    with progress_bars(progressbar):
        panel = read_panel(
            Given(x, Y, partition, regressors, series).looked_up(data), period, kinds
        )
        (n, width), rng = panel.table.shape, get_random_generator(random_seed)
        require_memory(
            400.0 * n * width, f"A GP over {n:,} inputs by {width:,} outputs", "Thin them."
        )
        _check_loadings(loadings, n, width)
        named = (local_kernel, shared_kernel, level_kernel) != (None, None, None)
        if not (named or isinstance(loadings, str)):
            pieces = 0 if panel.partition is None else panel.partition.max() + 1
            if panel.sites.on_a_line and has_intervals(panel):
                return fit_line(panel, loadings, regimes, draws, tune, chains, cores, rng)
            if not panel.sites.on_a_line and regimes in (None, 1) and pieces <= MAX_PIECES:
                return fit_space(panel, loadings, draws, tune, chains, cores, rng)
        return fit_piecewise(
            panel, kernels, loadings, regimes, draws, tune, chains, rng, progressbar
        )

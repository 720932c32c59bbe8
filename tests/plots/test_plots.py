import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from reference import curve, hide

import pymc_geode as pmg

LABELS = [rf"$\bad{i}$ <b>" for i in range(80)]
FRAME = pd.DataFrame(hide(curve(80, 6), 0.05), LABELS, LABELS[:6])
QUICK = {"draws": 40, "tune": 40, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}


def drawn(collection):
    """The axes, and the figure as SVG with its text kept as text."""
    figure, buffer = collection.viz["figure"].item(), io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg")
    plt.close(figure)
    return figure.axes, buffer.getvalue()


@pytest.mark.parametrize("make", [pmg.fit_geode, pmg.fit_multiscale])
def test_density_plots_show_the_fit_and_labels_as_typed(make):
    fit = make(FRAME, **QUICK)
    assert sum(
        bar.get_height() for bar in drawn(pmg.plot_dimension(fit))[0][0].patches
    ) == pytest.approx(1)
    axes, svg = drawn(pmg.plot_embedding(fit, color=[LABELS[0], "_b"] * 40))
    assert len(axes[0].collections[0].get_offsets()) == 80
    assert r"$\bad0$ &lt;b&gt;" in svg
    worst = int(np.argmin(fit.logpdf().values / FRAME.notna().sum(axis=1)))
    assert rf"$\bad{worst}$" in drawn(pmg.plot_unusual_rows(fit, n=1))[1]
    assert r"$\bad7$" in drawn(pmg.plot_imputation(fit, labels=[LABELS[7]]))[1]
    axes, _ = drawn(pmg.plot_imputation(fit, FRAME[:30], labels=LABELS[7], image_shape=(2, 3)))
    np.testing.assert_allclose(
        axes[1].images[0].get_array().ravel(), fit.impute(FRAME[7:8])["mean"][0]
    )
    if make is pmg.fit_multiscale:
        assert len(drawn(pmg.plot_tree(fit))[0][0].collections[0].get_offsets()) == fit.tree.n_nodes
        assert "scale 1" in drawn(pmg.plot_partitions(fit))[1]
    with pytest.raises(TypeError, match="fit_gp"):
        pmg.plot_gp(fit)

"""What a GEODE fit saves."""

from pymc_geode.geode.fit import GeodeFit
from pymc_geode.storage.layout import Groups, Layout, Plain
from pymc_geode.storage.layouts.basis import BASIS, basis_from_format_1


def _from_format_1(basis: Plain, groups: Groups) -> Plain:
    return basis_from_format_1(basis)


LAYOUT = Layout(
    GeodeFit,
    BASIS,
    posterior={"alpha2": ["axis"], "sigma2": [], "intrinsic_dim": []},
    from_format_1=_from_format_1,
)

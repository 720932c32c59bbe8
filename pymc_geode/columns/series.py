"""Maps for a panel's series, which keep predictions of counts and positive series in range."""

from pymc_geode.columns.kinds import Kind, Kinds, declare, declared_kinds, read_table
from pymc_geode.columns.maps import Maps
from pymc_geode.tables.inputs import Table


def series_maps(table: Table, kinds: Kinds = None) -> Maps:
    """Read the kinds of series (N, D). Every value stands for itself."""
    support = read_table(table)
    for at, declared in declared_kinds(table, kinds):
        declare(support, table, at, declared)
    return Maps(support)


def still_true(maps: Maps, table: Table) -> Maps:
    """The same maps for a longer table, with any series that has left its range read anew."""
    old, new, scan = maps.support, read_table(table), table.scan
    kept = (old.floor <= scan.least) & (scan.greatest <= old.ceiling) & (new.whole >= old.whole)
    for kind in Kind:
        at = (kept & (old.kind == kind)).nonzero()[0]
        new.put(at, kind, old.floor[at], old.ceiling[at], old.knee[at].clip(max=new.knee[at]))
    new.whole[kept] = old.whole[kept]
    return Maps(new)

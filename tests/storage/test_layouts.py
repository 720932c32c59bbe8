import dataclasses
import re
from pathlib import Path

from pymc_geode.storage.layout import Many, Maybe, Record
from pymc_geode.storage.loading import LAYOUTS


def records(item):
    if isinstance(item, Many | Maybe):
        yield from records(item.item)
    elif isinstance(item, Record):
        yield item
        for inner in item.items.values():
            yield from records(inner)


def test_every_field_of_a_saved_class_is_in_its_layout():
    """A field with a default would otherwise be lost without a word."""
    found = [record for layout in LAYOUTS.values() for record in records(layout.state)]
    assert len(found) > 20
    for record in found:
        if dataclasses.is_dataclass(record.make):
            fields = {field.name for field in dataclasses.fields(record.make) if field.init}
        else:
            fields = set(record.make._fields)
        assert fields == set(record.attributes.values()), record.make


def test_the_manual_lists_every_item():
    manual = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    for kind, layout in LAYOUTS.items():
        assert f"`{kind}`" in manual
        for path, text in layout.state.describe(""):
            name, shape = path.rpartition(".")[2], text.replace(", optional", "")
            assert re.search(rf"`{re.escape(name)}`(, `\S+`)* {re.escape(shape)}", manual), path

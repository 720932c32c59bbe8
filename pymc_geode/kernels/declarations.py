"""Reads the ``KERNEL`` and ``RECORD`` declarations that ``common.h`` describes.

A kernel's parameters are flattened into *slots*, one for each array, number or generator.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

ARRAYS = {"Reals": "f", "Ints": "i", "RealsOut": "F", "IntsOut": "I"}
# The letters are those of python.h.
KINDS = ARRAYS | {"double": "f", "Index": "i", "Random": "g"}
NAME = re.compile(r"\b[A-Za-z_]\w*")


@dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel, or one field of a record."""

    path: str  # Such as "rows.scores".
    type: str
    shape: tuple[str, ...] | None = None  # A formula in the sizes for each axis.
    rule: str = ""  # On its contents: BELOW, WITHIN or SPLITS.
    bounds: tuple[str, ...] = ()  # The rule's arguments.
    size: str = ""  # The size that a Size receives, or that an Index can set.
    fields: tuple["Parameter", ...] = ()

    @property
    def name(self) -> str:
        """Without the records that hold it."""
        return self.path.rpartition(".")[2]

    @property
    def is_output(self) -> bool:
        """Whether the kernel writes to all of it."""
        return all(slot.type.endswith("Out") for slot in self.slots())

    def slots(self) -> Iterator["Parameter"]:
        """What Python passes for it."""
        if self.type in KINDS:
            yield self
        for field in self.fields:
            yield from field.slots()


def _split(text: str) -> list[str]:
    """At the commas outside parentheses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [" ".join(part.split()) for part in parts if part.strip()]


def _parameters(
    declaration: str, records: dict[str, str], prefix: str, renamed: dict[str, str]
) -> Iterator[Parameter]:
    """From text such as ``Ints(n) first, second BELOW(k)``."""

    def formulas(text: str) -> tuple[str, ...]:
        return tuple(NAME.sub(lambda m: renamed.get(m[0], m[0]), part) for part in _split(text))

    head = re.fullmatch(r"(\w+) ?(?:\(((?:[^()]|\([^()]*\))*)\))? ?(.+)", declaration)
    if not head or head[1] not in {*KINDS, *records, "Size"}:
        raise SyntaxError(f"A kernel cannot take `{declaration}`.")
    kind, axes, names = head.groups()
    for declarator in _split(names):
        found = re.fullmatch(r"(\w+)(?: (BELOW|WITHIN|SPLITS|SIZES) ?\((.*)\))?", declarator)
        if not found:
            raise SyntaxError(f"A kernel cannot take `{declaration}`.")
        name, rule, arguments = found.groups("")
        if kind in records:
            pairs = (part.split("=") for part in _split(arguments))
            inner = renamed | {old.strip(): formulas(new)[0] for old, new in pairs}
            fields = tuple(
                field
                for line in filter(str.strip, records[kind].split(";"))
                for field in _parameters(" ".join(line.split()), records, f"{prefix}{name}.", inner)
            )
            yield Parameter(prefix + name, kind, fields=fields)
        else:
            shape = () if kind not in ARRAYS else None if axes is None else formulas(axes)
            size = renamed.get(name, name) if kind in ("Size", "Index") else ""
            yield Parameter(prefix + name, kind, shape, rule, formulas(arguments), size)


@dataclass(frozen=True)
class Declaration:
    """A kernel's name and parameters, and the sizes that follow from its arguments."""

    name: str
    parameters: tuple[Parameter, ...]

    @cached_property
    def slots(self) -> list[Parameter]:
        """In order."""
        return [slot for parameter in self.parameters for slot in parameter.slots()]

    @cached_property
    def passed(self) -> list[Parameter]:
        """The parameters that Python passes."""
        return [parameter for parameter in self.parameters if parameter.type != "Size"]

    @cached_property
    def origins(self) -> dict[str, tuple[int, int | None, int]]:
        """Each size's source: a slot, its axis (None for its value), and a number to subtract."""
        found: dict[str, tuple[int, int | None, int]] = {}
        for i, slot in enumerate(self.slots):
            if slot.size:
                found.setdefault(slot.size, (i, None, 0))
        for i, slot in sorted(enumerate(self.slots), key=lambda pair: pair[1].is_output):
            for axis, formula in enumerate(slot.shape or ()):
                if plain := re.fullmatch(r"([A-Za-z_]\w*)(?: ?([+-] ?\d+))?", formula):
                    found.setdefault(plain[1], (i, axis, int((plain[2] or "0").replace(" ", ""))))
        return found

    def spell(self, formula: str, length: str, value: str) -> str:
        """A formula as code, given templates for a slot's length on an axis and for its value."""

        def size(name: re.Match[str]) -> str:
            if name[0] not in self.origins:
                raise SyntaxError(f"No argument of {self.name} gives the size `{name[0]}`.")
            slot, axis, extra = self.origins[name[0]]
            source = (value if axis is None else length).format(slot=slot, axis=axis)
            return f"({source} - {extra})" if extra else source

        return NAME.sub(size, formula)

    def sources(self, slot: Parameter) -> dict[str, Parameter]:
        """The slot that gives each size in a slot's shape."""
        sizes = NAME.findall(" ".join(slot.shape or ()))
        return {size: self.slots[self.origins[size][0]] for size in sizes}

    def can_allocate(self, parameter: Parameter) -> bool:
        """Whether a parameter is an output whose shapes follow from the inputs."""
        return parameter.is_output and all(
            slot.shape is not None and not any(s.is_output for s in self.sources(slot).values())
            for slot in parameter.slots()
        )

    def explain(self, slot: Parameter) -> str:
        """What a slot's shape must be, for error messages."""
        others = {size: s.path for size, s in self.sources(slot).items() if s is not slot}
        origins = "".join(f", with {size} from `{path}`" for size, path in others.items())
        return f"({', '.join(slot.shape or ())}){origins}"

    def _in_c(self, formula: str) -> str:
        return self.spell(formula, "slots[{slot}].shape[{axis}]", "*(Index *)slots[{slot}].at")

    def _argument(self, parameter: Parameter) -> str:
        if parameter.type == "Size":
            return self._in_c(parameter.size)
        if parameter.fields:
            return f"({parameter.type}){{{', '.join(map(self._argument, parameter.fields))}}}"
        return f"as_{parameter.type}(slots + {self.slots.index(parameter)})"

    def _checks(self) -> Iterator[str]:
        """Numbers of axes, then lengths, then contents: each makes the next safe to read."""
        declared = [(i, slot) for i, slot in enumerate(self.slots) if slot.shape is not None]
        for i, slot in declared:
            shape = slot.shape or ()
            yield f'has_axes(slots + {i}, "{slot.path}", {len(shape)}, "({", ".join(shape)})")'
        for i, slot in declared:
            for axis, formula in enumerate(slot.shape or ()):
                arguments = f'{axis}, {self._in_c(formula)}, "{self.explain(slot)}"'
                yield f'has_length(slots + {i}, "{slot.path}", {arguments})'
        for size, (i, along, extra) in self.origins.items():
            if along is not None and extra > 0:
                yield f'not_empty({self._in_c(size)}, "{self.slots[i].path}")'
        for i, slot in declared:
            if slot.rule and KINDS[slot.type] not in "iI":
                raise SyntaxError(f"{slot.rule} is for integers, not `{slot.path}`.")
            bounds = ", ".join(["0"] * (slot.rule == "BELOW") + list(map(self._in_c, slot.bounds)))
            if slot.rule:
                check = "splits" if slot.rule == "SPLITS" else "lies_within"
                yield f'{check}(slots + {i}, "{slot.path}", {bounds})'

    def entry(self) -> str:
        """The C that checks the slots and calls the kernel. Every backend enters through it."""
        name, kinds = self.name, "".join(KINDS[slot.type] for slot in self.slots)
        return (
            f'static_assert({len(kinds)} <= MAX_SLOTS, "{name} takes too many arrays");\n'
            f"static int {name}_run(const Slot *slots) {{\n"
            f"    if (!({' && '.join(self._checks()) or 1})) return REFUSED;\n"
            f"    return {name}({', '.join(map(self._argument, self.parameters))});\n}}\n"
            f'static Entry {name}_entry = {{{name}_run, "{kinds}", '
            f'{{"{name}", (PyCFunction)(void *)call_entry, METH_FASTCALL, NULL}}}};\n'
        )


def read_declarations(source: str) -> dict[str, Declaration]:
    """Every kernel in some C."""
    source = re.sub(r"/\*.*?\*/", "", source, flags=re.DOTALL)
    records = {
        name: body for body, name in re.findall(r"\nRECORD\s*\{(.*?)\}\s*(\w+);", source, re.DOTALL)
    }
    return {
        name: Declaration(
            name, tuple(p for part in _split(listed) for p in _parameters(part, records, "", {}))
        )
        for name, listed in re.findall(r"\nKERNEL (\w+)\(([^{]*)\)\s*\{", source)
    }

"""The reference lists every public name, and the docstrings name every parameter and field."""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest

PUBLIC_MODULES = ["", ".audit", ".published", ".published.compare", ".published.experiments"]
PUBLIC_MODULES += [".tables.files"]
LISTED = [
    name
    for page in sorted(Path(__file__).parent.parent.glob("docs/reference/*.md"))
    for name in re.findall(
        r"^\.\. auto\w+:: ([\w.]+)", page.read_text(encoding="utf-8"), re.MULTILINE
    )
]
# Only `connect` and `serve` make these, so the arguments that build them are not public.
ONLY_RETURNED = {"RemoteServer", "Running"}


def _unnamed(names, docstring):
    """A name counts if it heads an entry, as under `Args:`, or stands in backticks."""
    entries = re.findall(r"^ +([\w*, ]+):(?:\s|$)", docstring, re.MULTILINE)
    named = re.findall(r"\w+", " ".join(entries + re.findall(r"`([^`]+)`", docstring)))
    return [name for name in names if name not in (*named, "self", "cls") and name[0] != "_"]


def _fields(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if cls.__name__ in ONLY_RETURNED:
        return []
    return getattr(cls, "_fields", None) or list(inspect.signature(cls.__init__).parameters)


def _own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith(("splinterjax", __name__))]


def gaps(value, name):
    """What the docstrings of a function, or of a class and its members, leave out."""
    docstring = inspect.getdoc(value) or ""
    # Python makes up a docstring from the fields of a dataclass or a named tuple.
    if not docstring or docstring.startswith(f"{name}("):
        return [f"{name} has no docstring"]
    if not inspect.isclass(value):
        parameters = inspect.signature(value).parameters if callable(value) else ()
        return [f"{name}({each})" for each in _unnamed(parameters, docstring)]

    classes = _own_classes(value)
    fields = [each for each in _fields(value) if each not in ("args", "kwargs")]
    described = "\n".join(inspect.getdoc(base) or "" for base in classes)
    found = [f"{name}.{each}" for each in _unnamed(fields, described)]
    for member in sorted({each for base in classes for each in vars(base) if each[0] != "_"}):
        attribute = getattr(value, member)
        if inspect.isroutine(attribute) or isinstance(
            attribute, property | functools.cached_property
        ):
            found += [] if member in fields else gaps(attribute, f"{name}.{member}")
    return found


@pytest.mark.parametrize("name", LISTED)
def test_the_docstrings_name_every_parameter_and_field(name):
    assert gaps(pkgutil.resolve_name(name), name.rpartition(".")[2]) == []


def test_a_parameter_or_field_that_no_docstring_names_is_caught():
    class Fit(typing.NamedTuple):
        """The mean of some rows, found in steps.

        Attributes:
            mean: Their mean.
        """

        mean: float
        steps: int

        def shifted(self, by, times):
            """Move it `by` this much, a few times."""

        def bare(self): ...

    assert gaps(Fit, "Fit") == ["Fit.steps", "Fit.bare has no docstring", "Fit.shifted(times)"]


@pytest.mark.parametrize("module", [f"splinterjax{suffix}" for suffix in PUBLIC_MODULES])
def test_the_reference_lists_every_public_name(module):
    names = [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    names = [name for name in names if callable(pkgutil.resolve_name(name))]
    assert [name for name in names if name not in LISTED] == []


def test_the_reference_lists_the_class_of_every_result():
    """Messages are left out, since a caller only passes them on."""
    values = [inspect.unwrap(pkgutil.resolve_name(name)) for name in LISTED]
    listed = {value.__name__ for value in values}
    results = [value.__annotations__["return"] for value in values if inspect.isfunction(value)]
    # A result's class is given as text where importing it would need an extra.
    names = {result for result in results if isinstance(result, str) and result.isidentifier()}
    names |= {each.__name__ for each in results if inspect.isclass(each) and _own_classes(each)}
    assert names - listed <= {"Message"}

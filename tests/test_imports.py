"""Imports point one way between the packages, and form no cycle between the files."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "splinterjax"
# Each may import only from itself and from those before it.
LAYERS = ["core", "kernels", "keys", "stats", "decoys", "tables", "schemes", "servers", "storage"]
LAYERS += ["tasks", "published", "audit", "published.experiments", "service", "api", "__init__"]
LAYERS += ["cli", "__main__"]
# These load a public package or a command by its name, when it is first wanted.
MAY_COMPUTE_NAMES = {"splinterjax", "splinterjax.cli.app"}
COMPUTED = "a computed name"


def read_sources(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_text(encoding="utf-8")
        for file in folder.rglob("*.py")
    }


def _module(path):
    return f"splinterjax/{path}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _layer(module):
    name = module.removeprefix("splinterjax").lstrip(".") or "__init__"
    return max((each for each in LAYERS if f"{name}.".startswith(f"{each}.")), key=len, default="")


def _last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _imports(node, package, runs=True):
    """Each dotted name that is imported below `node`, and whether that import ever runs."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, runs) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{source}.{alias.name}", runs) for alias in node.names)
    elif isinstance(node, ast.Call) and _last_name(node.func) in ("import_module", "__import__"):
        literal = node.args and isinstance(node.args[0], ast.Constant) and node.args[0].value
        yield importlib.util.resolve_name(literal, package) if literal else COMPUTED, runs
    is_for_types = isinstance(node, ast.If) and _last_name(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        yield from _imports(child, package, runs and not (is_for_types and child in node.body))


def _prefixes(name):
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def faults(sources):
    """Each import that points the wrong way, and one cycle if there is any.

    An import under TYPE_CHECKING never runs, so it closes no cycle. It must still respect the
    layers, since it makes one package depend on another's types.
    """
    needs = {_module(path): set() for path in sources}
    found = [f"{module} is in no layer" for module in needs if not _layer(module)]
    for path, source in sources.items():
        module = _module(path)
        package = module if path.endswith("__init__.py") else module.rpartition(".")[0]
        for name, runs in _imports(ast.parse(source), package):
            if name == COMPUTED and module not in MAY_COMPUTE_NAMES:
                found.append(f"{module} imports {COMPUTED}")
            if not (loaded := [each for each in _prefixes(name) if each in needs]):
                continue
            *parents, target = loaded
            layers = _layer(module), _layer(target)
            if all(layers) and LAYERS.index(layers[0]) < LAYERS.index(layers[1]):
                found.append(f"{module} imports {target}, from a later layer")
            if runs:
                # Python first runs each package around the target that it has not yet entered.
                needs[module] |= {target, *set(parents) - set(_prefixes(module))}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        found.append(f"a cycle: {' imports '.join(reversed(error.args[1]))}")
    return found


def test_imports_point_one_way_and_form_no_cycle():
    assert faults(read_sources(PACKAGE)) == []


SOUND = {
    "__init__.py": "import importlib\napi = importlib.import_module('splinterjax.api')",
    "api.py": "from splinterjax.storage import save",
    "storage.py": "from splinterjax.stats.fit import fit",
    "core/__init__.py": "",
    "core/checks.py": "import numpy",
    "stats/__init__.py": "",
    "stats/fit.py": "from splinterjax.stats import mixture",
    "stats/mixture.py": "from splinterjax.core.checks import require",
    "stats/em/__init__.py": "from splinterjax.stats.fit import fit",
    "stats/em/seeding.py": "",
}


@pytest.mark.parametrize(
    "planted",
    [
        "import splinterjax.stats.fit",
        "import splinterjax.stats.fit as fit",
        "from splinterjax.stats.fit import fit",
        "from splinterjax.stats.fit import *",
        "from splinterjax.stats import fit",
        "from . import fit",
        "from .fit import fit",
        "from ..stats import fit",
        "from splinterjax.stats.em import seeding",
        "def later():\n    from splinterjax.stats import fit",
        "try:\n    import numpy\nexcept ImportError:\n    from . import fit",
        "if TYPE_CHECKING:\n    pass\nelse:\n    from . import fit",
        "if not TYPE_CHECKING:\n    from . import fit",
        "importlib.import_module('splinterjax.stats.fit')",
        "import_module('.fit', __package__)",
        "__import__('splinterjax.stats.fit')",
    ],
)
def test_a_planted_cycle_is_caught(planted):
    (fault,) = faults(SOUND | {"stats/mixture.py": planted})
    assert fault.startswith("a cycle")
    assert "splinterjax.stats.mixture" in fault


@pytest.mark.parametrize(
    ("path", "planted", "fault"),
    [
        ("core/names.py", "from splinterjax import storage", "later layer"),
        ("core/names.py", "import splinterjax as sj", "later layer"),
        ("core/names.py", "from splinterjax import save", "later layer"),
        ("core/names.py", "if TYPE_CHECKING:\n    from ..stats.fit import Fit", "later layer"),
        ("core/names.py", "importlib.import_module(name)", COMPUTED),
        ("storage.py", "from splinterjax import api", "later layer"),
        ("helpers.py", "", "no layer"),
    ],
)
def test_a_planted_import_from_a_later_layer_is_caught(path, planted, fault):
    assert fault in faults(SOUND | {path: planted})[0]


def test_an_import_for_types_alone_closes_no_cycle():
    planted = "if typing.TYPE_CHECKING:\n    from splinterjax.stats.fit import Fit"
    assert faults(SOUND | {"stats/mixture.py": planted}) == []


def test_a_cycle_planted_in_the_real_package_is_caught():
    sources = read_sources(PACKAGE)
    sources["stats/mixture.py"] += "\ndef later():\n    from splinterjax.stats import divergences"
    assert any(fault.startswith("a cycle") for fault in faults(sources))

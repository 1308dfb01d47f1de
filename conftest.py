"""Settings shared by the tests and the docstring examples."""

import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import splinterjax as sj
import tests.shapes

# Most of a test's time is LLVM's. These flags skip its optimisations, and keep XLA's own.
_QUICK = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    _QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", _QUICK)

tests.shapes.check_on_import(
    "kernels", "keys", "stats", "decoys", "schemes", "servers", "tasks", "published", "audit"
)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests of the kernels, of the keys and of each claim on the privacy page."""
    root = Path(__file__).parent
    folders = {root / "tests/kernels", root / "tests/keys"}
    claims = set(re.findall(r"`(test_\w+)`", (root / "docs/privacy.md").read_text("utf-8")))
    for item in items:
        is_of_privacy = item.name.partition("[")[0] in claims or item.path.stem == "test_privacy"
        # Optimising the interpreter's form of the widest Mosaic kernels takes minutes and 7 GB.
        is_widest = re.fullmatch(r"test_a_mosaic_kernel_agrees.*-20]", item.name)
        if is_of_privacy or (folders.intersection(item.path.parents) and not is_widest):
            item.add_marker("optimised")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(sj=sj, jax=jax, jnp=jnp, np=np)


@pytest.fixture
def key():
    return sj.secret_key(bytes(32))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield

"""Promises about the package as a whole."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jaxtyping import TypeCheckError

import splinterjax as sj
from splinterjax.kernels.linalg.covariances import traces


def test_tuning_stays_in_the_kernels():
    """Other packages call operations, and know nothing of devices, tiles or lanes."""
    files = "devices|dispatch|elimination|lane_algebra|mosaic_support|row_tiles|tiles"
    modules = rf"kernels\.(mosaic|\w+(\.| import )({files}))\b"
    tricks = "custom_vmap|sequential_vmap|shard_map|platform_dependent|optimization_barrier|pallas"
    package = Path(sj.__file__).parent
    for file in package.rglob("*.py"):
        code = re.sub(r"`[\w.]+`", "", file.read_text(encoding="utf-8"))  # prose may name a trick
        found = re.search(f"{modules}|{tricks}", code)
        assert package / "kernels" in file.parents or not found, file


def test_importing_loads_no_extras_and_touches_no_device():
    program = """
import sys, splinterjax.cli.app, splinterjax.cli.token
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    program = """
import sys, splinterjax.api, jax
assert not {"aiohttp", "matplotlib", "pyarrow", "xgboost", "typer"} & set(sys.modules)
assert not jax.config.jax_enable_x64
jax.config.update("jax_num_cpu_devices", 3)  # refused once a device is in use
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_product_states_its_precision(key):
    """Otherwise a GPU multiplies float32 with three digits."""

    def everything(rows):
        target = sj.fit_mixture(key, rows, 2).mixture
        decoy = sj.fit_decoy(key, target, data=rows).mixture
        database = sj.Database.from_records(rows, public=True)
        square = rows[: rows.shape[1]]
        return (
            sj.inner_products(key, rows, database, sj.Statistical(target, decoy)),
            sj.inner_products(key, rows[0], database),
            sj.solve(key, square, square, sj.Inverter()),
            jax.grad(sj.kl_surrogate)(target, decoy),
            jax.grad(sj.distance_correlation)(rows, rows),
        )

    for dim in (8, 70):
        program = jax.jit(everything).lower(jax.ShapeDtypeStruct((100, dim), "float32")).as_text()
        products = [line for line in program.splitlines() if "dot_general" in line]
        assert products
        assert [line for line in products if "HIGHEST" not in line] == []


def test_shape_annotations_are_checked_in_these_tests():
    with pytest.raises(TypeCheckError):
        traces(np.ones((2, 3, 3)), np.ones((2, 9, 1)))


def test_a_private_query_can_be_debugged_without_jit(key):
    with jax.disable_jit():
        scores = sj.inner_products(key, [1, 0], sj.Database.from_records([[1, 2], [3, 4]]))
    np.testing.assert_allclose(scores, [1, 3], atol=1e-3)

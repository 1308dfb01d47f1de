import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu import cards
from splinterjax.kernels.runtime import loops


def shift(x, carry):
    """The input reaches the first entry after two steps, and never reaches the last."""
    return carry[1], carry[1] + x, carry[2] + 1


START = 0.0, 0.0, 0
LOOPS = {
    "while": lambda x: loops.while_loop(lambda c: c[2] < 3, lambda c: shift(x, c), START),
    "fori": lambda x: loops.fori_loop(0, 3, lambda _, c: shift(x, c), START),
    "scan": lambda x: loops.scan(lambda c, y: (shift(y, c), None), START, jnp.full(3, x))[0],
    "cond": lambda x: loops.cond(True, lambda: (2 * x, 3 * x, 3), lambda: START),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_carry_varies_under_shard_map_only_where_it_must(name):
    def local(x):
        first, _, steps = LOOPS[name](x[0])
        return first[None], steps

    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": jax.P("d"), "out_specs": (jax.P("d"), jax.P())}
    first, steps = jax.jit(jax.shard_map(local, mesh=mesh, **specs))(jnp.full(1, 5.0))
    assert (first.tolist(), steps) == ([10], 3)


def test_the_counter_multiplies_a_loop_by_its_expected_steps():
    def counts(expected):
        def repeated(x, n):
            # A cache of programs ignores names, so each must differ in more than that.
            return loops.fori_loop(0, n, lambda _, x: jnp.sin(x + (expected or 1)), x, expected)

        on_cpu = jax.device_put((jnp.ones(10**5), 3), jax.devices("cpu")[0])
        return cards.count(jax.jit(repeated).lower(*on_cpu).compile().as_text())

    unknown, few, many = map(counts, (None, 11, 21))
    assert [each["open_loops"] for each in (unknown, few, many)] == [1, 0, 0]
    assert many["launches"] - few["launches"] == few["launches"] - unknown["launches"] >= 10
    assert many["bytes"] - few["bytes"] == pytest.approx(10 * 8 * 10**5, rel=0.01)

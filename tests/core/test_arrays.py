import jax
import numpy as np
import pandas as pd
import pytest

import splinterjax as sj
from splinterjax import audit, published
from splinterjax.core.arrays import as_real

ROWS = np.array([[4.0, 1, 0], [1, 5, 1], [0, 1, 1]])
KEY = jax.random.key(0)


def mixture():
    return sj.Mixture(np.ones(1, "f"), np.zeros((1, 3), "f"), np.eye(3, dtype="f")[None])


def database():
    return sj.Database.from_records(ROWS)


# Each function that takes an array of numbers, with `x` in one such place.
CALLS = {
    "fit_mixture": lambda key, x: sj.fit_mixture(KEY, x, 1),
    "fit_decoy": lambda key, x: sj.fit_decoy(KEY, mixture(), data=x),
    "from_moments": lambda key, x: sj.Mixture.from_moments([1] * 3, x, [np.eye(3)] * 3),
    "log_prob": lambda key, x: mixture().log_prob(x),
    "logdet": lambda key, x: sj.logdet(x),
    "distance_correlation": lambda key, x: sj.distance_correlation(x, ROWS),
    "distance_covariance": lambda key, x: sj.distance_covariance(ROWS, x),
    "from_records": lambda key, x: sj.Database.from_records(x),
    "inner_products": lambda key, x: sj.inner_products(key, x, database()),
    "nearest": lambda key, x: sj.nearest(key, x, database(), k=1),
    "splint": lambda key, x: sj.splint(key, x, database().info),
    "splint_matrix": lambda key, x: sj.splint_matrix(key, x),
    "inverse": lambda key, x: sj.inverse(key, x, sj.Inverter()),
    "solve": lambda key, x: sj.solve(key, ROWS, x, sj.Inverter()),
    "published.splint_matrix": lambda key, x: published.splint_matrix(key, x),
    "published.pinsker_bound": lambda key, x: published.pinsker_bound(x),
    "audit_budget": lambda key, x: audit.audit_budget(x),
    "audit_leaks": lambda key, x: audit.audit_leaks(x),
    "classifier_test": lambda key, x: audit.classifier_test(x, ROWS),
}
FRAMES = {
    "dummies": pd.DataFrame(ROWS).astype({2: bool}),
    "nullable": pd.DataFrame(ROWS).astype({0: "Float64", 1: "Int8", 2: "boolean"}),
    "arrow": pd.DataFrame(ROWS).astype({0: "double[pyarrow]", 1: "int8[pyarrow]", 2: bool}),
    "categories": pd.DataFrame(ROWS).astype({1: "category", 2: bool}),
    "a column of vectors": pd.Series(list(ROWS)),
    "objects": ROWS.astype(object),
    "nothing masked": np.ma.masked_equal(ROWS, -9999),
    "matrix": ROWS.view(np.matrix),
}


@pytest.mark.parametrize("form", FRAMES)
def test_each_form_gives_the_same_plain_array(form):
    array = as_real(FRAMES[form], "x")
    assert (type(array), array.dtype, array.tolist()) == (np.ndarray, np.float64, ROWS.tolist())


def test_a_frame_keeps_its_float_type_and_its_integers():
    assert as_real(FRAMES["dummies"].astype({0: "f", 1: "f"}), "x").dtype == np.float32
    ids = pd.DataFrame({"id": [2**60 + 1], "flag": [True]}).convert_dtypes()
    assert as_real(ids, "x").tolist() == [[2**60 + 1, 1]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (list(np.ma.masked_equal(ROWS, 5)), "has masked values"),
        (pd.DataFrame({"a": [1], "b": ["u"]}), r"`x\['b'\]` must hold real numbers"),
        (pd.DataFrame({"a": pd.array([True, None])}), "not <NA>"),
        (pd.DataFrame({"a": [1.5], "b": pd.to_datetime(["2027"])}), r"`x\['b'\]`.*datetime"),
        ([1, None], "not None"),
        ([[1, 2], [3]], "rectangular"),
    ],
)
def test_what_is_not_a_number_is_named(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        as_real(values, "x")


@pytest.mark.parametrize("name", CALLS)
def test_every_function_reads_arrays_in_the_one_way(name, key):
    """Each one refuses a mask, and takes a frame. Tracing is enough to see that."""
    with pytest.raises(ValueError, match=r"has masked values, the first at \[1, 1\]"):
        jax.eval_shape(lambda: CALLS[name](key, np.ma.masked_equal(ROWS, 5)))
    if not name.startswith(("audit", "classifier")):  # they share one check, and run long
        jax.eval_shape(lambda: CALLS[name](key, FRAMES["nullable"]))

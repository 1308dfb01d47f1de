import dataclasses

import numpy as np
import pytest

import splinterjax as sj
from splinterjax import published

MATRICES = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)


def answered(key, matrices, **options):
    splinters, secret = published.splint_matrix(key, matrices, 4, **options)
    return secret, sj.respond(key, sj.Inverter(), splinters)


@pytest.mark.parametrize("dense", [False, True])
def test_the_inverse_is_right(key, dense):
    inverses, wanted = sj.unsplint(*answered(key, MATRICES, dense=dense)), np.linalg.inv(MATRICES)
    assert np.linalg.norm(inverses - wanted) < 2e-3 * np.linalg.norm(wanted)


def test_as_printed_only_a_corner_is_masked(key):
    splinters, secret = published.splint_matrix(key, MATRICES, 4)
    shown = np.isclose(splinters.large * secret.alpha[:, None, None], MATRICES, atol=0)
    assert not shown[:, :4, :4].any()
    assert shown.sum() == 2 * (40 * 40 - 4 * 4)


def test_a_wrong_reply_is_refused(key):
    secret, reply = answered(key, MATRICES)
    with pytest.raises(ValueError, match="failed its check"):
        sj.unsplint(secret, dataclasses.replace(reply, large=1.1 * reply.large))


def test_a_singular_matrix_is_refused(key):
    with pytest.raises(ValueError, match="failed its check"):
        sj.unsplint(*answered(key, MATRICES[:, [1, *range(1, 40)]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrix": np.ones((2, 3))}, "must be square"),
        ({"matrix": MATRICES * np.nan}, "NaN"),
        ({"rank": 41}, "at most"),
        ({"deviation": 0}, "above zero"),
    ],
)
def test_bad_input_is_named(key, options, message):
    with pytest.raises(ValueError, match=message):
        published.splint_matrix(key, **{"matrix": MATRICES, "rank": 4} | options)

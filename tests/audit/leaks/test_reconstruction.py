import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits, load_sample_image

import splinterjax as sj
from splinterjax import published
from splinterjax.audit import leaks
from splinterjax.audit.leaks.queries import server_views
from splinterjax.schemes.lattice import LatticeSplinters, ring

DIGITS = load_digits().data.astype(np.float32)


def cosine(a, b):
    return abs(np.vdot(a, b)) / np.linalg.norm(a) / np.linalg.norm(b)


def info_for(dim):
    return sj.Database.from_records(np.ones((1, dim)), public=True).info


@pytest.mark.parametrize("deviation", [1.0, 1000.0])
def test_a_picture_is_recovered_among_decoys(key, rng, deviation):
    image = load_sample_image("china.jpg")[:384:6, :384:6].mean(axis=2) / 255
    scheme = published.GaussianSplinters(16, deviation, decoys=240)
    seen = leaks.seen_vectors(sj.splint(key, image.ravel(), info_for(image.size), scheme)[0])
    assert cosine(leaks.least_singular_vector(seen), image) > 0.96
    mixed = rng.standard_normal((256, 256)) @ seen
    assert cosine(leaks.smoothest_in_span(mixed, image.shape), image) > 0.998


def test_a_known_record_is_found_with_one_dimension_to_spare(key):
    splinters, _ = sj.splint(key, DIGITS[:100], info_for(64), published.GaussianSplinters(63))
    assert [leaks.record_in_span(seen, DIGITS) for seen in splinters.vectors] == list(range(100))


def test_lattice_splinters_would_show_a_query_if_they_had_no_mask():
    like = info_for(64).layout("scores").splinters_like(1)
    packing = info_for(64).layout("scores").packing(1)
    with jax.enable_x64(True):
        chunks = packing.query_chunks((DIGITS[7:8] - 8).astype(np.int64) << 20)
        bodies = ring.pack(packing.query_polynomials(chunks))
    bare = LatticeSplinters(np.ones(8, np.uint32), bodies[None], "scores", like.count, like.dim, 1)
    assert leaks.record_in_span(leaks.seen_vectors(bare), DIGITS - 8) == 7


def test_matrices_are_read_from_the_published_splinters(key, rng):
    matrix = rng.standard_normal((128, 128))
    printed = published.splint_matrix(key, matrix, 4)[0].large
    ratios = leaks.read_entries(printed, 4) / matrix
    assert np.isclose(ratios, ratios[-1, -1]).mean() == 1 - (4 / 128) ** 2
    dense = published.splint_matrix(key, matrix, 4, dense=True, deviation=30)[0].large
    assert cosine(dense, matrix) < 0.3
    assert cosine(leaks.drop_top_singular_values(dense, 4), matrix) > 0.96


def test_zero_splinters_and_candidates_do_no_harm():
    seen = [[0, 0, 0], [1, 0, 0], [1, 0, 0]]
    assert abs(leaks.least_singular_vector(seen)).tolist() == [1, 0, 0]
    assert leaks.record_in_span(seen, [[0, 0, 0], [0, 1, 0], [5, 1, 0]]) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: leaks.least_singular_vector(np.ones((2, 3, 4))), "one matrix"),
        (lambda: leaks.spectrum([[1, 2], [np.nan, 1]]), "Row 1"),
        (lambda: leaks.smoothest_in_span(np.ones((2, 6)), (2, 2)), "does not hold"),
        (lambda: leaks.record_in_span(np.ones((2, 6)), np.ones((2, 5))), "6 columns"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_lattice_batch_is_not_read_as_one_query():
    with pytest.raises(ValueError, match="batch of queries"):
        leaks.seen_vectors(info_for(64).layout("scores").splinters_like(2))


def test_wide_queries_still_get_a_set_each(key, rng):
    queries = rng.standard_normal((3, 129), np.float32)
    views = server_views(published.GaussianSplinters(), [key], queries, info_for(129))
    assert [leaks.record_in_span(view, queries) for view in views] == [0, 1, 2]

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice import LatticeSplinters
from splinterjax.schemes.lattice.encoding import Encoding
from splinterjax.schemes.lookup.grid import Grid
from splinterjax.schemes.lookup.messages import ItemSetInfo, ItemTableInfo
from splinterjax.schemes.matrix import InverterInfo, MatrixSplinters
from splinterjax.schemes.messages import LimitError, Limits, size_of
from splinterjax.schemes.statistical.vectors import VectorSplinters
from splinterjax.service.catalogue import REQUESTS, Catalogue
from splinterjax.service.client.remote import read_reply
from splinterjax.service.wire import FRAME_BYTES, decode, encode

like = jax.ShapeDtypeStruct


def filled(message):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.integers(99, size=leaf.shape).astype(leaf.dtype), message)


def database_info(count, dim):
    encoding = Encoding(like((dim, 2), "u4"), like((2,), "u4"), "l2", 1, 0.0)
    arrays = like((count,), np.int16), like((count,), "u4"), like((dim,), np.int16), None
    return filled(DatabaseInfo(encoding, *arrays, None, count, 0, count, dim, True, True, False))


def encoded_with(**change):
    return dataclasses.replace(INFO, encoding=dataclasses.replace(INFO.encoding, **change))


def matrices(large, small, dtype=np.float32):
    return MatrixSplinters(like(large, dtype), like(small, dtype))


INFO = database_info(7, 3)
ITEMS, BUCKETS = (
    ItemTableInfo(Grid("items", 5, 30), 9, "a"),
    ItemSetInfo(Grid("members", 1, 12), 1, "b"),
)
CATALOGUE = Catalogue(INFO, ITEMS, BUCKETS, InverterInfo(), Limits(2**20, 50, 40), "e0")
SENT = filled(
    [
        INFO.layout("scores").splinters_like(2),
        INFO.layout("gradients").splinters_like(0),
        ITEMS.rows(ITEMS.splinters_like(9)),
        ITEMS.elements(like((1, 32), np.uint8)),
        VectorSplinters(like((2, 5, 3), np.float64)),
        matrices((2, 5, 5), (2, 4, 4)),
        BUCKETS.elements(like((3, 32), np.uint8)),
        BUCKETS.rows(None),
    ]
)
REPLIES = [filled(CATALOGUE.reply_like(request)) for request in SENT]


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)


@pytest.mark.parametrize("message", [*SENT, *REPLIES, CATALOGUE], ids=lambda m: type(m).__name__)
def test_a_message_survives_as_plain_safetensors(message):
    body = encode(message)
    assert_same(decode(body, [type(message)]), message)
    assert size_of(safetensors.numpy.load(body)) == size_of(message) > len(body) - FRAME_BYTES


def test_a_strided_array_is_sent_by_value():
    message = VectorSplinters(np.arange(12.0).reshape(3, 4).T[::2])
    assert_same(decode(encode(message), REQUESTS), message)


def test_framing_adds_under_a_thousandth_to_a_query_of_embeddings():
    layout = database_info(9000, 384).layout("scores")
    messages = filled([layout.splinters_like(1), layout.reply_like(1)])
    assert sum(len(encode(each)) for each in messages) < 1.001 * layout.traffic(1).total


def places(node):
    for name in node if isinstance(node, dict) else range(len(node)):
        yield node, name
        if isinstance(node[name], dict | list):
            yield from places(node[name])


JSON = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 2**31, 2**47, 2**64, 1.5, float("nan")])
    | st.sampled_from(["F32", "F64", "U8", "BF16", "items", "dot", "Grid", "Elements", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


@st.composite
def damaged(draw, message):
    """The message's body, cut, extended, with a byte changed, or with an edit to its header."""
    body = encode(message)
    end = 8 + int.from_bytes(body[:8], "little")
    how = draw(st.sampled_from(["edit", "edit", "edit", "drop", "byte", "cut", "extend"]))
    if how == "cut":
        return body[: draw(st.integers(0, len(body) - 1))]
    if how == "extend":
        return body + draw(st.binary(min_size=1))
    if how == "byte":
        at = draw(st.integers(0, end - 1))
        return body[:at] + draw(st.binary(min_size=1, max_size=1)) + body[at + 1 :]
    header = json.loads(body[8:end])
    metadata = header.pop("__metadata__")
    entry = json.loads(metadata["splinterjax"])
    node, name = draw(st.sampled_from([*places(entry), *places(header)]))
    if how == "drop":
        del node[name]
    else:
        node[name] = draw(JSON)
    text = json.dumps({"__metadata__": {"splinterjax": json.dumps(entry)}, **header}).encode()
    return len(text).to_bytes(8, "little") + text + body[end:]


@settings(max_examples=600)
@given(st.sampled_from(SENT).flatmap(damaged))
def test_a_damaged_request_is_refused_or_within_the_limits(body):
    try:
        request = decode(body, REQUESTS)
        reply = CATALOGUE.reply_like(request)
    except (ValueError, TypeError):
        return
    assert size_of(request) <= len(body)
    assert size_of(reply) <= CATALOGUE.limits.body
    assert any(jax.tree.structure(request) == jax.tree.structure(each) for each in SENT)


@settings(max_examples=600)
@given(st.sampled_from(REPLIES).flatmap(lambda reply: st.tuples(st.just(reply), damaged(reply))))
def test_a_damaged_reply_is_refused_or_intact(case):
    expected, body = case
    try:
        reply = read_reply(body, expected)
    except ValueError:
        return
    assert_same(reply, expected)


@settings(max_examples=600)
@given(damaged(CATALOGUE))
def test_a_damaged_description_is_refused_or_usable(body):
    try:
        catalogue = decode(body, [Catalogue])
    except ValueError:
        return
    for info in (catalogue.database, catalogue.items, catalogue.item_set):
        assert info is None or info.traffic(1).total > 0


def test_a_reply_must_be_finite_and_of_the_kind_asked_for():
    lattice, vectors = REPLIES[0], REPLIES[4]
    with pytest.raises(ValueError, match="type LatticeReply, not 'VectorReply'"):
        read_reply(encode(vectors), lattice)
    spoiled = dataclasses.replace(vectors, products=vectors.products + np.inf)
    with pytest.raises(ValueError, match="NaN or infinity"):
        read_reply(encode(spoiled), vectors)


def test_slots_count_what_a_reply_answers():
    assert [request.slots for request in SENT] == [2, 0, 0, 1, 10, 2, 3, 0]


@pytest.mark.parametrize(
    ("request_", "option"),
    [
        (INFO.layout("scores").splinters_like(51), "max.batch"),
        (BUCKETS.elements(like((1601, 32), np.uint8)), "max.batch"),
        (matrices((10**6, 2, 2), (10**6, 2, 2)), "max.batch"),
        (matrices((41, 41), (4, 4)), "max.matrix"),
        (VectorSplinters(like((10**12, 0, 3), np.float32)), "max_body"),
    ],
)
def test_limits_are_applied_to_shapes_alone(request_, option):
    with pytest.raises(LimitError, match=option):
        CATALOGUE.reply_like(request_)


@pytest.mark.parametrize(
    "request_",
    [
        matrices((5, 4), (4, 4)),
        matrices((), ()),
        matrices((2, 5, 5), (4, 4)),
        matrices((30, 30), (17, 17)),
        matrices((5, 5), (4, 4), np.uint32),
        dataclasses.replace(SENT[0], queries=1),
        LatticeSplinters(SENT[0].seed, SENT[0].bodies, "scores", 7, 2048, 2),
    ],
)
def test_misshapen_requests_are_refused(request_):
    with pytest.raises((ValueError, TypeError), match="`splinters"):
        CATALOGUE.reply_like(request_)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"database": dataclasses.replace(INFO, count=8)}, "exponents"),
        ({"database": encoded_with(metric="dot")}, "offsets"),
        ({"database": encoded_with(radius_bits=np.full(2, 2**32 - 1, "u4"))}, "radius"),
        ({"items": ItemTableInfo(BUCKETS.grid, 1, "a")}, "operation"),
        ({"items": ItemTableInfo(Grid("items", 0, 30), 9, "a")}, "rows"),
        ({"items": ItemTableInfo(Grid("items", 2**40, 30), 9, "a")}, "cannot choose"),
        ({"edition": "a\r\nb"}, "edition"),
    ],
)
def test_an_impossible_description_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        decode(encode(dataclasses.replace(CATALOGUE, **change)), [Catalogue])

"""What a client can work out from replies on either side of a change to the records."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.audit.leaks.changes import change_leaks, columns_read, spreading_splinters
from splinterjax.kernels.runtime.float64 import float64_program
from splinterjax.schemes.lattice import table

COUNT, DIM = 380, 48
RECORDS = np.random.default_rng(0).standard_normal((COUNT + 1, DIM), np.float32)
_transform = table._transform.__wrapped__
_unsigned_transform = float64_program(lambda *rows, **sizes: _transform(*rows, **sizes))


@pytest.fixture(params=["no signs", "signs"])
def leaks(request, monkeypatch):
    if request.param == "no signs":
        monkeypatch.setattr(table, "_signs", lambda _, count: jnp.zeros(count, jnp.uint32))
        monkeypatch.setattr(table, "_transform", _unsigned_transform)
    return request.param == "no signs"


def prepared(records):
    return sj.Database.from_records(records, passes=1)


def changes():
    """Pairs of databases that differ in one row, that row, and the one that has its record."""
    whole = prepared(RECORDS[:COUNT])
    for row in range(56, COUNT, 64):
        yield whole, whole.remove([row]), row, whole
        other = RECORDS[:COUNT].copy()
        other[row] = 0
        yield whole, prepared(other), row, whole
    grown = whole.add(RECORDS[COUNT:])
    yield whole, grown, COUNT, grown


@pytest.mark.parametrize("shifts", [4, DIM])
@pytest.mark.parametrize("is_resent", [True, False])
def test_two_replies_do_not_spell_out_a_changed_record(leaks, shifts, is_resent, key):
    # A server answers a resent request under the same key, and a new one under another.
    second_key, read = key if is_resent else jax.random.fold_in(key, 1), []
    for before, after, row, holder in changes():
        splinters = spreading_splinters(before.info, shifts)
        replies = sj.respond(key, before, splinters), sj.respond(second_key, after, splinters)
        record = RECORDS[row, :shifts] / 2.0 ** int(holder.info.exponents[row])
        read.append(columns_read(replies, row, record))
    assert min(read) == shifts if leaks else np.mean(read) <= 2


@pytest.mark.parametrize("shifts", [2, 3, 4, 6, DIM])
def test_no_linear_method_gets_more_from_them_than_two_slots_buy(leaks, shifts, key):
    """The equations on a removed record alone that all the words of its block give."""
    whole, found = prepared(RECORDS[:COUNT]), []
    block = whole.info.layout("scores").packing(1).block
    splinters, words = spreading_splinters(whole.info, shifts), np.arange(block)

    def equations(database):
        bodies = np.asarray(sj.respond(key, database, splinters).bodies)[0, :block]
        signs = (bodies != 0) * (1 - 2.0 * (bodies & 1))
        matrix = np.zeros((block, block, shifts))
        for column in range(shifts):
            wraps, rows = np.divmod(words + column + 1, block)
            matrix[words, rows, column] = signs[rows] * (-1) ** wraps
        return matrix[bodies != 0]

    before = equations(whole)
    for row in range(0, block, 4):
        both = np.vstack([before, equations(whole.remove([row]))])
        ranks = [
            np.linalg.matrix_rank(each.reshape(len(both), -1))
            for each in (both, np.delete(both, row, axis=1))
        ]
        found.append(ranks[0] - ranks[1])
    assert min(found) == shifts if leaks else np.mean(found) <= 2


def test_the_audit_catches_a_table_without_signs(leaks, key):
    few, many = change_leaks("Lattice", key, RECORDS[:COUNT])
    assert (few.broken, many.broken) == (leaks, leaks)


def test_a_change_draws_the_noise_anew(key):
    noisy = sj.Database.from_records(RECORDS[:COUNT], noise=0.25)
    splinters, secret = sj.splint(key, RECORDS[0], noisy.info)
    first, later = (
        np.abs(sj.unsplint(secret, sj.respond(key, each, splinters)) - RECORDS[:COUNT] @ RECORDS[0])
        for each in (noisy, noisy.remove([0]))
    )
    assert abs(np.corrcoef(first[1:], later[1:])[0, 1]) < 0.2

import dataclasses

import pytest

from splinterjax.schemes.lattice import Layout
from splinterjax.schemes.lattice.messages import padded_queries
from splinterjax.schemes.matrix.messages import padded_size


@pytest.mark.parametrize(("count", "dim", "most"), [(9000, 384, 16), (384, 9000, 16), (40, 3, 20)])
def test_every_batch_size_shares_one_of_a_few_programs(count, dim, most):
    layout, sizes = Layout("scores", count, dim), set()
    for queries in [*range(1, 300), *range(300, 4097, 37)]:
        packing, padded = layout.packing(queries), layout.packing(padded_queries(layout, queries))
        assert dataclasses.replace(padded, queries=queries) == packing
        assert queries <= padded.queries
        assert padded.groups < 2 * packing.groups
        sizes.add(padded.queries)
    assert len(sizes) <= most


def test_every_matrix_size_shares_one_of_a_few_programs():
    assert len({padded_size(n) for n in range(1, 4097)}) == 21
    assert all(n <= padded_size(n) <= max(256, 1.25 * n) for n in range(1, 4097))

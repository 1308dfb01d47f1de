from splinterjax.schemes.matrix.messages import padded_size


def test_every_matrix_size_shares_one_of_a_few_programs():
    assert len({padded_size(n) for n in range(1, 4097)}) == 21
    assert all(n <= padded_size(n) <= max(256, 1.25 * n) for n in range(1, 4097))

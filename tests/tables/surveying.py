"""The first half of a table's fit, which finds the columns and compiles nothing."""

import numpy as np
import pyarrow as pa

import splinterjax as sj
from splinterjax.tables.columns.declared import declarations
from splinterjax.tables.drawing import as_arrow, draw_bins, draw_values
from splinterjax.tables.files import read_private
from splinterjax.tables.stages import survey_cells


def survey(table, seed=0, epsilon=1.0, columns=None, delta=1e-6, **reading):
    cells = read_private(table, **reading).cells
    key = sj.secret_key(seed.to_bytes(32))
    declared = declarations(columns, cells.column_names)
    return survey_cells(key, cells, epsilon, delta, declared, reading.get("decimal"))


def redrawn(table, seed=0, rows=20_000, **options):
    """Each column, drawn by itself from what the survey found."""
    generator, drawn = np.random.default_rng(seed), {}
    for column, _ in survey(table, seed, **options).surveyed:
        bins = draw_bins(generator, column.bin_counts[:, None], np.zeros(rows, int))
        drawn[column.name] = as_arrow(column, draw_values(generator, column, bins))
    return pa.table(drawn)

"""Reading and writing tables. Nothing here needs JAX."""

from splinterjax.tables.files.columns import read_columns
from splinterjax.tables.files.decoding import TableError, read_lines
from splinterjax.tables.files.matrix import NumberTable, read_numbers
from splinterjax.tables.files.private import PrivateTable, read_private
from splinterjax.tables.files.spelling import as_text, parse_numbers
from splinterjax.tables.files.writing import check_writable, write_table

__all__ = [
    "NumberTable",
    "PrivateTable",
    "TableError",
    "as_text",
    "check_writable",
    "parse_numbers",
    "read_columns",
    "read_lines",
    "read_numbers",
    "read_private",
    "write_table",
]

"""Reading and writing tables. Nothing here needs JAX."""

from splinterjax.tables.files.errors import TableError
from splinterjax.tables.files.numbers import parse_numbers
from splinterjax.tables.files.private import PrivateTable, read_private
from splinterjax.tables.files.writing import check_writable, write_table

__all__ = [
    "PrivateTable",
    "TableError",
    "check_writable",
    "parse_numbers",
    "read_private",
    "write_table",
]

"""How well synthetic rows stand in for a table. This reads the real rows, so it is not private."""

from splinterjax.audit.tables.report import TableReport
from splinterjax.audit.tables.score import score_table

__all__ = ["TableReport", "score_table"]

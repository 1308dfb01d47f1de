"""Tables in Excel's and LibreOffice's workbooks."""

from pathlib import Path

import python_calamine as calamine

from splinterjax.cli.tables.rows import read_rows
from splinterjax.cli.tables.table import Choices, Table, listed


def _text(cell: object) -> str:
    if isinstance(cell, calamine.CellError):
        return cell.value
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def read_workbook(path: Path, choices: Choices) -> Table:
    """The first visible sheet that holds anything. Its rows count as lines."""
    try:
        with calamine.load_workbook(path) as book:
            names = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
            ]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            sheet = next((sheet for sheet in sheets if sheet.height), None)
            if sheet is None:
                raise ValueError("its sheets are empty.")
            cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except calamine.CalamineError as error:
        raise ValueError(f"it is not a workbook that can be opened ({error}).") from None
    # A workbook of one column has no other way to write an empty row.
    rows = [[] if row == [""] else [_text(cell) for cell in row] for row in cells]
    notes = [f"sheet {listed([sheet.name])}" + (f" of {len(names)}" if len(names) > 1 else "")]
    try:
        return read_rows(lambda: enumerate(rows, 1), choices, "", notes)
    except ValueError as error:
        where = f" This is {notes[0]}; only the first is read." if len(names) > 1 else ""
        raise ValueError(f"{error}{where}") from None

"""A source's `where`, applied to rows."""

from collections.abc import Iterator

from ....recipes.conditions import Condition, NotANumber
from ....recipes.source import SourceConfig
from .rows import BAD_ROW, Row, missing_column_error
from .streams import FileSlice

REASON_PREFIX = "where: "


class Where:
    """Judges the rows of one file."""

    def __init__(self, source: SourceConfig) -> None:
        self._conditions = [Condition.parse(written) for written in source.where]
        self._text_column = source.text
        self.columns = [condition.column for condition in self._conditions]

    def judged(self, row: Row) -> Row:
        """Return the row or, if it fails a condition, a dropped one that shows the cell."""
        for condition in self._conditions:
            cell = row.get(condition.column)
            try:
                if condition.holds(cell):
                    continue
                reason = REASON_PREFIX + condition.written
                remark = f". {text}" if isinstance(text := row.get(self._text_column), str) and text != cell else ""
            except NotANumber:
                reason = BAD_ROW
                remark = ", which is not a number"
            return row.dropped(reason, f"`{condition.column}` is {'null' if cell is None else repr(cell)}{remark}")
        return row

    def applied(self, rows: Iterator[Row], file: FileSlice) -> Iterator[Row]:
        """Yield each row, judged. A file in which no row has one of the columns is refused."""
        missing_columns = self.columns
        seen_columns: list[str] = []
        for row in rows:
            if missing_columns and not row.problem:
                missing_columns = [column for column in missing_columns if not row.has(column)]
                seen_columns = seen_columns or list(row.flat_cells())
            yield row if row.problem else self.judged(row)
        if missing_columns and seen_columns:
            raise missing_column_error(file, missing_columns[0], seen_columns)

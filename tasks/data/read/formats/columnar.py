"""Parquet and Arrow. Only the columns that are wanted are decoded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .....errors import InputError
from .....recipes.source import SourceConfig
from ..rows import MAX_ROW_VALUES, Row, Where, select_columns
from ..streams import FileSlice, naming_the_file, open_random_access, open_stream, open_url

_BATCH_ROWS = 256


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _count_values(array: pa.Array) -> int:
    """Return how many Python objects an Arrow array becomes."""
    if pa.types.is_struct(array.type):
        return len(array) + sum(map(_count_values, array.flatten()))
    return len(array) + (_count_values(array.flatten()) if _is_list(array.type) else 0)


def _struct_depth(kind: pa.DataType) -> int:
    if pa.types.is_struct(kind):
        return 1 + max((_struct_depth(field.type) for field in kind), default=0)
    return _struct_depth(kind.value_type) if _is_list(kind) else 0


def _without_null_fields(value: Any) -> Any:
    """Remove the nulls with which Arrow gives all objects the same keys: one tool would get another's parameters."""
    if isinstance(value, dict):
        return {key: _without_null_fields(inner) for key, inner in value.items() if inner is not None}
    return [_without_null_fields(item) for item in value] if isinstance(value, list) else value


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    """Return the type with no timestamp in nanoseconds, which only pandas could hold."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if _is_list(kind):
        list_of = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return list_of(kind.value_field.with_type(_in_microseconds(kind.value_type)))
    return pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) and kind.unit == "ns" else kind


def _to_python(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    schema = pa.schema(_in_microseconds(pa.struct(batch.schema)))
    batch = batch if schema == batch.schema else batch.cast(schema, safe=False)
    rows: list[dict[str, Any]] = batch.to_pylist(maps_as_pydicts="lossy")
    for field in batch.schema:
        if _struct_depth(field.type) > 1:
            for row in rows:
                row[field.name] = _without_null_fields(row[field.name])
    return rows


def _rows_of_batches(batches: Iterable[pa.RecordBatch], file: FileSlice, line: int) -> Iterator[Row]:
    """Yield the rows of Arrow batches, numbered from `line`. A batch too large for Python objects is halved first."""
    for batch in batches:
        if len(batch) <= _BATCH_ROWS and sum(map(_count_values, batch.columns)) <= MAX_ROW_VALUES:
            yield from map(Row, count(line), _to_python(batch))
        elif len(batch) == 1:
            raise InputError(f"{file.name}, row {line}: more than the limit of {MAX_ROW_VALUES:,} values")
        else:
            middle = len(batch) // 2
            yield from _rows_of_batches([batch.slice(0, middle), batch.slice(middle)], file, line)
        line += len(batch)


def _wanted_names(file: FileSlice, columns: Sequence[str], schema: pa.Schema) -> list[str]:
    """Return the columns to decode. Given none, that is all but dates and times, which Python cannot always hold."""
    names = [field.name for field in schema if columns or not pa.types.is_temporal(field.type)]
    return [name for name in select_columns(file, columns, names) if name in names]


def parquet_metadata(file: FileSlice) -> pq.FileMetaData:
    """Return the footer of a Parquet file, which lists its row groups."""
    with naming_the_file(file), open_url(file.url, seekable=True) as stream:
        return pq.read_metadata(stream)


def read_parquet(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    if file.compression:
        raise InputError(
            f"{file.name}: Parquet is compressed inside, and must be unpacked from {file.compression} first"
        )
    with open_random_access(file) as stream:
        parquet = pq.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
        groups = range(*file.span) if file.span else range(parquet.num_row_groups)
        where = Where(source)
        line = file.first_line

        def read(groups: Sequence[int], names: Sequence[str]) -> Iterator[Row]:
            wanted = _wanted_names(file, names, parquet.schema_arrow)
            return _rows_of_batches(parquet.iter_batches(_BATCH_ROWS, groups, wanted, use_threads=False), file, line)

        if not where.columns:
            yield from read(groups, columns)
            return
        for group in groups:
            # If no row of a group meets the conditions, only the conditions' columns are fetched and decoded.
            is_wanted = any(not where.check_row(row).problem for row in read([group], where.columns))
            yield from read([group], columns if is_wanted else where.columns)
            line += parquet.metadata.row_group(group).num_rows


def read_arrow(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Read Arrow's IPC file format, or the stream format that `datasets` saves."""
    with open_stream(file) as stream:
        if stream.peek(8).startswith(b"ARROW1"):  # the file format is the stream format after these eight bytes
            stream.read(8)
        reader = pa.ipc.open_stream(stream)
        wanted = _wanted_names(file, columns, reader.schema)
        yield from _rows_of_batches((batch.select(wanted) for batch in reader), file, file.first_line)

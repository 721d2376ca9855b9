"""Streams the rows of Parquet files, and of the Arrow files in a saved dataset."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pepo_rl.data.formats.text_files import MAX_ROW, Rows, too_large
from pepo_rl.errors import UserError

_BATCH_BYTES = 16 << 20


def read_arrow(path: str, parquet: bool, decodes: bool) -> Rows:
    number = 0
    try:
        for batch in _parquet_batches(path) if parquet else _ipc_batches(path):
            if len(set(batch.schema.names)) < batch.num_columns:
                raise UserError(f"{path}: two columns have the same name: {', '.join(batch.schema.names)}")
            encoded = [field for field in batch.schema if decodes and _is_encoded(field)]
            for part in _small_parts(batch):
                if part.nbytes > MAX_ROW:
                    raise too_large(path, number + 1, MAX_ROW)
                for row in _as_typed(part).to_pylist():
                    number += 1
                    yield number, row | {field.name: _decoded(row[field.name], field) for field in encoded}
    except (pa.ArrowException, OverflowError, json.JSONDecodeError) as error:
        raise UserError(f"{path}, row {number + 1}: the file is damaged or cut short: {error}") from None


def _is_encoded(field: pa.Field) -> bool:
    inner = map(field.type.field, range(field.type.num_fields))
    return isinstance(field.type, pa.JsonType) or field.name == "arguments" or any(map(_is_encoded, inner))


def _decoded(value: Any, field: pa.Field) -> Any:
    """`datasets.Json()` is stored as text, and a struct gives a tool call all others' arguments as nulls."""
    if isinstance(field.type, pa.JsonType) and value is not None:
        return json.loads(value)
    if isinstance(value, list) and hasattr(field.type, "value_field"):
        return [_decoded(each, field.type.value_field) for each in value]
    if isinstance(value, dict) and pa.types.is_struct(field.type):
        kept = [own for own in field.type if field.name != "arguments" or value[own.name] is not None]
        return {own.name: _decoded(value[own.name], own) for own in kept}
    return value


def _parquet_batches(path: str) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            facts = file.metadata.row_group(group)
            rows = min(1024, 1 + _BATCH_BYTES * facts.num_rows // (1 + facts.total_byte_size))
            yield from file.iter_batches(rows, row_groups=[group], use_threads=False)


def _ipc_batches(path: str) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(path) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


def _small_parts(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if len(batch) > 1024 or (len(batch) > 1 and batch.nbytes > _BATCH_BYTES):
        yield from _small_parts(batch[: len(batch) // 2])
        yield from _small_parts(batch[len(batch) // 2 :])
    else:
        yield batch


def _as_typed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widens 32-bit floats by way of their shortest text, so that 0.1 does not become 0.10000000149."""
    columns = [
        column.cast(_swapped(column.type, pa.string())).cast(_swapped(column.type, pa.float64()))
        for column in batch.columns
    ]
    return pa.record_batch(columns, names=batch.schema.names)


def _swapped(kind: pa.DataType, new: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_swapped(field.type, new)) for field in kind])
    return new if pa.types.is_float32(kind) else kind

"""Reading Parquet files and DataFrames, whose columns keep their types."""

from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.formats import file_io
from seqmnist.data.formats.arrow import ArrowArray, ArrowTable, pa, pc
from seqmnist.data.formats.table import Table, make_arrow_table
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.errors import InputError

MAX_FIELDS = 100_000_000  # in a Parquet file, which can describe any number in a few bytes


def read_parquet(path: Path, spec: TableSpec) -> Table:
    from pyarrow import parquet

    content = pa.BufferReader(file_io.read_bytes(path))
    with file_io.wrap_errors(path, "a Parquet file"):
        metadata = parquet.read_metadata(content)
        if metadata.num_rows * metadata.num_columns > MAX_FIELDS:
            raise InputError(f"{path} has more than {MAX_FIELDS:,} fields, the limit.")
        # Strings stay dictionary-encoded until their decoded size is known.
        names = [column.path for column in metadata.schema]
        file = parquet.ParquetFile(content, read_dictionary=names, page_checksum_verification=True)
        data = file.read(use_threads=False)
        data.validate(full=True)
        chunks = (chunk for column in data.columns for chunk in column.chunks)
        file_io.check_size(path, sum(map(_measure_strings, chunks)))
        return read_arrow_table(path, _restore_pandas_types(data), spec)


def _measure_strings(array: ArrowArray) -> int:
    """Return the size in bytes of the dictionary-encoded strings in `array`, once decoded."""
    if pa.types.is_struct(array.type):
        return sum(map(_measure_strings, array.flatten()))
    if pa.types.is_nested(array.type):
        return _measure_strings(array.values)
    if not pa.types.is_dictionary(array.type) or "string" not in str(array.type):
        return 0
    return pc.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0


def _restore_pandas_types(data: ArrowTable) -> ArrowTable:
    """Convert the periods and intervals that pandas stored as integers and structs."""
    import pandas as pd

    for column in (data.schema.pandas_metadata or {}).get("columns", ()):
        index = data.schema.get_field_index(column["field_name"])
        if index >= 0 and column["numpy_type"].startswith(("period[", "interval[")):
            dtype: Any = pd.api.types.pandas_dtype(column["numpy_type"])
            values = pd.Series(dtype.__from_arrow__(data.column(index)))
            data = data.set_column(index, column["field_name"], _convert_series(values))
    return data


def convert_data_frame(frame: Any) -> ArrowTable:
    """Return `frame` as an Arrow table. Its index is kept if it is named or holds dates."""
    keeps_index = any(frame.index.names) or str(frame.index.dtype).startswith(("date", "period"))
    frame = frame.reset_index(drop=not keeps_index, allow_duplicates=True)
    arrays = [_convert_series(column) for _, column in frame.items()]
    return pa.table(arrays, names=list(map(str, frame.columns)))


def _convert_series(series: Any) -> ArrowArray:
    """Return `series` as an Arrow array. Periods, intervals and mixed types become strings."""
    import pandas as pd

    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, pd.CategoricalDtype):
        categories = _convert_series(series.cat.categories.to_series())
        return categories.take(pa.array(series.cat.codes, mask=series.isna().to_numpy()))
    if isinstance(series.dtype, pd.PeriodDtype) and series.dtype.name.startswith("period[W"):
        series = series.dt.start_time  # pandas writes a week as a range of dates
    if not isinstance(series.dtype, pd.PeriodDtype | pd.IntervalDtype):
        try:
            return pa.array(series, from_pandas=True)
        except pa.ArrowException:
            pass
    return pa.array(series.map(str, na_action="ignore"), from_pandas=True)


def read_arrow_table(path: Path, data: ArrowTable, spec: TableSpec) -> Table:
    """Return `data` as a `Table`. Strings are stripped."""
    if not data.num_rows or not data.num_columns:
        raise InputError(f"{path} is empty.")
    columns = []
    for name, column in zip(data.column_names, data.columns, strict=True):
        if "binary" in str(column.type):
            raise InputError(
                f"{path}: column {name} holds files. Save them in a directory per class."
            )
        if "string" in str(column.type) and not pa.types.is_nested(column.type):
            column = pc.utf8_trim_whitespace(column.cast(pa.string()))
        columns.append(column.combine_chunks())
    row_numbers = np.arange(1, data.num_rows + 1, dtype=np.int32)
    return Table(path, make_arrow_table(columns), row_numbers, spec, data.column_names)

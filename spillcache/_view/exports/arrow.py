"""Fields as a stream of Arrow record batches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spillcache._base.extras import require
from spillcache._view.exports.columns import index_source
from spillcache._view.fields.table import Table

if TYPE_CHECKING:
    import pyarrow


def reader(table: Table, paths: Sequence[str]) -> "pyarrow.RecordBatchReader":
    """If the samples have names, those are the last column, `index`."""
    pa = require("pyarrow", "arrow")
    from spillcache._lazy.array.arrow import ArrowColumn, batches

    columns = [ArrowColumn(f"field {path!r}", table.source(path), table.types[path].dtype) for path in paths]
    if table.index is not None and table.index.names is not None and "index" not in paths:
        paths = [*paths, "index"]
        columns.append(ArrowColumn("the index", index_source(table.index), None))
    schema = pa.schema([(path, column.type) for path, column in zip(paths, columns, strict=True)])
    return pa.RecordBatchReader.from_batches(
        schema, (pa.record_batch(arrays, schema=schema) for arrays in batches(columns))
    )

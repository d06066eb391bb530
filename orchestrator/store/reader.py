"""Reads rows, even while other processes write and when single files are damaged."""

from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from orchestrator.store.files import StoreError, check_format, report_damage
from orchestrator.store.location import Location, locate
from orchestrator.store.place import Place
from orchestrator.store.schema import FORMAT_KEY, SCHEMA
from orchestrator.store.writer import run_of_file

Row = dict[str, Any]

_PARQUET = ds.ParquetFileFormat(
    default_fragment_scan_options=ds.ParquetFragmentScanOptions(
        page_checksum_verification=True, pre_buffer=False
    )
)


def read_rows(
    results: Location, columns: Sequence[str] | None = None, filter: pc.Expression | None = None
) -> pa.Table:
    """The stored rows that pass `filter`, such as `pc.field("model") == "phi"`, in no particular order.

    A damaged file is left out with a warning that names it. A file in a newer format is an error.
    A filter on `run_id` alone opens only the files of those runs, however long the history is.
    """
    names = list(SCHEMA.names if columns is None else columns)
    # A mistake in the query raises here, and is not taken for damage below.
    empty = ds.dataset(SCHEMA.empty_table()).to_table(columns=names, filter=filter)

    def read(path: Place) -> pa.Table:
        try:
            # One handle serves the footer and the data, since a writer may replace the file in between.
            with path.open() as file:
                return read_file(path, file, empty.schema, filter)
        except (OSError, ValueError, pa.ArrowException) as error:
            if isinstance(error, MemoryError):
                raise StoreError(f"out of memory while reading {path}") from error
            report_damage(path, error)
            return empty

    place = locate(results)
    tables = place.map(read, _files_for(place, filter))
    return pa.concat_tables([table for table in tables if table.num_rows] or [empty])


def among(column: str, values: Collection[str]) -> pc.Expression:
    """The filter for rows that have one of these texts, which may be none."""
    return pc.field(column).isin(pa.array(values, pa.string()))


def _files_for(results: Place, filter: pc.Expression | None) -> list[Place]:
    """Leaves out the files whose names show that none of their rows pass the filter."""
    paths = (results / "trials").files(".parquet")
    if filter is None:
        return paths
    runs = [run_of_file(path.name) for path in paths]
    try:
        passing = ds.dataset(pa.table({"run_id": pa.array(runs, pa.string())})).to_table(filter=filter)
    except pa.ArrowInvalid:  # it asks about other columns
        return paths
    wanted = {None, *passing["run_id"].to_pylist()}
    return [path for path, run in zip(paths, runs, strict=True) if run in wanted]


def read_file(path: Place, file: pa.NativeFile, wanted: pa.Schema, filter: pc.Expression | None) -> pa.Table:
    """The rows of one open file, with the `wanted` columns."""
    if filter is not None:
        fragment = _PARQUET.make_fragment(file)
        _check(path, fragment.physical_schema)
        return fragment.to_table(schema=SCHEMA, columns=wanted.names, filter=filter, use_threads=False)
    # With nothing to push down, the plain reader takes half the time of a scan.
    reader = pq.ParquetFile(file, page_checksum_verification=True)
    _check(path, reader.schema_arrow)
    table = reader.read(wanted.names, use_threads=False)
    if table.schema.equals(wanted):
        return table
    found = dict(zip(table.column_names, table.columns, strict=True))  # an older format lacks some
    return pa.table([found.get(name, pa.nulls(table.num_rows)) for name in wanted.names], schema=wanted)


def _check(path: Place, schema: pa.Schema) -> None:
    version = (schema.metadata or {}).get(FORMAT_KEY.encode())
    if version is not None:
        check_format(path, int(version))
    elif "trial_key" not in schema.names:
        raise ValueError("it holds no quantsweep rows")


def require_results(results: Location) -> None:
    """Refuses a folder without rows, since a query on one most likely has a mistyped path."""
    if not (locate(results) / "trials").files(".parquet"):
        raise StoreError(
            f"there are no results in {results}; make some with `quantsweep run` or `quantsweep import`, "
            "or name their folder with --results"
        )

"""An input by its name: JSON, CSV, either in gzip, Parquet, or a saved dataset's folder."""

import csv
import gzip
import io
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from rollout.cli.rows import Row, check_decoded, distinct_fields, read_rows
from rollout.errors import RequestError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_PARQUET_BATCH = 256
_MOST_CELL_CHARACTERS = 1 << 27


class Source:
    """Making one opens the input, so that a wrong name is refused before a model is loaded."""

    def __init__(self, name: str, delimiter: str | None, stack: ExitStack) -> None:
        self.name, self._path = "standard input" if name == "-" else name, Path(name)
        self._suffix = Path(name.lower().removesuffix(".gz")).suffix
        self._delimiter = delimiter or _DELIMITERS.get(self._suffix)
        self._table: Any = None
        self.file: Any = None  # A saved dataset has none.
        if name != "-" and self._path.is_dir():
            self._table = self._saved_dataset()
            return
        self.file = sys.stdin.buffer if name == "-" else stack.enter_context(self._path.open("rb"))
        if self._suffix == ".parquet":
            self._table = self._parquet()

    def count(self) -> int | None:
        """How many rows there are, unless counting would use them up."""
        if self._table is not None:
            return len(self._table) if self.file is None else int(self._table.metadata.num_rows)
        if not self.file.seekable():
            return None
        start = self.file.tell()
        count = sum(1 for _ in self.rows())
        self.file.seek(start)
        return count

    def rows(self) -> Iterator[Row]:
        row = Row(0, index=-1, unit="line" if self._table is None else "row")
        try:
            for row in self._read():
                yield row
        except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
            fault = f"here or further on, the input cannot be read: {error}"
            yield Row(row.line + 1, None, 0, fault, True, row.index + 1, row.unit)

    def _read(self) -> Iterator[Row]:
        if self.file is None:
            return _table_rows(self._table)
        if self._table is not None:
            batches = self._table.iter_batches(_PARQUET_BATCH)
            return _table_rows(row for batch in batches for row in batch.to_pylist())
        data: Any = self.file
        if self._path.suffix.lower() == ".gz":
            data = gzip.GzipFile(fileobj=self.file, mode="rb")
        return _csv_rows(data, self._delimiter) if self._delimiter else read_rows(data)

    def _parquet(self) -> Any:
        self._require_extra()
        from pyarrow import parquet

        try:
            return parquet.ParquetFile(self.file)
        except (OSError, ValueError) as error:
            raise RequestError(f"{self.name} cannot be read as Parquet: {error}") from error

    def _saved_dataset(self) -> Any:
        self._require_extra()
        import datasets

        try:
            found = datasets.load_from_disk(self.name)
        except Exception as error:
            raise RequestError(
                f"{self.name} is a folder, but not one from a dataset's save_to_disk(): {error}"
            ) from error
        if isinstance(found, datasets.DatasetDict):
            splits = ", ".join(str(self._path / each) for each in found)
            raise RequestError(f"{self.name} has splits; name one of {splits}")
        return found

    def _require_extra(self) -> None:
        if not find_spec("datasets"):
            raise RequestError(f'to read {self.name}: pip install "rollout-engine[data]"')


def _csv_rows(data: Any, delimiter: str) -> Iterator[Row]:
    """The first row names the columns. Every cell is text, so that "007" stays as it is."""
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    text = io.TextIOWrapper(data, "utf-8-sig", "surrogateescape", newline="")
    reader, names = csv.reader(text, delimiter=delimiter, strict=True), list[str]()
    line, index = 1, 0
    try:
        for cells in reader:
            is_blank = not "".join(cells).strip()
            if not is_blank and not names:
                check_decoded("".join(names := [cell.rstrip() for cell in cells]))
            elif not is_blank:
                yield replace(_csv_row(line, names, cells, delimiter), index=index)
                index += 1
            line = reader.line_num + 1
    finally:
        if not data.closed:
            text.detach()  # Or it would close the file.


def _csv_row(line: int, names: list[str], cells: list[str], delimiter: str) -> Row:
    try:
        check_decoded(joined := "".join(cells))
        if len(cells) != len(names):
            raise ValueError(
                f"it has {len(cells)} cells and the first line {len(names)}; quote a cell that "
                f"holds {delimiter!r}, or pass another --delimiter"
            )
        pairs = [(name, cell) for name, cell in zip(names, cells, strict=True) if name or cell]
        return Row(line, distinct_fields(pairs), len(joined))
    except ValueError as error:
        return Row(line, fault=str(error))


def _table_rows(records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for index, record in enumerate(records):
        row = Row(index + 1, index=index, unit="row")
        try:
            plain = msgspec.to_builtins(record, str_keys=True)
        except TypeError as error:
            yield replace(row, fault=f"a value cannot be written as JSON: {error}")
        else:
            value = {name: _without_nulls(each) for name, each in plain.items()}
            yield replace(row, value=value, size=len(msgspec.json.encode(value)))


def _without_nulls(value: Any) -> Any:
    """Arrow gives an object every field of any in its column, and a template would show them."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple) else value

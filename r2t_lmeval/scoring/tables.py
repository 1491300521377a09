"""The one reader of tables, in the format that a file's suffix names. A row is either returned or named in an error.

The libraries for Parquet and workbooks are slow to import, and so are loaded on use.
"""

import csv
import datetime
import gzip
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from r2t_lmeval.errors import R2TError, check_choice
from r2t_lmeval.files import MEGABYTE, read_limited

if TYPE_CHECKING:
    import pyarrow

SIZE_LIMIT = 64 * MEGABYTE
CELL_BYTES = 32  # What a cell counts towards the limit beside its text, since empty ones pack into nothing.
HEADER_SEARCH_ROWS = 50
DELIMITERS = ",;\t|"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

Columns = Sequence[Sequence[str]]  # Each column that a table needs, by all the names that it may have.
Record = tuple[str, Sequence[object]]  # A row's place and its cells, before the header is known.
Format = Literal["csv", "xlsx", "json", "arrow"]

_BROKEN_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")
_ERROR_VALUE = re.compile(r"#(?:[A-Z/0]+[!?]|N/A|#+)")
_LONGEST_NAME = 100
_NAMING_CURE = "Rename it or, in your own problems, name it with --metadata problem_column=NAME answer_column=NAME."
_NAMED_TWICE = object()


class UnusableRowError(R2TError):
    """A fault of one row's content, which says nothing about how the other rows were read."""


@dataclass(frozen=True)
class Row:
    place: str  # The file and the row, for messages.
    cells: dict[str, object]  # By `column_name`.
    format: Format
    delimiter: str | None = None

    @classmethod
    def of(
        cls, place: str, cells: Iterable[tuple[object, object]], format: Format, delimiter: str | None = None
    ) -> Row:
        by_name: dict[str, object] = {}
        for header, cell in cells:
            name = column_name(header)
            by_name[name] = _NAMED_TWICE if name in by_name else cell
        return cls(place, by_name, format, delimiter)

    def cell(self, column: str) -> object:
        """Return the cell as the file holds it, or None. `a.b` also names the field or the item b of column a."""
        name = column_name(column)
        if name not in self.cells and "." in column:
            outer, _, field = column.rpartition(".")
            whole = self.cell(outer)
            parts = whole.items() if isinstance(whole, dict) else enumerate(whole if isinstance(whole, list) else ())
            return Row.of(self.place, parts, self.format).cell(field)
        cell = self.cells.get(name)
        if cell is _NAMED_TWICE:
            raise R2TError(f"{self.place}: more than one column is named '{column}'. Rename all but one.")
        return cell

    def text(self, column: str) -> str:
        return self.as_text(self.cell(column), column)

    def as_text(self, value: object, column: str) -> str:
        """Return a value that is in `column`, or is a part of its cell, as stripped text that is not empty."""
        if is_blank(value):
            raise UnusableRowError(f"{self.place}: '{column}' is empty. Fill it in, or delete the row.")
        if self.format == "xlsx" and isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            raise R2TError(
                f"{self.place}: '{column}' holds {value}, as if a fraction or a ratio had turned into a date or a "
                "time. Format the column as text and type it again."
            )
        if not isinstance(value, str) and not (isinstance(value, int | float | Decimal) and math.isfinite(value)):
            raise UnusableRowError(f"{self.place}: '{column}' must be text or a finite number.")
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if self.format in ("csv", "xlsx") and _ERROR_VALUE.fullmatch(text.strip()):
            raise R2TError(f"{self.place}: '{column}' is the error value {text}. Format it as text and type it again.")
        if broken := _BROKEN_CHARACTER.search(text):
            raise UnusableRowError(f"{self.place}: '{column}' holds {broken[0]!a}, which is not text. Remove it.")
        return text.replace("\r\n", "\n").strip()


def read_table(path: Path, columns: Columns, kind: str, sheet: str | None = None) -> list[Row]:
    """Return the rows of a file that has the `columns`. A suffix that names no other format means CSV."""
    source = f"The {kind} {path}"
    content = read_limited(path, SIZE_LIMIT, kind)
    suffix = path.suffix.lower()
    if suffix == ".gz":
        content, suffix = _gunzipped(content, source), Path(path.stem).suffix.lower()
    if suffix == ".parquet":
        rows = _parquet_rows(content, source)
    elif suffix == ".xlsx":
        rows = _workbook_rows(content, columns, source, sheet)
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise R2TError(
                f"{source} is not UTF-8 text (byte {error.start}). Save it as UTF-8, or as .xlsx."
            ) from error
        rows = list(_json_rows(text, source)) if suffix in JSON_SUFFIXES else _csv_rows(text, columns, source)
    if not rows:
        raise R2TError(f"{source} has no rows. It needs at least one.")
    return rows


def is_blank(cell: object) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


@lru_cache(maxsize=1024, typed=True)
def column_name(header: Hashable) -> str:
    return re.sub(r"[\W_]+", "", str(header)[:_LONGEST_NAME].casefold())


def _has_header(records: Sequence[Record], columns: Columns) -> bool:
    return any(not _absent(cells, columns) for _, cells in records[:HEADER_SEARCH_ROWS])


def missing_columns(candidates: Sequence[Record], columns: Columns, source: str) -> R2TError:
    """Return the error for a table without the `columns`, naming the row that comes nearest to being its header."""
    place, header = min(candidates, key=lambda row: len(_absent(row[1], columns)), default=(source, []))
    absent = _absent(header, columns)
    missing = ", and none named ".join(" or ".join(map(repr, names[:3])) for names in absent)
    found = ", ".join(repr(str(cell)[:40]) for cell in header[:12]) or "nothing"
    return R2TError(f"{place}: no column named {missing} (found {found}). {_NAMING_CURE}")


def _rows_under_header(
    records: Iterable[Record], columns: Columns, format: Format, delimiter: str | None = None
) -> list[Row]:
    """Return the rows after the first that names the `columns`, less blank rows and repeats of that header."""
    filled = (record for record in records if not all(map(is_blank, record[1])))
    titles = []
    for place, cells in filled:
        if not _absent(cells, columns):
            header = [column_name(cell) for cell in cells]
            break
        titles.append((place, cells))
    while not header[-1]:  # Spreadsheets pad a row with unnamed columns.
        header.pop()
    wanted = [next(header.index(name) for name in map(column_name, names) if name in header) for names in columns]
    for place, cells in titles:
        if all(position < len(cells) and not is_blank(cells[position]) for position in wanted):
            raise R2TError(f"{place}: this looks like data, but is above the header. Move it below, or delete it.")
    rows = []
    for place, cells in filled:
        if not all(map(is_blank, cells[len(header) :])):
            quoting = f"Put double quotes around text that contains {delimiter!r}. " if delimiter else ""
            raise R2TError(f"{place}: more cells than the header's {len(header)}. {quoting}Give every column a name.")
        if delimiter and len(cells) <= max(wanted):  # Its other half would pass for a whole problem.
            raise R2TError(
                f"{place}: fewer cells than the header's {len(header)}. "
                "Put double quotes around text of several lines, or complete or delete the row."
            )
        padded = [*cells, *[""] * len(header)]
        if any(column_name(padded[position]) != header[position] for position in wanted):
            rows.append(Row.of(place, zip(header, padded, strict=False), format, delimiter))
    return rows


def _absent(header: Iterable[object], columns: Columns) -> list[Sequence[str]]:
    present = {column_name(cell) for cell in header}
    return [names for names in columns if present.isdisjoint(map(column_name, names))]


def _check_unpacked_size(size: int, source: str) -> None:
    if size > SIZE_LIMIT:
        raise R2TError(f"{source} unpacks to over the limit of {SIZE_LIMIT // MEGABYTE} MB. Use a part of it.")


def _gunzipped(content: bytes, source: str) -> bytes:
    try:
        with gzip.open(io.BytesIO(content)) as file:
            unpacked = file.read(SIZE_LIMIT + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise R2TError(f"{source} is damaged ({error}). Copy it again.") from error
    _check_unpacked_size(len(unpacked), source)
    return unpacked


def _json_rows(text: str, source: str) -> Iterator[Row]:
    is_array = text.lstrip().startswith("[")
    for line, part in enumerate([text] if is_array else io.StringIO(text, newline=None), start=1):
        part = part.lstrip("\ufeff").rstrip()  # Joined files keep their byte-order marks.
        if not part:
            continue
        try:
            parsed = _JSON_DECODER.decode(part)
        except json.JSONDecodeError as error:
            raise R2TError(
                f"{source}, line {line + error.lineno - 1}: not valid JSON ({error.msg}: column {error.colno}). "
                "Write one whole object per line, or one array, and double every backslash."
            ) from error
        except (ValueError, RecursionError) as error:
            raise R2TError(f"{source}, line {line}: {error}. Write one flat object per line.") from error
        for number, value in enumerate(parsed if is_array else [parsed], start=1):
            place = f"{source}, item {number}" if is_array else f"{source}, line {line}"
            if not isinstance(value, dict):
                raise R2TError(f"{place}: not a JSON object. Write one object per line.")
            yield Row.of(place, value.items(), "json")


def _without_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key is given twice")
    return record


# Numbers stay as they are written: 7.0 and 7.00 are answers of different precision.
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_repeated_keys)


def _csv_rows(text: str, columns: Columns, source: str) -> list[Row]:
    if not text.strip():
        return []
    # The default of 128 kB is less than a long problem. The setting is global, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), SIZE_LIMIT))
    tried: list[Record] = []
    for delimiter in DELIMITERS:
        top = list(islice(_csv_records(text[:MEGABYTE], delimiter, source, strict=False), HEADER_SEARCH_ROWS))
        if _has_header(top, columns):
            return _rows_under_header(_csv_records(text, delimiter, source, strict=True), columns, "csv", delimiter)
        tried += top
    raise R2TError(f"{missing_columns(tried, columns, source)} If it is not CSV, end its name in .jsonl or .parquet.")


def _csv_records(text: str, delimiter: str, source: str, *, strict: bool) -> Iterator[Record]:
    """Yield the place and the cells of each row that is not blank."""
    # Without strictness a stray quote would swallow the rows after it.
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    row = line = 1

    def place() -> str:
        return f"{source}, row {row}" + (f" (line {line})" if line != row else "")

    try:
        for cells in reader:
            if "".join(cells).strip():
                yield place(), cells
            row, line = row + 1, reader.line_num + 1
    except csv.Error as error:
        raise R2TError(
            f"{place()}: a quoted cell is not closed properly ({error}). "
            'Put double quotes around the whole cell, and write "" for each one inside it.'
        ) from error


def arrow_rows(table: pyarrow.Table, source: str) -> list[Row]:
    import pyarrow

    # As text, a float32 keeps its shortest digits, and 13.0 is 13.
    columns = [
        map(_written_out, each.cast("string").to_pylist()) if pyarrow.types.is_floating(each.type) else each.to_pylist()
        for each in table.columns
    ]
    return [
        Row.of(f"{source}, row {number}", zip(table.column_names, values, strict=True), "arrow")
        for number, values in enumerate(zip(*columns, strict=True), start=1)
    ]


def _written_out(number: str | None) -> str | None:
    """Undo Arrow's 1.23e+10, which as a gold answer would accept whatever rounds to it. A float holds 15 digits."""
    return f"{Decimal(number):f}" if number and re.search(r"e\+1[0-5]$", number) else number


def _parquet_rows(content: bytes, source: str) -> list[Row]:
    import pyarrow.parquet

    batches, size = [], 0
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        _check_unpacked_size(sum(group.total_byte_size for group in groups), source)
        cells = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        _check_unpacked_size(cells * CELL_BYTES, source)
        # A repeated text is stored once, so only reading shows its size.
        for batch in file.iter_batches(batch_size=16, use_threads=False):
            batches.append(batch)
            size += batch.get_total_buffer_size()
            _check_unpacked_size(size, source)
    except (pyarrow.ArrowException, OSError) as error:
        raise R2TError(f"{source} is damaged, or is not Parquet ({error}). Copy it again.") from error
    return arrow_rows(pyarrow.Table.from_batches(batches, file.schema_arrow), source)


def _workbook_rows(content: bytes, columns: Columns, source: str, sheet: str | None) -> list[Row]:
    import openpyxl

    try:
        _check_unpacked_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()), source)
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
        if sheet is not None:
            check_choice("sheet", sheet, [each.title for each in workbook.worksheets])
        chosen = [each for each in workbook.worksheets if sheet in (None, each.title)]
        sheets = {each.title: list(_sheet_records(each, f"{source}, sheet {each.title!r}")) for each in chosen}
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, SyntaxError, ValueError) as error:
        raise R2TError(f"{source} is damaged, or is not a workbook ({error}). Save it again as .xlsx.") from error
    fitting = [name for name, records in sheets.items() if _has_header(records, columns)]
    if len(fitting) > 1:
        raise R2TError(f"{source} has problems on the sheets {fitting}. Choose one with --metadata sheet=NAME.")
    if not fitting:
        tried = [record for records in sheets.values() for record in records[:HEADER_SEARCH_ROWS]]
        raise missing_columns(tried, columns, source)
    return _rows_under_header(sheets[fitting[0]], columns, "xlsx")


def _sheet_records(sheet: Any, source: str) -> Iterator[Record]:
    """Yield the rows that are not empty. A sheet's size counts every cell up to its farthest filled one."""
    sheet.reset_dimensions()  # The size that a sheet declares is often wrong.
    read = width = 0
    for number, cells in enumerate(sheet.values, start=1):
        filled = {position: cell for position, cell in enumerate(cells, start=1) if cell is not None}
        read += 1 + len(cells) + sum(len(str(cell)) for cell in filled.values())
        width = max([width, *filled])
        _check_unpacked_size(read + bool(filled) * number * width * CELL_BYTES, f"{source}, up to row {number},")
        if filled:
            values = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells[:width]]
            yield f"{source}, row {number}", ["" if value is None else value for value in values]

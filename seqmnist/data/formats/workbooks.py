"""Reading Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

from seqmnist.data.formats import file_io
from seqmnist.data.formats.ragged_rows import batch_rows, build_table
from seqmnist.data.formats.table import Table, format_value
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.errors import InputError


def read_workbook(path: Path, spec: TableSpec) -> Table:
    """Read the sheet that has at least five times as many values as any other."""
    from python_calamine import CalamineWorkbook

    if not (content := file_io.read_bytes(path)):
        raise InputError(f"{path} is empty.")
    with file_io.wrap_errors(path, "a workbook, and may be damaged or locked"):
        if zipfile.is_zipfile(io.BytesIO(content)):
            _check_archive(path, zipfile.ZipFile(io.BytesIO(content)))
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {name: _read_sheet(workbook, name) for name in workbook.sheet_names}
    sizes = {name: sum(len(row) - row.count("") for row in rows) for name, rows in sheets.items()}
    if not any(sizes.values()):
        raise InputError(f"{path} is empty.")
    name, *other_names = sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)
    if other_names and sizes[name] < 5 * sizes[other_names[0]]:
        raise InputError(
            f"{path}: the data could be on sheet {name} or {other_names[0]}. Save each sheet that "
            "you need as a file of its own."
        )
    rows = sheets[name]
    margin = min(index for row in rows for index, value in enumerate(row) if value != "")
    note = f"sheet {name} was read, and not {file_io.format_name_list(other_names)}"
    numbered_rows = enumerate((list(map(format_value, row[margin:])) for row in rows), 1)
    return build_table(path, batch_rows(numbered_rows), spec, [note] if other_names else [])


def _check_archive(path: Path, archive: zipfile.ZipFile) -> None:
    """Verify the checksums, which calamine does not, and the size with shared strings expanded."""
    file_io.check_size(path, sum(member.file_size for member in archive.infolist()))
    if damaged_member := archive.testzip():
        raise zipfile.BadZipFile(damaged_member)
    if "xl/sharedStrings.xml" in archive.namelist():
        sizes = dict(enumerate(map(len, archive.read("xl/sharedStrings.xml").split(b"<si>")[1:])))
        names = [name for name in archive.namelist() if name.startswith("xl/worksheets/sheet")]
        sheets = (re.findall(rb't="s"[^>]*>\s*<v>(\d{1,9})', archive.read(name)) for name in names)
        file_io.check_size(path, sum(sizes.get(int(id_), 0) for ids in sheets for id_ in ids))


def _read_sheet(workbook: Any, name: str) -> list[list[Any]]:
    """Return the rows, repeating each vertically merged field, as pandas saves an index."""
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:  # in .ods and .xlsb files
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        return sheet.to_python(skip_empty_area=False)
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows

"""Long files, which pyarrow parses, give the same tables and errors as short ones."""

import json

import pytest

from seqmnist import InputError
from seqmnist.data.formats import delimited
from seqmnist.data.formats.list_parsing import parse_lists
from seqmnist.data.formats.table_formats import open_table, read_number_table
from seqmnist.data.formats.table_spec import TableSpec
from tests.helpers import write_file

ROWS = "Report\n\nlabel,x,y\n" + "a,1.50,2\n" * 300
PIXEL_HEADER = "label," + ",".join(f"pixel{index}" for index in range(64)) + "\n"
PIXELS = PIXEL_HEADER + ("cat" + ",0,255" * 32 + "\n") * 300


def describe_table(path):
    try:
        table = read_number_table(path, TableSpec(), ("label",))
    except InputError as error:
        return str(error)
    columns = [list(table.get_column(index)) for index in range(table.width)]
    return table.header, columns, table.line_numbers.tolist(), table.notes, table.spec


@pytest.mark.parametrize(
    "content",
    [
        ROWS + "\n,,\n b , 007 ,3\n\n",
        ROWS + '"b, ""c"" \r\nd",1,2\ne,3,4',
        ROWS + 'b, "1,5",2\n',
        ROWS + '5" disk,1,2\n',
        ROWS + 'b,1,"2\nc,3,4\n',
        ROWS + '"b" c,1,2\n',
        ROWS + "b,1\n",
        ROWS + "b,1,2,3\n",
        ROWS + "\nSource: a survey,,\n",
        ROWS + "label,x,y\nb,1,2\nTotal,451,602\n",
        ROWS.replace(",", "\t") + '"b"\t1\t2\n"c\t3\t4\n',
        "label,x\n" + '"a\nb",1\n' * 300,
        PIXELS + "\ndog" + ",,1" * 32 + "\n",
        PIXELS + "dog" + ",007,1" * 32 + "\n",
        PIXELS + "dog" + ",256,0.5" * 32 + "\n",
        PIXELS + "Total" + ",0,1" * 32 + "\n",
        PIXELS + PIXELS,
    ],
    ids=range(17),
)
def test_pyarrow_and_line_splitter_agree(content, monkeypatch):
    path = write_file("a.csv", content.encode())
    monkeypatch.setattr(delimited, "_MAX_SPLIT_BYTES", len(content))
    expected = describe_table(path)
    monkeypatch.setattr(delimited, "_MAX_SPLIT_BYTES", 0)
    assert describe_table(path) == expected


def test_pixels_are_stored_as_bytes():
    path = write_file("a.csv", PIXELS + PIXELS.removeprefix(PIXEL_HEADER))
    table = read_number_table(path, TableSpec(), ("label",))
    assert table.data.schema.types == ["string"] + ["uint8"] * 64
    assert table.get_row(599)[:3] == ["cat", "0", "255"]


@pytest.mark.parametrize(
    ("last_row", "expected_id", "expected_tags"),
    [
        ({"id": "2031-01-02T03:04", "tags": [" C"]}, "2031-01-02T03:04", ["C"]),
        ({"id": "b", "tags": [None, "C"]}, "b", ["masked", "C"]),
        ({"id": 2.5, "tags": [7]}, "2.5", ["7"]),
        ({"id": "\udc80", "tags": []}, "?", []),
    ],
)
def test_json_lines_keep_their_spelling(last_row, expected_id, expected_tags):
    rows = [{"id": "2031-01-01", "tags": ["A", "B"]}, last_row]
    table = open_table(write_file("a.jsonl", "\n".join(map(json.dumps, rows))), TableSpec())
    assert list(table.get_column(0)) == ["2031-01-01", expected_id]
    assert parse_lists(table, 1, "masked") == [["A", "B"], expected_tags]

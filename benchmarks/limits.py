"""Small files and options that exceed resource limits. `faults.py` checks their rejection."""

import gzip
import io
import json
import struct
import zipfile
import zlib

import numpy as np
import openpyxl
import pyarrow as pa
from pyarrow import parquet

from tests.helpers import write_file

_OVERSIZED_CELL_SOURCE = """
from seqmnist.cells import *

class Endless(Cell):
    def weights(self, I, H, T):
        return {"kernel": orthogonal(I, H)}

    def step(self, w, x, h):
        for _ in range(20_000):
            h = tanh(concat(x, h) @ w.kernel)
        return h
"""
_ODS_CONTENT = """<office:document-content
xmlns:office="o" xmlns:table="t" xmlns:text="x"><office:body>
<office:spreadsheet><table:table table:name="a"><table:table-row
table:number-rows-repeated="1000000"><table:table-cell table:number-columns-repeated="16000"
office:value-type="float" office:value="1"/></table:table-row></table:table></office:spreadsheet>
</office:body></office:document-content>"""


def write_oversized_inputs():
    """Write the files beside the example data. Return the `train` flags of each case."""
    write_file("endless.py", _OVERSIZED_CELL_SOURCE)
    files = {
        "image": _write_image_files(),
        "text": _write_text_files(),
        "frames": _write_frame_files(),
    }
    return [
        "--hidden 1000000",
        "--hidden 8192 --layers 4",
        "--hidden 4096",
        "--sequence pixels --batch-size 55000",
        "--noise-padding 100000 --batch-size 1000",
        "--cell lmu --cell-option order=1000000",
        "--cell endless:Endless",
        "--cell examples.own_cell:LeakyGated --hidden 8192 --layers 4",
        "--cell deltanet --hidden 8192",
        "--cell mamba --cell-option state_size=1000000",
        "--cell gla --cell-option heads=100000000",
        "--cell mlstm --hidden 1024 --sequence pixels --batch-size 1000",
        "--engine torch --hidden 8192 --layers 4",
        "--data parity:1000000",
        "--data mqar:10000 --batch-size 100000",
        "--data parity:40 --test-lengths 1000000",
        "--data adding:1000000",
        "--data adding:10000 --batch-size 100000",
        "--data copying:1000 --train-size 1000000000",
        "--task forecast --data data/sales.csv --horizon 100000",
        "--task forecast --data data/sales.csv --horizon 7 --lookback 1000000",
        *(f"--task {task} --data {name}" for task, names in files.items() for name in names),
    ]


def _write_image_files():
    write_file("idx/train-images-idx3-ubyte", struct.pack(">4I", 2051, 2**31, 28, 28))
    write_file("zeros.csv.gz", gzip.compress(bytes(1 << 26), 1) * 160)
    np.savez_compressed("wide.npz", x=np.zeros((3, 2000, 2000), np.uint8), y=[0, 1, 0])

    def encode_png_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    png_header = encode_png_chunk(b"IHDR" + struct.pack(">2I5B", 100_000, 100_000, 8, 0, 0, 0, 0))
    write_file(
        "images/a/1.png",
        b"\x89PNG\r\n\x1a\n" + png_header + encode_png_chunk(b"IDAT") + encode_png_chunk(b"IEND"),
    )
    return ["idx", "zeros.csv.gz", "wide.npz", "images"]


def _write_text_files():
    write_file("nested.json", "[" * 10**6)
    write_file(
        "keys.jsonl", "".join(json.dumps({f"key{index}": "a"}) + "\n" for index in range(100_000))
    )
    repeated_text = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["word " * 200_000])
    table = pa.table({"text": repeated_text, "label": np.arange(100_000) % 2})
    parquet.write_table(table, "one_text_repeated.parquet", store_schema=False)
    parquet.write_table(table, "one_category_repeated.parquet")

    _write_workbook(
        "far_corner.xlsx", [["label", "text"], ["a", "b"]], distant_address="XFD1048576"
    )
    _write_workbook("one_text_repeated.xlsx", [["label", "text"], ["a", "word " * 6000]])
    with zipfile.ZipFile("one_text_repeated.xlsx") as workbook:
        members = {name: workbook.read(name) for name in workbook.namelist()}
    row_xml = b'<row><c t="s"><v>2</v></c><c t="s"><v>3</v></c></row>'
    strings = "".join(f"<si><t>{text}</t></si>" for text in ("label", "text", "a", "word " * 6000))
    members["xl/sharedStrings.xml"] = f"<sst>{strings}</sst>".encode()
    sheet = "xl/worksheets/sheet1.xml"
    members[sheet] = members[sheet].replace(b"</sheetData>", row_xml * 500_000 + b"</sheetData>")
    _write_zip("one_text_repeated.xlsx", members)
    mime_type = "application/vnd.oasis.opendocument.spreadsheet"
    manifest = {
        "mimetype": mime_type,
        "META-INF/manifest.xml": "<manifest:manifest></manifest:manifest>",
    }
    _write_zip("one_cell_repeated.ods", manifest | {"content.xml": _ODS_CONTENT})
    return [
        "nested.json", "keys.jsonl", "one_text_repeated.parquet", "one_category_repeated.parquet",
        "far_corner.xlsx", "one_text_repeated.xlsx", "one_cell_repeated.ods",
    ]  # fmt: skip


def _write_frame_files():
    npy_header = io.BytesIO()
    metadata = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6, 3)}
    np.lib.format.write_array_header_1_0(npy_header, metadata)
    write_file("header_only.npy", npy_header.getvalue())
    _write_zip("header_only.npz", {"x.npy": npy_header.getvalue(), "y.npy": npy_header.getvalue()})
    write_file("sparse.arff", "@attribute a real\n@attribute b real\n@data\n{999999999999 1}\n")
    frames = np.zeros((4_000_002, 1), np.float32)
    np.savez_compressed("long.npz", x=frames, y=np.arange(len(frames)) % 2, lengths=[2_000_001] * 2)
    null_table = pa.table({"x": pa.nulls(10**8), "label": pa.nulls(10**8)})
    parquet.write_table(null_table, "empty_rows.parquet")
    return ["header_only.npy", "header_only.npz", "sparse.arff", "long.npz", "empty_rows.parquet"]


def _write_workbook(name, rows, distant_address=None):
    workbook = openpyxl.Workbook()
    for values in rows:
        workbook.active.append(values)
    if distant_address:
        workbook.active[distant_address] = 1
    workbook.save(name)


def _write_zip(name, members):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)

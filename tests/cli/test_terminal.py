"""Shell quoting and output encoding."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from seqmnist.utils import terminal


@pytest.mark.parametrize(
    ("path", "expected"), [(r"runs\a-1", r"runs\a-1"), (r"my runs\a&b", r'"my runs\a&b"')]
)
def test_quote_for_shell_uses_cmd_syntax_on_windows(path, expected, monkeypatch):
    monkeypatch.setattr(terminal, "sys", SimpleNamespace(platform="win32"))
    assert terminal.quote_for_shell(path) == expected


@pytest.mark.parametrize(
    ("is_encoding_explicit", "expected"), [(False, "▁█ 数".encode()), (True, b"_# \\u6570")]
)
def test_redirected_output_preserves_sparklines(is_encoding_explicit, expected, monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    if is_encoding_explicit:
        monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    output_path = Path("output.txt")
    with output_path.open("w", encoding="cp1252") as output_file:
        monkeypatch.setattr(terminal, "sys", SimpleNamespace(stdout=output_file, stderr=None))
        terminal.configure_output_encoding()
        output_file.write("▁█ 数")
    assert output_path.read_bytes() == expected

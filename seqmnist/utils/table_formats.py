"""A table type, and its rendering as CSV, Markdown, LaTeX or HTML. All text is escaped."""

import csv
import html
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from seqmnist.utils.terminal import escape_to_single_line

_OPERAND = r"(\$?[A-Z]{1,3}\$?)?\d+(\.\d+)?%?"  # a number or a cell reference
# A sign alone, or before a plain word as in -LRB- or @name, computes nothing.
_FORMULA = re.compile(
    rf"""\s*(
        =\s*\S
        | [-+@](?=.*\w).*[(|!"\[]  # a function call, a link to a program or a file, or a string
        | [-+@][-+\s]*{_OPERAND}\s*($|[-+*/^&=<>:]+\s*{_OPERAND})
    )""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?%?", re.IGNORECASE)
# An underscore between two alphanumeric characters is not markup.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # After a row's closing \\, these would be parsed as its arguments.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
    }
)
_MARKDOWN_EMPHASIS = {"best": "**{}**", "undecided": "*{}*"}
_LATEX_EMPHASIS = {"best": r"\textbf{{{}}}", "undecided": r"\underline{{{}}}"}
_HTML_EMPHASIS = {"best": "<b>{}</b>", "undecided": "<u>{}</u>"}


@dataclass(frozen=True)
class TableEntry:
    text: str = ""
    sort_value: float | None = None  # set for numeric entries
    verdict: str = ""  # "best" and "undecided" are emphasized


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[TableEntry]]
    units: list[str] = field(default_factory=list)  # an optional second header row
    footer: list[list[TableEntry]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def numeric_columns(self) -> list[int]:
        """The indices of the columns that hold numbers, which are right-aligned."""
        return [
            index
            for index, column in enumerate(zip(*self.rows, strict=True))
            if any(entry.sort_value is not None for entry in column)
        ]


def render_csv(rows: Sequence[Sequence[Any]]) -> str:
    """Render `rows` as CSV. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return output.getvalue()


def _escape_formula(value: Any) -> Any:
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def escape_markdown(text: str) -> str:
    return html.escape(_MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_to_single_line(text)), quote=False)


def render_markdown(table: Table) -> str:
    """Render the title, table and notes. Units follow the column names in parentheses."""

    def render_entry(entry: TableEntry) -> str:
        return _MARKDOWN_EMPHASIS.get(entry.verdict, "{}").format(escape_markdown(entry.text))

    header = table.header
    if table.units:
        names_and_units = zip(header, table.units, strict=True)
        header = [f"{name} ({unit})" if unit else name for name, unit in names_and_units]
    numeric_columns = table.numeric_columns
    rows: list[Iterable[str]] = [
        map(escape_markdown, header),
        ["---:" if index in numeric_columns else "---" for index in range(len(header))],
        *(map(render_entry, row) for row in table.rows + table.footer),
    ]
    title = f"**{escape_markdown(table.title)}**"
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([title, body, *map(escape_markdown, table.notes)])


def render_latex_comment(text: str) -> str:
    return f"% {escape_to_single_line(text)}"


def render_latex(table: Table) -> str:
    """Render a booktabs `tabular`, preceded by the title and notes as comments."""

    def render_entry(entry: TableEntry) -> str:
        text = escape_to_single_line(entry.text).translate(_LATEX_ESCAPES)
        return _LATEX_EMPHASIS.get(entry.verdict, "{}").format(text)

    def render_rows(rows: list[list[TableEntry]]) -> list[str]:
        return [" & ".join(map(render_entry, row)) + r" \\" for row in rows]

    header_rows = [list(map(TableEntry, row)) for row in (table.header, table.units) if row]
    numeric_columns = table.numeric_columns
    alignment = "".join(
        "r" if index in numeric_columns else "l" for index in range(len(table.header))
    )
    lines = [render_latex_comment(text) for text in (table.title, *table.notes)]
    lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *render_rows(header_rows)]
    for rows in (table.rows, table.footer):
        if rows:
            lines += [r"\midrule", *render_rows(rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def render_html(table: Table, sortable: bool) -> str:
    """Render the table and its notes. With `sortable`, each column name is a button.

    Emphasis uses tags rather than CSS, so that it shows in a notebook.
    """
    numeric_columns = table.numeric_columns

    def render_tag(tag: str, column_index: int, content: str, sort_value: float | None) -> str:
        alignment = "right" if column_index in numeric_columns else "left"
        sort_attribute = "" if sort_value is None else f' data-value="{sort_value}"'
        return f'<{tag} style="text-align: {alignment}"{sort_attribute}>{content}</{tag}>'

    def render_heading(column_index: int, name: str) -> str:
        content = html.escape(name)
        if sortable:
            content = f"<button>{content}</button>"
        if table.units:
            content += f"<br><small>{html.escape(table.units[column_index])}</small>"
        return render_tag("th", column_index, content, None)

    def render_entry(column_index: int, entry: TableEntry) -> str:
        content = _HTML_EMPHASIS.get(entry.verdict, "{}").format(html.escape(entry.text))
        if column_index == 0:  # CSS cannot limit the width of a table cell itself
            content = f"<span>{content}</span>"
        return render_tag("td", column_index, content, entry.sort_value)

    def render_row(row: list[TableEntry]) -> str:
        return f"<tr>{''.join(render_entry(index, entry) for index, entry in enumerate(row))}</tr>"

    header = "".join(render_heading(index, name) for index, name in enumerate(table.header))
    body = "\n".join(map(render_row, table.rows))
    footer = "\n".join(map(render_row, table.footer))
    notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in table.notes)
    return (
        f"<div><table><thead><tr>{header}</tr></thead>\n<tbody>{body}</tbody>\n"
        f"<tfoot>{footer}</tfoot></table></div>{notes}"
    )

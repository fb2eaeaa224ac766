"""Creates and saves Matplotlib figures in one style. Matplotlib is imported on first use."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqmnist.errors import InputError
from seqmnist.utils.output_files import check_output, write_output

_FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_FALLBACK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")


def check_figure_path(path: Path) -> None:
    """Raise InputError unless `path` is a valid output with a figure format's suffix."""
    if path.suffix.lower() not in _FIGURE_SUFFIXES:
        raise InputError(f"{path}: a plot's name must end in {', '.join(_FIGURE_SUFFIXES)}.")
    check_output(path)


@contextlib.contextmanager
def create_figure(width: float, height: float) -> Iterator[Any]:
    """Yield a figure of `width` by `height` inches. The style applies only inside the block."""
    import matplotlib
    from matplotlib import figure, font_manager

    installed_fonts = font_manager.get_font_names()
    fallback_fonts = [name for name in _FALLBACK_FONTS if name in installed_fonts]
    style: Any = {
        "font.family": ["DejaVu Sans", *fallback_fonts],
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.parse_math": False,  # a $ in user text must not start mathtext
        "pdf.fonttype": 42,  # TrueType, so that text stays searchable
    }
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        yield figure.Figure(figsize=(width, height), dpi=150, layout="constrained")


def encode_figure(figure: Any, file_format: str) -> bytes:
    """Return `figure` encoded as `file_format`: "png", "svg" or "pdf"."""
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=figure.dpi)
    return content.getvalue()


def save_figure(figure: Any, path: Path) -> None:
    """Write `figure` to `path`, in the format of its suffix."""
    write_output(path, encode_figure(figure, path.suffix.lower()[1:]))

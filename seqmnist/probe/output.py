"""Serializes probes and writes them to files."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seqmnist.errors import InputError
from seqmnist.probe.data import ProbeData
from seqmnist.probe.html import render_probe_page
from seqmnist.probe.plots import draw_probe_figure
from seqmnist.storage.private_paths import get_model_paths
from seqmnist.utils.output_files import write_output
from seqmnist.utils.plotting import encode_figure

_FILE_FORMATS = ("html", "npz", "png", "svg", "pdf")


def serialize_probes(probes: Sequence[ProbeData], file_format: str) -> bytes:
    """Return `probes` encoded as `file_format`. The "npz" format holds only the first probe."""
    if file_format == "html":
        return render_probe_page(probes).encode()
    if file_format == "npz":
        buffer = io.BytesIO()
        np.savez(buffer, **probes[0].arrays)  # type: ignore[arg-type]
        return buffer.getvalue()
    with draw_probe_figure(probes) as figure:
        return encode_figure(figure, file_format)


def save_probes(probes: Sequence[ProbeData], path: Path, file_format: str | None = None) -> None:
    """Write `probes` to `path` as `file_format`, which defaults to the suffix of `path`.

    Raises InputError if `path` would overwrite a probe's model or input.
    """
    file_format = file_format or path.suffix.lower()[1:]
    if file_format not in _FILE_FORMATS:
        raise InputError(f"{path}: the name must end in .{', .'.join(_FILE_FORMATS)}.")
    protected_paths: list[str | Path] = []
    for probe in probes:
        protected_paths += get_model_paths(probe.model.path, probe.model.config, path)
        protected_paths += [probe.example.source, probe.example.input_path]
    write_output(path, serialize_probes(probes, file_format), protected_paths)

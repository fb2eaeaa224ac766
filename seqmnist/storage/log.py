"""A run's log files: metrics.csv, train.log and the TensorBoard event file.

They are appended to, because other programs keep them open during training. The rows in the last
checkpoint are authoritative, so a resumed run first rewrites the two text files from them.
"""

import contextlib
import csv
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from seqmnist.errors import SeqmnistError, import_optional_dependency
from seqmnist.storage.run import MetricsRow, Run

_EVENT_FILE_NAME = "events.out.tfevents.0.seqmnist"
_RECORD_LENGTH = struct.Struct("<Q")
_RECORD_OVERHEAD_BYTES = 16  # the length and two checksums


class LogWriter:
    """Writes rows to the log files of `run`. `format_row` returns a line of train.log."""

    def __init__(
        self, run: Run, format_row: Callable[[MetricsRow], str], tensorboard: bool
    ) -> None:
        self._format_row = format_row
        self._columns: list[str] = []
        self._writers = {
            run.path / "metrics.csv": self._write_csv,
            run.path / "train.log": self._write_text,
        }
        self._row_counts = dict.fromkeys(self._writers, 0)
        if tensorboard:
            path = run.path / _EVENT_FILE_NAME
            self._writers[path] = _append_events
            event_count = _truncate_partial_event(path)
            self._row_counts[path] = max(0, event_count - 1)  # the first event is the file version

    def write(self, rows: list[MetricsRow]) -> None:
        """Append the new `rows` to each file. A locked file is updated by a later call."""
        for path, write_rows in self._writers.items():
            with _handle_write_errors(path):
                write_rows(path, rows, self._row_counts[path])
                self._row_counts[path] = max(self._row_counts[path], len(rows))

    def get_incomplete_files(self, rows: list[MetricsRow]) -> list[Path]:
        """Return the files that do not contain all of `rows`."""
        return [path for path, row_count in self._row_counts.items() if row_count < len(rows)]

    def _write_csv(self, path: Path, rows: list[MetricsRow], start_index: int) -> None:
        if rows and list(rows[-1]) != self._columns:  # a run of an older format gains columns
            start_index = 0
        with path.open("a" if start_index else "w", encoding="utf-8", newline="") as file:
            self._columns = list(rows[-1]) if rows else []
            writer = csv.DictWriter(file, self._columns, extrasaction="ignore", lineterminator="\n")
            if rows and not start_index:
                writer.writeheader()
            writer.writerows(rows[start_index:])

    def _write_text(self, path: Path, rows: list[MetricsRow], start_index: int) -> None:
        with path.open("a" if start_index else "w", encoding="utf-8") as file:
            file.writelines(self._format_row(row) + "\n" for row in rows[start_index:])


@contextlib.contextmanager
def _handle_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:  # on Windows, another program has locked the file
        pass
    except OSError as error:
        raise SeqmnistError(f"cannot write {path}: {error.strerror}.") from error


def _append_events(path: Path, rows: list[MetricsRow], start_index: int) -> None:
    """Append an event per row. The file is never rewritten: TensorBoard keeps a read offset."""
    event_module = import_optional_dependency("tensorboard.compat.proto.event_pb2")
    writer_module = import_optional_dependency("tensorboard.summary.writer.record_writer")
    with path.open("ab") as file:
        writer = writer_module.RecordWriter(file)
        now = time.time()
        if not file.tell():
            version_event = event_module.Event(wall_time=now, file_version="brain.Event:2")
            writer.write(version_event.SerializeToString())
        for row in rows[start_index:]:
            wall_time = now - rows[-1]["seconds"] + row["seconds"]
            event = event_module.Event(wall_time=wall_time, step=int(row["step"]))
            for name in sorted(row.keys() - {"step", "seconds"}):
                event.summary.value.add(tag=name.replace("_", "/", 1), simple_value=row[name])
            writer.write(event.SerializeToString())


def _truncate_partial_event(path: Path) -> int:
    """Remove an event that a crash left incomplete. Return the number of complete events."""
    event_count = 0
    offset = 0
    with _handle_write_errors(path), path.open("a+b") as file:
        file.seek(0)
        content = file.read()
        while offset + _RECORD_LENGTH.size <= len(content):
            record_size = _RECORD_LENGTH.unpack_from(content, offset)[0] + _RECORD_OVERHEAD_BYTES
            if offset + record_size > len(content):
                break
            event_count += 1
            offset += record_size
        file.truncate(offset)
    return event_count

"""Where results go. A file is only ever appended to, so a killed run can go on in it."""

import fcntl
import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rollout.cli import lines
from rollout.cli.audit import Audit
from rollout.cli.rows import Row
from rollout.cli.summary import Summary
from rollout.errors import RequestError
from rollout.weights.checkpoint import shards

_SAMPLES, _SAMPLE_BYTES = 1024, 512


def run_id(settings: Mapping[str, Any], weights: Path) -> str:
    """A digest of the settings given and of bytes from all over the weights. It is part of the
    format, so it holds no default or version, nor the model's path."""
    digest = hashlib.blake2b(json.dumps(settings, sort_keys=True).encode(), digest_size=8)
    for path in shards(weights):
        with path.open("rb") as shard:
            size = path.stat().st_size
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(shard.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


class Output:
    def __init__(self, file: IO[bytes], name: str, run: str, *, can_resume: bool) -> None:
        self._file, self._name, self._run, self._can_resume = file, name, run, can_resume
        self.rows_found = 0

    def clear(self) -> None:
        if self._can_resume:
            self._file.truncate(0)

    def write(self, row: Row, result: Mapping[str, Any]) -> None:
        self._file.write(lines.encoded(lines.merged(self._run, row.fields, result)))
        self._file.flush()

    def require_same_run(self) -> None:
        """Reads only the first line, so it can come before the model is loaded."""
        if self._can_resume:
            self._file.seek(0)
            self._own_line(self._file.readline(), 1)

    def resume(
        self, rows: Iterator[Row], audit: Audit, summary: Summary, *, has_gaps: bool
    ) -> tuple[Iterator[Row], int]:
        """Checks the lines already there against the rows. Returns the rows from the last one that
        has a line, and how many lines that one has. With `has_gaps`, a row may have none."""
        if not self._can_resume:
            return rows, 0
        self._file.seek(0)
        row, count, size = None, 0, 0
        for number, text in enumerate(self._file, 1):
            if (line := self._own_line(text, number)) is None:
                break
            while row is None or row.index < line["prompt_index"]:
                if row is not None and count == 0:
                    if not has_gaps:
                        raise self._refusal(f"it has nothing for the input's {row.place}")
                    audit.skipped(row)
                if (row := next(rows, None)) is None:
                    raise self._refusal(f"its line {number} is for a row past the input's end")
                count = 0
            is_same = isinstance(row.value, dict) and lines.is_written_for(line, row.value)
            if not is_same or row.index != line["prompt_index"]:
                raise self._refusal(f"its line {number} is not for the input's {row.place}")
            if count == 0:
                audit.written(row, line)
            summary.add(row, lines.own_result(line, row.fields))
            count, size = count + 1, size + len(text)
        audit.report(self._name)
        self._file.truncate(size)
        self.rows_found = row.index + 1 if row else 0
        return itertools.chain([row] if row else [], rows), count

    def _own_line(self, text: bytes, number: int) -> dict[str, Any] | None:
        """None for a last line that was cut short."""
        start = lines.encoded(lines.marker(self._run)).removesuffix(b"}\n")
        if not start.startswith(text.rstrip(b"\0")[: len(start)]):
            is_ours = text.startswith(start.partition(b",")[0] + b",")
            cause = "other weights or settings" if is_ours else "something else"
            raise self._refusal(f"its line {number} was written by {cause}")
        if not text.endswith(b"\n"):
            return None
        try:
            line: dict[str, Any] = json.loads(text)
            line["prompt_index"] = int(line["prompt_index"])
        except (ValueError, LookupError, TypeError) as error:
            raise self._refusal(f"its line {number} is damaged") from error
        return line

    def _refusal(self, cause: str) -> RequestError:
        return RequestError(
            f"cannot go on in {self._name}, as {cause}; choose another output, or pass --overwrite"
        )


@contextmanager
def open_output(name: str, source: IO[bytes] | None, run: str) -> Iterator[Output]:
    if name == "-":
        yield Output(sys.stdout.buffer, name, run, can_resume=False)
        return
    path = Path(name)
    can_resume = not path.exists() or (path.is_file() and not name.startswith("/dev/std"))
    with path.open("a+b" if can_resume else "ab") as file:
        if can_resume:
            if source and os.path.sameopenfile(file.fileno(), source.fileno()):
                raise RequestError(f"{name} is the input too; choose another output")
            _lock(file, name)
        yield Output(file, name, run, can_resume=can_resume)


def _lock(file: IO[bytes], name: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise RequestError(f"another run is writing to {name}") from error
    except OSError:
        pass  # Some network file systems have no locks.

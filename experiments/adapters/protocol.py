"""The part of the adapter protocol that the Python adapters share. docs/adapters.md specifies it."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

Row = dict[str, Any]

COLUMNS = {
    "op": "VARCHAR", "epoch": "BIGINT", "click_id": "VARCHAR", "ts": "BIGINT", "ad_id": "VARCHAR", "country": "VARCHAR",
    "price_micros": "BIGINT", "user_id": "VARCHAR", "ip": "VARCHAR",
}  # fmt: skip
BLANK = {name: 0 if kind == "BIGINT" else "" for name, kind in COLUMNS.items()}
# An engine without barriers gets a last click on an ad of this name and the epoch's number, whose row ends the answer.
MARKER = "~barrier "

# Engines log to stdout, so the protocol keeps that to itself and gives them stderr.
OUT = os.fdopen(os.dup(1), "w", encoding="utf-8")
os.dup2(2, 1)


def send(op: str, **fields: object) -> None:
    OUT.write(json.dumps({"op": op, **fields}) + "\n")
    if op not in ("set", "commit"):
        OUT.flush()


def send_row(row: Sequence[Any]) -> None:
    """Sets a row, given as its key and then its value."""
    send("set", key=list(row[:-1]), value=row[-1])


def start(name: str, package: str, settings: str, lacks: list[str]) -> tuple[str, Path, int]:
    """Says hello, and returns the view, the folder for state and the number of workers."""
    send("hello", name=name, version=version(package), settings=settings, lacks=lacks)
    message = json.loads(sys.stdin.buffer.readline())
    return message["view"], Path(message["dir"]), message["workers"]


def epochs(is_marked: bool) -> Iterator[tuple[int, list[Row]]]:
    """Yields each epoch's number and its rows, with every column."""
    rows: list[Row] = []
    for row in map(json.loads, sys.stdin.buffer):
        if row["op"] != "barrier":
            rows.append(row)
            continue
        epoch, name = row["epoch"], f"{MARKER}{row['epoch']}"
        if is_marked:
            rows.append({"op": "click", "click_id": name, "ad_id": name, "price_micros": 1})
        yield epoch, [{**BLANK, **row, "epoch": epoch} for row in rows]
        rows = []


def marked_epoch(row: Sequence[Any]) -> int | None:
    """Returns the epoch whose marker a row of a view counts, if any."""
    return next((int(it[len(MARKER) :]) for it in row[:2] if isinstance(it, str) and it.startswith(MARKER)), None)


def write_whole(path: Path, rows: Sequence[object]) -> None:
    """Writes JSON lines so that the file appears all at once."""
    hidden = path.with_name(f".{path.name}")
    hidden.write_text("".join(json.dumps(row) + "\n" for row in rows))
    hidden.rename(path)

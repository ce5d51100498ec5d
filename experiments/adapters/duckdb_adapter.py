"""DuckDB, which stores each epoch in one transaction, and then runs semantics.sql on everything."""

from pathlib import Path
from typing import Any

import protocol

view, folder, workers = protocol.start("DuckDB, recomputing", "duckdb", "a database file; semantics.sql", [])

import duckdb  # noqa: E402

database = duckdb.connect(folder / "clicks.duckdb", config={"threads": workers})
if not database.sql("SHOW TABLES").fetchall():
    columns = ", ".join(f"{name} {kind}" for name, kind in protocol.COLUMNS.items())
    semantics = Path(__file__).with_name("semantics.sql").read_text()
    database.execute(f"BEGIN; CREATE TABLE input ({columns}); {semantics}; COMMIT")
protocol.send("ready", epoch=database.sql("SELECT COALESCE(MAX(epoch), 0) FROM input").fetchall()[0][0])

shown: set[tuple[Any, ...]] = set()
for epoch, rows in protocol.epochs(is_marked=False):
    protocol.write_whole(folder / "epoch.jsonl", rows)
    file = [str(folder / "epoch.jsonl"), protocol.COLUMNS]
    database.execute("INSERT INTO input FROM read_json(?, columns = ?, format = 'newline_delimited')", file)
    now = set(database.sql(f"SELECT * FROM {view}").fetchall())
    for row in [*((*old[:-1], 0) for old in shown - now), *(now - shown)]:
        protocol.send_row(row)
    shown = now
    protocol.send("commit")
    protocol.send("done", epoch=epoch)

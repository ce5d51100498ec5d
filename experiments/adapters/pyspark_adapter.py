"""Spark Structured Streaming, as its guide advises: dropDuplicates, then an aggregation in update mode.

It has no watermark, so it forgets no id and drops no late click. Spark keeps the first copy of an id. It cannot
aggregate the output of an operator that retracts, so it takes no corrections.
"""

import json
import os
import sys
from pathlib import Path

import protocol

SETTINGS = "dropDuplicates without a watermark; update mode; a file for each epoch; checkpoints; foreachBatch"
view, folder, workers = protocol.start("Spark", "pyspark", SETTINGS, ["corrections", "top", "validity"])

from pyspark.sql import DataFrame, SparkSession, functions  # noqa: E402

source, sink = folder / "input", folder / "output"


def numbered(files: Path) -> list[Path]:
    files.mkdir(exist_ok=True)
    return sorted(files.glob("[0-9]*"))


def commit(batch: DataFrame, number: int) -> None:
    """Writes a batch under its number, so that it does no harm if Spark runs it again."""
    rows = [list(row) for row in batch.collect()]
    protocol.write_whole(sink / f"{number:09}", rows)
    show(rows)
    protocol.send("commit")
    for epoch in filter(None, map(protocol.marked_epoch, rows)):
        if epoch > stored:
            protocol.send("done", epoch=epoch)


def show(rows: list[list[object]]) -> None:
    for row in rows:
        if not protocol.marked_epoch(row):
            protocol.send_row(row)


stored = len(numbered(source))
for file in numbered(sink):
    show([json.loads(line) for line in file.open()])

os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
builder = SparkSession.builder.master(f"local[{workers}]").config("spark.sql.shuffle.partitions", workers)
spark = builder.config("spark.ui.enabled", "false").config("spark.local.dir", str(folder / "local")).getOrCreate()
schema = ", ".join(f"{name} {kind.replace('VARCHAR', 'STRING')}" for name, kind in protocol.COLUMNS.items())
clicks = spark.readStream.schema(schema).json(str(source)).dropDuplicates(["click_id"])
clicks = clicks.withColumn("minute_start", clicks.ts - clicks.ts % 60000)
if view == "cost":
    totals = clicks.groupBy("ad_id", "minute_start").agg(functions.sum("price_micros"))
else:
    totals = clicks.groupBy("ad_id", "country", "minute_start").count()
writer = totals.writeStream.outputMode("update").option("checkpointLocation", str(folder / "checkpoints"))
writer.foreachBatch(commit).start().processAllAvailable()
protocol.send("ready", epoch=stored)
for epoch, rows in protocol.epochs(is_marked=True):
    protocol.write_whole(source / f"{epoch:09}", rows)

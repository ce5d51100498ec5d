"""Flink SQL with updating queries: a Top-N picks each id's winner, and no window drops a late click.

Flink's sinks commit at checkpoints, which know nothing of epochs, so this claims no atomicity. It runs with a
parallelism of 1, so that a marker cannot overtake its epoch, and it recovers by a replay.
"""

import json
import os
import threading

import protocol

SETTINGS = "SQL; parallelism 1; heap state; a file for each epoch, polled every 10 ms; no checkpoints"
view, folder, _ = protocol.start("Flink", "apache-flink", SETTINGS, ["atomicity"])

from pyflink.table import EnvironmentSettings, TableEnvironment  # noqa: E402

COUNTED = """
SELECT *, ts - MOD(ts, 60000) AS minute_start, IF(user_id = '', click_id, CONCAT('user ', user_id)) AS person FROM (
    SELECT *, ROW_NUMBER() OVER (
        PARTITION BY click_id ORDER BY precedence, ts, ad_id, country, price_micros, user_id, ip
    ) AS place
    FROM (SELECT *, IF(op = 'click', 0, -`epoch`) AS precedence FROM `input`)
) WHERE place = 1 AND op <> 'void'"""

VIEWS = {
    "counts": "SELECT ad_id, country, minute_start, COUNT(*) FROM counted GROUP BY ad_id, country, minute_start",
    "cost": "SELECT ad_id, minute_start, SUM(price_micros) FROM counted GROUP BY ad_id, minute_start",
    "top": f"""
        SELECT place, ad_id, clicks FROM (
            SELECT *, ROW_NUMBER() OVER (PARTITION BY marker ORDER BY clicks DESC, ad_id) AS place FROM (
                SELECT ad_id, IF(ad_id LIKE '{protocol.MARKER}%', ad_id, '') AS marker, COUNT(*) AS clicks
                FROM counted GROUP BY ad_id
            )
        ) WHERE place <= 10""",
    # Flink has no OVER windows on an updating table, so the rules are joins. Each click joins itself too.
    "validity": """
        SELECT ad_id, reason, minute_start, COUNT(*) FROM (
            SELECT near.ad_id, near.minute_start, TRIM(CASE
                WHEN near.ip <> '' AND rates.clicks >= 8 THEN 'ip_rate' WHEN near.clicks > 1 THEN 'repeat' ELSE ''
            END) AS reason
            FROM (
                SELECT a.click_id, a.ad_id, a.minute_start, a.ip, COUNT(*) AS clicks
                FROM counted a JOIN counted b ON a.ad_id = b.ad_id AND a.person = b.person
                WHERE a.ts - b.ts <= 10000 AND (b.ts < a.ts OR (b.ts = a.ts AND b.click_id <= a.click_id))
                GROUP BY a.click_id, a.ad_id, a.minute_start, a.ip
            ) near JOIN (
                SELECT ad_id, minute_start, ip, COUNT(*) AS clicks FROM counted GROUP BY ad_id, minute_start, ip
            ) rates ON near.ad_id = rates.ad_id AND near.minute_start = rates.minute_start AND near.ip = rates.ip
        ) GROUP BY ad_id, reason, minute_start""",
}


def relay(printed: int) -> None:
    """Passes on what the print sink writes, such as `-U[["ad1","DE",0,3]]`."""
    for line in os.fdopen(printed, encoding="utf-8"):
        if line[:4] in ("+I[[", "+U[[", "-U[[", "-D[["):
            *key, value = json.loads(line[2:])[0]
            if epoch := protocol.marked_epoch(key):
                protocol.send("done", epoch=epoch)
            else:
                protocol.send_row([*key, value if line[0] == "+" else 0])


# The JVM inherits this pipe as its stdout, which is far quicker than fetching rows through Python's gateway.
os.environ["JAVA_TOOL_OPTIONS"] = "-Dfile.encoding=UTF-8 -Dstdout.encoding=UTF-8"
printed, stdout = os.pipe()
os.dup2(stdout, 1)
threading.Thread(target=relay, args=[printed], daemon=True).start()

source = folder / f"input-{os.getpid()}"
source.mkdir()
tables = TableEnvironment.create(EnvironmentSettings.in_streaming_mode())
tables.get_config().set("parallelism.default", "1").set("pipeline.object-reuse", "true")
tables.get_config().set("execution.buffer-timeout.interval", "5 ms").set("io.tmp.dirs", str(folder))
# Without mini-batches, Flink 2.3 plans a Top-1 as insert-only, and counts a replaced copy twice. Larger ones would
# reorder rows, and so let a marker overtake them.
for setting, value in [("enabled", "true"), ("size", "1"), ("allow-latency", "5 s")]:
    tables.get_config().set(f"table.exec.mini-batch.{setting}", value)
for setting in ["rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host"]:
    tables.get_config().set(setting, "127.0.0.1")
columns = ", ".join(f"`{name}` {kind}" for name, kind in protocol.COLUMNS.items())
tables.execute_sql(
    f"CREATE TABLE `input` ({columns}) WITH "
    f"('connector' = 'filesystem', 'path' = '{source}', 'format' = 'json', 'source.monitor-interval' = '10 ms')"
)
tables.execute_sql("CREATE TABLE `output` (line STRING) WITH ('connector' = 'print')")
tables.execute_sql(f"CREATE VIEW counted AS {COUNTED}")
names = "a, b, c" if view in ("cost", "top") else "a, b, c, d"
tables.execute_sql(f"INSERT INTO `output` SELECT JSON_ARRAY({names}) FROM ({VIEWS[view]}) AS shown ({names})")
protocol.send("ready", epoch=0)
for epoch, rows in protocol.epochs(is_marked=True):
    protocol.write_whole(source / f"{epoch}.json", rows)

"""The plain adapter with one fault, which the first argument names. The second is the scenario's folder."""

import json
import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).parents[2] / "experiments/adapters"))
from plain import count, send, show, take  # noqa: E402

fault, scenario = sys.argv[1], Path(sys.argv[2])
send("hello", name=fault, version="1", lacks=["cost", "validity"])
start = json.loads(sys.stdin.readline())
view, saved = start["view"], Path(start["dir"]) / "winners.json"
winners, shown, rows = {}, {}, []
if fault == "doubles-after-a-crash" and saved.exists():
    # It restores its counts without their ids, and asks for a replay.
    winners = {f"old {name}": row for name, row in json.loads(saved.read_text()).items()}
if fault == "knows-the-future":
    files = [file for file in [scenario / "events.jsonl", scenario / "diffs.jsonl"] if file.exists()]
    for row in (json.loads(line) for file in files for line in file.open()):
        op = {None: "click", 1: "assert", -1: "void"}[row.get("diff")]
        take(winners, {**row, "op": op, "price_micros": row.get("price")})
    future = count(view, winners)
send("ready", epoch=0)

for row in map(json.loads, sys.stdin):
    if row["op"] != "barrier":
        rows.append(row)
        continue
    epoch = row["epoch"]
    for index, row in enumerate(rows):
        if fault == "shows-half-an-epoch" and index == len(rows) // 2:
            show(shown, shown := count(view, winners))
            send("commit")
        old = winners.get(row["click_id"])
        if fault == "forgets-ids" and old and old["op"] == row["op"] == "click" and old["epoch"] < epoch - 3:
            row["click_id"] += f" {epoch}"
        take(winners, {**row, "epoch": epoch})
    rows, now = [], future if fault == "knows-the-future" else count(view, winners)
    if fault == "breaks-ties-wrongly" and view == "top":
        ads = sorted(((total, ad) for (_, ad), total in now.items()), reverse=True)
        now = {(rank, ad): total for rank, (total, ad) in enumerate(ads, 1)}
    show(shown, shown := now)
    saved.with_suffix(".new").write_text(json.dumps(winners))
    saved.with_suffix(".new").rename(saved)
    send("done", epoch=epoch)

"""A whole adapter, around the simplest engine: it keeps each id's winner, and counts them all at each barrier."""

import json
import sys
from collections import Counter
from typing import Any

Row = dict[str, Any]


def send(op: str, **fields: object) -> None:
    print(json.dumps({"op": op, **fields}), flush=op != "set")


def take(winners: dict[str, Row], row: Row) -> None:
    """A correction replaces whatever came before. A copy replaces only a greater copy."""
    old = winners.get(row["click_id"])
    order = ["ts", "ad_id", "country", "price_micros", "user_id", "ip"]
    is_less = old and old["op"] == "click" == row["op"] and [row[it] for it in order] < [old[it] for it in order]
    if row["op"] != "click" or not old or is_less:
        winners[row["click_id"]] = row


def count(view: str, winners: dict[str, Row]) -> dict[tuple[Any, ...], int]:
    clicks = [row for row in winners.values() if row["op"] != "void"]
    if view == "top":
        ads = sorted(Counter(row["ad_id"] for row in clicks).items(), key=lambda ad: (-ad[1], ad[0]))
        return {(rank, ad): total for rank, (ad, total) in enumerate(ads[:10], 1)}
    return Counter((row["ad_id"], row["country"], row["ts"] - row["ts"] % 60000) for row in clicks)


def show(old: dict[tuple[Any, ...], int], new: dict[tuple[Any, ...], int]) -> None:
    for key in old.keys() | new.keys():
        if old.get(key) != new.get(key):
            send("set", key=key, value=new.get(key, 0))


def main() -> None:
    send("hello", name="plain Python", version="1", settings="recounts", lacks=["cost", "validity"])
    view = json.loads(sys.stdin.readline())["view"]
    send("ready", epoch=0)  # Nothing is stored, so after a crash the bench must send everything again.
    winners: dict[str, Row] = {}
    shown: dict[tuple[Any, ...], int] = {}
    for row in map(json.loads, sys.stdin):
        if row["op"] == "barrier":
            show(shown, shown := count(view, winners))
            send("commit")  # This engine shows nothing between two barriers.
            send("done", epoch=row["epoch"])
        else:
            take(winners, row)


if __name__ == "__main__":
    main()

"""Pathway, with one commit of its Python connector for each epoch. It recovers by a replay."""

import os
from typing import Any

import protocol

view, _, workers = protocol.start("Pathway", "pathway", "a Python connector; no persistence", [])
os.environ["PATHWAY_THREADS"] = str(workers)

import pathway as pw  # noqa: E402

FIELDS = ["ts", "ad_id", "country", "price_micros", "user_id", "ip", "op"]
this, count = pw.this, pw.reducers.count


class Epochs(pw.io.python.ConnectorSubject):  # type: ignore[misc]
    def run(self) -> None:
        protocol.send("ready", epoch=0)
        for _, rows in protocol.epochs(is_marked=True):
            for row in rows:
                self.next(**row)
            self.commit()


def counted() -> pw.Table:
    types = {name: type(blank) for name, blank in protocol.BLANK.items()}
    rows = pw.io.python.read(Epochs(), schema=pw.schema_from_types(**types), autocommit_duration_ms=None)
    version = pw.make_tuple(pw.if_else(this.op == "click", 0, -this.epoch), *(this[name] for name in FIELDS))
    winners = rows.groupby(this.click_id).reduce(this.click_id, best=pw.reducers.min(version))
    fields = {name: pw.declare_type(types[name], this.best[at + 1]) for at, name in enumerate(FIELDS)}
    clicks = winners.select(this.click_id, **fields).filter(this.op != "void")
    return clicks.with_columns(minute_start=this.ts - this.ts % 60000)


def top(clicks: pw.Table) -> pw.Table:
    ads = clicks.groupby(this.ad_id).reduce(entry=pw.make_tuple(-count(), this.ad_id), ad=this.ad_id)
    ads = ads.with_columns(marker=pw.if_else(this.ad.str.startswith(protocol.MARKER), this.ad, ""))
    lists = ads.groupby(this.marker).reduce(entries=pw.reducers.sorted_tuple(this.entry))
    ranked = pw.apply_with_type(
        lambda entries: [(at + 1, ad, -less) for at, (less, ad) in enumerate(entries[:10])],
        list[tuple[int, str, int]],
        this.entries,
    )
    return lists.select(row=ranked).flatten(this.row).select(a=this.row[0], b=this.row[1], c=this.row[2])


def judged(clicks: pw.Table) -> pw.Table:
    person = pw.make_tuple(this.ad_id, this.user_id, pw.if_else(this.user_id == "", this.click_id, ""))
    previous = clicks.sort(key=pw.make_tuple(this.ts, this.click_id), instance=person).prev
    gap = clicks.ts - pw.coalesce(clicks.ix(previous, optional=True).ts, -1_000_000)
    cell = [this.ad_id, this.minute_start, this.ip]
    rates = clicks.groupby(*cell).reduce(clicks=count())
    is_flood = (this.ip != "") & (rates.ix_ref(*cell).clicks >= 8)
    return clicks.with_columns(reason=pw.if_else(is_flood, "ip_rate", pw.if_else(gap <= 10000, "repeat", "")))


def total(clicks: pw.Table, names: list[str], value: pw.ColumnExpression) -> pw.Table:
    key = [this[name] for name in [*names, "minute_start"]]
    return clicks.groupby(*key).reduce(*key, value=value)


changes: list[tuple[bool, list[Any]]] = []


def on_change(key: pw.Pointer, row: dict[str, Any], time: int, is_addition: bool) -> None:
    changes.append((is_addition, list(row.values())))


def on_time_end(time: int) -> None:
    epochs = list(filter(None, (protocol.marked_epoch(row) for _, row in changes)))
    for is_addition, row in sorted(changes, key=lambda change: change[0]):
        if not protocol.marked_epoch(row):
            protocol.send_row(row if is_addition else [*row[:-1], 0])
    changes.clear()
    protocol.send("commit")
    for epoch in epochs:
        protocol.send("done", epoch=epoch)


match view:
    case "counts":
        shown = total(counted(), ["ad_id", "country"], count())
    case "cost":
        shown = total(counted(), ["ad_id"], pw.reducers.sum(this.price_micros))
    case "top":
        shown = top(counted())
    case _:
        shown = total(judged(counted()), ["ad_id", "reason"], count())
pw.io.subscribe(shown, on_change=on_change, on_time_end=on_time_end)
pw.run(monitoring_level=pw.MonitoringLevel.NONE)

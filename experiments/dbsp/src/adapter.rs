//! The dbsp adapter for `clicktally scorecard`, with one transaction for each epoch. It recovers by a replay.

use std::collections::BTreeSet;
use std::error::Error;
use std::io::{self, BufRead, BufWriter, Write};

use dbsp::operator::Min;
use dbsp::utils::{Tup2, Tup3, Tup6};
use dbsp::{IndexedZSetReader, OrdIndexedZSet, RootCircuit, Runtime, Stream};
use serde_json::{Value, json};

#[global_allocator]
static ALLOCATOR: dbsp::mimalloc::MiMalloc = dbsp::mimalloc::MiMalloc;

/// A version of a click, of which the least wins: its precedence, time, ad, country and price, and whether it is a void.
type Version = Tup6<i64, i64, String, String, i64, bool>;
/// The ad, the country and the minute, of which a view may leave some empty.
type Group = Tup3<String, String, i64>;
type Indexed<K, V> = Stream<RootCircuit, OrdIndexedZSet<K, V>>;

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Message {
    op: String,
    view: String,
    workers: usize,
    epoch: i64,
    click_id: String,
    ts: i64,
    ad_id: String,
    country: String,
    price_micros: i64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut out = BufWriter::new(io::stdout().lock());
    let mut send = |message: Value| {
        writeln!(out, "{message}").and_then(|()| if message["op"] == "set" { Ok(()) } else { out.flush() })
    };
    let settings = "in memory; a transaction for each epoch; no checkpoints";
    send(
        json!({"op": "hello", "name": "dbsp", "version": "0.349.0", "settings": settings, "lacks": ["validity"]}),
    )?;
    let mut messages =
        io::stdin().lock().lines().map(|line| io::Result::Ok(serde_json::from_str::<Message>(&line?)?));
    let Message { view, workers, .. } = messages.next().ok_or("the input has ended")??;
    let (is_cost, is_top) = (view == "cost", view == "top");
    let (mut circuit, (input, output)) = Runtime::init_circuit(workers, move |circuit| {
        let (versions, input) = circuit.add_input_indexed_zset::<String, Version>();
        Ok((input, totals(&versions, is_cost, is_top).accumulate_output()))
    })?;
    send(json!({"op": "ready", "epoch": 0}))?;

    let (mut rows, mut top, mut next_epoch) = (Vec::new(), BTreeSet::<(i64, String)>::new(), 1);
    for message in messages {
        let Message { op, epoch, click_id, ts, ad_id, country, price_micros, .. } = message?;
        if op != "barrier" {
            let precedence = if op == "click" { 0 } else { -next_epoch };
            rows.push(Tup2(
                click_id,
                Tup2(Tup6(precedence, ts, ad_id, country, price_micros, op == "void"), 1),
            ));
            continue;
        }
        input.append(&mut rows);
        circuit.transaction()?;
        let mut changes = Vec::from_iter(output.concat().consolidate().iter());
        changes.sort_by_key(|(_, _, weight)| *weight);
        let ranked = |top: &BTreeSet<(i64, String)>, factor: i64| {
            Vec::from_iter((1..).zip(top).map(|(rank, (less, ad))| (json!([rank, ad]), -less * factor)))
        };
        let mut sets = ranked(&top, 0);
        for (Tup3(ad, country, minute), total, weight) in changes {
            match (is_top, weight > 0) {
                (true, true) => _ = top.insert((-total, ad)),
                (true, false) => _ = top.remove(&(-total, ad)),
                _ => sets.push((
                    if is_cost { json!([ad, minute]) } else { json!([ad, country, minute]) },
                    total * weight.max(0),
                )),
            }
        }
        sets.into_iter()
            .chain(ranked(&top, 1))
            .try_for_each(|(key, value)| send(json!({"op": "set", "key": key, "value": value})))?;
        send(json!({"op": "commit"}))?;
        send(json!({"op": "done", "epoch": epoch}))?;
        next_epoch = epoch + 1;
    }
    Ok(())
}

fn totals(versions: &Indexed<String, Version>, is_cost: bool, is_top: bool) -> Indexed<Group, i64> {
    let amounts =
        versions.aggregate(Min).flat_map_index(move |(_, Tup6(_, ts, ad, country, price, is_void))| {
            let country = if is_cost || is_top { String::new() } else { country.clone() };
            let group = Tup3(ad.clone(), country, if is_top { 0 } else { ts - ts % 60_000 });
            (!is_void).then_some((group, if is_cost { *price } else { 1 }))
        });
    let totals = amounts.aggregate_linear(|amount: &i64| *amount);
    if !is_top {
        return totals;
    }
    let top = totals.map_index(|(group, total)| ((), Tup2(-total, group.clone()))).topk_asc(10);
    top.map_index(|(_, Tup2(less, group))| (group.clone(), -less))
}

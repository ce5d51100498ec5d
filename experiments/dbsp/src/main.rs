//! The dbsp baseline for `bench research`. `clicktally-dbsp-peer FILE WORKERS ROWS` reads JSON lines in steps of `ROWS`
//! rows, and prints the clicks by ad, country and minute as sorted CSV.
//!
//! It upserts by id, so it does not have to pick a winner among conflicting copies. It sums each step's changes, as a
//! sink would.

use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::sync::mpsc::{SyncSender, sync_channel};

use dbsp::operator::Update;
use dbsp::utils::{Tup2, Tup3};
use dbsp::{IndexedZSetReader, Runtime};

#[global_allocator]
static ALLOCATOR: dbsp::mimalloc::MiMalloc = dbsp::mimalloc::MiMalloc;

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;
/// A UUID's two halves.
type Id = Tup2<u64, u64>;
/// The ad, the country and the minute.
type Group = Tup3<String, String, i64>;
type Step = Vec<Tup2<Id, Update<Group, Group>>>;

#[derive(serde::Deserialize)]
struct Click<'a> {
    click_id: &'a str,
    ad_id: String,
    country: String,
    ts: i64,
}

fn main() -> Fallible<()> {
    let [_, path, workers, rows] =
        <[String; 4]>::try_from(Vec::from_iter(std::env::args())).map_err(|_| "give FILE WORKERS ROWS")?;
    let (mut circuit, (mut input, output)) = Runtime::init_circuit(workers.parse::<usize>()?, |circuit| {
        let (clicks, input) = circuit.add_input_map::<Id, Group, Group, _>(|old, new| old.clone_from(new));
        // A transaction takes several steps, and a plain `output` keeps only the last.
        Ok((input, clicks.map(|(_, group)| group.clone()).weighted_count().accumulate_output()))
    })?;
    let ((sender, steps), rows) = (sync_channel(2), rows.parse()?);
    let parser = std::thread::spawn(move || parse(&path, rows, &sender));
    let mut counts = HashMap::<Group, i64>::new();
    for mut step in steps {
        input.append(&mut step);
        circuit.transaction()?;
        for changes in output.take_from_all() {
            changes
                .iter()
                .for_each(|(group, clicks, weight)| *counts.entry(group).or_default() += clicks * weight);
        }
    }
    parser.join().map_err(|_| "the parser panicked")??;

    let (mut counts, mut out) = (Vec::from_iter(counts), BufWriter::new(io::stdout().lock()));
    counts.sort_unstable();
    writeln!(out, "ad_id,country,time,clicks")?;
    for (Tup3(ad, country, minute), clicks) in counts.into_iter().filter(|(_, clicks)| *clicks != 0) {
        writeln!(out, "{ad},{country},{},{clicks}", jiff::Timestamp::from_second(minute * 60)?)?;
    }
    out.flush()?;
    // Exit without dropping the circuit, so that freeing it is not part of the measured time.
    std::process::exit(0)
}

fn parse(path: &str, rows: usize, steps: &SyncSender<Step>) -> Fallible<()> {
    let (mut file, mut line, mut step) =
        (BufReader::with_capacity(1 << 20, File::open(path)?), String::new(), Step::new());
    while file.read_line(&mut line)? > 0 {
        let Click { click_id, ad_id, country, ts } = serde_json::from_str(&line)?;
        let id = click_id
            .chars()
            .filter_map(|it| it.to_digit(16))
            .fold(0, |id, digit| id << 4 | u128::from(digit));
        step.push(Tup2(
            Tup2((id >> 64) as u64, id as u64),
            Update::Insert(Tup3(ad_id, country, ts / 60_000)),
        ));
        if step.len() == rows {
            steps.send(std::mem::take(&mut step))?;
        }
        line.clear();
    }
    Ok(steps.send(step)?)
}

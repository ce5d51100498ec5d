//! Times each stage of `aggregate` by itself, on one thread, to show where the time of a row goes.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use clicktally_connectors::{
    Epochs, Format, QueryParams, ReadError, ReadingFlags, Sheet, Source, query_cells, query_columns,
    read_events,
};
use clicktally_dataflow::{Dimension, QueryRequest, Records};
use clicktally_engine::{Command, Engine, Snapshot};

use super::options::Bench;

const EPOCH_ROWS: NonZeroU64 = NonZeroU64::new(100_000).unwrap();

/// Writes a table of the nanoseconds that a row takes in each stage. Each input is a name, a file and how to read it,
/// and the later stages take the events of the first.
pub(super) fn report(
    inputs: &[(&str, PathBuf, ReadingFlags)],
    bench: &Bench,
    out: &mut dyn Write,
) -> io::Result<()> {
    let words =
        QueryParams { by: Some("ad_id,country".into()), step: Some("1m".into()), ..QueryParams::default() };
    let question = words.parse().map_err(io::Error::other)?;
    let nanos = |stage: &mut dyn FnMut() -> io::Result<f64>| {
        let mut seconds = (0..bench.runs).map(|_| stage()).collect::<io::Result<Vec<_>>>()?;
        seconds.sort_by(f64::total_cmp);
        io::Result::Ok(seconds[seconds.len() / 2] * 1e9 / bench.rows() as f64)
    };
    writeln!(out, "| stage | ns a row |\n|---|--:|")?;
    for (name, path, flags) in inputs {
        let copying = nanos(&mut || timed(|| read_bytes(path)))?;
        let parsing = nanos(&mut || timed(|| parse(path, flags, &question, drop)))? - copying;
        writeln!(out, "| {name}: reading the file; making records of it | {copying:.0}; {parsing:.0} |")?;
    }
    let (mut events, mut snapshot) = (Vec::new(), None);
    parse(&inputs[0].1, &inputs[0].2, &question, |batch| events.push(batch))?;
    let mut dataflow = |dimensions: &[Dimension]| {
        nanos(&mut || {
            let events = events.clone();
            snapshot = None;
            timed(|| count(events, dimensions).map(|counts| snapshot = Some(counts)))
        })
    };
    let (total, by_ad) = (dataflow(&[])?, dataflow(&Vec::from_iter(question.dimensions()))?);
    writeln!(out, "| dedup, and a count of all clicks | {total:.0} |")?;
    writeln!(out, "| counting by ad and country instead, and arranging the counts | {:.0} |", by_ad - total)?;
    let printing = nanos(&mut || timed(|| snapshot.iter().try_for_each(|it| print(it, &question))))?;
    writeln!(out, "| sorting and formatting the output | {printing:.0} |")
}

fn timed(work: impl FnOnce() -> io::Result<()>) -> io::Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn read_bytes(path: &Path) -> io::Result<()> {
    // The box keeps `io::copy` from asking the kernel to do the copying.
    let file: Box<dyn io::Read> = Box::new(File::open(path)?);
    io::copy(&mut BufReader::with_capacity(1 << 18, file), &mut io::sink()).map(drop)
}

/// Passes each run of records to `visit`, with its epoch.
fn parse(
    path: &Path,
    flags: &ReadingFlags,
    question: &QueryRequest,
    mut visit: impl FnMut((u64, Records)),
) -> io::Result<()> {
    let reading = flags.clone().parse().map_err(io::Error::other)?.only_for(question);
    let read = read_events::<ReadError>(
        &Source::file(path),
        &reading,
        Epochs { rows: EPOCH_ROWS, ..Epochs::ONE },
        0,
        |parsed| {
            parsed.events.into_iter().for_each(&mut visit);
            Ok(())
        },
    );
    read.map(drop).map_err(io::Error::other)
}

fn count(events: Vec<(u64, Records)>, dimensions: &[Dimension]) -> io::Result<Arc<Snapshot>> {
    let options =
        clicktally_dataflow::Options { workers: 1, dimensions: dimensions.to_vec(), ..Default::default() };
    let (mut engine, mut events) =
        (Engine::start(options).map_err(io::Error::other)?, events.into_iter().peekable());
    while let Some(&(epoch, _)) = events.peek() {
        let batches = std::iter::from_fn(|| events.next_if(|(next, _)| *next == epoch));
        engine
            .advance(epoch, batches.map(|(_, records)| Command::Events(records)).collect())
            .map_err(io::Error::other)?;
    }
    Ok(Arc::clone(engine.latest()))
}

fn print(snapshot: &Snapshot, question: &QueryRequest) -> io::Result<()> {
    let mut sheet = Sheet::new(io::sink(), Format::Csv, query_columns(question).collect())?;
    let query = question.at(snapshot.now);
    for piece in snapshot.counts.pieces(&query).ok_or(io::ErrorKind::Unsupported)? {
        piece.table().rows().try_for_each(|row| sheet.row(query_cells(question, &row)))?;
    }
    sheet.finish()
}

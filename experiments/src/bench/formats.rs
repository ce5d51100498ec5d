//! `bench formats`: runs `aggregate` on the standard workload in each input format, beside DuckDB where that reads the
//! format. Every output must be the same, byte for byte.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use clicktally_connectors::ReadingFlags;

use super::aggregate::{hash, write_workload};
use super::options::{Bench, BenchError};
use super::process::{Cost, measure};
use super::{avro, duckdb, stages};
use crate::workload::Workload;

/// The rows of the flat JSON file, from which DuckDB writes most other formats.
const ROWS: &str =
    "read_json(INPUT, format = 'newline_delimited', columns = {click_id: 'VARCHAR', ad_id: 'VARCHAR',
    ts: 'BIGINT', country: 'VARCHAR', device: 'VARCHAR', user_id: 'VARCHAR', ip: 'VARCHAR'})";
/// The options of `COPY` that write one column as lines of text.
const LINES: &str = "FORMAT csv, HEADER false, QUOTE '', ESCAPE '', DELIMITER '\t'";

struct Format {
    name: &'static str,
    file: &'static str,
    written: Written,
    /// The value of `--map`.
    map: &'static str,
    /// The query with which DuckDB reads the file.
    peer: Option<&'static str>,
}

/// How a format's file is made.
enum Written {
    Generated,
    /// By DuckDB, with these columns and these options of `COPY`.
    Copied(&'static str, &'static str),
    Avro,
}

const FORMATS: [Format; 8] = [
    Format { name: "flat JSON", file: "flat.jsonl", written: Written::Generated, map: "", peer: Some(duckdb::JSON) },
    Format {
        name: "nested JSON",
        file: "nested.jsonl",
        written: Written::Copied(
            "click_id, {id: ad_id} AS ad, ts, {id: user_id, ip: ip, geo: {country: country}, device: device} AS visitor",
            "FORMAT json",
        ),
        map: "ad_id=ad.id,user_id=visitor.id,ip=visitor.ip,country=visitor.geo.country,device=visitor.device",
        peer: Some(
            "SELECT click_id, ad.id AS ad_id, visitor.geo.country AS country, ts
             FROM read_json(INPUT, format = 'newline_delimited', columns = {click_id: 'UUID', ad: 'STRUCT(id VARCHAR)',
                 ts: 'BIGINT', visitor: 'STRUCT(geo STRUCT(country VARCHAR))'})",
        ),
    },
    Format {
        name: "JSON with escapes",
        file: "escaped.jsonl",
        written: Written::Copied(
            r"replace(json_object('click_id', click_id, 'ad_id', ad_id, 'ts', ts, 'country', country, 'device', device,
                'user_id', user_id, 'ip', ip, 'url', 'https://shop.example/' || ad_id), '/', '\/')",
            LINES,
        ),
        map: "",
        peer: Some(duckdb::JSON),
    },
    Format {
        name: "CSV",
        file: "flat.csv",
        written: Written::Copied("*", "HEADER"),
        map: "",
        peer: Some("FROM read_csv(INPUT, header = true, types = {click_id: 'UUID', ts: 'BIGINT'})"),
    },
    Format {
        name: "gzip of flat JSON",
        file: "flat.jsonl.gz",
        written: Written::Copied("*", "FORMAT json, COMPRESSION gzip"),
        map: "",
        peer: Some(duckdb::JSON),
    },
    Format {
        name: "Parquet",
        file: "flat.parquet",
        written: Written::Copied("* REPLACE (click_id::UUID AS click_id)", "FORMAT parquet"),
        map: "",
        peer: Some("FROM read_parquet(INPUT)"),
    },
    Format { name: "Avro", file: "flat.avro", written: Written::Avro, map: "", peer: None },
    Format {
        name: "access log",
        file: "access.log",
        written: Written::Copied(
            r#"ip || strftime(epoch_ms(ts), ' - - [%d/%b/%Y:%H:%M:%S +0000] "GET /c?id=') || click_id || '&ad=' || ad_id
                || '&country=' || country || '&device=' || device || '&user=' || user_id || ' HTTP/1.1" 302 0 "-" "Mozilla/5.0"'"#,
            LINES,
        ),
        map: "click_id=url.id,ad_id=url.ad,country=url.country,device=url.device,user_id=url.user",
        peer: Some(
            "SELECT url.id::UUID AS click_id, url.ad AS ad_id, url.country AS country,
                 epoch_ms(strptime(column3, '[%d/%b/%Y:%H:%M:%S')) AS ts
             FROM (
                 SELECT column3, regexp_extract(column5, 'id=([^&]*)&ad=([^&]*)&country=([^&]*)', ['id', 'ad', 'country']) AS url
                 FROM read_csv(INPUT, delim = ' ', quote = '\"', header = false, all_varchar = true)
             )",
        ),
    },
];

impl Format {
    fn write(&self, bench: &Bench, workload: &Workload, scratch: &Path) -> Result<(), BenchError> {
        let (flat, path) = (scratch.join(FORMATS[0].file), scratch.join(self.file));
        match self.written {
            Written::Generated => write_workload(workload, &path)?,
            Written::Avro => avro::write_file(workload, &path)?,
            Written::Copied(columns, options) => {
                let query = format!("SELECT {columns} FROM {ROWS}");
                measure("DuckDB", &mut duckdb::copy(bench, &query, &flat, &path, options))?;
            }
        }
        // Sync the file, or the kernel would write it back during a timed run.
        Ok(File::open(path)?.sync_all()?)
    }

    fn map(&self) -> impl Iterator<Item = &str> {
        self.map.split_terminator(',')
    }
}

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let (version, workload) =
        (duckdb::version(bench)?, Workload { clicks: bench.rows(), ..Workload::default() });
    let (workers, output, mut expected) = (bench.workers.to_string(), scratch.join("counts.csv"), None);
    FORMATS.iter().try_for_each(|format| format.write(bench, &workload, scratch))?;
    writeln!(
        out,
        "{} rows, {workers} workers, DuckDB {version}, median of {} runs.\n",
        workload.clicks, bench.runs
    )?;
    writeln!(out, "| format | clicktally | peak | DuckDB | peak | speed-up |\n|---|--:|--:|--:|--:|--:|")?;
    for format in &FORMATS {
        let (input, mut ours, mut theirs) = (scratch.join(format.file), Vec::new(), Vec::new());
        let mut run = |name: &str, command: &mut Command| {
            let (cost, found) = (measure(name, command)?, hash(&output)?);
            // Neither program is to pay for freeing the other's output.
            std::fs::remove_file(&output)?;
            let differs = || BenchError::Differ(format!("{name} wrote other CSV for {}", format.name));
            if *expected.get_or_insert(found) == found { Ok(cost) } else { Err(differs()) }
        };
        for _ in 0..bench.runs {
            let mut aggregate = Command::new(clicktally);
            aggregate.arg("aggregate").arg(&input).args(["--workers", &workers]);
            aggregate.args(format.map().flat_map(|it| ["--map", it])).stdout(File::create(&output)?);
            ours.push(run("clicktally", &mut aggregate)?);
            if let Some(query) = format.peer {
                theirs.push(run("DuckDB", &mut duckdb::count(bench, query, &input, &output))?);
            }
        }
        let ours = Cost::typical(ours);
        write!(out, "| {} | {:.2} s | {:.0} MB ", format.name, ours.seconds, ours.peak_mb)?;
        match format.peer.map(|_| Cost::typical(theirs)) {
            Some(Cost { seconds, peak_mb }) => {
                writeln!(out, "| {seconds:.2} s | {peak_mb:.0} MB | {:.2}× |", seconds / ours.seconds)?
            }
            None => writeln!(out, "| | | |")?,
        }
    }
    writeln!(out, "\nAll outputs are equal, byte for byte.\n")?;
    let inputs = FORMATS.iter().map(|format| {
        let flags = ReadingFlags { map: format.map().map(String::from).collect(), ..ReadingFlags::default() };
        (format.name, scratch.join(format.file), flags)
    });
    Ok(stages::report(&Vec::from_iter(inputs), bench, out)?)
}

//! Tests the input formats and encodings that people save files in, and the reading flags.

use crate::harness::{Scratch, aggregate, gzip};

const CSV: &str =
    "click_id,ad_id,ts,country\nc1,café,1780000000,US\nc2,café,1780000001,US\nc3,b,1780000060,\n";
const JSON: &str = r#"{"click_id":"c1","ad_id":"café","ts":1780000000,"country":"US"}
{"clickId": "c2", "Ad ID": "caf\u00e9", "extra": {"a": [1, "}"]}, "timestamp": "1780000001", "country": "us"}
{"click_id":"c3","ad_id":"b","ts":1780000060.5,"country":null}
"#;
const COUNTS: [&str; 3] =
    ["ad_id,country,time,clicks", "b,,2026-05-28T20:27:00Z,1", "café,US,2026-05-28T20:26:00Z,2"];

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn every_way_to_save_a_file_gives_the_same_counts() {
    let quoted: String = CSV.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\""))).collect();
    let array = format!("[\n{}\n]", JSON.trim().replace('\n', ",\n"));
    let mut texts = vec![
        CSV.replace(',', ";"),
        CSV.replace(',', "\t"),
        CSV.replace(',', "|"),
        CSV.replace(',', " , "),
        CSV.replace('\n', ",,\n"),
        CSV.replace('\n', "\n,,,\n\n"),
        CSV.replace('\n', "\r"),
        CSV.replace('\n', "\r") + "\n",
        CSV.replace('\n', "\r\r\n"),
        CSV.replace("click_id,ad_id,ts", "Click ID,AD-ID,Click_Time"),
        format!("Clicks, May 2026\nby \"ad\n\n{CSV}"),
        format!("sep=;\n{}", CSV.replace(',', ";")),
        array.replace('\n', ""),
        JSON.replace(",\"", ",\n  \""),
    ];
    let mut files = Vec::new();
    for text in [CSV, &quoted, JSON, &array] {
        texts.extend([
            text.to_owned(),
            format!("\u{feff}{text}"),
            text.replace('\n', "\r\n"),
            text.trim().to_owned(),
        ]);
        files.extend([
            utf16(text, u16::to_le_bytes),
            utf16(text, u16::to_be_bytes),
            zstd::encode_all(text.as_bytes(), 1).unwrap(),
        ]);
        files.push([gzip(&text.as_bytes()[..30]), gzip(&text.as_bytes()[30..])].concat());
    }
    for file in texts.into_iter().map(String::into_bytes).chain(files) {
        println!("{}", String::from_utf8_lossy(&file));
        aggregate(&file, "").prints(0, &COUNTS).says("read 3 = counted 3");
    }
}

#[test]
fn folders_and_stdin() {
    let scratch = Scratch::new();
    scratch
        .write("logs/a/1.csv", CSV)
        .write("logs/2.gz", gzip(JSON.as_bytes()))
        .write("logs/_SUCCESS", "x")
        .write("logs/empty", "");
    scratch
        .pipe("aggregate logs -", CSV.as_bytes())
        .prints(0, &COUNTS)
        .says("read 9 = counted 3 + duplicates 6");
    scratch.run("aggregate nowhere").fails(1, "nowhere: No such file");
}

#[test]
fn parquet_goes_out_and_comes_back_and_a_damaged_one_fails() {
    let parquet = aggregate(CSV, "--output parquet --metrics clicks,cost").bytes;
    let flags =
        "--id-from row --source-id x --map ts=time,price=cost,device=clicks --by ad_id,country,device";
    let lines = [
        "ad_id,country,device,time,clicks",
        "b,,1,2026-05-28T20:27:00Z,1",
        "café,US,2,2026-05-28T20:26:00Z,1",
    ];
    aggregate(&parquet, flags).prints(0, &lines);
    Scratch::new().pipe(&format!("aggregate - {flags}"), &gzip(&parquet)).prints(0, &lines);
    for length in [4, parquet.len() / 2, parquet.len() - 1] {
        aggregate(&parquet[..length], flags).fails(1, "cut short or damaged");
    }
    // Whatever byte is hit, the harness checks that nothing panics.
    for at in (4..parquet.len()).step_by(13) {
        let mut damaged = parquet.clone();
        damaged[at] ^= 0xff;
        assert!([0, 1, 3].contains(&aggregate(&damaged, flags).code));
    }
}

#[test]
fn a_truncated_file_fails_and_never_gives_a_smaller_total() {
    let clicks = Scratch::new().run("generate --clicks 9000").bytes;
    let array = format!("[{}]", String::from_utf8_lossy(&clicks).trim().replace('\n', ","));
    for whole in [gzip(&clicks), zstd::encode_all(&clicks[..], 1).unwrap(), array.into_bytes()] {
        aggregate(&whole, "--by none --step all").says("read 9000 = ");
        for length in [20, whole.len() / 2, whole.len() - 1] {
            aggregate(&whole[..length], "--epoch-size 1000").fails(1, "cut short or damaged");
        }
    }
}

#[test]
fn quoted_line_ends_survive_the_cuts_between_chunks() {
    let rows: String =
        (0..30_000).map(|id| format!("{id},\"one\r\n\"\"two\"\",\n\",a,1780000000\r\n")).collect();
    aggregate(format!("click_id,note,ad_id,ts\r\n{rows}x,,,1780000000"), "--top 1")
        .prints(3, &["ad_id,clicks", "a,30000"])
        .says("in:90002: missing_field");
}

#[test]
fn map_set_columns_and_where() {
    let nested = r#"{"id":12345678901234567890,"ad":{"ref":1.50},"at":"28/05/2026 22","kind":"x"}
        {"id":12345678901234567891,"ad":{"ref":1.50},"at":"28/05/2026 22"}
        {"id":3,"ad":{"ref":2},"at":"not read","kind":"test"}"#;
    aggregate(nested, "--map click_id=id,ad_id=ad.ref,ts=at --set country=deu --where kind!=test --ts-format %d/%m/%Y␣%H --input-tz Europe/Berlin")
        .prints(0, &["ad_id,country,time,clicks", "1.50,DE,2026-05-28T20:00:00Z,2"])
        .says("read 3 = counted 2 + duplicates 0 + skipped 1");
    let headless = "c1\t\"5, 6\" disk\ta\t1780000000\t\tmore\nc2\t\"open\tb\t1780000000\t\nc3\tshut\"\tb\t1780000000\tx\n";
    aggregate(headless, "--columns click_id,_,ad_id,ts,flag --where flag= --top 5")
        .prints(0, &["ad_id,clicks", "a,1", "b,1"])
        .says("skipped 1");
}

#[test]
fn ids_from_rows_make_a_file_idempotent() {
    let rows = "ad_id,ts\na,1780000000\na,1780000000\n";
    let scratch = Scratch::new();
    scratch
        .write("one", rows)
        .write("same.gz", gzip(rows.as_bytes()))
        .write("other", format!("{rows}a,1780000000"));
    scratch.run("aggregate one same.gz other --id-from row --top 1").prints(0, &["ad_id,clicks", "a,5"]);
    scratch.pipe("aggregate - --id-from row", rows.as_bytes()).fails(2, "--source-id");
    scratch
        .pipe("aggregate - --id-from row --source-id s --top 1", rows.as_bytes())
        .prints(0, &["ad_id,clicks", "a,2"]);
}

#[test]
fn partition_folders_are_columns() {
    let scratch = Scratch::new();
    scratch.write("logs/country=us/ad_id=a%2Fb/0.csv", "click_id,ts\n1,1780000000\n");
    scratch
        .write("logs/country=__HIVE_DEFAULT_PARTITION__/ad_id=c/0.json", r#"{"click_id":2,"ts":1780000000}"#);
    scratch.run("aggregate logs --step all").prints(0, &["ad_id,country,clicks", "a/b,US,1", "c,,1"]);
}

#[test]
fn what_looks_like_a_mistake_is_said() {
    aggregate(JSON, "--id-from clik_id,ts").fails(1, "no row has \"clik_id\", which --id-from names");
    aggregate(JSON, "--map device=divice")
        .prints(0, &COUNTS)
        .says("no row has \"divice\", which --map names");
    aggregate(CSV.replace("c1", "1.23457E+18"), "").prints(0, &COUNTS).says("ids that look like 1.23457E+18");
    aggregate(format!("Title\n{CSV}"), "").says("passed over lines above the header (1 in all)");
}

#[test]
fn a_cell_may_hold_the_line_end_that_its_file_does_not_use() {
    for (end, inner) in [("\r", "\n"), ("\n", "\r")] {
        let rows = [
            "click_id,ad_id,ts,note".into(),
            format!("1,a,1780000000,\"x{inner}y\""),
            "2,a,1780000000,z".into(),
        ];
        aggregate(rows.join(end), "--top 1").prints(0, &["ad_id,clicks", "a,2"]);
    }
}

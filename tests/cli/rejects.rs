//! Tests how `aggregate` reports bad rows, missing columns and rows that exceed a limit.

use crate::harness::{Scratch, aggregate};

#[test]
fn a_bad_row_is_rejected_with_file_line_and_reason_and_the_rest_count() {
    let rows: [(&[u8], &str); 10] = [
        (b"c,\"open,1780000000,", "malformed"),
        (b"c,\"a\"b,1780000000,", "malformed"),
        (b"c,a,1780000000", "malformed"),
        (b"c,a,b,1780000000,click", "malformed"),
        (b"c,caf\xe9,1780000000,", "malformed"),
        (b"c,\\N,1780000000,", "missing_field"),
        (b"c,a,1780000000,tap", "bad_field"),
        (b"c,a\0b,1780000000,", "bad_field"),
        (b"c,a,946684799,", "bad_timestamp"),
        (b"c,a,2999-01-01 0:00,", "future_timestamp"),
    ];
    let mut file = b"click_id,ad_id,ts,type\n".to_vec();
    for (index, (row, _)) in rows.iter().enumerate() {
        file.extend([row, format!("\ngood{index},\"a\",1780000000,\n").as_bytes()].concat());
    }
    let scratch = Scratch::new();
    let run = scratch
        .write("in", file)
        .run("aggregate in --top 5 --last 1m --rejects out.csv")
        .prints(3, &["ad_id,clicks", "a,10"]);
    let run = run
        .says("read 20 = counted 10 + duplicates 0 + skipped 0 + rejected 10 (malformed 5, missing_field 1,")
        .says("--ts-format");
    let rejects = scratch.read("out.csv");
    for (index, (_, reason)) in rows.iter().enumerate() {
        assert!(run.stderr.contains(&format!("in:{}: {reason}: ", 2 + 2 * index)), "{index}: {}", run.stderr);
        assert!(rejects.contains(&format!("\nin,{},{reason},", 2 + 2 * index)), "{index}: {rejects}");
    }
}

#[test]
fn bad_json_rows_even_the_first() {
    let good = r#"{"click_id":"c","ad_id":"a","ts":1780000000}"#;
    let twice = r#"{"click_id":"d","ad_id":"a","adId":"b","ts":1780000000}"#;
    let list = r#"{"click_id":"e","ad_id":["a"],"ts":1780000000}"#;
    for first in ["garbage", r#"{"click_id":"#, "[1]"] {
        aggregate([first, good, twice, list].join("\n"), "--top 5")
            .prints(3, &["ad_id,clicks", "a,1"])
            .says("in:1: malformed")
            .says("in:3: malformed: ad_id is given twice")
            .says("in:4: bad_field");
    }
    aggregate(format!("[7,\n{good},\n\"x\"]"), "--top 5")
        .prints(3, &["ad_id,clicks", "a,1"])
        .says("in:3: malformed");
}

#[test]
fn a_missing_column_is_one_message_with_the_columns_and_the_flag() {
    for file in ["app,click_time\n1,1780000000\n2,1780000000\n", "{\"app\":1,\"click_time\":1780000000}\n"] {
        let run = aggregate(file, "")
            .fails(1, "the columns found are: app, click_time")
            .says("--map ad_id=")
            .says("--id-from");
        assert_eq!(run.stderr.lines().count(), 1);
        aggregate(file, "--id-from row --map ad_id=ap").fails(1, "no column \"ap\", which --map names");
    }
    aggregate("1,a,1780000000\n", "").fails(1, "--columns");
    aggregate("click_id,ad_id,Ad ID,ts\n", "").fails(1, "two columns are named ad_id");
    aggregate(b"c\0l\0i\0c\0k\0", "").fails(1, "UTF-16 without a byte-order mark");
}

#[test]
fn rows_over_a_limit_are_rejected_alone() {
    let row =
        |id: &str, extra: &str| format!(r#"{{"click_id":"{id}","ad_id":"a","ts":1780000000,"x":{extra}}}"#);
    let rows = [
        row("long", &format!("\"{}\"", "]".repeat(3 << 20))),
        row(&"i".repeat(1024), "0"),
        row(&"i".repeat(1025), "0"),
        row("deep", &("[".repeat(100_000) + &"]".repeat(100_000))),
        row("last", "0"),
    ];
    for file in [rows.join("\n"), format!("[{}]", rows.join(",\n"))] {
        aggregate(file, "--top 1")
            .prints(3, &["ad_id,clicks", "a,2"])
            .says("in:1: too_large: the row is over the limit of 1 MiB")
            .says("in:3: too_large: click_id")
            .says("in:4: too_large: the row nests deeper than the limit of 64");
    }
    aggregate(format!("click_id,ad_id,ts\n1,\"{}\n2,a,1780000000", "x".repeat(3 << 20)), "--top 1")
        .prints(3, &["ad_id,clicks", "a,1"])
        .says("in:2: too_large");
}

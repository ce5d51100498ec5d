//! Tests ordinary files that are easy to misread. Each must give the right number, or a warning that names the cause.

use std::sync::Arc;

use parquet::data_type::{ByteArrayType, DoubleType, Int64Type, Int96, Int96Type};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::harness::{Run, Scratch, aggregate};

const TOTAL: &str = "--by none --step all";
const BY_AD: &str = "--by ad_id --step all";

impl Run {
    /// Checks that stderr has exactly this many warnings.
    #[track_caller]
    fn warns(self, times: usize) -> Self {
        assert_eq!(self.stderr.matches("warning: ").count(), times, "{}", self.stderr);
        self
    }
}

/// Returns a CSV file with one click for each of these values of `column`.
fn clicks_with(column: &str, values: &[&str]) -> String {
    let rows = values.iter().enumerate().map(|(row, value)| format!("c{row},a,178000002{row},\"{value}\"\n"));
    format!("click_id,ad_id,ts,{column}\n{}", String::from_iter(rows))
}

#[test]
fn a_zone_ahead_of_utc_is_ahead() {
    let file = "click_id,ad_id,ts\na,shoes,2026-05-28 20:00:00\n";
    for (zone, time) in [
        ("UTC+8", "2026-05-28T12:00:00Z"),
        ("gmt+08:30", "2026-05-28T11:30:00Z"),
        ("UTC-3", "2026-05-28T23:00:00Z"),
        ("Etc/GMT+8", "2026-05-29T04:00:00Z"),
    ] {
        aggregate(file, &format!("--by none --input-tz {zone}"))
            .prints(0, &["time,clicks", &format!("{time},1")]);
    }
    aggregate(file, "--by none --step 1d --tz UTC+8").prints(0, &["time,clicks", "2026-05-28T16:00:00Z,1"]);
    aggregate(file, "--input-tz CST+8").fails(2, "CST+8");
}

#[test]
fn a_placeholder_is_no_id() {
    let ids = ["undefined", "undefined", "{gclid}", "00000000-0000-0000-0000-000000000000", "TBD", "c1"];
    let file = format!("click_id,ad_id,ts\n{}", ids.map(|id| format!("{id},a,1780000000\n")).concat());
    aggregate(&file, TOTAL).prints(3, &["clicks", "2"]).says("duplicates 0").says("rejected 4");
    aggregate(&file, &format!("{TOTAL} --missing TBD")).prints(3, &["clicks", "1"]).says("rejected 5");
    let next_id = "click_id,event_id,ad_id,ts\nundefined,e1,a,1780000000\nundefined,e2,a,1780000000\n";
    aggregate(next_id, TOTAL).prints(0, &["clicks", "2"]).warns(0);
}

#[test]
fn phones_without_an_advertising_id_are_not_one_user() {
    let flags = format!("--fraud {TOTAL} --metrics clicks,invalid_clicks");
    for (user, counts) in
        [("00000000-0000-0000-0000-000000000000", "3,0"), ("(not set)", "3,0"), ("u1", "3,2")]
    {
        aggregate(clicks_with("user_id", &[user; 3]), &flags).prints(0, &["clicks,invalid_clicks", counts]);
    }
}

#[test]
fn copies_that_differ_are_conflicts() {
    let file = "click_id,ad_id,ts,price,pricing\n0,shoes,1780000000,1,cpc\n0,tents,1780000500,1,cpc\n\
        0,boats,1780001000,1,cpc\n0,boats,1780001001,1,cpc\n1,shoes,1780000000,1,cpc\n1,shoes,1780000000,2,cpc\n\
        2,shoes,1780000000,1,cpc\n2,shoes,1780000009,1,cpc\n";
    for plan in ["--workers 1", "--workers 3", "--plan reference"] {
        let run = aggregate(file, &format!("{TOTAL} {plan}")).prints(0, &["clicks", "3"]);
        run.says("duplicates 5").says("conflicts 3").says("copies of one id conflict").warns(1);
    }
}

#[test]
fn in_app_browsers_are_people() {
    let agents = [
        "Mozilla/5.0 (iPhone; CPU iPhone OS 17_5 like Mac OS X) Mobile/21F79 [FBAN/FBIOS] MetaIAB Facebook",
        "Mozilla/5.0 (Linux; Android 14; wv) AppleWebKit/537.36 Chrome/126.0 Mobile Safari/537.36 WhatsApp/2.24",
        "facebookexternalhit/1.1",
    ];
    aggregate(
        clicks_with("user_agent", &agents),
        &format!("--fraud {TOTAL} --metrics clicks,invalid_clicks"),
    )
    .prints(0, &["clicks,invalid_clicks", "3,1"]);
}

#[test]
fn one_address_is_one_however_it_is_written() {
    let scratch = Scratch::new();
    scratch.write("config", "[fraud]\nip_rate = 3\n");
    let flags = format!("aggregate in --config config {TOTAL} --metrics clicks,invalid_clicks");
    for (addresses, invalid) in [
        (["203.0.113.7:50001", "203.0.113.7, 10.0.0.1", "203.0.113.7"], "3"),
        (["[2001:db8::1]:443", "[2001:db8::1]", "2001:db8::1"], "3"),
        (["-", "-", "-"], "0"),
    ] {
        scratch
            .write("in", clicks_with("ip", &addresses))
            .run(&flags)
            .prints(0, &["clicks,invalid_clicks", &format!("3,{invalid}")]);
    }
}

#[test]
fn a_column_of_event_types_is_the_type() {
    let flags = format!("{TOTAL} --metrics clicks,impressions");
    for column in ["event_type", "Event Name", "event"] {
        aggregate(clicks_with(column, &["impression", "Impression", "click"]), &flags)
            .prints(0, &["clicks,impressions", "1,2"])
            .warns(0);
    }
    aggregate(clicks_with("event_name", &["page_view", "ad_click", "page_view"]), &flags)
        .prints(0, &["clicks,impressions", "3,0"])
        .says(r#"column event_name has values that are no type of event"#)
        .says(r#"(3 in all), such as "page_view", "ad_click""#)
        .warns(1);
}

#[test]
fn a_report_gets_the_command_that_reads_it_as_totals() {
    let scratch = Scratch::new();
    scratch.write("FILE", "ad_id,ts,clicks\nshoes,2026-05-28 10:00,120\ntents,2026-05-28 10:00,45\n");
    let run =
        scratch.run(&format!("aggregate FILE --id-from row {TOTAL}")).prints(0, &["clicks", "2"]).warns(1);
    let command = run.stderr.split_once("`clicktally ").unwrap().1.split_once('`').unwrap().0;
    scratch.run(&format!("{command} {TOTAL}")).prints(0, &["clicks", "165"]).warns(0);
    aggregate(clicks_with("clicks", &["1", "1"]), TOTAL).prints(0, &["clicks", "2"]).warns(0);
}

#[test]
fn a_cost_of_zero_says_what_is_missing() {
    let flags = format!("{TOTAL} --metrics clicks,cost");
    aggregate(clicks_with("cpc", &["0.25"]), &flags)
        .prints(0, &["clicks,cost", "1,0"])
        .says("price")
        .warns(1);
    aggregate(clicks_with("price", &["0.25"]), &flags).says("--set pricing=cpc");
    aggregate(clicks_with("price", &["0.25", ""]), &format!("{flags} --set pricing=cpc"))
        .prints(0, &["clicks,cost", "2,0.25"])
        .says("a pricing and no price");
}

#[test]
fn ids_that_became_floats() {
    let file = "click_id,ad_id,ts\na,1001,1780000000\nb,1001.0,1780000001\nc,1002.0,1780000001\n";
    aggregate(file, BY_AD)
        .prints(0, &["ad_id,clicks", "1001,1", "1001.0,1", "1002.0,1"])
        .says("--integer ad_id")
        .warns(1);
    aggregate(file, &format!("{BY_AD} --integer ad_id"))
        .prints(0, &["ad_id,clicks", "1001,2", "1002,1"])
        .warns(0);
}

#[test]
fn a_long_price_is_rounded_half_to_even() {
    for (price, cost) in
        [("0.30000000000000004", "0.3"), ("0.0000025", "0.000002"), ("0.0000035", "0.000004")]
    {
        aggregate(
            clicks_with("price", &[price]),
            &format!("{TOTAL} --set pricing=cpc --metrics clicks,cost"),
        )
        .prints(0, &["clicks,cost", &format!("1,{cost}")])
        .says("column price has more decimal places")
        .says(price);
    }
}

#[test]
fn uk_is_gb() {
    let file = clicks_with("country", &["UK", "gb", "GBR"]);
    aggregate(&file, "--by country --step all --country uk").prints(0, &["country,clicks", "GB,3"]);
}

#[test]
fn each_joined_file_has_its_own_columns() {
    let first = "click_id,ad_id,ts\na,shoes,1780000000";
    for second in [
        "\nad_id,click_id,ts\nshoes,b,1780000001\n",
        "\n\u{feff}ts;ad_id;click_id;country\n1780000001;shoes;b;US\n",
        "ad_id,click_id,ts\nshoes,b,1780000001\n",
        "\u{feff}click_id,ad_id,ts\nb,shoes,1780000001\n",
    ] {
        aggregate(format!("{first}{second}"), BY_AD).prints(0, &["ad_id,clicks", "shoes,2"]).warns(0);
    }
    // The second file spans many of the chunks that threads read side by side.
    let rows: String = (0..200_000).map(|id| format!("tents,{id},1780000001\n")).collect();
    aggregate(format!("{first}\nad_id,click_id,ts\n{rows}"), BY_AD)
        .prints(0, &["ad_id,clicks", "shoes,1", "tents,200000"]);
    aggregate("\u{feff}a,shoes,1780000000\n".repeat(2), &format!("--columns click_id,ad_id,ts {TOTAL}"))
        .prints(0, &["clicks", "1"]);
}

#[test]
fn text_that_cannot_be_decoded_never_merges_two_ids() {
    let latin = b"click_id,ad_id,ts\ncaf\xe9,a,1780000000\ncaf\xe8,a,1780000000\nc,a,1780000000\n";
    aggregate(latin, TOTAL).prints(3, &["clicks", "1"]).says("duplicates 0").says("rejected 2");
    let text = "\u{feff}click_id,ad_id,ts\nx<,a,1780000000\nx>,a,1780000000\nc,a,1780000000\n";
    let lone_surrogates =
        text.encode_utf16().map(|unit| if matches!(unit, 60 | 62) { 0xd800 + unit } else { unit });
    aggregate(Vec::from_iter(lone_surrogates.flat_map(u16::to_le_bytes)), TOTAL)
        .prints(3, &["clicks", "1"])
        .says("rejected 2");
    aggregate("click_id,ad_id,ts\ncaf\u{fffd},a,1780000000\n", TOTAL)
        .prints(0, &["clicks", "1"])
        .says("U+FFFD");
}

/// Returns a Parquet file of clicks on ad 1001 at 20:26:40 UTC, as Spark writes one, each with an id and a user.
fn spark_file(clicks: &[(f64, &[u8])]) -> Vec<u8> {
    let schema = "message m { required double click_id; required int64 ad_id (DECIMAL(18, 2)); required int96 ts; \
        required binary user_id (UTF8); }";
    let (schema, mut bytes) = (Arc::new(parse_message_type(schema).unwrap()), Vec::new());
    let mut file = SerializedFileWriter::new(&mut bytes, schema, Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let (nanos, julian_day) = (73_600_000_000_000_u64, 2_461_189);
    let time = Int96::from(vec![nanos as u32, (nanos >> 32) as u32, julian_day]);
    macro_rules! write_column {
        ($type:ty, $value:expr) => {
            let mut column = group.next_column().unwrap().unwrap();
            column
                .typed::<$type>()
                .write_batch(&Vec::from_iter(clicks.iter().map($value)), None, None)
                .unwrap();
            column.close().unwrap();
        };
    }
    write_column!(DoubleType, |click| click.0);
    write_column!(Int64Type, |_| 100_100);
    write_column!(Int96Type, |_| time);
    write_column!(ByteArrayType, |click| click.1.to_vec().into());
    group.close().unwrap();
    file.close().unwrap();
    bytes
}

#[test]
fn parquet_numbers_are_the_same_ids_as_in_csv_and_int96_is_utc() {
    let scratch = Scratch::new();
    scratch.write("a", spark_file(&[(7.0, b"u"), (123_456_789_012_345.0, b"u")]));
    scratch.write("b", "click_id,ad_id,ts\n7,1001,1780000000\n123456789012345,1001,1780000000\n");
    scratch
        .run("aggregate a b --by ad_id --input-tz Asia/Tokyo")
        .prints(0, &["ad_id,time,clicks", "1001,2026-05-28T20:26:00Z,2"])
        .says("duplicates 2")
        .warns(0);
    aggregate(spark_file(&[(1.234_567e18, b"u")]), TOTAL).prints(0, &["clicks", "1"]).says("1.23457E+18");
    aggregate(
        spark_file(&[(1.0, b"\xe9"), (2.0, b"\xe8"), (3.0, b"u")]),
        &format!("{TOTAL} --metrics unique_users"),
    )
    .prints(3, &["unique_users", "1"])
    .says("rejected 2");
}

#[test]
fn clean_files_give_no_warning() {
    let scratch = Scratch::new();
    scratch.write("generated", scratch.run("generate --clicks 20000").bytes);
    scratch.copy(concat!(env!("CARGO_MANIFEST_DIR"), "/examples"), "examples");
    let corrected = "examples/clicks.csv --diff examples/corrections.csv";
    for input in ["generated", "examples/clicks.csv", "examples/priced.csv", corrected] {
        let run = scratch.run(&format!("aggregate {input} --fraud {TOTAL}")).warns(0);
        assert_eq!(run.code, 0, "{}", run.stderr);
    }
}

//! Tests input as other programs write it: servers' logs, wrappers, Avro, other encodings and compressions.

use std::io::{Read, Write};

use crate::harness::{Run, Scratch, aggregate, gzip};
use crate::nginx::nginx;
use crate::tools::{Port, python};

const BY_AD: &str = "--by ad_id --step all";
const CSV: &str = "click_id,ad_id,ts\n1,a,1780000000\n";

#[track_caller]
fn counts(content: impl AsRef<[u8]>, flags: &str, rows: &[&str]) -> Run {
    aggregate(content, &format!("{flags} {BY_AD}")).prints(0, &[&["ad_id,clicks"], rows].concat())
}

#[test]
fn a_log_of_nginx_counts_the_requests_that_were_made() {
    let (scratch, port) = (Scratch::new(), Port::free());
    let site = format!(
        "server {{ listen {port}; location = /click {{ return 302 /; }} location / {{ return 404; }} }}"
    );
    let _nginx = nginx(&scratch, &port, &format!("access_log access.log; {site}"));
    let request = |bytes: &[u8]| {
        let mut stream = std::net::TcpStream::connect(port.to_string()).unwrap();
        stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut Vec::new())).unwrap();
    };
    let get = |target: &str, agent: &[u8]| {
        request(&[format!("GET {target} HTTP/1.0\r\nUser-Agent: ").as_bytes(), agent, b"\r\n\r\n"].concat())
    };
    // These three lines are equal if they fall in one second, and are three clicks all the same.
    (0..3).for_each(|_| get("/click?ad=red%20shoes", b"Firefox"));
    get("/click?x=1&ad=red+shoes", b"a \"quoted\" \\ agent \xff");
    get("/click?ad=靴\"", b"Firefox");
    get("/favicon.ico?ad=no", b"Firefox");
    request(b"\x16\x03\x01 not HTTP\r\n\r\n");
    scratch.copy("access.log", "earlier.log");
    get("/click?ad=tents", b"Firefox");
    let flags = format!("--where path=/click --map ad_id=url.ad --id-from content {BY_AD}");
    let rows = ["ad_id,clicks", "red shoes,4", "tents,1", "\"靴\"\"\",1"];
    scratch.run(&format!("aggregate access.log {flags}")).prints(0, &rows).says("skipped 2");
    scratch.run(&format!("aggregate earlier.log access.log {flags}")).prints(0, &rows).says("duplicates 5");
    scratch
        .run("aggregate access.log --map ad_id=url.typo --id-from content")
        .fails(1, "no column \"url.typo\"");
}

#[test]
fn w3c_logs_of_iis_and_cloudfront() {
    let iis = "#Software: IIS\r\n#Fields: date time cs-uri-query cs(User-Agent)\r\n2026-05-28 20:26:40 ad=a&id=1 A+B\r\n\
               #Date: 2026-05-28\r\n#Fields: cs-uri-query time date\r\nad=b&id=2 20:26:41 2026-05-28\r\n- 20:26:42 2026-05-28\r\n";
    let flags = "--map ad_id=cs-uri-query.ad,click_id=cs-uri-query.id,ts=date+time --where cs-uri-query!=";
    counts(iis, flags, &["a,1", "b,1"]);
    let cloudfront = "#Fields: date time cs-uri-query x-edge-location\n2026-05-28\t20:26:40\tad=red%2520%2526blue&id=1\tFRA\n";
    counts(cloudfront, flags, &["red &blue,1"]);
    counts("click_id,ad_id,a+b,a,b\n1,x,1780000000,no,no\n", "--map ts=a+b", &["x,1"]);
}

#[test]
fn rows_inside_wrappers_and_json_that_is_not_quite_json() {
    let wrapped = "{\"at\":1780000000,\"n\":NaN,\"data\":{\"batch\":[\n{\"id\":1,\"ad\":\"a\"},\n{\"id\":2},\n{\"id\":3,\"ad\":\"b\"}]}}\n{\"at\":1}\n";
    let flags = format!("--rows data.batch --map click_id=id,ad_id=ad,ts=^.at {BY_AD}");
    let rows = ["ad_id,clicks", "a,1", "b,1"];
    aggregate(wrapped, &flags)
        .prints(3, &rows)
        .says("in:3: missing_field: no ad_id")
        .says("in:5: missing_field: no list at data.batch");
    aggregate(wrapped, &format!("{flags} --where ^.at!=1")).prints(3, &rows).says("skipped 1 + rejected 1");
    let many =
        Vec::from_iter((0..60_000).map(|id| format!(r#"{{"click_id":{id},"ad_id":"a","ts":1780000000}}"#)));
    for glue in [",", ",\n"] {
        let large = format!("{{\"items\":[{}]}}", many.join(glue));
        counts(&large, "--rows items", &["a,60000"]);
        aggregate(&large, "").says("--rows");
    }
    counts(many.concat(), "", &["a,60000"]);
    counts(format!("{}\n{}", many[0], many[1..].concat()), "", &["a,60000"]);
    aggregate(r#"{"batch":[{"ad":"a"}]}"#, "").fails(1, "add --rows batch");
    aggregate(CSV, "--rows batch").fails(1, "this file is a table");

    counts(
        r#"{"click_id":"NaN!","ad_id":"a","ts":1.78E9,"price":NaN,"x":-Infinity,"user_agent":"\ud83d"}"#,
        "",
        &["a,1"],
    );
    aggregate(r#"{"click_id":"1","ad_id":"a\ud83d","ts":1780000000}"#, "").says("half of a character");
    aggregate(r#"{"click_id":"1","ad_id":Infinity,"ts":1780000000}"#, "").says("ad_id is infinite");
}

#[test]
fn the_cure_for_a_list_as_a_value_works() {
    for (row, flags, cure) in [
        (r#"{"click_id":1,"ad_id":["a"],"ts":1780000000}"#, "", "--map ad_id=ad_id.0"),
        (
            r#"{"click_id":1,"ads":[{"n":1,"id":"a"}],"ts":1780000000}"#,
            "--map ad_id=ads",
            "--map ad_id=ads.0.id",
        ),
        (
            "click_id,p,ts\n1,\"{\"\"ads\"\":[\"\"a\"\"]}\",1780000000",
            "--map ad_id=p.ads",
            "--map ad_id=p.ads.0",
        ),
    ] {
        aggregate(row, flags).says(&format!("as in {cure}, or"));
        counts(row, cure, &["a,1"]);
    }
}

#[test]
fn quotes_with_backslashes_other_delimiters_and_encodings() {
    let rows = "click_id,ad_id,ts,note\n1,\"a \\\"b\\\", c\",1780000000,x\n2,\"C:\\\",1780000000,\"y\"\n3,\"\\\"d\\\"\",1780000000,\"z\\\"\nz\"\n";
    counts(rows, "", &["\"\"\"d\"\"\",1", "C:\\,1", "\"a \"\"b\"\", c\",1"]);
    counts("1780000000 \"GET /a b\"  a 1\n", "--delimiter space --columns ts,_,_,ad_id,click_id", &["a,1"]);
    counts(CSV.replace(',', "\u{1}"), "--delimiter \\001", &["a,1"]);
    let latin = b"click_id,ad_id,ts\n1,caf\xe9,1780000000\n";
    aggregate(latin, "").says("as in --encoding windows-1252");
    counts(latin, "--encoding windows-1252", &["café,1"]);
    aggregate(b"click_id,ad_id,ts\n1,\x81 ,1780000000\n", "--encoding shift_jis")
        .says("is not Shift_JIS; check --encoding");
    counts(Vec::from_iter(CSV.encode_utf16().flat_map(u16::to_le_bytes)), "--encoding utf-16le", &["a,1"]);
    aggregate(CSV, "--encoding klingon").fails(2, "unknown encoding");
}

#[test]
fn own_words_and_units() {
    let rows = "event_id,event,ad_id,ts,bid_micros,country\n1,View,a,1780000000,,\"Korea, Republic of\"\n2,tap,a,1780000000,250000,Germany\n";
    let flags = "--map price=bid_micros --set pricing=cpc --by country --step all --metrics clicks,impressions,cost \
                 --translate type:tap=click,view=impression,country:Korea,␣Republic␣of=KR,country:Germany=DE";
    let table = |cost| ["country,clicks,impressions,cost", cost, "KR,0,1,0"];
    assert!(
        !aggregate(rows, &format!("{flags} --price-unit micros"))
            .prints(0, &table("DE,1,0,0.25"))
            .stderr
            .contains("warning")
    );
    aggregate(rows, &format!("{flags} --price-unit cents")).prints(0, &table("DE,1,0,2500"));
    aggregate(rows, flags).prints(0, &table("DE,1,0,250000")).says("add --price-unit micros");
    aggregate(rows, "--translate type:tap=clik").fails(2, "clik");
    counts("content,ad_id,ts\nx,a,1780000000\nx,a,1780000001\n", "--id-from content", &["a,1"])
        .says("content-hash");
    counts("content,ad_id,ts\nx,a,1780000000\nx,a,1780000001\n", "--id-from content-hash", &["a,2"]);
}

#[test]
fn content_ids_depend_on_nothing_but_the_text() {
    let wrapper = |user| format!(r#"{{"user":"{user}","events":[{{"ad_id":"a","ts":1780000000}}]}}"#);
    let line = "::1 - - [28/May/2026:22:26:40 +0200] \"GET /?ad=a HTTP/1.1\" 302 0 \"-\"";
    let scratch = Scratch::new();
    scratch.write("one", wrapper(1)).write("two", wrapper(2));
    scratch
        .run(&format!("aggregate one two one --rows events --id-from content {BY_AD}"))
        .prints(0, &["ad_id,clicks", "a,2"]);
    scratch
        .write("cut", format!("{line} \"x\"\n{line}"))
        .write("grown", format!("{line} \"x\"\n{line} \"y\""));
    let run = scratch.run(&format!("aggregate cut grown --map ad_id=url.ad --id-from content {BY_AD}"));
    run.prints(3, &["ad_id,clicks", "a,2"]).says("cut:2: malformed: the last line is cut short");
    counts("ad_id,ts\na,1780000000\n".repeat(2), "--id-from content", &["a,1"]);
}

/// Stored events have these ids, so another way to make them would count a log twice that is sent again.
#[test]
fn content_ids_are_pinned() {
    let scratch = Scratch::new();
    scratch
        .write("in", "ad_id,ts\na,1780000000\na,1780000000\n")
        .write("void", "click_id,diff\n707707d7-f533-c864-1bbb-12f4878f8edb,-1\n");
    scratch
        .run(&format!("aggregate in --diff void --id-from content {BY_AD}"))
        .prints(0, &["ad_id,clicks", "a,1"]);
}

#[test]
fn compressions_are_undone_and_other_formats_are_named() {
    let mut bzip2 = Vec::new();
    bzip2::read::BzEncoder::new(CSV.as_bytes(), bzip2::Compression::fast()).read_to_end(&mut bzip2).unwrap();
    let xz = liblzma::encode_all(CSV.as_bytes(), 1).unwrap();
    let mut zstd = zstd::Encoder::new(Vec::new(), 1).unwrap();
    zstd.window_log(31).and_then(|()| zstd.write_all(CSV.as_bytes())).unwrap();
    let padded =
        [gzip(b"click_id,ad_id,ts\n"), vec![0; 9], gzip(b"1,a,1780000000\n"), vec![0; 70_000]].concat();
    for bytes in [&bzip2, &xz, &zstd.finish().unwrap(), &padded, &gzip(&xz)] {
        counts(bytes, "", &["a,1"]);
    }
    for bytes in [bzip2, xz] {
        aggregate(&bytes[..bytes.len() - 3], "").fails(1, "cut short or damaged");
    }
    let tar = [&b"clicks.csv"[..], &[0; 247], b"ustar\x0000"].concat();
    let noise = Vec::from_iter((1..2000u32).map(|it| (it.wrapping_mul(2_654_435_761) >> 24) as u8));
    for (bytes, cause) in [
        (&gzip(&tar)[..], "tar archive"),
        (b"ORC\x11\0\0", "ORC"),
        (b"\x04\x22\x4d\x18dp", "LZ4"),
        (&noise, "binary data"),
    ] {
        aggregate(bytes, "").fails(1, cause);
    }
}

#[test]
fn avro_files_and_parquet_lists_that_other_programs_wrote() {
    const WRITE: &str = r#"
import datetime, decimal, fastavro, pyarrow, pyarrow.parquet
rows = [{"ts": datetime.datetime(2026, 5, 28, 22, 26), "price": decimal.Decimal("0.25"), "ads": [{"id": n % 2 + 1}],
         "labels": {"country": "de"}} for n in range(9001)]
ads = {"type": "array", "items": {"type": "record", "name": "Ad", "fields": [{"name": "id", "type": "long"}]}}
types = {"ts": {"type": "long", "logicalType": "local-timestamp-micros"}, "ads": ads,
         "price": ["null", {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 3}],
         "labels": {"type": "map", "values": "string"}}
schema = {"type": "record", "name": "Click", "fields": [{"name": k, "type": v} for k, v in types.items()]}
for codec in ("null", "deflate", "bzip2", "xz"):
    with open(codec, "wb") as file:
        fastavro.writer(file, schema, rows, codec=codec)
with open("floats", "wb") as file:
    fields = [{"name": "click_id", "type": "double"}, {"name": "ts", "type": "double"}]
    fastavro.writer(file, {**schema, "fields": fields}, [{"click_id": 2.0**60, "ts": 1.78e18}])
table = pyarrow.Table.from_pylist(rows)
labels = pyarrow.array([[("country", "de")]] * len(rows), pyarrow.map_(pyarrow.string(), pyarrow.string()))
pyarrow.parquet.write_table(table.set_column(3, "labels", labels), "parquet", row_group_size=8500)"#;
    let scratch = Scratch::new();
    assert!(
        std::process::Command::new(python())
            .args(["-c", WRITE])
            .current_dir(scratch.path(""))
            .status()
            .unwrap()
            .success()
    );
    let flags = "--id-from content --map ad_id=ads.0.id,country=labels.country --set pricing=cpc --input-tz +02:00 --metrics clicks,cost";
    let rows = [
        "ad_id,country,time,clicks,cost",
        "1,DE,2026-05-28T20:26:00Z,4501,1125.25",
        "2,DE,2026-05-28T20:26:00Z,4500,1125",
    ];
    for files in ["null", "deflate", "bzip2 xz", "parquet parquet"] {
        scratch.run(&format!("aggregate {files} {flags}")).prints(0, &rows);
    }
    scratch
        .run(&format!("aggregate floats --set ad_id=a {BY_AD}"))
        .prints(0, &["ad_id,clicks", "a,1"])
        .says("may have become one");
    let bytes = std::fs::read(scratch.path("deflate")).unwrap();
    for length in [30, bytes.len() - 1, bytes.len() - 20] {
        aggregate(&bytes[..length], flags).fails(1, "cut short or damaged");
    }
}

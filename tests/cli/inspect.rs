//! Tests `inspect`, by running the command that it suggests.

use crate::harness::{Scratch, gzip};

#[test]
fn the_suggested_command_counts_the_file() {
    let request = |target| {
        format!("::1 - - [28/May/2026:22:26:40 +0200] \"GET {target} HTTP/1.1\" 302 0 \"-\" \"-\"\n")
    };
    let log = [request("/click?ad=a"), request("/click?ad=a"), request("/logo.png")].concat();
    let w3c = "#Fields: date time cs-uri-stem cs-uri-query\n2026-05-28 20:26:40 /c ad=a&cid=1\n2026-05-28 20:26:41 /c ad=a&cid=2\n";
    let wrapped = r#"{"sent_at":1780000000,"batch":[{"id":1,"ad":"a"},{"id":2,"ad":"a"}]}"#;
    let own_words = "id;it's ad;Creative;action;when\n1;x;a;tap;28.05.2026 20:26\n2;x;a;tap;28.05.2026 20:26\n3;x;a;view;28.05.2026 20:26\n";
    let nested = "{\"uuid\":1,\"at\":1780000000,\"it's\":{\"ad\":\"a\"}}\n{\"uuid\":2,\"at\":1780000000,\"it's\":{\"ad\":\"a\"}}";
    for (content, format) in [
        (&*log, "access log"),
        (w3c, "W3C extended log"),
        (wrapped, "JSON lines"),
        (own_words, "CSV, split at ';'"),
        (nested, "JSON lines"),
    ] {
        let scratch = Scratch::new();
        let report = scratch.write("the file", gzip(content.as_bytes())).run("inspect the␣file").stdout;
        assert!(
            report.starts_with(&format!("the file: {format}, compressed with gzip\n"))
                && report.contains("and 0 rejected"),
            "{report}"
        );
        let command = report.lines().last().unwrap().replace("clicktally", env!("CARGO_BIN_EXE_clicktally"));
        let output = std::process::Command::new("sh")
            .args(["-c", &command])
            .current_dir(scratch.path(""))
            .output()
            .unwrap();
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            "ad_id,country,time,clicks\na,,2026-05-28T20:26:00Z,2\n",
            "{report}"
        );
    }
}

#[test]
fn what_cannot_be_known_is_a_doubt_and_not_a_guess() {
    for (content, doubts) in [
        (&b"click_id,ad_id,ts\n1,a,01/02/2026 10:00\n"[..], &["the day or the month first"][..]),
        (
            b"click_id,ad_id,ts\n1,caf\xe9\x1b,2026-05-28 10:00\n2,1001.0,2026-05-28 10:00\n",
            &["--encoding", "--input-tz", "--integer ad_id"],
        ),
        (
            b"1780000000 shoes x\n1780000001 tents y\n",
            &["--map ad_id=COLUMN", "--delimiter ' ' --columns c1,c2,c3 --map ts=c1"],
        ),
        (b"click_id,ad_id,date,time\n1,a,05/06/2026,10:00:00\n", &["the day or the month first", "ts=date+time"]),
        (b"#Fields: date time cs-uri-stem cs-uri-query\n2026-05-28 20:26:40 /c ad=a\n2026-05-28 20:26:40 /imp ad=a\n", &["differ in cs-uri-stem (/c, /imp)"]),
        (b"id,ad_id,ts,click\n1,a,1780000000,1\n2,a,1780000000,0\n", &["--where click=1"]),
        (br#"[{"ts":1780000000,"b":{"click_id":1,"ad":"a"}},{"ts":1780000001,"b":{"click_id":1,"ad":"a"}}]"#, &["click_id=b.click_id"]),
        (b"click_id,diff\n1,-1\n", &["it is a diff file"]),
    ] {
        let run = Scratch::new().pipe("inspect -", content);
        assert!(
            run.code == 0
                && doubts.iter().all(|doubt| run.stdout.contains(doubt))
                && !run.stdout.contains('\x1b'),
            "{run:?}"
        );
    }
}

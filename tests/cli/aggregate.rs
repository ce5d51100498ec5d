//! Tests `aggregate`: event identity, queries, epochs, output formats and settings.

use std::io::Read;

use crate::harness::{Scratch, aggregate};

const CLICKS: &str = include_str!("../../examples/clicks.csv");

#[test]
fn the_earliest_copy_wins_then_the_smallest_dimensions_in_any_order() {
    let mut rows = [
        "0F8FAD5B-D9CB-469F-A165-70867728950E,a,1780000020,US",
        "0f8fad5b-d9cb-469f-a165-70867728950e,z,1779999990,usa",
        "x,b,1780000020,DE",
        "x,ab,1780000020,NA",
        "X,b,1780000020,DE",
    ];
    for _ in 0..2 {
        aggregate(format!("click_id,ad_id,ts,country\n{}", rows.join("\n")), "--epoch-size 1")
            .prints(
                0,
                &[
                    "ad_id,country,time,clicks",
                    "ab,NA,2026-05-28T20:27:00Z,1",
                    "b,DE,2026-05-28T20:27:00Z,1",
                    "z,US,2026-05-28T20:26:00Z,1",
                ],
            )
            .says("read 5 = counted 3 + duplicates 2 + skipped 0 + rejected 0");
        rows.reverse();
    }
}

#[test]
fn each_type_has_its_own_identity() {
    let events = "type,click_id,event_id,exchange,auction_id,imp_id,ad_id,ts
        click,1,e1,,,,a,1780000000
        click,1,e2,,,,a,1780000000
        CLICK,,,x,ab,c,a,1780000000
        click,,,x,a,bc,a,1780000000
        click,${CLICK_ID},,y,a,bc,a,1780000000
        impression,1,e1,,,,a,1780000000
        impression,1,e2,,,,a,1780000000
        impression,2,,x,a,b,a,1780000000
        impression,3,,x,a,b,a,1780000000
        conversion,1,,,,,,1780000000
        conversion,1,,,,,,2026-05-28T20:26:40Z
        conversion,1,,,,,,1780000001
        click,,,x,null,c,a,1780000000";
    aggregate(events, "--by none --step all --metrics clicks,impressions,conversions")
        .prints(3, &["clicks,impressions,conversions", "4,3,2"])
        .says("in:14: missing_field: no id");
}

#[test]
fn queries() {
    let run = |flags, lines: &[&str]| drop(aggregate(CLICKS, flags).prints(0, lines));
    run(
        "--by device,ad_id --step all --country us",
        &["device,ad_id,clicks", "desktop,shoes,1", "mobile,shoes,3"],
    );
    run("--by none --last 5m", &["time,clicks", "2026-05-28T20:31:00Z,2"]);
    run(
        "--by none --step 1h --tz Asia/Kolkata",
        &["time,clicks", "2026-05-28T19:30:00Z,4", "2026-05-28T20:30:00Z,2"],
    );
    run("--by none --step all --from 2026-05-28T20:26:59Z --to 2026-05-28T20:31:00Z", &["clicks", "4"]);
    run("--by none --step all --ad-id nothing --fill zero", &["clicks", "0"]);
    run(
        "--by ad_id --ad-id tents --ad-id x --step 2m --fill zero",
        &[
            "ad_id,time,clicks",
            "tents,2026-05-28T20:26:00Z,1",
            "tents,2026-05-28T20:28:00Z,0",
            "tents,2026-05-28T20:30:00Z,1",
        ],
    );
    run("--top 5 --last 1m", &["ad_id,clicks", "shoes,1", "tents,1"]);
    run("--top 2 --by device", &["device,clicks", "mobile,4", "desktop,1"]);
    run("--top 1 --output jsonl", &[r#"{"ad_id":"shoes","clicks":4}"#]);
}

#[test]
fn changes_of_a_sliding_top_list() {
    aggregate(CLICKS, "--top 1 --last 2m --changes --epoch-size 2")
        .prints(0, &["epoch,ad_id,clicks,diff", "1,shoes,2,1", "3,shoes,2,-1", "3,shoes,1,1"]);
}

#[test]
fn changes_are_the_same_bytes_whatever_the_workers_or_plan() {
    let scratch = Scratch::new();
    let clicks = scratch.run("generate --clicks 9000 --ads 40 --span 20m --conflicts 0.1 --late 0.2 --corrections 300 --diff-out fix");
    scratch.write("in", clicks.bytes);
    for query in ["", "--top 3 --last 5m"] {
        let run = |flags| {
            scratch.run(&format!("aggregate in --diff fix --changes --epoch-size 700 {query} {flags}")).stdout
        };
        let expected = run("--workers 1");
        assert!(expected.lines().any(|line| line.starts_with("14,") && line.ends_with(",-1")));
        assert_eq!(run("--workers 3"), expected);
        assert_eq!(run("--workers 2 --plan reference"), expected);
    }
}

#[test]
fn epochs_from_a_column_come_in_any_order() {
    let scratch = Scratch::new();
    scratch
        .write("in", "e,click_id,ad_id,ts\n7,c2,a,1780000000\n2,c1,a,1780000000\n")
        .write("fix", "e,click_id,diff\n5,c1,-1\n");
    scratch
        .run("aggregate in --diff fix --epoch-from e --changes --by ad_id --step all --stats stats.csv")
        .prints(0, &["epoch,ad_id,clicks,diff", "2,a,1,1", "5,a,1,-1", "7,a,1,1"]);
    let stats = scratch.read("stats.csv");
    let without_time = stats
        .lines()
        .map(|line| line.split(',').collect::<Vec<_>>())
        .map(|cells| [cells[0], cells[1], cells[3], cells[4]].join(","));
    assert_eq!(
        without_time.collect::<Vec<_>>(),
        ["epoch,events,diffs,state_ids", "2,1,1,1", "5,0,1,1", "7,1,1,2"]
    );
}

#[test]
fn text_stays_text_in_csv_and_reads_back() {
    let events = "click_id,ad_id,ts\n1,=1+1,1780000000\n2,\"a,\"\"b\"\"\nc\",1780000000\n3,-5,1780000000\n";
    let lines = ["ad_id,clicks", "-5,1", "'=1+1,1", "\"a,\"\"b\"\"", "c\",1"];
    let run = aggregate(events, "--top 9").prints(0, &lines);
    aggregate(run.stdout, "--top 9 --id-from row --set ts=1780000000").prints(0, &lines);
    assert!(aggregate(events, "--top 9 --raw-csv").stdout.contains("\n=1+1,1\n"));
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let scratch = Scratch::new();
    scratch.write("in", scratch.run("generate --clicks 30000").bytes);
    for args in [
        "aggregate in",
        "aggregate in --changes --epoch-size 100",
        "aggregate in --output parquet",
        "generate",
    ] {
        let mut child = scratch.command(args).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0; 4]).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(
            (output.status.code(), String::from_utf8_lossy(&output.stderr)),
            (Some(0), "".into()),
            "{args}"
        );
    }
}

#[test]
fn wrong_usage_is_exit_code_2() {
    for (flags, message) in [
        ("--by colour", "--by: unknown dimension \"colour\"; use one of ad_id"),
        ("--step 30s", "--step: \"30s\" is not whole minutes"),
        ("--last 1h --from 2026-01-01", "give either last, or from and to"),
        ("--top 3 --step 1h", "--top ranks"),
        ("--map colour=x", "--map: unknown field"),
        ("--ts-format %H:%M", "--ts-format: it must give a year"),
        ("--workers 0", "workers must be from 1"),
        ("--rejects in", "in is an input"),
    ] {
        aggregate(CLICKS, flags).fails(2, message);
    }
}

#[test]
fn a_config_file_gives_defaults_and_refuses_unknown_keys() {
    let scratch = Scratch::new();
    scratch
        .write("in", CLICKS)
        .write("good", "epoch_size = 4\nplan = \"reference\"")
        .write("bad", "workers = 1\nwrokers = 2");
    let run = |flags| scratch.run(&format!("aggregate in --changes --by none --step all {flags}"));
    run("--config good").prints(0, &["epoch,clicks,diff", "1,3,1", "2,3,-1", "2,6,1"]);
    run("--config good --epoch-size 8").prints(0, &["epoch,clicks,diff", "1,6,1"]);
    run("--config bad").fails(2, "bad: line 2: unknown field `wrokers`");
}

#[test]
fn a_field_that_is_not_asked_for_still_decides_the_winner_and_what_is_rejected() {
    let events = "click_id,ad_id,ts,campaign_id,country,device,price,pricing
        1,a,1780000000,y,DE,tv,1,cpc
        1,a,1780000000,x,US,tv,2,cpc
        1,a,1780000000,x,US,mobile,3,cpc
        2,a,1780000000,x,US,t\0v,3,cpc";
    aggregate(events, "--by country --step all").prints(3, &["country,clicks", "US,1"]);
    aggregate(events, "--by none --step all --metrics cost").prints(3, &["cost", "3"]);
}

#[test]
fn a_memory_budget_changes_no_answer_and_leaves_no_file() {
    let scratch = Scratch::new();
    let knobs =
        "--clicks 60000 --span 2d --conflicts 0.1 --prices --farms 0.1 --corrections 300 --diff-out fix";
    scratch.write("in", scratch.run(&format!("generate {knobs}")).bytes).write("tmp/.keep", "");
    for question in [
        "--metrics clicks,cost,unique_users",
        "--fraud --by reason --step 1h --fill zero",
        "--top 20",
        "--top 3 --changes",
    ] {
        let args = format!("aggregate in --diff fix --epoch-size 5000 {question}");
        let bounded = scratch
            .command(&format!("{args} --memory 1MiB"))
            .env("TMPDIR", scratch.path("tmp"))
            .output()
            .unwrap();
        let expected = scratch.run(&args).stdout;
        assert!(expected.lines().count() > 5 && bounded.stdout == expected.as_bytes(), "{question}");
    }
    assert_eq!(scratch.path("tmp").read_dir().unwrap().count(), 1);
    let nowhere =
        scratch.command("aggregate in --memory 1MiB").env("TMPDIR", scratch.path("absent")).output().unwrap();
    assert_eq!((nowhere.status.code(), nowhere.stdout.len()), (Some(1), 0));
}

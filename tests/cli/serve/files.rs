//! Tests loading files into a server with `send`, `correct` and `--watch`.

use std::io::Write;

use serde_json::json;

use super::{Server, T0, eventually};
use crate::harness::{Scratch, gzip};

#[test]
fn send_and_correct_give_what_aggregate_gives() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    scratch.write("in", "user;app;when;price\na;1;28.05.2026 22:26;0,5\n;1;28.05.2026 22:27;1,25\nb;2;28.05.2026 22:27;2\nb;2;never;\n");
    scratch.write("fix", "user;app;when;diff\nb;2;28.05.2026 22:27;-1\n");
    let flags = "--map ad_id=app,ts=when --set pricing=cpc --ts-format %d.%m.%Y␣%H:%M --input-tz Europe/Berlin --id-from user,app,when";
    let url = format!("--url http://{}/", server.address);
    for _ in 0..2 {
        scratch
            .run(&format!("send in {url} {flags}"))
            .prints(3, &[])
            .says("read 4 = accepted 3 + skipped 0 + rejected 1")
            .says("in:5: bad_timestamp");
    }
    let correct = |more: &str| {
        serde_json::from_str::<serde_json::Value>(&scratch.run(&format!("correct {url} {more}")).stdout)
            .unwrap()
    };
    assert_eq!(
        [" --dry-run", "", ""].map(|more| correct(&format!("fix --id f/1 {flags}{more}"))["status"].take()),
        ["dry_run", "applied", "already_applied"]
    );
    let served = server
        .call(
            "GET",
            "/v1/counts?from=2026-01-01&step=1m&by=ad_id,country&metrics=clicks,cost&format=csv",
            &[],
            b"",
        )
        .text;
    assert_eq!(
        served,
        "ad_id,country,time,clicks,cost\n1,,2026-05-28T20:26:00Z,1,0.5\n1,,2026-05-28T20:27:00Z,1,1.25\n"
    );
    assert_eq!(served, scratch.run(&format!("aggregate in --diff fix --metrics clicks,cost {flags}")).stdout);
    assert_eq!(
        (correct("--list")["id"].take(), correct("--revert f/1")["status"].take(), server.total()),
        (json!("f/1"), json!("reverted"), json!(3))
    );
    scratch.run(&format!("send fix {url} {flags}")).fails(2, "has a diff column");
    drop(server);
    scratch
        .run(&format!("send in {url} {flags} --retry-for 300ms"))
        .fails(1, "gave up on 127.0.0.1")
        .says("retrying");
}

#[test]
fn each_watched_file_applies_once_across_restarts() {
    let scratch = Scratch::new();
    let events = format!("click_id,app,ts\n1,a,{T0}\n2,a,{T0}\nbad\n");
    let adjust = format!("ad_id,time,diff\na,{T0},10\n");
    scratch
        .write("drop/events.csv", &events)
        .write("drop/sub/adjust.gz", gzip(adjust.as_bytes()))
        .write("drop/broken.csv", "x,y\n1,2\n");
    let server = Server::start(&scratch, "--watch drop --map ad_id=app");
    eventually(|| {
        server.total() == 12 && server.get("/v1/status")["unapplied_files"][0]["file"] == "broken.csv"
    });
    assert_eq!(server.get("/v1/rejects")["rejects"][0]["file"], "events.csv");
    drop(server);

    scratch.write("drop/again.csv", &events).write("drop/adjust.csv", &adjust);
    let server = Server::start(&scratch, "--watch drop --map ad_id=app");
    scratch.write("drop/last.csv", format!("click_id,app,ts\n3,a,{T0}\n"));
    eventually(|| server.total() != 12);
    assert_eq!((server.total(), server.totals()), (json!(13), [4, 3, 0, 3]));
    scratch.write("drop/rotated.csv", format!("{adjust}a,{T0},1\n"));
    eventually(|| {
        server.get("/v1/status")["unapplied_files"].to_string().contains("shares an adjustment row")
    });
    assert_eq!(server.total(), 13);
}

#[test]
fn a_half_written_file_is_not_taken() {
    let scratch = Scratch::new();
    let rows = |name: &str| format!("click_id,ad_id,ts\n{name}1,a,{T0}\n{name}2,a,{T0}\n").into_bytes();
    // The first is cut in its last cell, and the second in a row that it leaves broken.
    let files = [
        ("cell.csv", format!("ts,click_id,ad_id\n{T0},x,shoes\n").into_bytes(), 34),
        ("cut.csv", rows("c"), 42),
        ("cut.gz", gzip(&rows("g")), 40),
        ("open.csv", rows("o"), 34),
    ];
    scratch.write("drop/named.csv.part", rows("n"));
    let mut halves: Vec<_> = files
        .iter()
        .map(|(name, bytes, half)| {
            (scratch.write(&format!("drop/{name}"), &bytes[..*half]).path("drop").join(name), &bytes[*half..])
        })
        .collect();
    let append = |path| std::fs::File::options().append(true).open(path).unwrap();
    let (path, rest) = halves.pop().unwrap();
    let mut open = append(path);
    if !cfg!(target_os = "linux") {
        // Only Linux shows which files are open for writing, so elsewhere this one is finished first.
        open.write_all(rest).unwrap();
    }
    let server = Server::start(&scratch, "--watch drop");
    // Files are taken oldest first, so the others have been looked at once this one is in.
    scratch.write("drop/whole.csv", rows("w"));
    eventually(|| server.log().contains("whole.csv"));
    if cfg!(target_os = "linux") {
        assert_eq!(server.totals(), [2, 2, 0, 2]);
        open.write_all(rest).unwrap();
    }
    drop(open);
    halves.into_iter().for_each(|(path, rest)| append(path).write_all(rest).unwrap());
    std::fs::rename(scratch.path("drop/named.csv.part"), scratch.path("drop/named.csv")).unwrap();
    eventually(|| server.total() == 11);
    assert_eq!(server.get("/v1/values?field=ad_id")["values"], json!(["a", "shoes"]));
    assert_eq!(server.totals(), [11, 11, 0, 11]);
}

#[test]
fn a_large_file_goes_on_from_where_a_crash_left_it() {
    let scratch = Scratch::new();
    let rows: String = (0..300_000).map(|id| format!("{id},a,{T0}\n")).collect();
    scratch.write("drop/large.csv", format!("click_id,ad_id,ts\n{rows}"));
    let server = Server::start(&scratch, "--watch drop");
    eventually(|| server.totals()[0] > 0);
    drop(server);
    let server = Server::start(&scratch, "--watch drop");
    eventually(|| server.totals()[1] == 300_000);
    assert_eq!(server.totals()[0], 300_000);
}

#[test]
fn the_watched_folder_goes_on_past_a_folder_and_tries_a_file_again() {
    let scratch = Scratch::new();
    scratch.write("drop/a/kept", "").write("drop/z.csv", format!("click_id,ad_id,ts\n1,a,{T0}\n"));
    // Permissions would not stop root, but a link to its own parent is a folder that nobody can list to its end.
    std::os::unix::fs::symlink("..", scratch.path("drop/a/loop")).unwrap();
    // Compressed Parquet goes through a temporary file, whose folder is missing at first.
    scratch.write("in.csv", format!("click_id,ad_id,ts\n2,a,{T0}\n"));
    scratch.write("drop/b.gz", gzip(&scratch.run("aggregate in.csv --output parquet").bytes));
    let mut command = scratch.command(
        "serve --data-dir data --listen 127.0.0.1:0 --watch drop --id-from content --set ts=1780000000",
    );
    command.env("TMPDIR", scratch.path("temporary"));
    let server = Server::spawn(command);
    eventually(|| server.total() == 1 && server.log().contains("it is tried again"));
    assert!(server.get("/v1/status").to_string().contains("a/loop"));
    scratch.write("temporary/exists", "");
    std::fs::remove_file(scratch.path("drop/a/loop")).unwrap();
    eventually(|| server.total() == 2 && !server.get("/v1/status").to_string().contains("a/loop"));
}

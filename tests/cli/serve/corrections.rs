//! Tests corrections over HTTP: dry runs, repeats, conflicts, reverts and atomic visibility.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use super::{ALL, Server, T0};
use crate::harness::Scratch;

#[test]
fn dry_run_apply_repeat_conflict_and_revert_across_restarts() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    server.clicks(&[("c1", "a", 0), ("c2", "a", 0), ("c3", "b", 0)]);
    let diff = format!("click_id,ad_id,time,diff\nc1,,,-1\nc9,,,-1\n,b,{T0},-4\n");
    let mut tried = server.post("/v1/corrections?id=a%20b/c&dry_run", &diff).is(200).json;
    assert_eq!(
        (&tried["status"], &tried["moved"]["clicks"], &tried["unknown_ids"]),
        (&json!("dry_run"), &json!(-5), &json!(["c9"]))
    );
    assert!(tried["warnings"][0].as_str().unwrap().contains("below zero (1 in all)"));
    assert_eq!((server.total(), &server.get("/v1/corrections")["corrections"]), (json!(3), &json!([])));

    let applied = server.post("/v1/corrections?id=a%20b/c", &diff).is(200).json;
    (tried["status"], tried["epoch"]) = (json!("applied"), applied["epoch"].clone());
    assert_eq!(applied, tried);
    server.post("/v1/corrections", "click_id,diff\nc2,-1\nc3,7").fails(400, "bad_body", "line 3");
    drop(server);

    let server = Server::start(&scratch, "");
    server.clicks(&[("c9", "a", 0), ("c1", "a", -5)]);
    assert_eq!((server.total(), server.totals()), (json!(-2), [5, 4, 1, 4]));
    assert_eq!(server.post("/v1/corrections?id=a%20b/c", &diff).is(200).json["status"], "already_applied");
    server.post("/v1/corrections?id=a%20b/c", "click_id,diff\nc2,-1").fails(409, "conflict", "other rows");
    let revert = |id| server.call("DELETE", &format!("/v1/corrections/{id}"), &[], b"");
    assert_eq!([0, 1].map(|_| revert("a%20b%2Fc").is(200).json["moved"]["clicks"].take()), [6, 0]);
    revert("other").fails(404, "not_found", "no correction");
    drop(server);

    let server = Server::start(&scratch, "");
    assert_eq!(server.post("/v1/corrections?id=a%20b/c", &diff).is(200).json["status"], "reverted");
    assert_eq!(server.total(), 4);
    let listed = &server.get("/v1/corrections")["corrections"];
    assert_eq!(
        (&listed[0]["status"], &listed[0]["contents"]["voids"], &listed[1]),
        (&json!("reverted"), &json!(2), &json!(null))
    );
}

/// Every batch gives each of 20 ads a click, and every correction takes one from each. So in a whole
/// epoch all ads are level, whichever workers hold them.
#[test]
fn no_answer_shows_half_an_epoch() {
    let scratch = Scratch::new();
    let server = &Server::start(&scratch, "--workers 3");
    let rows = |batch: u32, tail: String| {
        (0..20).map(|ad| format!("{batch}-{ad},ad{ad},{tail}\n")).collect::<String>()
    };
    let is_done = AtomicBool::new(false);
    let now = super::now_seconds();
    std::thread::scope(|scope| {
        let writers = [0, 100].map(|first| {
            scope.spawn(move || {
                for batch in first..first + 40 {
                    server
                        .post("/v1/clicks", format!("click_id,ad_id,ts\n{}", rows(batch, now.to_string())))
                        .is(200);
                    let dry_run = batch % 2 == 0;
                    server
                        .post(
                            &format!("/v1/corrections?dry_run={dry_run}"),
                            format!("click_id,ad_id,diff\n{}", rows(batch, "-1".into())),
                        )
                        .is(200);
                }
            })
        });
        for path in [format!("/v1/counts?{ALL}&by=ad_id"), "/v1/top?n=100".into()] {
            let is_done = &is_done;
            scope.spawn(move || {
                while !is_done.load(Ordering::Relaxed) {
                    let answer = server.get(&path);
                    let rows = answer["rows"].as_array().unwrap();
                    assert!(
                        rows.len().is_multiple_of(20)
                            && rows.iter().all(|row| row["clicks"] == rows[0]["clicks"]),
                        "{answer}"
                    );
                    server.totals();
                }
            });
        }
        let outcomes = writers.map(|writer| writer.join());
        is_done.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
    assert_eq!(server.total(), 40 * 20);
}

//! Tests a disk that has room for some files and not for others. The simulator fills the disk at every other moment.

use std::process::{Command, Stdio};

use super::{Server, T0, eventually};
use crate::harness::Scratch;

const DAY: &str = "data/billing/2026-05-28";
const BILL: &str = "/v1/billing?day=2026-05-28";

fn is_ready(server: &Server) -> bool {
    server.call("GET", "/readyz", &[], b"").status == 200
}

fn click(id: &str) -> String {
    format!("click_id,ad_id,ts\n{id},a,{T0}")
}

/// The day's file is a link into a folder that is missing, so it cannot be written until that folder is made.
#[test]
fn a_closed_day_that_cannot_be_written_stops_writes_and_nothing_else() {
    let scratch = Scratch::new();
    std::fs::create_dir_all(scratch.path("data/billing")).unwrap();
    std::os::unix::fs::symlink(scratch.path("room/day"), scratch.path(DAY)).unwrap();
    let server = Server::start(&scratch, "");
    server.clicks(&[("1", "a", 0), ("2", "a", 0)]);
    server.post("/v1/days/2026-05-28/close?force=true", "").is(200);
    let refuses = |server: &Server| {
        for (path, body) in [
            ("clicks", click("3")),
            ("corrections", "click_id,diff\n1,-1".into()),
            ("days/2026-05-27/close", String::new()),
        ] {
            server.post(&format!("/v1/{path}"), body).fails(503, "log_unwritable", "billing");
        }
        assert!(!is_ready(server));
        assert_eq!((server.total(), server.get(BILL)["total"]["clicks"].take()), (2.into(), 2.into()));
    };
    refuses(&server);
    drop(server);
    let server = Server::launch(scratch.command("serve --data-dir data --listen 127.0.0.1:0"));
    eventually(|| server.call("GET", "/v1/status", &[], b"").status == 200);
    refuses(&server);

    std::fs::create_dir(scratch.path("room")).unwrap();
    eventually(|| is_ready(&server));
    server.post("/v1/clicks", click("3")).is(200);
    server.stop();
    let bill = Server::start(&scratch, "").get(BILL);
    assert_eq!((&bill["total"]["clicks"], &bill["current"]["clicks"]), (&2.into(), &3.into()));
}

/// A limit on the size of files refuses a large write. Once the log has moved on to a new segment, there is room for it.
#[test]
fn readiness_fails_with_a_refused_write_and_returns_by_itself() {
    let scratch = Scratch::new();
    let script = "ulimit -f 64; exec \"$0\" serve --data-dir data --listen 127.0.0.1:0 --archive-interval 4s";
    let mut command = Command::new("bash");
    command
        .args(["-c", script, env!("CARGO_BIN_EXE_clicktally")])
        .current_dir(scratch.path(""))
        .stderr(Stdio::piped());
    let (server, mut rounds) = (Server::spawn(command), 0..);
    let body = |round| {
        format!(
            "click_id,ad_id,ts\n{}",
            String::from_iter((0..900).map(|id| format!("{round}-{id},a,{T0}\n")))
        )
    };
    eventually(|| {
        server.post("/v1/clicks", body(rounds.next().unwrap())).status == 503 && !is_ready(&server)
    });
    eventually(|| is_ready(&server));
    server.post("/v1/clicks", body(-1)).is(200);
}

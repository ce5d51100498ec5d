//! Tests a wall clock that is far ahead of the last time that a data folder logged.

use super::{Server, T0, now_seconds};
use crate::harness::Scratch;

const RETENTION: &str = "--horizon 1d --retention raw=1d,minutes=1d,hours=1d,days=1d";

/// Returns a folder whose clock stands at `T0`, months before the wall clock, with 1,000 clicks of that time.
fn folder_from_the_past() -> Scratch {
    let scratch = Scratch::new();
    let rows = String::from_iter((0..1000).map(|id| format!("{id},a,{T0}\n")));
    let server = Server::start(&scratch, "--clock event");
    server.post("/v1/clicks", format!("click_id,ad_id,ts\n{rows}")).is(200);
    server.stop();
    scratch
}

fn is_held(server: &Server) -> bool {
    server.get("/v1/counts")["warnings"].to_string().contains("POST /v1/clock?date=")
}

#[test]
fn a_jump_deletes_and_refuses_nothing_until_it_is_confirmed() {
    let scratch = folder_from_the_past();
    for id in ["first start", "second start"] {
        let server = Server::start(&scratch, RETENTION);
        server.clicks(&[(id, "a", 5)]);
        let now = format!("click_id,ad_id,ts\nx,a,{0}\ny,a,{0}\nz,a,{0}", now_seconds());
        server.post("/v1/clicks", now).is(200);
        assert!(is_held(&server) && server.get("/v1/alerts").to_string().contains("\"clock\""));
        assert_eq!(server.get("/v1/status")["horizon"].as_str().map(|it| &it[..13]), Some("2026-05-27T20"));
        server.stop();
    }
    let server = Server::start(&scratch, RETENTION);
    assert_eq!(server.total(), 1005);
    server.post("/v1/clock?date=2026-05-28", "").fails(409, "conflict", "if that is right, give that date");
    let today = jiff::Timestamp::now().strftime("%Y-%m-%d").to_string();
    server.post(&format!("/v1/clock?date={today}"), "").is(200);
    assert!(!is_held(&server));
    server.post("/v1/clicks", format!("click_id,ad_id,ts\nold,a,{T0}")).fails(400, "all_rejected", "horizon");
}

#[test]
fn without_a_horizon_current_events_confirm_a_long_downtime() {
    let scratch = folder_from_the_past();
    let server = Server::start(&scratch, "");
    server.clicks(&[("x", "a", 0), ("y", "a", 0)]);
    assert!(is_held(&server));
    server.post("/v1/clicks", format!("click_id,ad_id,ts\nv,a,{0}\nw,a,{0}", now_seconds())).is(200);
    assert!(!is_held(&server));
    assert_eq!(server.get("/v1/counts?last=5m")["total"]["clicks"], 2);
}

/// The second start has a longer grace, so its own watermark is behind any that the first has shown.
#[test]
fn the_watermark_that_was_shown_survives_a_restart() {
    let scratch = Scratch::new();
    let watermark = |server: &Server| {
        server.get("/v1/status")["watermark"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
    };
    let server = Server::start(&scratch, "");
    server.clicks(&[("1", "a", 0)]);
    std::thread::sleep(std::time::Duration::from_millis(50));
    let shown = watermark(&server);
    drop(server);
    assert!(watermark(&Server::start(&scratch, "--grace 1h")) >= shown);
}

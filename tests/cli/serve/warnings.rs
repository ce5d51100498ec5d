//! Tests that doubtful input gets the same warning however it reaches the server.

use serde_json::json;

use super::{Server, T0, TINY, eventually};
use crate::harness::{Scratch, aggregate};
use crate::topics::Mock;

#[test]
fn every_source_gives_the_warning_that_aggregate_gives() {
    let (scratch, Mock(_cluster, topics)) = (Scratch::new(), Mock::new(&[("clicks", 1)]));
    let click = |id: &str| json!({"click_id": id, "ad_id": "7.0", "ts": T0}).to_string();
    let said = aggregate(click("file"), "").stderr;
    let warning = said.lines().find_map(|line| Some(&line[line.find("column ad_id")?..])).unwrap();

    topics.produce("clicks", [(0, &*click("kafka"))]);
    scratch.write("drop/in", click("watch")).write("sent", click("send"));
    let flags = format!("{TINY} --watch drop --kafka {} --topic clicks", topics.0);
    let server = Server::start(&scratch, &flags);
    assert_eq!(server.post("/v1/clicks", click("http")).is(200).json["warnings"], json!([warning]));
    scratch.run(&format!("send sent --url http://{}", server.address)).prints(0, &[]).says(warning);
    eventually(|| server.total() == 4);
    drop(server);

    let server = Server::start(&scratch, &flags);
    let (status, metrics) = (server.get("/v1/status"), server.call("GET", "/metrics", &[], b"").text);
    for (source, count) in [("http", 2), ("watch", 1), ("kafka/default/clicks", 1)] {
        assert_eq!(server.source(source)["warnings"], json!({"float_ids": count}));
        let text = format!("{source}: {}", warning.replace("1 in all", &format!("{count} in all")));
        assert!(status["warnings"].as_array().unwrap().contains(&text.into()), "{status}");
        assert!(
            metrics.contains(&format!(r#"warnings_total{{source="{source}",kind="float_ids"}} {count}"#))
        );
    }
    assert!(server.post("/v1/clicks", click("clean").replace(".0", "")).json.get("warnings").is_none());
}

#[test]
fn conflicts_are_counted_across_restarts_and_explained() {
    for flags in ["", "--memory 1KiB --archive-interval 50ms"] {
        let scratch = Scratch::new();
        let server = Server::start(&scratch, flags);
        server.clicks(&[("c1", "shoes", 0), ("c1", "tents", 5), ("c2", "shoes", 0)]);
        drop(server);

        let server = Server::start(&scratch, flags);
        server.clicks(&[("c1", "tents", 9), ("c2", "shoes", 1)]);
        let answer =
            server.post("/v1/clicks", format!("click_id,ad_id,ts\nc1,boats,{}", T0 + 7)).is(200).json;
        assert!(answer["warnings"][0].as_str().unwrap().contains("c1"), "{answer}");
        assert_eq!((server.total(), server.get("/v1/status")["conflicts"].take()), (json!(2), json!(2)));
        let lost = server.get("/v1/explain?click_id=c1")["events"][0]["lost"].take();
        assert_eq!(
            Vec::from_iter(lost.as_array().unwrap().iter().map(|it| &it["ad_id"])),
            ["tents", "boats"]
        );
    }
}

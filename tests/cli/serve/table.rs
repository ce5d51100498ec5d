//! Tests the routes that list things a page at a time: `/v1/table` and the dead letters.

use serde_json::json;

use super::{Server, T0, eventually};
use crate::harness::Scratch;

#[test]
fn a_table_is_sorted_and_searched_and_never_adds_two_currencies() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let rows =
        ["click,1,Euro,3,EUR,u", "impression,2,Euro,,,", "impression,3,Euro,,,", "click,4,both,1,EUR,u"];
    let rows = rows
        .into_iter()
        .chain(["click,5,both,2,USD,u", "click,6,free,,,v"])
        .map(|row| format!("{row},cpc,{T0}\n"));
    server
        .post(
            "/v1/events",
            format!("type,event_id,ad_id,price,currency,user_id,pricing,ts\n{}", String::from_iter(rows)),
        )
        .is(200);
    let csv = |query: &str| {
        server.call("GET", &format!("/v1/table?from=2026-05-28&format=csv&by=ad_id&{query}"), &[], b"")
    };

    let all = "ad_id,cost,ctr,currency\nEuro,3,0.5,EUR\nboth,2,,USD\nboth,1,,EUR\nfree,0,,USD\n";
    assert_eq!(csv("metrics=cost,ctr").text, all);
    assert_eq!(csv("metrics=ctr&order=asc&limit=1").text, "ad_id,ctr\nEuro,0.5\n");
    assert_eq!(csv("sort=ad_id&order=desc&offset=1&limit=1").text, "ad_id,clicks\nboth,2\n");
    assert_eq!(
        csv("search=eU&metrics=unique_users,cost,ctr").text,
        "ad_id,unique_users,cost,ctr,currency\nEuro,1,3,0.5,EUR\n"
    );
    csv("sort=cost").fails(400, "bad_parameter", "one of the names in by or in metrics");
    csv("offset=100000&limit=1").fails(400, "too_many_rows", "sort the other way");

    let page = server.get("/v1/table?from=2026-05-28&by=ad_id&metrics=clicks,cost,unique_users&limit=0");
    assert_eq!(
        json!([page["matched"], page["total"], page["costs"], page["rows"]]),
        json!([4, {"clicks": 4, "unique_users": 2}, {"EUR": "4", "USD": "2"}, []])
    );
}

#[test]
fn dead_letters_keep_their_pages_and_their_sender_until_it_is_erased() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    for ids in [0..3, 3..8] {
        server
            .post(
                "/v1/clicks",
                format!("click_id,ad_id,ts\n{}", String::from_iter(ids.map(|id| format!("{id},a,x\n")))),
            )
            .is(400);
    }
    drop(server);
    let server = Server::start(&scratch, "");
    let (mut listed, mut page) = (Vec::new(), server.get("/v1/rejects?limit=2"));
    loop {
        listed.extend(
            page["rejects"].as_array().unwrap().iter().map(|it| json!([it["row"], it["sender"], it["file"]])),
        );
        server.post("/v1/clicks", "click_id,ad_id,ts\nnewer,a,x").is(400);
        let Some(cursor) = page["cursor"].as_str() else { break };
        page = server.get(&format!("/v1/rejects?limit=2&cursor={cursor}"));
    }
    assert_eq!(
        listed,
        Vec::from_iter((0..8).rev().map(|id| json!([format!("{id},a,x"), "127.0.0.1", null])))
    );

    let id =
        server.post("/v1/erasures", r#"{"ip": "127.0.0.1"}"#).is(200).json["id"].as_str().unwrap().to_owned();
    eventually(|| server.get(&format!("/v1/erasures/{id}"))["state"] == "done");
    server.stop();
    super::rebuild(&scratch);
    let rejects = Server::start(&scratch, "").get("/v1/rejects");
    assert!(rejects["total"] == 12 && !rejects.to_string().contains("127.0.0.1"), "{rejects}");
}

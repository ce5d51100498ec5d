//! Tests invalid traffic, cost and unique users in `aggregate`, under both plans.

use crate::harness::{Run, Scratch, aggregate};

/// 2026-05-28T20:26:00Z.
const T0: i64 = 1_779_999_960;

/// Writes the files, runs `aggregate` on the one named `in` under both plans, and checks that their outputs agree.
fn judge(files: &[(&str, &str)], flags: &str) -> Run {
    let scratch = Scratch::new();
    files.iter().for_each(|(name, content)| _ = scratch.write(name, content));
    let [tuned, reference] =
        ["tuned", "reference"].map(|plan| scratch.run(&format!("aggregate in {flags} --plan {plan}")));
    assert_eq!(tuned.stdout, reference.stdout);
    tuned
}

#[test]
fn the_100th_click_days_late_makes_the_other_99_invalid_and_voiding_it_restores_them() {
    let click = |epoch, id, ts| format!("{epoch},{id},a,{ts},10.0.0.1,0.01,cpc\n");
    let first: String = (0..99).map(|id| click(1, id, T0 + id % 60)).collect();
    let events = format!(
        "e,click_id,ad_id,ts,ip,price,pricing\n{first}{}{}",
        click(2, 200, T0 + 3 * 86_400),
        click(3, 99, T0 + 5)
    );
    judge(&[("in", &events), ("fix", "e,click_id,diff\n4,99,-1")], "--diff fix --fraud --epoch-from e --changes --by none --step all --metrics clicks,billable_clicks,cost")
        .prints(0, &["epoch,clicks,billable_clicks,cost,diff", "1,99,99,0.99,1", "2,99,99,0.99,-1", "2,100,100,1,1", "3,100,100,1,-1", "3,101,1,0.01,1", "4,101,1,0.01,-1", "4,100,100,1,1"]);
}

#[test]
fn a_repeat_crosses_a_minute_boundary_in_the_order_of_time_and_id() {
    let events = "click_id,ad_id,user_id,country,ts
        d,a,u,,2026-05-28 20:27:15.001
        c,a,u,,2026-05-28 20:27:05
        b,a,u,,2026-05-28 20:26:55
        e,other,u,,2026-05-28 20:26:56
        z,a,v,DE,2026-05-28 20:28:00
        aa,a,v,US,2026-05-28 20:28:00
        x,a,,,2026-05-28 20:28:00
        y,a,,,2026-05-28 20:28:00";
    let flags = "--fraud --epoch-size 1 --by country,reason --metrics invalid_clicks";
    let lines = [
        "country,reason,time,invalid_clicks",
        ",repeat,2026-05-28T20:27:00Z,1",
        "DE,repeat,2026-05-28T20:28:00Z,1",
    ];
    judge(&[("in", events)], flags).prints(0, &lines);
    judge(&[("in", events), ("fix", "click_id,diff\nb,-1")], &format!("{flags} --diff fix"))
        .prints(0, &[lines[0], lines[2]]);
}

#[test]
fn a_score_waits_for_a_voided_click_and_an_assert_clears_it() {
    let events = format!("click_id,ad_id,ts,fraud_score\n1,a,{T0},0.1\n2,a,{T0},0.9\n");
    let fixes = format!(
        "e,click_id,ad_id,ts,fraud_score,diff\n2,1,,,,-1\n3,1,,,1,0\n4,1,a,{T0},,1\n5,1,,,0.95,0\n6,2,,,0.899,0"
    );
    judge(
        &[
            ("in", &events.replace("score\n", "score,e\n").replace("1\n", "1,1\n").replace("9\n", "9,1\n")),
            ("fix", &fixes),
        ],
        "--diff fix --fraud --epoch-from e --changes --by none --step all --metrics clicks,invalid_clicks",
    )
    .prints(
        0,
        &[
            "epoch,clicks,invalid_clicks,diff",
            "1,2,1,1",
            "2,2,1,-1",
            "2,1,1,1",
            "4,1,1,-1",
            "4,2,1,1",
            "5,2,1,-1",
            "5,2,2,1",
            "6,2,2,-1",
            "6,2,1,1",
        ],
    );
}

#[test]
fn a_click_keeps_the_first_reason_that_fits_and_rules_are_picked_and_tuned() {
    let events = format!(
        "click_id,ad_id,ts,ip,user_id,user_agent,fraud_score
        1,a,{T0},10.1.0.1,,curl/8.5.0,1
        2,a,{T0},10.0.0.1,,curl/8.5.0,1
        3,a,{T0},10.0.0.1,u,,0.6
        4,a,{T0},::ffff:10.0.0.1,u,,
        5,a,{T0},10.0.0.*,u,,
        6,a,{T0},hashed,u,,
        7,a,{T0},,banned,,
        8,a,{later},,banned,,",
        later = T0 + 60
    );
    let blocks =
        "block_ip,block_user,from,to,diff\n10.1.0.0/16,,2026-05-28,,1\n,banned,2026-05-28,2026-05-28 20:27,1";
    let run = |config| {
        judge(
            &[("in", &events), ("fix", blocks), ("config", config)],
            "--diff fix --config config --by reason --step all",
        )
    };
    run("[fraud]\nscore = 0.5\nip_rate = 3\nsubnet_rate = 4").prints(
        0,
        &["reason,clicks", ",1", "blocked,2", "bot,1", "ip_rate,1", "repeat,1", "score,1", "subnet_rate,1"],
    );
    run("[fraud]\nrules = [\"repeat\", \"bot\"]\nrepeat = \"1m\"\nhuman_agents = [\"curl\"]")
        .prints(0, &["reason,clicks", ",4", "repeat,4"]);
    run("")
        .prints(0, &["reason,clicks", ",8"])
        .says("turn them on with --fraud")
        .says("its blocks do nothing");
    run("[fraud]\nrules = [\"ip\"]").fails(2, "unknown variant `ip`");
}

#[test]
fn cost_is_exact_to_the_last_digit() {
    let events = format!(
        "type;event_id;ad_id;ts;price;pricing
        click;1;a;{T0};0,1;cpc
        click;2;a;{T0};0,2;CPC
        click;3;a;{T0};5;cpm
        impression;1;b;{T0};0,000001;cpm
        impression;2;b;{T0};1000000000000;cpm
        impression;3;b;{T0};5;cpc
        conversion;1;c;{T0};999999999999,999999;cpa
        conversion;2;c;{T0};999999999999,999999;cpa
        delivery;1;d;{T0};5;cpm"
    );
    judge(
        &[("in", &events), ("fix", &format!("ad_id,time,diff,cost\nd,{T0},0,-0.000000007"))],
        "--diff fix --by ad_id --step all --metrics cost,deliveries",
    )
    .prints(
        0,
        &[
            "ad_id,cost,deliveries",
            "a,0.3,0",
            "b,1000000000.000000001,0",
            "c,1999999999999.999998,0",
            "d,-0.000000007,1",
        ],
    );
    aggregate(events.replace("0,2", "1.200"), "--metrics cost")
        .says("in:3: bad_field: price \"1.200\" could have a decimal mark");
}

#[test]
fn a_price_without_pricing_is_reported_and_fails_a_cost() {
    let events = format!("click_id,ad_id,ts,price\n1,a,{T0},2\n");
    aggregate(&events, "--metrics cost").fails(1, "--set pricing=");
    aggregate(&events, "--top 1")
        .prints(0, &["ad_id,clicks", "a,1"])
        .says("events have a price and no pricing, so they cost nothing (1 in all)");
    aggregate(&events, "--top 1 --metrics cost --set pricing=cpc").prints(0, &["ad_id,cost", "a,2"]);
}

#[test]
fn unique_users_do_not_add_up_and_follow_corrections() {
    let events = format!(
        "click_id,ad_id,ts,user_id,type\n1,a,{T0},u,\n2,a,{T0},u,\n3,b,{T0},u,\n4,b,{T0},v,\n5,b,{T0},w,\n6,b,{T0},,\n7,b,{T0},x,impression"
    );
    let run = |flags| {
        judge(
            &[("in", &events), ("fix", "click_id,diff\n5,-1")],
            &format!("--diff fix --step all --metrics unique_users {flags}"),
        )
    };
    run("--by ad_id").prints(0, &["ad_id,unique_users", "a,1", "b,2"]);
    run("--by none").prints(0, &["unique_users", "2"]);
    run("--top 1").prints(0, &["ad_id,unique_users", "b,2"]);
    run("--changes").fails(2, "cannot follow");
}

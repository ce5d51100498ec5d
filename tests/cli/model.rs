//! Tests declared dimensions, the catalog, currencies, ratios and calendar steps in `aggregate`.

use crate::harness::{Scratch, aggregate};

const CLICKS: &str = "click_id,ad_id,ts,placement,campaign_id,price,pricing
1,a,2026-05-03T23:59:00Z,top,,,
2,a,2026-05-04T00:00:00Z,,,,
3,a,2026-06-01T00:00:00Z,top,own,2,cpc
4,b,2026-05-04T10:00:00Z,side,,,
5,c,2026-05-04T10:00:00Z,side,,,
";

const CATALOG: &str = "ad_id,from,campaign_id,advertiser_id,placement,price,pricing,currency
a,,spring,acme,feed,0.5,cpc,
a,2026-05-04,summer,acme,feed,0.25,cpc,
b,,boots,globex,,€1.10,cpc,
";

fn with_catalog(catalog: &str, flags: &str) -> crate::harness::Run {
    Scratch::new()
        .write("in", CLICKS)
        .write("ads.csv", catalog)
        .run(&format!("aggregate in --dimension placement --catalog ads.csv --step all {flags}"))
}

#[test]
fn the_catalog_fills_in_what_an_event_lacks_from_each_rows_time() {
    for plan in ["--plan tuned", "--plan reference", "--memory 1MiB"] {
        with_catalog(
            CATALOG,
            &format!("--by advertiser_id,campaign_id,placement,currency --metrics clicks,cost {plan}"),
        )
        .prints(
            0,
            &[
                "advertiser_id,campaign_id,placement,currency,clicks,cost",
                ",,side,USD,1,0",
                "acme,own,top,USD,1,2",
                "acme,spring,top,USD,1,0.5",
                "acme,summer,feed,USD,1,0.25",
                "globex,boots,side,EUR,1,1.1",
            ],
        )
        .says("no row for 1 ad with events, such as \"c\"");
    }
}

#[test]
fn costs_in_two_currencies_are_never_added() {
    for flags in ["--by none", "--by ad_id", "--top 2"] {
        with_catalog(CATALOG, &format!("{flags} --metrics cost")).fails(1, "EUR and USD");
    }
    with_catalog(CATALOG, "--by none --metrics cpc").fails(1, "add currency to --by");
    with_catalog(CATALOG, "--by none --metrics cost --filter currency=eur").prints(0, &["cost", "1.1"]);
    with_catalog(CATALOG, "--by none --metrics cost --filter advertiser_id=acme")
        .prints(0, &["cost", "2.75"]);
    with_catalog(CATALOG, "--by none").prints(0, &["clicks", "5"]);
}

#[test]
fn a_faulty_catalog_or_declaration_is_refused_by_line_or_name() {
    let faults = [
        ("ad_id,from,campaign_id\na,2026-05-04,x\nb,,y\na,2026-05-04T00:00Z,z\n", "line 2"),
        ("ad_id,price,pricing,currency\na,1,cpc,EURO\n", "EURO"),
        ("ad_id,price\na,1\n", "pricing"),
        ("campaign_id\nx\n", "ad_id"),
        ("ad_id,from\na,46174\n", "day number"),
    ];
    for (catalog, cause) in faults {
        with_catalog(catalog, "").fails(1, cause);
    }
    for name in ["from", "country", "clicks", "two␣words"] {
        aggregate(CLICKS, &format!("--dimension {name}")).fails(2, &name.replace('␣', " "));
    }
    aggregate(CLICKS, "--by placement").fails(2, "--dimension");
}

#[test]
fn what_a_catalog_or_a_declaration_leaves_unused_is_warned_of() {
    with_catalog("ad_id,valid_from,country,price,pricing\na,2026-06-01,DE,1,cpc\n", "")
        .says("valid_from")
        .says("country");
    with_catalog(r#"{"ad_id": "a", "curency": "EUR"}"#, "").says("curency");
    with_catalog("ad_id,price,pricing\na,,cpc\n", "").says("no price");
    let clean = with_catalog(&format!("{CATALOG}c,,,,,,,"), "--by placement");
    assert!(clean.code == 0 && !clean.stderr.contains("warning"), "{}", clean.stderr);
    aggregate(CLICKS, "--dimension placment --by placment").says("no event has a placment");
}

#[test]
fn a_declared_dimension_breaks_ties_last_and_a_missing_value_loses() {
    let copies = ["1,a,60,DE,", "1,a,60,DE,top", "1,a,60,US,above", "1,a,60,DE,zone"];
    for order in [[0, 1, 2, 3], [3, 2, 1, 0]] {
        let rows = order.map(|index| copies[index].replace(",60,", ",1780000000,")).join("\n");
        aggregate(
            format!("click_id,ad_id,ts,country,placement\n{rows}"),
            "--dimension placement --by country,placement --step all",
        )
        .prints(0, &["country,placement,clicks", "DE,top,1"]);
    }
}

#[test]
fn weeks_start_on_monday_and_months_on_the_first_in_the_zone() {
    aggregate(CLICKS, "--by none --step 1w").prints(
        0,
        &["time,clicks", "2026-04-27T00:00:00Z,1", "2026-05-04T00:00:00Z,3", "2026-06-01T00:00:00Z,1"],
    );
    aggregate(CLICKS, "--by none --step 1mo")
        .prints(0, &["time,clicks", "2026-05-01T00:00:00Z,4", "2026-06-01T00:00:00Z,1"]);
    aggregate(CLICKS, "--by none --step 1mo --tz America/New_York")
        .prints(0, &["time,clicks", "2026-05-01T04:00:00Z,5"]);
}

#[test]
fn ratios_divide_a_rows_sums_and_are_missing_without_a_divisor() {
    let row = |id: usize, kind: &str, ad: &str| format!("{id},{kind},{ad},1780000000,0.5,cpc\n");
    let kinds = [("impression", 8), ("click", 2), ("conversion", 1)];
    let rows = kinds.iter().flat_map(|(kind, times)| (0..*times).map(|id| row(id + 1, kind, "a")));
    let events =
        format!("event_id,type,ad_id,ts,price,pricing\n{}{}", String::from_iter(rows), row(9, "click", "b"));
    aggregate(&events, "--by ad_id --step all --metrics ctr,cvr,cpc,ecpm")
        .prints(0, &["ad_id,ctr,cvr,cpc,ecpm", "a,0.25,0.5,0.5,125", "b,,0,0.5,"]);
}

#[test]
fn per_gives_a_top_list_for_each_value() {
    aggregate(CLICKS, "--dimension placement --top 1 --per placement")
        .prints(0, &["placement,ad_id,clicks", ",a,1", "side,b,1", "top,a,2"]);
}

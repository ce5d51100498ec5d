//! Posts generated clicks to a server, and checks its totals.

use std::fmt::Write;
use std::ops::Range;

use crate::bench::http::Connection;
use crate::bench::options::BenchError;
use crate::bench::server::Server;

/// A case's name and its result, which are one row of the report.
pub(super) type Row = Result<(String, String), BenchError>;

/// 2026-01-01T00:00:00Z.
pub(super) const START_MS: u64 = 1_767_225_600_000;

const BATCH_ROWS: usize = 20_000;

/// Scrambles a number, so that ids, users and addresses arrive in no order.
pub(super) fn scramble(number: u64) -> u64 {
    (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// Returns one of `ads` ads, of which the low numbers are by far the most popular.
pub(super) fn skewed_ad(number: u64, ads: u64) -> u64 {
    (ads as f64).powf((scramble(number) % 1_000_000) as f64 / 1e6) as u64
}

/// Posts a click for each number. `click` gives its ad, its time after [`START_MS`], and its visitor, which decides its
/// user and its address.
pub(super) fn post(
    server: &Server,
    numbers: Range<u64>,
    click: impl Fn(u64) -> (u64, i64, u64),
) -> Result<(), BenchError> {
    let (mut connection, mut body) = (Connection::open(server.address)?, String::new());
    for start in numbers.clone().step_by(BATCH_ROWS) {
        "click_id,ad_id,ts,user_id,ip\n".clone_into(&mut body);
        for number in (start..numbers.end).take(BATCH_ROWS) {
            let (ad, ms, visitor) = click(number);
            let (id, [a, b, c, ..]) = (scramble(number), scramble(visitor).to_le_bytes());
            let _ = writeln!(
                body,
                "{id:x},ad{ad},{},user{visitor},10.{a}.{b}.{c}",
                START_MS.strict_add_signed(ms)
            );
        }
        connection.call("/v1/clicks", body.as_bytes())?;
    }
    Ok(())
}

/// Fails unless the server's total of a metric is `expected`.
pub(super) fn expect_total(server: &Server, metric: &str, expected: u64) -> Result<(), BenchError> {
    let found =
        server.get(&format!("/v1/counts?from=2000-01-01&step=all&metrics={metric}"))?["total"][metric].take();
    if found == expected {
        Ok(())
    } else {
        Err(BenchError::Differ(format!("{metric} is {found}, not {expected}")))
    }
}

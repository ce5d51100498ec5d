//! The oracle's implementation of the validity rules, which follows `docs/validity.md` directly.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use clicktally_dataflow::{Block, Event, FullEvent, Ip, Kind, Minute, PREFETCH, Reason, Schedule, Target};

/// Pairs each event with the first reason that makes it invalid, if any. Only clicks and impressions can be invalid.
pub(crate) fn judge<'a>(
    mut events: Vec<FullEvent<'a>>,
    schedule: &Schedule,
    blocks: &[&Block],
) -> Vec<(FullEvent<'a>, Option<Reason>)> {
    if schedule.is_empty() {
        return events.into_iter().map(|event| (event, None)).collect();
    }
    events.sort_by_key(|event| (event.ts_ms, event.id));
    let (mut by_address, mut by_subnet) = (BTreeMap::new(), BTreeMap::new());
    for click in events.iter().filter(|event| event.kind == Kind::Click) {
        *by_address.entry((cell(click), address(click))).or_insert(0) += 1;
        *by_subnet.entry((cell(click), subnet(click))).or_insert(0) += 1;
    }
    let mut last_click_ms = BTreeMap::new();
    let mut reason = |click: &FullEvent<'a>| {
        let (rules, extra) = (schedule.at(cell(click).1), schedule.extra_at(cell(click).1));
        let (gap_ms, from_address, from_subnet) = match click.kind {
            Kind::Click => {
                let previous_ms = last_click_ms.insert((click.dimensions[0], click.user_id), click.ts_ms);
                (
                    previous_ms
                        .filter(|_| !click.user_id.is_empty())
                        .map(|previous_ms| click.ts_ms - previous_ms),
                    address(click).map(|_| by_address[&(cell(click), address(click))]),
                    subnet(click).map(|_| by_subnet[&(cell(click), subnet(click))]),
                )
            }
            Kind::Impression if extra.impressions => (None, None, None),
            _ => return None,
        };
        let fits = [
            (Reason::Blocked, rules.blocked && blocks.iter().any(|block| is_blocked(click, block))),
            (Reason::Bot, rules.bot && click.bot),
            (
                Reason::Score,
                click
                    .fraud_score
                    .zip(rules.score)
                    .is_some_and(|(score, least)| score.value() >= least.value()),
            ),
            (Reason::IpRate, from_address.zip(rules.ip_rate).is_some_and(|(clicks, limit)| clicks >= limit)),
            (
                Reason::SubnetRate,
                from_subnet.zip(rules.subnet_rate).is_some_and(|(clicks, limit)| clicks >= limit),
            ),
            (
                Reason::Repeat,
                gap_ms
                    .zip(rules.repeat_ms)
                    .is_some_and(|(gap_ms, most)| gap_ms <= i64::from(most).min(60_000)),
            ),
            (Reason::Prefetch, extra.prefetch && !click.kept.get(PREFETCH).is_empty()),
            (Reason::DataCenter, click.ip.is_some_and(|ip| is_listed(ip, extra.data_centers.ranges()))),
        ];
        fits.into_iter().find(|(_, fits)| *fits).map(|(reason, _)| reason)
    };
    events.iter().map(|event| (*event, reason(event))).collect()
}

/// Returns the click's ad and minute, within which the rate rules count clicks.
fn cell<'a>(click: &Event<'a>) -> (&'a str, Minute) {
    (click.dimensions[0], (click.ts_ms / 60_000) as Minute)
}

fn address<'a>(click: &Event<'a>) -> Option<Ip<'a>> {
    click.ip.filter(|ip| !matches!(ip, Ip::Masked(_)))
}

fn subnet(click: &Event<'_>) -> Option<Vec<u8>> {
    match click.ip? {
        Ip::V4(octets) => Some(octets[..3].to_vec()),
        Ip::Masked(octets) => Some(octets.to_vec()),
        Ip::V6(octets) => Some(octets[..6].to_vec()),
        ip @ Ip::Opaque(_) => {
            let start = Ipv6Addr::from_bits(ip.erased_network()?.0);
            Some(
                start
                    .to_ipv4_mapped()
                    .map_or(start.octets()[..6].to_vec(), |start| start.octets()[..3].to_vec()),
            )
        }
    }
}

/// Returns whether one of the sorted `ranges` has every address that `ip` could stand for.
fn is_listed(ip: Ip<'_>, ranges: &[(u128, u128)]) -> bool {
    let has = |first: u128, last: u128| {
        ranges.get(ranges.partition_point(|range| range.1 < last)).is_some_and(|range| range.0 <= first)
    };
    match (ip, ip.erased_network()) {
        (Ip::V4(octets), _) => has(mapped(octets), mapped(octets)),
        (Ip::V6(octets), _) => has(u128::from_be_bytes(octets), u128::from_be_bytes(octets)),
        (Ip::Masked([a, b, c]), _) => has(mapped([a, b, c, 0]), mapped([a, b, c, 255])),
        // An erased address that was listed alone is known only to be one of a pair.
        (_, Some((start, 127))) => has(start, start) || has(start + 1, start + 1),
        (_, network) => network.is_some_and(|(start, bits)| has(start, start | u128::MAX >> bits)),
    }
}

fn mapped(octets: [u8; 4]) -> u128 {
    Ipv4Addr::from(octets).to_ipv6_mapped().to_bits()
}

/// Returns whether `block` matches the click's user or address, and is in force at the click's time.
pub fn is_blocked(click: &Event<'_>, block: &Block) -> bool {
    let is_named = match (&block.target, click.ip) {
        (Target::User(user), _) => !user.is_empty() && user == click.user_id,
        (Target::Opaque(text), ip) => ip == Some(Ip::Opaque(text)),
        (&Target::Network { bits, start }, ip) => {
            let holds = |address: u128| (address ^ start).leading_zeros() >= bits.into();
            match ip {
                Some(Ip::V4(octets)) => holds(mapped(octets)),
                Some(Ip::V6(octets)) => holds(u128::from_be_bytes(octets)),
                // A masked address is blocked only if every address that it could stand for is blocked.
                Some(Ip::Masked([a, b, c])) => holds(mapped([a, b, c, 0])) && holds(mapped([a, b, c, 255])),
                Some(ip @ Ip::Opaque(_)) => {
                    ip.erased_network().is_some_and(|(start, known)| bits <= known && holds(start))
                }
                None => false,
            }
        }
    };
    is_named && block.from_ms <= click.ts_ms && click.ts_ms < block.to_ms
}

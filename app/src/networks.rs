//! Finds the subnets with the most invalid clicks. Counts have no addresses, so this scans the clicks themselves.

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, Ipv6Addr};

use clicktally_batch::Truth;
use clicktally_dataflow::{
    Correction, Dimension, Ip, Kind, Minute, OwnedRecord, Query, Reason, Record, Records, Selection,
};
use clicktally_engine::service::AuditError;

use crate::model_scores::corrections_without_scores;
use crate::state::App;

/// The clicks from one /24 of IPv4, one /48 of IPv6, or one hashed address.
#[derive(Default)]
pub struct NetworkClicks {
    /// The network, as a block's `block_ip` takes it.
    pub network: String,
    /// The number of clicks, invalid ones included.
    pub clicks: u64,
    /// The number of invalid clicks for each reason.
    pub reasons: BTreeMap<Reason, u64>,
    /// The number of invalid clicks in each bucket of time that has any.
    pub buckets: BTreeMap<Minute, u64>,
}

impl NetworkClicks {
    /// Returns the number of invalid clicks.
    pub fn invalid_clicks(&self) -> u64 {
        self.reasons.values().sum()
    }
}

/// Returns the latest epoch, and the `limit` networks with the most invalid clicks among those that `query` selects.
pub fn invalid_networks(
    app: &App,
    query: &Query,
    limit: usize,
) -> Result<(u64, Vec<NetworkClicks>), AuditError> {
    let scanner = app.service.scanner()?;
    let (snapshot, minutes) = (&scanner.at.snapshot, &query.minutes);
    // A click's validity depends on the other clicks of its ad, including those in the previous minute.
    let start =
        if minutes.start == snapshot.horizon { minutes.start } else { minutes.start.saturating_sub(1) };
    let selection = Selection::Events(Kind::Click, start..minutes.end, query.filter.only(Dimension::AdId));
    let clicks = scanner.select(&selection, app.settings.report_events())?;
    let corrections = corrections_without_scores(&app.service.raw_events_at(scanner.at.clone())?)?;
    let blocks = Correction {
        blocks: corrections.iter().flat_map(|it| it.rows.blocks.clone()).collect(),
        ..Correction::default()
    };
    let truth = Truth::new(
        clicks.iter().flat_map(Records::iter).map(Record::full),
        [&blocks],
        snapshot.policy.schedule(),
    );

    let (mut networks, mut filled) = (HashMap::<String, NetworkClicks>::new(), Vec::new());
    for (click, reason) in truth.events() {
        let record = OwnedRecord::from_full(click).map_err(std::io::Error::other)?;
        let minute = record.record().minute();
        let is_selected = minutes.contains(&minute)
            && query.filter.passes(snapshot.catalog.fill_into(record.record(), &mut filled).labels());
        let Some(ip) = click.ip.filter(|_| is_selected) else { continue };
        let row = networks.entry(network_of(ip)).or_default();
        row.clicks += 1;
        if let Some(reason) = reason {
            *row.reasons.entry(reason).or_default() += 1;
            *row.buckets.entry(query.buckets.start(minute)).or_default() += 1;
        }
    }
    let invalid = networks.into_iter().filter(|(_, row)| !row.reasons.is_empty());
    let mut rows = Vec::from_iter(invalid.map(|(network, row)| NetworkClicks { network, ..row }));
    rows.sort_by(|a, b| b.invalid_clicks().cmp(&a.invalid_clicks()).then_with(|| a.network.cmp(&b.network)));
    rows.truncate(limit);
    Ok((snapshot.epoch, rows))
}

fn network_of(ip: Ip<'_>) -> String {
    match (ip, ip.erased_network()) {
        (Ip::V4([a, b, c, _]) | Ip::Masked([a, b, c]), _) => format!("{}/24", Ipv4Addr::new(a, b, c, 0)),
        (Ip::V6(octets), _) => format!("{}/48", Ipv6Addr::from_bits(u128::from_be_bytes(octets) >> 80 << 80)),
        (_, Some((start, _))) => network_of(Ip::new(&Ipv6Addr::from_bits(start).to_string())),
        (Ip::Opaque(text), None) => text.into(),
    }
}

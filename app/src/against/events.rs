//! Compares a server with external files of events. The resulting diff voids the events that only the server has, and
//! asserts those that are missing, voided or different there.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;

use clicktally_connectors::{Epochs, ReadingFlags, Source, format_event, format_id, read_events};
use clicktally_dataflow::{
    Dimension, ErasedValue, Event, FullEvent, Ip, Key, Kind, OwnedRecord, Pairs, Record,
};
use serde_json::Value;

use super::files::{Against, AgainstError, ReadingReport};
use crate::audit::{Spool, bucket};

/// The memory budget for joining the files with the server's events. The rest spills to the temporary folder.
const SPOOL_BYTES: usize = 256 << 20;
/// The most ids in one request to `/v1/lookup`.
const IDS_AT_ONCE: usize = 2000;

const ADVERTISER: usize = Dimension::AdvertiserId as usize;

impl Against<'_> {
    /// Joins the files with the server's events by id, and passes each diff row to `write` with its cause and its sign.
    /// Returns the server's epoch. Below, `theirs` is an event from the files and `ours` is the server's.
    pub(super) fn events(
        &self,
        files: &[Source],
        write: &mut impl FnMut(&'static str, Value, i64) -> io::Result<()>,
        report: &mut impl ReadingReport,
    ) -> Result<u64, AgainstError> {
        // A record from the files is tagged with its file index and line. A record from the server is tagged `None`.
        let (mut by_id, reading) = (
            Spool::new(&std::env::temp_dir(), SPOOL_BYTES)?,
            self.flags.clone().parse()?.for_advertisers(self.advertisers),
        );
        let (mut spoken, mut accepted, mut in_range, mut has_rejects) = (BTreeMap::new(), 0, 0, false);
        for (index, file) in files.iter().enumerate() {
            let warnings = read_events::<AgainstError>(file, &reading, Epochs::ONE, 2, |parsed| {
                if parsed.has_diff_column {
                    return Err(AgainstError::Usage(format!(
                        "{} is a diff file; apply it with `correct`",
                        file.name()
                    )));
                }
                let mut lines = parsed.lines.iter().copied();
                for record in parsed.events.iter().flat_map(|(_, records)| records.iter()) {
                    accepted += 1;
                    if self.query.minutes.contains(&record.minute()) {
                        spoken.entry(record.kind()).or_insert_with(Spoken::default).add(&record.full());
                        in_range += 1;
                    }
                    by_id.push(bucket(record.key()), record, Some((index, lines.next().unwrap_or(0))))?;
                }
                has_rejects |= !parsed.rejects.is_empty();
                Ok(report.rows(file, &parsed)?)
            })?;
            report.warnings(file, &warnings);
        }
        report.totals(in_range, accepted - in_range)?;
        if has_rejects {
            return Err(AgainstError::Refused(
                "the events of the rejected rows would be voided; mend those rows, or pass over them with --where",
            ));
        } else if in_range == 0 {
            return Err(AgainstError::Refused(
                "the files have no event in the range, so all would be voided; check --from, --to and --input-tz",
            ));
        }
        let (epoch, served) = self.download(&[("of", "events")])?;
        let mut clicks = 0;
        self.read_served(&Source::file(served.path()), |record| {
            clicks += i64::from(record.kind() == Kind::Click);
            if spoken.contains_key(&record.kind()) {
                by_id.push(bucket(record.key()), record, None)
            } else {
                Ok(())
            }
        })?;
        self.check_adjustments(epoch, clicks);

        let (mut bare, mut unpriced) = (0, 0);
        by_id.drain(|lot| {
            let (mut all, mut absent) = (Vec::from_iter(lot.iter()), Vec::new());
            let refuse = |(file, line): (usize, u64), cause| AgainstError::Row {
                file: files[file].name().to_owned(),
                line,
                cause,
            };
            let mut assert = |cause, event: Record<'_>, place| {
                let event = event.full();
                if !self.advertisers.is_empty() && event.dimensions[ADVERTISER].is_empty() {
                    return Err(refuse(
                        place,
                        "the row has no advertiser_id, and could be any of several advertisers'".into(),
                    ));
                }
                unpriced += u64::from(event.price_micros.is_some() && event.pricing.is_none());
                Ok((cause, format_event(&event), 1))
            };
            let mut rows = Vec::new();
            all.sort_unstable();
            for copies in all.chunk_by(|a, b| a.0.key() == b.0.key()) {
                let theirs = copies.iter().find_map(|(record, place)| Some((*record, (**place)?)));
                match (theirs, copies.iter().find(|it| it.1.is_none()).map(|it| it.0)) {
                    (Some(theirs), None) => absent.extend(
                        self.query
                            .minutes
                            .contains(&theirs.0.minute())
                            .then_some((theirs.0, theirs.1, "voided")),
                    ),
                    // A void needs only the id, but all the fields are written for whoever reviews the diff.
                    (None, Some(ours)) => rows.push(("extra", format_event(&ours.full()), -1)),
                    (Some((theirs, place)), Some(ours)) => {
                        let differs = self.overlay(theirs, ours, &spoken[&ours.kind()])?.record() != ours;
                        absent.extend(differs.then_some((theirs, place, "different")));
                    }
                    (None, None) => {}
                }
            }
            // The server may still have the absent events at another time, or voided, with fields that the files lack. An
            // assert starts from the event as it was received, so that it goes on following the catalog.
            for absent in absent.chunks(IDS_AT_ONCE) {
                let known = self.look_up(absent.iter().map(|(record, ..)| *record))?;
                for &(theirs, place, cause) in absent {
                    let Some([ours, filled]) =
                        known.get(theirs.key()).map(|it| it.each_ref().map(OwnedRecord::record))
                    else {
                        bare += u64::from(theirs.event().price_micros.is_none());
                        rows.push(assert("missing", theirs, place)?);
                        continue;
                    };
                    let Event { id, dimensions, .. } = filled.event();
                    let owner = dimensions[ADVERTISER];
                    if !self.advertisers.is_empty()
                        && !owner.is_empty()
                        && !self.advertisers.iter().any(|it| it == owner)
                    {
                        let cause = format!(
                            "{:?} is an event of the advertiser {owner:?}, whose bill must not change",
                            id.to_string()
                        );
                        return Err(refuse(place, cause));
                    }
                    let spoken = &spoken[&ours.kind()];
                    let due = self.overlay(theirs, ours, spoken)?;
                    if self.query.minutes.contains(&ours.minute())
                        && self.query.filter.passes(filled.labels())
                    {
                        rows.push(assert(cause, due.record(), place)?);
                    } else if self.overlay(theirs, filled, spoken)?.record() != filled {
                        rows.push(assert("different", due.record(), place)?);
                    }
                }
            }
            Ok::<(), AgainstError>(
                rows.into_iter().try_for_each(|(cause, row, diff)| write(cause, row, diff))?,
            )
        })?;
        if bare > 0 {
            (self.warn)(&format!(
                "missing events without a price would be asserted ({bare} in all), and no copy that comes later can add one"
            ));
        }
        if unpriced > 0 {
            (self.warn)(&format!(
                "events with a price and no pricing would be asserted ({unpriced} in all), and cost nothing; add --set pricing=cpc (or cpm, cpa)"
            ));
        }
        Ok(epoch)
    }

    /// Overlays the files' event on the server's. When the comparison is limited to certain advertisers, a row without
    /// an advertiser keeps the server's advertiser.
    fn overlay(&self, theirs: Record<'_>, ours: Record<'_>, spoken: &Spoken) -> io::Result<OwnedRecord> {
        let (mut theirs, ours, [mut extras, mut kept]) =
            (theirs.full(), ours.full(), <[Vec<u8>; 2]>::default());
        // The files still have what the server has erased, which is no difference.
        let is_user_erased = ErasedValue::is_pseudonym(ours.user_id);
        let is_ip_erased = matches!(ours.ip, Some(Ip::Opaque(text)) if ErasedValue::is_pseudonym(text));
        theirs.event.user_id = if is_user_erased { ours.user_id } else { theirs.user_id };
        theirs.event.ip = if is_ip_erased { ours.ip } else { theirs.ip };
        theirs.kept = if is_user_erased || is_ip_erased { ours.kept } else { theirs.kept };
        let is_silent = !self.advertisers.is_empty() && theirs.dimensions[ADVERTISER].is_empty();
        let event =
            overlay(theirs.event, ours.event, spoken.built_in & !(u16::from(is_silent) << ADVERTISER));
        let [extras, kept] = [(theirs.extras, ours.extras, &mut extras), (theirs.kept, ours.kept, &mut kept)]
            .map(|(theirs, ours, buffer)| {
                let unspoken = ours.iter().filter(|(name, _)| !spoken.names.contains(*name));
                Pairs::pack(BTreeMap::from_iter(unspoken.chain(theirs.iter())), buffer).unwrap_or_default()
            });
        OwnedRecord::from_full(&FullEvent { event, extras, kept }).map_err(io::Error::other)
    }

    /// Fetches the server's version of each event by id, whatever its time and even if it is voided: as it was
    /// received, and as the catalog fills it in.
    fn look_up<'e>(
        &self,
        events: impl Iterator<Item = Record<'e>>,
    ) -> Result<HashMap<Key, [OwnedRecord; 2]>, AgainstError> {
        let void = |record: Record<'_>| {
            let mut row = format_id(&record.event());
            row["diff"] = (-1).into();
            format!("{row}\n")
        };
        let answer =
            self.client.post("/v1/lookup", &[], String::from_iter(events.map(void)).as_bytes(), self.warn)?;
        let mut known = HashMap::new();
        for (index, list) in
            ["events", "filled"].into_iter().enumerate().filter(|(_, list)| answer[list].is_array())
        {
            self.read_served(
                &Source::memory("the server's answer", answer[list].to_string().into(), u64::MAX),
                |record| {
                    known.entry(record.to_key()).or_insert_with(|| [(); 2].map(|()| record.to_owned()))
                        [index] = record.to_owned();
                    Ok(())
                },
            )?;
        }
        Ok(known)
    }

    /// Warns if the server's click total differs from `events`, its number of click events. Files of events cannot
    /// change adjustments, so the totals may differ even when the events agree.
    fn check_adjustments(&self, epoch: u64, events: i64) {
        let served = self.client.get(
            "/v1/counts",
            &[self.range, &[("step", "all"), ("as_of", &epoch.to_string())]].concat(),
            self.warn,
        );
        if let Some(clicks) =
            served.ok().and_then(|it| it["total"]["clicks"].as_i64()).filter(|clicks| *clicks != events)
        {
            (self.warn)(&format!(
                "adjustments add {} clicks to the range, and stay; `explain` lists them",
                clicks - events
            ));
        }
    }

    /// Visits the events that the server sent, parsing them without the user's reading flags.
    fn read_served(
        &self,
        source: &Source,
        mut visit: impl FnMut(Record<'_>) -> io::Result<()>,
    ) -> Result<(), AgainstError> {
        let plain =
            ReadingFlags { max_future: Some(std::time::Duration::from_secs(1 << 32)), ..self.plain_flags() };
        let read = read_events::<AgainstError>(source, &plain.parse()?, Epochs::ONE, 2, |parsed| {
            Ok(parsed.events.iter().flat_map(|(_, records)| records.iter()).try_for_each(&mut visit)?)
        });
        read.map(drop)
    }
}

/// The fields that the files have for some event of one type. The files say nothing about the others.
#[derive(Default)]
struct Spoken {
    built_in: u16,
    names: BTreeSet<String>,
}

impl Spoken {
    fn add(&mut self, event: &FullEvent<'_>) {
        self.built_in |= fields(event);
        self.names.extend(event.extras.iter().chain(event.kept.iter()).map(|(name, _)| name.to_owned()));
    }
}

/// Returns a mask with a bit set for each field that the event has, in the bit order that [`overlay`] uses.
fn fields(event: &Event<'_>) -> u16 {
    let Event { price_micros, pricing, user_id, ip, bot, fraud_score, auction, click_id, .. } = event;
    let others = [
        price_micros.is_some(),
        pricing.is_some(),
        !user_id.is_empty(),
        ip.is_some(),
        *bot,
        fraud_score.is_some(),
        auction.is_some(),
        click_id.is_some(),
    ];
    event
        .dimensions
        .map(|it| !it.is_empty())
        .into_iter()
        .chain(others)
        .rfold(0, |bits, has| bits << 1 | u16::from(has))
}

/// Returns `ours` with the time of `theirs`, and with each field of `theirs` whose bit is set in `spoken`.
fn overlay<'a>(theirs: Event<'a>, ours: Event<'a>, spoken: u16) -> Event<'a> {
    let of = |field: usize| if spoken >> field & 1 == 1 { &theirs } else { &ours };
    Event {
        ts_ms: theirs.ts_ms,
        dimensions: std::array::from_fn(|index| of(index).dimensions[index]),
        price_micros: of(6).price_micros,
        pricing: of(7).pricing,
        user_id: of(8).user_id,
        ip: of(9).ip,
        bot: of(10).bot,
        fraud_score: of(11).fraud_score,
        auction: of(12).auction,
        click_id: of(13).click_id,
        ..ours
    }
}

//! Builds an event from a row's cells, and validates each field.

use std::borrow::Cow;
use std::cell::Cell;
use std::str::FromStr;

use clicktally_dataflow::Rejection::{self, BadField, BadTimestamp, MissingField};
use clicktally_dataflow::{Dimension, Event, FullEvent, Id, InvalidEvent, Ip, Kind, Money, Score};

use super::currency::split_sign;
use super::error::Fault;
use super::field::{FIELDS, Field, normalize_name};
use super::layout::{CLICKS_SLOT, Layout, TYPE_SLOTS, clean};
use super::named::Named;
use super::numbers::{decimal, whole};
use super::row::{MAX_FIELD_BYTES, Origin};
use super::time::{self, NoTime};
use super::values::{bare_address, is_placeholder, normalize_dimension};

const YEAR_2000_MS: i64 = 946_684_800_000;

/// The settings that all rows of one file share.
pub(super) struct Context<'a> {
    pub(super) layout: Layout<'a>,
    /// Whether the rows come from a server's archive. Their values were normalized on ingestion and must not change.
    pub(super) is_verbatim: bool,
    /// The latest time that is accepted.
    pub(super) max_ts_ms: i64,
    /// The file's hash or `--source-id`, which is the first part of each id under `--id-from row`.
    pub(super) source_id: Option<String>,
    /// The amounts that come from a column named `…micros` or `…cents`, although no `--price-unit` is given.
    pub(super) unscaled: Vec<Field>,
    /// Whether a flag gives a field another value than its own column has.
    has_field_flags: bool,
}

impl<'a> Context<'a> {
    pub(super) fn new(layout: Layout<'a>, is_verbatim: bool, source_id: Option<String>) -> Self {
        let now_ms = jiff::Timestamp::now().as_millisecond();
        let max_ts_ms = now_ms.saturating_add_unsigned(layout.reading.max_future.as_millis() as u64);
        let names_a_unit = |field: &Field| {
            let column = normalize_name(layout.column_of(*field));
            layout.reading.price_places.is_none()
                && ["micros", "micro", "cents"].iter().any(|unit| column.ends_with(unit))
        };
        let unscaled = [Field::Price, Field::Cost].into_iter().filter(names_a_unit).collect();
        let reading = layout.reading;
        let has_field_flags =
            !(layout.map.is_empty() && reading.set.is_empty() && reading.advertisers.is_empty())
                || reading.translations.fields().next().is_some();
        Self { layout, is_verbatim, max_ts_ms, source_id, unscaled, has_field_flags }
    }
}

/// The text of each field.
pub(super) type Values<'a> = [&'a str; FIELDS.len()];

/// A row's fields, after `--map` and `--set`.
pub(super) struct Fields<'a> {
    pub(super) context: &'a Context<'a>,
    pub(super) cells: &'a [&'a str],
    pub(super) origin: Origin,
    pub(super) values: &'a Values<'a>,
    /// Whether one of the columns that only hint at a type, or at totals, has a value.
    pub(super) has_hints: bool,
    /// The field whose amount had to be rounded, if any. [`Self::amount`] sets it.
    pub(super) rounded: Cell<Option<Field>>,
}

impl std::ops::Index<Field> for Fields<'_> {
    type Output = str;

    #[inline(always)]
    fn index(&self, field: Field) -> &str {
        self.values[field as usize]
    }
}

impl<'a> Fields<'a> {
    /// Resolves a row's cells into fields. Returns `None` if `--where` skips the row. `spare` takes the fields if they are
    /// not simply the first cells.
    #[inline(always)]
    pub(super) fn new(
        context: &'a Context<'a>,
        cells: &'a [&'a str],
        origin: Origin,
        spare: &'a mut Option<Values<'a>>,
    ) -> Option<Self> {
        let layout = &context.layout;
        if !layout.keeps(cells) {
            return None;
        }
        let has_any = |cells: &[&str]| cells.iter().fold(0, |all, cell| all | cell.len()) != 0;
        let has_hints = has_any(&cells[TYPE_SLOTS[0]..=CLICKS_SLOT]);
        let mut values: &Values<'_> = cells.first_chunk().expect("the fields have the first slots");
        if context.has_field_flags || has_hints || has_any(&cells[FIELDS.len()..TYPE_SLOTS[0]]) {
            let own = spare.insert(*values);
            Self::resolve(layout, cells, has_hints, own);
            values = own;
        }
        Some(Self { context, cells, origin, values, has_hints, rounded: Cell::new(None) })
    }

    /// Applies the aliases, the hints of a type, and the flags that give fields their values.
    fn resolve(layout: &'a Layout<'a>, cells: &[&'a str], has_hints: bool, values: &mut Values<'a>) {
        for &(field, slot) in &layout.aliases {
            if values[field as usize].is_empty() {
                values[field as usize] = cells[slot];
            }
        }
        for &(field, slot) in &layout.map {
            if !(layout.is_diff && cells[slot].is_empty()) {
                values[field as usize] = cells[slot];
            }
        }
        let translations = &layout.reading.translations;
        for field in translations.fields() {
            values[field as usize] = translations.apply(field, values[field as usize]);
        }
        for (field, value) in &layout.reading.set {
            values[*field as usize] = clean(value);
        }

        if has_hints && values[Field::Type as usize].is_empty() && layout.reads_type_hints {
            let mut hints = TYPE_SLOTS.iter().map(|&slot| translations.apply(Field::Type, cells[slot]));
            values[Field::Type as usize] =
                hints.find(|word| word.parse::<Kind>().is_ok()).unwrap_or_default();
        }
        if let [only] = &layout.reading.advertisers[..]
            && values[Field::AdvertiserId as usize].is_empty()
        {
            values[Field::AdvertiserId as usize] = only;
        }
    }

    /// Validates the row, builds its event and passes the event to `then`. `row` is the row's number in the file, which
    /// `--id-from row` uses.
    #[inline(always)]
    pub(super) fn event<T>(
        &self,
        row: u64,
        scratch: &mut String,
        then: impl FnOnce(&FullEvent<'_>) -> Result<T, InvalidEvent>,
    ) -> Result<T, Fault> {
        self.check_sizes()?;
        self.check_advertiser()?;
        let kind = self.kind()?;
        if self[Field::AdId].is_empty() && kind != Kind::Conversion {
            return Err(Fault::new(MissingField, "no ad_id"));
        }
        let (ts_ms, horizon) = (self.time(Field::Ts)?, self.context.layout.reading.horizon);
        if ts_ms < i64::from(horizon) * 60_000 {
            return Err(Fault::new(Rejection::Expired, Rejection::why_expired(horizon)));
        }
        // With a call for each, the usual id stays in registers.
        if let Some(id) = self.usual_id(kind) {
            return self.event_of(kind, Id::new(id), ts_ms, then);
        }
        let id = self
            .id(kind, row, scratch)?
            .ok_or_else(|| self.no_id("no click_id, event_id or whole auction key"))?;
        self.event_of(kind, id, ts_ms, then)
    }

    /// Does the rest of the work of [`Self::event`].
    #[inline(always)]
    fn event_of<T>(
        &self,
        kind: Kind,
        id: Id<'_>,
        ts_ms: i64,
        then: impl FnOnce(&FullEvent<'_>) -> Result<T, InvalidEvent>,
    ) -> Result<T, Fault> {
        let (country, device) = (self.dimension(Dimension::Country), self.dimension(Dimension::Device));
        let [ad, campaign, advertiser, publisher, ..] = *self.values;
        let keeps_visitors = self.context.layout.reading.keeps_visitors;
        let dimensions = [ad, campaign, advertiser, publisher, &country, &device];
        // Check the user and address even when they are dropped, so that dropping them does not change
        // which rows are accepted.
        if !keeps_visitors
            && self.origin.may_have_nul
            && [Field::UserId, Field::Ip].iter().any(|&it| self[it].contains('\0'))
        {
            return Err(InvalidEvent::Nul.into());
        }
        let event = Event {
            kind,
            id,
            ts_ms,
            dimensions,
            price_micros: self.price()?,
            pricing: self.word(Field::Pricing)?,
            user_id: keeps_visitors.then(|| self.identifier(Field::UserId)).flatten().unwrap_or_default(),
            ip: keeps_visitors.then(|| self.ip()).flatten(),
            bot: keeps_visitors && self.is_bot(),
            fraud_score: self.score()?,
            auction: self.auction(),
            click_id: (kind == Kind::Conversion)
                .then(|| self.identifier(Field::ClickId))
                .flatten()
                .map(Id::new),
            late: false,
        };
        let (named, mut buffers) = (self.named(), Default::default());
        let [extras, kept] = if named.is_empty() { Default::default() } else { named.pack(&mut buffers)? };
        then(&FullEvent { event, extras, kept }).map_err(Fault::from)
    }

    /// Returns the reader of the row's currency, declared dimensions and kept fields.
    #[inline(always)]
    pub(super) fn named(&self) -> Named<'a> {
        let is_adjustment =
            self.context.layout.is_diff && !self[Field::Time].is_empty() && !self[Field::Cost].is_empty();
        let amount = self.values[if is_adjustment { Field::Cost } else { Field::Price } as usize];
        Named {
            layout: &self.context.layout,
            cells: self.cells,
            amount,
            user_agent: self.values[Field::UserAgent as usize],
            is_prefetch: self.given(Field::Prefetch).is_some_and(means_prefetch),
        }
    }

    /// Fails if the reading is restricted to some advertisers and the row names a different one.
    #[inline(always)]
    pub(super) fn check_advertiser(&self) -> Result<(), Fault> {
        let (allowed, named) = (&self.context.layout.reading.advertisers, &self[Field::AdvertiserId]);
        if allowed.is_empty() || named.is_empty() || allowed.iter().any(|it| it == named) {
            return Ok(());
        }
        let cause =
            "is not one that --advertiser-id names; take its rows out, or pass over them with --where";
        Err(Fault::value(BadField, "advertiser_id", named, cause))
    }

    /// Fails if a stored field or an `--id-from` column is longer than [`MAX_FIELD_BYTES`].
    #[inline(always)]
    pub(super) fn check_sizes(&self) -> Result<(), Fault> {
        // The limit is a power of two, so or-ing the lengths finds any that reaches it, without a branch each.
        let lengths = self.values[..Field::UserAgent as usize].iter().fold(0, |all, value| all | value.len());
        if lengths < MAX_FIELD_BYTES && self.context.layout.id.is_empty() {
            Ok(())
        } else {
            self.check_each_size()
        }
    }

    fn check_each_size(&self) -> Result<(), Fault> {
        let fields = self.values[..Field::UserAgent as usize]
            .iter()
            .zip(FIELDS)
            .map(|(value, (_, name))| (*value, name));
        let id =
            self.context.layout.id.iter().map(|&slot| (self.cells[slot], self.context.layout.name(slot)));
        match fields.chain(id).find(|(value, _)| value.len() > MAX_FIELD_BYTES) {
            Some((value, name)) => Err(Fault::value(
                Rejection::TooLarge,
                name,
                value,
                format!("is over the limit of {MAX_FIELD_BYTES} bytes"),
            )),
            None => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn kind(&self) -> Result<Kind, Fault> {
        Ok(self.word(Field::Type)?.unwrap_or(Kind::Click))
    }

    #[inline(always)]
    pub(super) fn dimension(&self, dimension: Dimension) -> Cow<'a, str> {
        let value = self.values[dimension as usize];
        if self.context.is_verbatim { value.into() } else { normalize_dimension(dimension, value) }
    }

    /// Parses a time field into Unix milliseconds. Rejects times before the year 2000 or too far in the future.
    #[inline(always)]
    pub(super) fn time(&self, field: Field) -> Result<i64, Fault> {
        let text =
            self.given(field).ok_or_else(|| Fault::new(MissingField, format!("no {}", field.word())))?;
        let reading = self.context.layout.reading;
        let time = match &reading.ts_format {
            None => time::standard(text, &reading.zone),
            Some(format) => time::formatted(text, format, &reading.zone),
        };
        let (reason, cause) = match time {
            Ok(ms) if ms < YEAR_2000_MS => (BadTimestamp, "is before the year 2000"),
            Ok(ms) if ms > self.context.max_ts_ms => {
                (Rejection::FutureTimestamp, "is too far ahead of the clock")
            }
            Ok(ms) => return Ok(ms),
            Err(NoTime::ClockChange) => {
                (BadTimestamp, "is skipped or repeated by daylight saving; give an offset as --input-tz")
            }
            Err(NoTime::Spelling) if reading.ts_format.is_some() => {
                (BadTimestamp, "does not match --ts-format")
            }
            Err(NoTime::Spelling) => (BadTimestamp, "is not a Unix time, RFC 3339 or YYYY-MM-DD H:MM[:SS]"),
        };
        Err(Fault::value(reason, field.word(), text, cause))
    }

    /// Parses one end of a block's time range. As in a query's range, it may be a bare date and may be in the future.
    pub(super) fn edge(&self, field: Field) -> Result<i64, Fault> {
        let read = |_| crate::formats::query_params::instant(&self[field], &self.context.layout.reading.zone);
        self.time(field)
            .or_else(read)
            .map_err(|cause| Fault::new(BadField, format!("{}: {cause}", field.word())))
    }

    #[inline(always)]
    pub(super) fn score(&self) -> Result<Option<Score>, Fault> {
        let Some(text) = self.given(Field::FraudScore) else { return Ok(None) };
        let score = text.parse().or_else(|_| text.replacen(',', ".", 1).parse()).ok().and_then(Score::new);
        score
            .map(Some)
            .ok_or_else(|| Fault::value(BadField, "fraud_score", text, "is not a number from 0 to 1"))
    }

    /// Returns the price in millionths, or the cost in billionths.
    #[inline(always)]
    pub(super) fn amount(&self, field: Field) -> Result<Option<i128>, Fault> {
        let Some(text) = self.given(field) else { return Ok(None) };
        let places =
            if field == Field::Price { 6 } else { 9 } - self.context.layout.reading.price_places.unwrap_or(0);
        let (amount, is_rounded) = decimal(&split_sign(text).0, self.origin.mark, places)
            .map_err(|cause| Fault::value(BadField, field.word(), text, cause))?;
        if is_rounded {
            self.rounded.set(Some(field));
        }
        Ok(Some(amount))
    }

    /// Returns the row's epoch from the `--epoch-from` column, or `None` if that flag is not set.
    #[inline(always)]
    pub(super) fn epoch(&self) -> Result<Option<u64>, Fault> {
        let layout = &self.context.layout;
        let Some(slot) = layout.epoch else { return Ok(None) };
        let (name, text) = (layout.name(slot), self.cells[slot]);
        match whole(text).and_then(|epoch| epoch.try_into().ok()) {
            Some(epoch) => Ok(Some(epoch)),
            None if text.is_empty() => {
                Err(Fault::new(MissingField, format!("no {name}, which --epoch-from names")))
            }
            None => Err(Fault::value(BadField, name, text, "is not an epoch: a whole number, not below 0")),
        }
    }

    #[inline(always)]
    pub(super) fn price(&self) -> Result<Option<u64>, Fault> {
        let in_range =
            |micros| u64::try_from(micros).ok().filter(|&micros| micros <= Money::MAX_PRICE_MICROS);
        let out_of_range = || Fault::value(BadField, "price", &self[Field::Price], "is not from 0 to 10^12");
        self.amount(Field::Price)?.map(|micros| in_range(micros).ok_or_else(out_of_range)).transpose()
    }

    /// Parses a field that holds a keyword, such as the type or the pricing.
    #[inline(always)]
    pub(super) fn word<T: FromStr<Err: ToString>>(&self, field: Field) -> Result<Option<T>, Fault> {
        self.given(field).map(str::parse).transpose().map_err(|error: T::Err| {
            let cure = format!("--translate {}:WORD=… replaces a word of the file's own", field.word());
            Fault::new(BadField, format!("{}; {cure}", error.to_string()))
        })
    }

    #[inline(always)]
    pub(super) fn auction(&self) -> Option<[&'a str; 3]> {
        Some([self.given(Field::Exchange)?, self.identifier(Field::AuctionId)?, self.given(Field::ImpId)?])
    }

    #[inline(always)]
    fn ip(&self) -> Option<Ip<'a>> {
        match Ip::new(self.identifier(Field::Ip)?) {
            Ip::Opaque(text) if !self.context.is_verbatim => {
                Some(bare_address(text)).filter(|it| !is_placeholder(it)).map(Ip::new)
            }
            ip => Some(ip),
        }
    }

    /// Returns whether the user agent is a bot's. If there is none, the `bot` column decides, as it
    /// does in the archive.
    #[inline(always)]
    fn is_bot(&self) -> bool {
        match self.given(Field::UserAgent).filter(|_| !self.context.is_verbatim) {
            Some(agent) => self.context.layout.reading.agents.is_bot(agent),
            None => ["true", "t", "1"].iter().any(|word| word.eq_ignore_ascii_case(&self[Field::Bot])),
        }
    }

    /// Returns a field that names an event or a person, unless it is missing or only a placeholder.
    #[inline(always)]
    pub(super) fn identifier(&self, field: Field) -> Option<&'a str> {
        self.given(field).filter(|value| !is_placeholder(value) || self.context.is_verbatim)
    }

    #[inline(always)]
    fn given(&self, field: Field) -> Option<&'a str> {
        Some(self.values[field as usize]).filter(|value| !value.is_empty())
    }
}

/// Returns whether a `prefetch` field is true, or holds the value of a header that announces a prefetch.
fn means_prefetch(text: &str) -> bool {
    let word = text.split(';').next().unwrap_or(text);
    ["true", "t", "1", "1.0", "yes", "y", "prefetch", "preview"]
        .iter()
        .any(|it| it.eq_ignore_ascii_case(word))
}

impl From<InvalidEvent> for Fault {
    fn from(error: InvalidEvent) -> Self {
        Self::new(
            if error == InvalidEvent::TooLarge { Rejection::TooLarge } else { BadField },
            error.to_string(),
        )
    }
}

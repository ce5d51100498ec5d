//! The rows of one ad in the catalog, and how a row fills in an event or an adjustment.

use super::correction::Adjustment;
use super::event::Pricing;
use super::extras::{CURRENCY, Pairs};
use super::money::Money;
use super::packing::{InvalidEvent, Reader, TS_BYTES, put_price, put_texts, put_trailer};
use super::record::{OwnedRecord, Record};
use super::time::{ALL_TIME, Minute};

/// What holds for one ad's events, from a minute until the ad's next row. A missing text is empty.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CatalogRow<'a> {
    /// The first minute that the row holds for.
    pub from: Minute,
    /// The campaign of an event that names none.
    pub campaign_id: &'a str,
    /// The advertiser of an event that names none.
    pub advertiser_id: &'a str,
    /// The price of an event that has none, in millionths of the currency's unit.
    pub price_micros: Option<u64>,
    /// What that price is paid for.
    pub pricing: Option<Pricing>,
    /// The currency of that price, and the declared dimensions of an event that lacks them.
    pub extras: Pairs<'a>,
}

impl<'a> CatalogRow<'a> {
    pub(super) fn put(&self, out: &mut Vec<u8>) -> Result<(), InvalidEvent> {
        if self.price_micros > Some(Money::MAX_PRICE_MICROS) {
            return Err(InvalidEvent::Price);
        }
        out.extend(self.from.to_be_bytes());
        put_texts(out, &[self.campaign_id, self.advertiser_id])?;
        put_price(out, self.price_micros, self.pricing);
        out.extend(u16::try_from(self.extras.0.len()).map_err(|_| InvalidEvent::TooLarge)?.to_be_bytes());
        out.extend_from_slice(self.extras.0);
        Ok(())
    }

    #[inline]
    fn read(reader: &mut Reader<'a>) -> Self {
        let (from, campaign_id, advertiser_id) =
            (Minute::from_be_bytes(reader.array()), reader.text(), reader.text());
        let ((price_micros, pricing), length) = (reader.price(), u16::from_be_bytes(reader.array()));
        Self {
            from,
            campaign_id,
            advertiser_id,
            price_micros,
            pricing,
            extras: Pairs(reader.take(length.into())),
        }
    }

    /// Returns the event with what it lacks filled in.
    pub fn fill(&self, event: Record<'_>) -> OwnedRecord {
        self.fill_into(event, &mut Vec::new()).to_owned()
    }

    /// Works like [`Self::fill`], and builds the result in `out`. An event without a price takes the row's price, pricing
    /// and currency together, if the row has any of them. An event that would outgrow a record stays as it is.
    #[inline]
    pub(crate) fn fill_into<'o>(&self, event: Record<'o>, out: &'o mut Vec<u8>) -> Record<'o> {
        let (built_in, [extras, kept]) = event.split_pairs();
        let (head, rest) = built_in.split_at(event.key().len() + TS_BYTES);
        let (dimensions, rest) = rest.split_at(event.dimensions_and_rest().0.len());
        let (mut dimensions, mut rest) = (Reader(dimensions), Reader(rest));
        out.clear();
        out.extend_from_slice(head);
        for default in ["", self.campaign_id, self.advertiser_id] {
            let own = dimensions.text_bytes();
            out.extend_from_slice(if own.is_empty() { default.as_bytes() } else { own });
            out.push(0);
        }
        out.extend_from_slice(dimensions.0);
        let (dimensions_length, own) = (out.len() - head.len(), rest.price());
        let takes_price = own.0.is_none()
            && (self.price_micros.is_some()
                || self.pricing.is_some()
                || !self.extras.get(CURRENCY).is_empty());
        let (price_micros, pricing) = if takes_price { (self.price_micros, self.pricing) } else { own };
        put_price(out, price_micros, pricing);
        out.extend_from_slice(rest.0);
        let start = out.len();
        if self.extras.is_empty() && !takes_price {
            out.extend_from_slice(extras.0);
        } else {
            let ours = extras.pairs().filter(|(name, _)| !takes_price || *name != CURRENCY.as_bytes());
            Pairs::merge(
                ours,
                self.extras.pairs().filter(|(name, _)| takes_price || *name != CURRENCY.as_bytes()),
                out,
            );
        }
        let pair_bytes = [out.len() - start, kept.0.len()];
        out.extend_from_slice(kept.0);
        put_trailer(out, pair_bytes, event.late(), dimensions_length as u16);
        if u16::try_from(out.len()).is_ok() { Record(out) } else { event }
    }

    /// Returns the adjustment with the campaign, the advertiser and the extra dimensions that it lacks filled in. Its cost
    /// stays its own.
    pub fn fill_adjustment(&self, adjustment: &Adjustment) -> Adjustment {
        let (mut filled, mut extras) = (adjustment.clone(), Vec::new());
        for (own, default) in filled.dimensions[1..].iter_mut().zip([self.campaign_id, self.advertiser_id]) {
            if own.is_empty() {
                own.push_str(default);
            }
        }
        Pairs::merge(adjustment.extras().pairs(), self.extras.pairs(), &mut extras);
        filled.with_extras(Pairs(&extras))
    }
}

/// The packed rows of one ad, from the newest to the oldest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AdRows<'a>(pub(crate) &'a [u8]);

impl<'a> AdRows<'a> {
    /// Returns whether the ad has no rows.
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Returns the rows' stored form.
    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    /// Iterates over the rows, from the newest to the oldest.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = CatalogRow<'a>> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || (!reader.0.is_empty()).then(|| CatalogRow::read(&mut reader)))
    }

    /// Returns the row that holds in `minute`.
    #[inline]
    pub fn at(self, minute: Minute) -> Option<CatalogRow<'a>> {
        self.iter().find(|row| row.from <= minute)
    }

    /// Returns what holds in `minute`, without the time since when. It is empty if no row holds.
    #[inline]
    pub(crate) fn values_at(self, minute: Minute) -> CatalogRow<'a> {
        CatalogRow { from: 0, ..self.at(minute).unwrap_or_default() }
    }

    /// Returns the first minute for which these rows and the `other` ones say different things.
    pub(super) fn first_difference(self, other: Self) -> Minute {
        let edges = self.iter().chain(other.iter()).map(|row| row.from);
        edges.filter(|&edge| self.values_at(edge) != other.values_at(edge)).min().unwrap_or(ALL_TIME.end)
    }

    /// Returns rows, built in `out`, that say what these do before `minute`, and what the `later` ones do from then on.
    pub(super) fn splice<'o>(self, later: Self, minute: Minute, out: &'o mut Vec<u8>) -> AdRows<'o> {
        let edge = Some(later.values_at(minute)).filter(|row| *row != self.values_at(minute - 1));
        let rows = later
            .iter()
            .filter(|row| row.from > minute)
            .chain(edge.map(|row| CatalogRow { from: minute, ..row }));
        out.clear();
        for row in rows.chain(self.iter().filter(|row| row.from < minute)) {
            row.put(out).expect("the row was packed before");
        }
        AdRows(out)
    }
}

//! Produces warnings about suspicious values in rows that were accepted. The readers of event files, diff files and
//! Kafka messages all use these checks.

use clicktally_dataflow::{Kind, Pricing, WarningKind, Warnings};

use super::field::Field;
use super::fields::Fields;
use super::layout::{CLICKS_SLOT, IDENTIFIERS, TYPE_SLOTS};
use super::numbers::whole;
use super::values::{looks_rounded, may_be_float, without_zero_fraction};

impl Fields<'_> {
    /// Adds the row's warnings to `warnings`. Call it after the fields have been read, since reading an amount is what
    /// records that it was rounded.
    #[inline(always)]
    pub(super) fn warn(&self, warnings: &mut Warnings) {
        let layout = &self.context.layout;
        let is_doubtful =
            IDENTIFIERS.iter().fold(self.has_hints, |any, &field| any | may_be_float(&self[field]))
                | self.origin.may_have_replacement
                | self.rounded.get().is_some()
                | (self[Field::Price].is_empty() != self[Field::Pricing].is_empty());
        if is_doubtful || layout.named.len() > 1 || !layout.id.is_empty() || !self.context.unscaled.is_empty()
        {
            self.warn_in_full(warnings);
        }
    }

    fn warn_in_full(&self, warnings: &mut Warnings) {
        let layout = &self.context.layout;
        for field in IDENTIFIERS.into_iter().filter(|&field| may_be_float(&self[field])) {
            warn_of_number(&self[field], layout.column_of(field), true, warnings);
        }
        if layout.named.len() > 1 {
            let named = self.named();
            named
                .values(false)
                .filter(|it| may_be_float(it.1))
                .for_each(|(name, value)| warn_of_number(value, name, true, warnings));
            named.warn(warnings);
        }
        // A part of a composite id may be a time or a price, where a trailing `.0` is normal.
        for &slot in layout.id.iter().filter(|&&slot| layout.identifiers & 1 << slot == 0) {
            warn_of_number(self.cells[slot], layout.name(slot), layout.id.len() == 1, warnings);
        }
        if self[Field::Price].is_empty() != self[Field::Pricing].is_empty() {
            self.warn_of_price(warnings);
        }
        for &field in self.context.unscaled.iter().filter(|&&field| !self[field].is_empty()) {
            warnings.add(WarningKind::UnscaledAmount, layout.column_of(field), &self[field]);
        }
        if let Some(field) = self.rounded.get() {
            warnings.add(WarningKind::RoundedAmount, layout.column_of(field), &self[field]);
        }
        if self.has_hints | self.origin.may_have_replacement {
            self.warn_of_rare_faults(warnings);
        }
    }

    /// Warns of a date, or a time without an offset, that is read in UTC because no zone was given.
    pub(super) fn warn_of_zoneless(&self, field: Field, kind: WarningKind, warnings: &mut Warnings) {
        let (date, time) = self[field].split_at_checked("2026-05-28".len()).unwrap_or_default();
        if !self.context.layout.reading.has_zone
            && date.contains('-')
            && !time.contains(['Z', 'z', '+', '-', 'U'])
        {
            warnings.add(kind, "", &self[field]);
        }
    }

    /// Warns of an event or an assert that has only one of a price and a pricing.
    #[cold]
    fn warn_of_price(&self, warnings: &mut Warnings) {
        let is_assert = || whole(&self[Field::Diff]) == Some(1) && self[Field::Time].is_empty();
        if self.context.layout.is_diff && !is_assert() {
            return;
        }
        match (self.kind(), self[Field::Pricing].parse()) {
            _ if self[Field::Pricing].is_empty() => {
                warnings.add(WarningKind::Unpriced, "", &self[Field::Price])
            }
            (Ok(Kind::Click), Ok(Pricing::Cpc))
            | (Ok(Kind::Impression), Ok(Pricing::Cpm))
            | (Ok(Kind::Conversion), Ok(Pricing::Cpa)) => {
                warnings.add(WarningKind::MissingPrice, "", &format!("on ad {}", &self[Field::AdId]));
            }
            _ => {}
        }
    }

    /// Warns of an unknown type in a hint column, a `clicks` column that suggests totals, and U+FFFD in an identifier.
    fn warn_of_rare_faults(&self, warnings: &mut Warnings) {
        let layout = &self.context.layout;
        // A flag that names one of these columns shows that the user has dealt with the types.
        if self[Field::Type].is_empty()
            && TYPE_SLOTS.iter().all(|slot| layout.optional & 1 << slot != 0)
            && let Some(slot) = TYPE_SLOTS.into_iter().find(|&slot| !self.cells[slot].is_empty())
        {
            warnings.add(WarningKind::UnknownType, layout.name(slot), self.cells[slot]);
        }
        let clicks = self.cells[CLICKS_SLOT];
        let is_click = self[Field::Type].is_empty() || self[Field::Type].eq_ignore_ascii_case("click");
        if !clicks.is_empty()
            && !layout.is_diff
            && without_zero_fraction(clicks).unwrap_or(clicks) != "1"
            && (is_click || clicks != "0")
        {
            warnings.add(WarningKind::Totals, layout.name(CLICKS_SLOT), clicks);
        }
        if self.origin.may_have_replacement {
            let fields = IDENTIFIERS.iter().map(|&field| (layout.column_of(field), &self[field]));
            let parts = layout.id.iter().filter(|&&slot| layout.identifiers & 1 << slot == 0);
            for (column, value) in fields.chain(parts.map(|&slot| (layout.name(slot), self.cells[slot]))) {
                if value.contains(char::REPLACEMENT_CHARACTER) {
                    warnings.add(WarningKind::ReplacedText, column, value);
                }
            }
        }
    }
}

/// Warns of an id that seems to have gone through a float, such as `1001.0` or `1.23457E+18`.
fn warn_of_number(value: &str, column: &str, is_whole_id: bool, warnings: &mut Warnings) {
    if is_whole_id && without_zero_fraction(value).is_some() {
        warnings.add(WarningKind::FloatId, column, value);
    } else if may_be_float(value) && looks_rounded(value) {
        warnings.add(WarningKind::RoundedId, column, value);
    }
}

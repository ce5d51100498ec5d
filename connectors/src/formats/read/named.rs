//! Reads the fields of a row that travel with their names: the currency, the declared dimensions and the kept fields.

use std::collections::BTreeMap;

use clicktally_dataflow::{CURRENCY, InvalidEvent, PREFETCH, Pairs, Rejection, WarningKind, Warnings};

use super::currency::{UNKNOWN_CURRENCY, parse_currency, split_sign};
use super::error::Fault;
use super::field::Field;
use super::layout::{Layout, NamedSlots, clean};
use super::row::MAX_FIELD_BYTES;

/// The length at which a kept field is cut. A long URL is no reason to lose a click.
const MAX_KEPT_BYTES: usize = 2048;

/// One row's cells and fields, from which its named fields are read.
pub(super) struct Named<'a> {
    pub(super) layout: &'a Layout<'a>,
    pub(super) cells: &'a [&'a str],
    /// The text of the row's price or, in an adjustment, of its cost. It may have the sign of a currency.
    pub(super) amount: &'a str,
    pub(super) user_agent: &'a str,
    pub(super) is_prefetch: bool,
}

impl<'a> Named<'a> {
    /// Returns whether the row is sure to have none of these fields, which is quick to tell.
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        matches!(&self.layout.named[..], [only] if self.value(only).is_empty())
            && self.amount.is_ascii()
            && !self.is_prefetch
    }

    /// Packs the extra dimensions and the kept fields into `buffers`.
    pub(super) fn pack<'b>(&self, [extras, kept]: &'b mut [Vec<u8>; 2]) -> Result<[Pairs<'b>; 2], Fault> {
        let currency = self.currency()?;
        let dimensions = || {
            self.values(false).map(|(name, value)| (name, if name == CURRENCY { currency } else { value }))
        };
        if let Some((name, value)) = dimensions().find(|(_, value)| value.len() > MAX_FIELD_BYTES) {
            return Err(Fault::value(
                Rejection::TooLarge,
                name,
                value,
                format!("is over the limit of {MAX_FIELD_BYTES} bytes"),
            ));
        }
        extras.reserve(128);
        let fields = self
            .values(true)
            .map(|(name, value)| (name, &value[..value.floor_char_boundary(MAX_KEPT_BYTES)]));
        let kept = if self.is_prefetch {
            Pairs::pack(BTreeMap::from_iter(fields.chain([(PREFETCH, "true")])), kept)
        } else {
            Pairs::pack(fields, kept)
        };
        let packed = Pairs::pack(dimensions(), extras).zip(kept);
        packed.map(Into::into).ok_or_else(|| Fault::new(Rejection::BadField, InvalidEvent::Nul.to_string()))
    }

    /// Iterates over the names and the values of the kept fields, or else of the extra dimensions.
    pub(super) fn values(&self, are_kept: bool) -> impl Iterator<Item = (&'static str, &'a str)> {
        self.layout
            .named
            .iter()
            .filter(move |it| it.field.is_kept == are_kept)
            .map(|it| (it.field.name, self.value(it)))
    }

    /// Warns of each kept field that is cut.
    pub(super) fn warn(&self, warnings: &mut Warnings) {
        for (name, _) in self.values(true).filter(|(_, value)| value.len() > MAX_KEPT_BYTES) {
            warnings.add_many(WarningKind::CutField, name, 1, [""; 0]);
        }
    }

    /// Returns the code of the currency that the row's field or the sign on its amount names, or an empty text.
    pub(super) fn currency(&self) -> Result<&'static str, Fault> {
        let (text, signed) =
            (self.values(false).find(|it| it.0 == CURRENCY).map_or("", |it| it.1), split_sign(self.amount).1);
        let bad = |cause: &str| Fault::value(Rejection::BadField, CURRENCY, text, cause);
        match parse_currency(text) {
            None if text.is_empty() || text == "$" => Ok(signed),
            None => Err(bad(&format!(
                "{UNKNOWN_CURRENCY}; --translate currency:WORD=… replaces a word of the file's own"
            ))),
            Some(code) if signed.is_empty() || signed == code => Ok(code),
            Some(_) => Err(bad(&format!("is not that of the sign on the amount {:?}", self.amount))),
        }
    }

    /// Returns a field's value after `--map`, `--translate` and `--set`.
    #[inline(always)]
    fn value(&self, NamedSlots { field, slots }: &'a NamedSlots<'a>) -> &'a str {
        match &field.constant {
            Some(constant) => clean(constant),
            None if field.is_kept && field.name == Field::UserAgent.word() => self.user_agent,
            None => {
                let value = slots
                    .iter()
                    .map(|&slot| self.cells[slot])
                    .find(|cell| !cell.is_empty())
                    .unwrap_or_default();
                if field.translations.is_empty() {
                    value
                } else {
                    field.translations.get(value).map_or(value, String::as_str)
                }
            }
        }
    }
}

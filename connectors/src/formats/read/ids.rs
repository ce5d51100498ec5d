//! Determines the id of a row's event.

use std::fmt::Write;

use clicktally_dataflow::Rejection::MissingField;
use clicktally_dataflow::{Id, InvalidEvent, Kind};

use super::error::Fault;
use super::field::Field;
use super::fields::Fields;
use super::values::is_placeholder;

impl<'a> Fields<'a> {
    /// Returns the `click_id` of a click that nothing else could identify.
    #[inline(always)]
    pub(super) fn usual_id(&self, kind: Kind) -> Option<&'a str> {
        let has_flags = self.context.source_id.is_some() || !self.context.layout.id.is_empty();
        self.identifier(Field::ClickId)
            .filter(|_| !has_flags && kind == Kind::Click && self[Field::IdParts].is_empty())
    }

    /// Returns the row's id, if it has one. `--id-from` takes precedence, then `id_parts`, then the fields that
    /// identify an event of this kind. A composite id is built in `scratch`.
    pub(super) fn id<'s>(
        &'s self,
        kind: Kind,
        row: u64,
        scratch: &'s mut String,
    ) -> Result<Option<Id<'s>>, Fault> {
        let layout = &self.context.layout;
        if let Some(source) = &self.context.source_id {
            let (mut row_text, mut index_text, index) =
                (itoa::Buffer::new(), itoa::Buffer::new(), self.origin.index_in_message);
            let index = (index > 0).then(|| index_text.format(index));
            return tuple([source.as_str(), row_text.format(row)].into_iter().chain(index), scratch);
        }
        let parts = || layout.id.iter().map(|&slot| self.cells[slot]);
        // In a diff file, a row with only some of the `--id-from` columns may be an adjustment, or give
        // its id in another field.
        let is_other = || {
            [Field::Time, Field::From, Field::ClickId, Field::EventId, Field::IdParts]
                .iter()
                .any(|&field| self.identifier(field).is_some())
        };
        if parts().any(|part| !part.is_empty() && !is_placeholder(part))
            && !(layout.is_diff && parts().any(str::is_empty) && is_other())
        {
            return if let [slot] = layout.id[..] {
                Ok(Some(Id::new(self.cells[slot])))
            } else {
                tuple(parts(), scratch)
            };
        }
        if !layout.id.is_empty() && !layout.is_diff {
            return Err(self.no_id("the --id-from columns are empty"));
        }
        if let Some(parts) = self.identifier(Field::IdParts) {
            return Ok(Some(if parts.contains('\0') { Id::Tuple(parts) } else { Id::new(parts) }));
        }
        match (kind, self.identifier(Field::ClickId), self.identifier(Field::EventId)) {
            (Kind::Click, Some(id), _) | (_, _, Some(id)) => Ok(Some(Id::new(id))),
            (Kind::Conversion, None, _) => Ok(None),
            (Kind::Conversion, Some(click), _) => {
                let ts_ms = self.time(Field::Ts)?;
                scratch.clear();
                write!(scratch, "{}\0{ts_ms}", Id::new(click)).expect("a String takes any text");
                Ok(Some(Id::Tuple(scratch)))
            }
            (_, click, None) => self.auction().map_or(Ok(click.map(Id::new)), |key| tuple(key, scratch)),
        }
    }

    /// Returns the placeholder that stands where the row's id should, if there is one.
    pub(super) fn placeholder_id(&self) -> Option<&'a str> {
        let parts = self.context.layout.id.iter().map(|&slot| self.cells[slot]);
        let own = [Field::IdParts, Field::ClickId, Field::EventId, Field::AuctionId]
            .map(|it| self.values[it as usize]);
        parts.chain(own).find(|value| is_placeholder(value))
    }

    #[cold]
    pub(super) fn no_id(&self, cause: &str) -> Fault {
        match self.placeholder_id() {
            Some(text) => Fault::new(
                MissingField,
                format!("no id: {text:?} is a placeholder, which different events share"),
            ),
            None => Fault::new(MissingField, format!("no id: {cause}")),
        }
    }
}

/// Builds a composite id in `scratch` by joining `parts` with NUL. Fails if a part contains NUL.
fn tuple<'s, 'p>(
    parts: impl IntoIterator<Item = &'p str>,
    scratch: &'s mut String,
) -> Result<Option<Id<'s>>, Fault> {
    scratch.clear();
    for part in parts {
        if part.contains('\0') {
            return Err(InvalidEvent::Nul.into());
        }
        scratch.extend([part, "\0"]);
    }
    scratch.pop();
    Ok(Some(Id::Tuple(scratch)))
}

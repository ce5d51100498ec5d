//! Keeps personal fields from a token that must not see them.

use clicktally_dataflow::{Event, FullEvent, Id, OwnedRecord, Pairs, Record, Warnings};

/// What is shown in place of a text that may hold a hidden value.
pub const HIDDEN: &str = "(hidden)";

/// A hidden value of at least this many bytes is also masked inside a longer id.
const MIN_MASKED_BYTES: usize = 4;

/// The fields that a caller must not see.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Hidden {
    /// The hidden ones among `user_id`, `ip` and the kept fields.
    pub names: Vec<String>,
    /// The kept fields that are declared now. Old events may have others, which are hidden if any field is.
    pub declared: Vec<&'static str>,
}

impl Hidden {
    /// Returns whether the caller may see every field.
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// Returns the event without the hidden fields. An id that holds one of their values has it masked.
    pub fn event(&self, record: Record<'_>) -> OwnedRecord {
        if self.is_empty() {
            return record.to_owned();
        }
        let full = record.full();
        let is_declared = |name: &str| {
            ["user_id", "ip", clicktally_dataflow::PREFETCH].contains(&name) || self.declared.contains(&name)
        };
        let hides = |name: &str| !is_declared(name) || self.names.iter().any(|it| it == name);
        let ip = full.ip.map(|ip| ip.to_string()).unwrap_or_default();
        let fields = [("user_id", full.user_id), ("ip", &ip)].into_iter().chain(full.kept.iter());
        let values: Vec<_> =
            fields.filter(|(name, value)| hides(name) && !value.is_empty()).map(|it| it.1).collect();
        let mask = |part: &str| {
            let inside = values.iter().filter(|value| value.len() >= MIN_MASKED_BYTES || **value == part);
            inside.fold(part.to_owned(), |part, value| part.replace(value, HIDDEN))
        };
        let masked = match full.id {
            Id::Text(text) | Id::Tuple(text) => Vec::from_iter(text.split('\0').map(mask)).join("\0"),
            Id::Uuid(_) => String::new(),
        };
        let event = Event {
            id: match full.id {
                Id::Text(_) => Id::Text(&masked),
                Id::Tuple(_) => Id::Tuple(&masked),
                uuid => uuid,
            },
            user_id: if hides("user_id") { "" } else { full.user_id },
            ip: full.ip.filter(|_| !hides("ip")),
            ..full.event
        };
        let mut buffer = Vec::new();
        let kept =
            Pairs::pack(full.kept.iter().filter(|(name, _)| !hides(name)), &mut buffer).unwrap_or_default();
        let bare =
            || OwnedRecord::new(&Event::click(Id::Text(HIDDEN), "", full.ts_ms)).expect("the event is small");
        OwnedRecord::from_full(&FullEvent { event, kept, ..full }).unwrap_or_else(|_| bare())
    }

    /// Returns the text of each warning, without its examples if any field is hidden.
    pub fn messages(&self, warnings: &Warnings) -> Vec<String> {
        let mut warnings = warnings.clone();
        warnings.drop_examples(|_| !self.is_empty());
        warnings.messages()
    }
}

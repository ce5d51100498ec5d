//! Writes a row again as JSON that reads the same without any reading flags, to send to a server.

use clicktally_dataflow::{Id, Money};

use super::error::Fault;
use super::fields::Fields;
use super::layout::{FIELDS, Field};

impl Fields<'_> {
    /// If the reading asks for it, appends an accepted row as a JSON line that needs no reading flags.
    #[inline]
    pub(super) fn respell(&self, row: u64, scratch: &mut String, out: &mut Vec<u8>) -> Result<(), Fault> {
        let reading = self.context.layout.reading;
        if !reading.respells {
            return Ok(());
        }
        let mut members: Vec<(Field, serde_json::Value)> = Vec::new();
        let own_id = if reading.id_from_row || !reading.id_columns.is_empty() {
            self.id(self.kind()?, row, scratch)?
        } else {
            None
        };
        for (field, _) in FIELDS {
            let text = &self[field];
            // What does not parse here was not needed to accept the row.
            let value = match (field, own_id) {
                (Field::IdParts, Some(Id::Tuple(parts))) => Some(parts.split('\0').collect()),
                (Field::IdParts, Some(id)) => Some(id.to_string().into()),
                _ if text.is_empty() => None,
                (Field::IdParts, None) => Some(text.split('\0').collect()),
                (Field::Ts | Field::Time, _) => self.time(field).ok().map(Into::into),
                (Field::From | Field::To, _) => self.edge(field).ok().map(Into::into),
                (Field::Price | Field::Cost, _) => {
                    self.decimal(field, 9).ok().flatten().map(|it| Money::from_nanos(it).to_string().into())
                }
                _ => Some(text.into()),
            };
            members.extend(value.map(|value| (field, value)));
        }
        for (index, (field, value)) in members.iter().enumerate() {
            [if index == 0 { "{\"" } else { ",\"" }, field.word(), "\":"]
                .iter()
                .for_each(|part| out.extend(part.as_bytes()));
            serde_json::to_writer(&mut *out, value).expect("a Vec takes any bytes");
        }
        out.extend(b"}\n");
        Ok(())
    }
}

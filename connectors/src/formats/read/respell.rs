//! Re-encodes an accepted row as JSON that has the same meaning without any reading flags, so that it
//! can be sent to a server.

use clicktally_dataflow::{Id, Money};
use jiff::Timestamp;

use super::error::Fault;
use super::field::{FIELDS, Field};
use super::fields::Fields;

impl Fields<'_> {
    /// Appends an accepted row to `out` as a JSON line that needs no reading flags.
    pub(super) fn respell(&self, row: u64, scratch: &mut String, out: &mut Vec<u8>) -> Result<(), Fault> {
        let reading = self.context.layout.reading;

        let mut members: Vec<(&str, serde_json::Value)> = Vec::new();
        let own_id = if reading.id_from_row || !reading.id_columns.is_empty() {
            self.id(self.kind()?, row, scratch)?
        } else {
            None
        };
        for (field, _) in FIELDS {
            let text = &self[field];
            // A value that fails to parse here was not needed to accept the row, so it is left out.
            let value = match (field, own_id) {
                (Field::IdParts, Some(Id::Tuple(parts))) => Some(parts.split('\0').collect()),
                (Field::IdParts, Some(id)) => Some(id.to_string().into()),
                // A void may have a placeholder id in an `--id-from` column. The server does not see that column, so
                // the placeholder is sent as `id_parts`.
                (Field::IdParts, None) if text.is_empty() && !reading.id_columns.is_empty() => {
                    self.placeholder_id().map(Into::into)
                }
                _ if text.is_empty() => None,
                (Field::IdParts, None) => Some(text.split('\0').collect()),
                (Field::Ts | Field::Time, _) => self.time(field).ok().map(Into::into),
                // These are written as RFC 3339. The unit of a Unix time is inferred from its magnitude, so
                // milliseconds would be misread before 1973 and after 5138.
                (Field::From | Field::To, _) => {
                    let edge = self.edge(field).ok().and_then(|ms| Timestamp::from_millisecond(ms).ok());
                    edge.map(|edge| edge.to_string().into())
                }
                (Field::Price | Field::Cost, _) => {
                    let nanos =
                        |amount: i128| amount.checked_mul(if field == Field::Price { 1000 } else { 1 });
                    self.amount(field)
                        .ok()
                        .flatten()
                        .and_then(nanos)
                        .map(|it| Money::from_nanos(it).to_string().into())
                }
                _ => Some(text.into()),
            };
            members.extend(value.map(|value| (field.word(), value)));
        }
        // A void needs only its id, so a value that cannot be read is left out here too.
        if let Ok(pairs) = self.named().pack(&mut Default::default()) {
            let named = pairs
                .into_iter()
                .flat_map(|pairs| pairs.iter())
                .filter(|(name, _)| Field::named(name).is_none());
            members.extend(
                named.filter_map(|(name, value)| Some((reading.declarations.find(name)?, value.into()))),
            );
        }
        for (index, (name, value)) in members.iter().enumerate() {
            [if index == 0 { "{\"" } else { ",\"" }, name, "\":"]
                .iter()
                .for_each(|part| out.extend(part.as_bytes()));
            serde_json::to_writer(&mut *out, value).expect("a Vec takes any bytes");
        }
        out.extend(b"}\n");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::formats::read::diff::read_diff;
    use crate::formats::read::flags::ReadingFlags;
    use crate::formats::read::source::Source;

    #[test]
    fn a_block_keeps_its_range_however_far_the_ends() {
        const YEAR_9000_MS: i64 = 221_845_392_000_000;
        let reading = ReadingFlags::default().parse().unwrap().respelled();
        let read =
            |bytes: Vec<u8>| read_diff(&Source::memory("test", bytes.into(), u64::MAX), &reading).unwrap();
        for (edges, expected) in [
            ("1971-01-01,6000-01-01", (31_536_000_000, 127_174_492_800_000)),
            ("0001-01-01,9999-12-31", (0, YEAR_9000_MS)),
            ("-001-01-01,9999-12-31 23:59:59", (0, YEAR_9000_MS)),
            ("1969-12-31,9999999999999999999", (0, 9_999_999_999_999)),
        ] {
            let diff = read(format!("block_user,from,to,diff\nu,{edges},1\n").into());
            let block = &diff.corrections[&0].blocks[0];
            assert_eq!((block.from_ms, block.to_ms), expected, "{edges}");
            assert_eq!(read(diff.respelled).corrections, diff.corrections, "{edges}");
        }
    }
}

//! Holds the replacements of values that `--translate` asks for.

use std::borrow::Cow;

use clicktally_dataflow::{Kind, Pricing};
use foldhash::HashMap;

use super::declarations::Declarations;
use super::field::Field;

/// A built-in field, or the name of the currency, a declared dimension or a kept field.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Target {
    Field(Field),
    Named(&'static str),
}

/// For each field that has replacements, the new value for each old one.
#[derive(Debug, Clone, Default)]
pub(super) struct Translations(Vec<(Target, HashMap<String, String>)>);

impl Translations {
    /// Parses entries of the form `field:from=to`. An entry without a field is for the same field as the one before.
    pub(super) fn parse(entries: &[String], declarations: &Declarations) -> Result<Self, String> {
        let (mut all, mut latest) = (Self::default(), None);
        let mut entries = entries.iter();
        while let Some(mut entry) = entries.next().cloned() {
            // The command line is split at commas, which a value may hold too, as in `Korea, Republic of`.
            while !entry.contains('=')
                && let Some(rest) = entries.next()
            {
                entry = format!("{entry},{rest}");
            }
            let malformed = || format!("{entry:?} is not of the form field:from=to, as in type:tap=click");
            let (left, to) = entry.rsplit_once('=').ok_or_else(malformed)?;
            let (field, from) = match left.split_once(':') {
                Some((name, from)) if let Some(name) = declarations.find(name) => (Target::Named(name), from),
                Some((name, from)) => (Target::Field(Field::parse(name)?), from),
                None => (latest.ok_or_else(malformed)?, left),
            };
            latest = Some(field);
            match (field, to.trim()) {
                (_, "") => {}
                (Target::Field(Field::Type), word) => {
                    _ = word.parse::<Kind>().map_err(|error| error.to_string())?
                }
                (Target::Field(Field::Pricing), word) => {
                    _ = word.parse::<Pricing>().map_err(|error| error.to_string())?
                }
                _ => {}
            }
            if !all.0.iter().any(|it| it.0 == field) {
                all.0.push((field, HashMap::default()));
            }
            for (_, values) in all.0.iter_mut().filter(|it| it.0 == field) {
                let earlier = values.insert(key(field, from.trim()).into_owned(), to.trim().to_owned());
                if earlier.is_some_and(|earlier| earlier != to.trim()) {
                    let name = match field {
                        Target::Field(field) => field.word(),
                        Target::Named(name) => name,
                    };
                    return Err(format!("{from:?} is given twice for {name}"));
                }
            }
        }
        Ok(all)
    }

    #[inline]
    pub(super) fn fields(&self) -> impl Iterator<Item = Field> {
        self.0.iter().filter_map(|it| if let Target::Field(field) = it.0 { Some(field) } else { None })
    }

    /// Removes and returns the replacements of a field that is not built in.
    pub(super) fn take_named(&mut self, name: &'static str) -> std::collections::HashMap<String, String> {
        self.0.extract_if(.., |it| it.0 == Target::Named(name)).flat_map(|(_, values)| values).collect()
    }

    /// Returns the replacement of a field's value, or the value itself if it has none.
    pub(super) fn apply<'a>(&'a self, field: Field, value: &'a str) -> &'a str {
        let field = Target::Field(field);
        let values = self.0.iter().find(|it| it.0 == field);
        values.and_then(|(_, values)| values.get(&*key(field, value))).map_or(value, String::as_str)
    }
}

/// Returns the form in which a value is looked up. Case is ignored in the fields that ignore it anyway.
fn key(field: Target, value: &str) -> Cow<'_, str> {
    match field {
        Target::Field(Field::Type | Field::Pricing | Field::Country | Field::Device) => {
            value.to_lowercase().into()
        }
        _ => value.into(),
    }
}

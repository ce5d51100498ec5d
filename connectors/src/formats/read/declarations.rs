//! What a deployment declares beyond the built-in fields: its own dimensions, the fields that it keeps, and its currency.

use clicktally_dataflow::{By, CURRENCY, Extra, Measure};

use super::field::{Field, normalize_name};

/// The most dimensions that may be declared, and the most fields that may be kept.
const MAX_DECLARED: usize = 16;
/// PostgreSQL cuts a longer name of a column.
const MAX_NAME_BYTES: usize = 63;

/// The parameters of queries, and the columns of results, the archive and the sinks, which a declared name would hide.
const RESERVED: &str = "after as_of by cursor day dry_run expected field fill format last limit metric metrics n of per \
    prefix raw_csv recent step top tz window none action arrived cause copies correction counts epoch kept late lost \
    reason recounted row_key served settled source status version block_from block_to by_click_id by_user unattributed \
    currency event event_name event_type invoice offset order search sort min_epoch";

/// The dimensions, kept fields and currency of a deployment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Declarations {
    /// The declared dimensions, in the order of their names.
    pub dimensions: Vec<Extra>,
    /// The names of the kept fields, in order.
    pub kept: Vec<&'static str>,
    /// The currency dimension, whose default is the currency of an event that names none.
    pub currency: Extra,
}

impl Default for Declarations {
    fn default() -> Self {
        Self { dimensions: Vec::new(), kept: Vec::new(), currency: Extra::currency("USD") }
    }
}

impl Declarations {
    /// Validates the names, which may repeat. An error has the flag that is wrong, and the cause.
    pub(super) fn parse(dimensions: &[String], kept: &[String]) -> Result<Self, (&'static str, String)> {
        let mut all = [Vec::new(), Vec::new()];
        for (index, (flag, names)) in [("dimension", dimensions), ("keep", kept)].into_iter().enumerate() {
            for name in names.iter().map(|name| name.trim().to_ascii_lowercase()) {
                if all[index].contains(&name) {
                    continue;
                }
                check_name(&name, flag == "keep").map_err(|cause| (flag, cause))?;
                if let Some(other) =
                    all.iter().flatten().find(|it| normalize_name(it) == normalize_name(&name))
                {
                    return Err((
                        flag,
                        format!("{name:?} would read the same column as {other:?}; declare it once"),
                    ));
                }
                all[index].push(name);
            }
            if all[index].len() > MAX_DECLARED {
                return Err((flag, format!("give at most {MAX_DECLARED} names")));
            }
            all[index].sort();
        }
        let [dimensions, kept] = all.map(|names| Vec::from_iter(names.iter().map(|name| Extra::new(name))));
        Ok(Self { dimensions, kept: kept.into_iter().map(Extra::name).collect(), ..Self::default() })
    }

    /// Returns the declarations with the currency of an event that names none.
    pub fn with_currency(self, currency: &str) -> Self {
        Self { currency: Extra::currency(currency), ..self }
    }

    /// Returns the currency and the declared dimensions, in the order of their names.
    pub fn extras(&self) -> Vec<Extra> {
        let mut all = [&self.dimensions[..], &[self.currency]].concat();
        all.sort();
        all
    }

    /// Returns the column that `word` names: a built-in dimension, `reason`, the currency or a declared dimension.
    pub fn column(&self, word: &str) -> Result<By, String> {
        let extras = || [&self.currency].into_iter().chain(&self.dimensions);
        match extras().find(|extra| extra.name().eq_ignore_ascii_case(word)) {
            Some(extra) => Ok(By::Extra(*extra)),
            None => word.parse().map_err(|error| {
                let names = String::from_iter(extras().map(|extra| format!(", {}", extra.name())));
                format!("{error}{names}, or declare it with --dimension")
            }),
        }
    }

    /// Returns the declared name, or `currency`, that a flag spells as `name`.
    pub(super) fn find(&self, name: &str) -> Option<&'static str> {
        let names =
            self.dimensions.iter().map(|it| it.name()).chain(self.kept.iter().copied()).chain([CURRENCY]);
        names.filter(|it| Field::named(it).is_none()).find(|it| normalize_name(it) == normalize_name(name))
    }
}

/// Returns whether a name is that of a parameter, a metric or a column of clicktally's own, and so cannot be declared.
pub fn is_reserved(name: &str) -> bool {
    let is_listed = RESERVED.split(' ').any(|word| normalize_name(word) == normalize_name(name));
    is_listed || Field::named(name).is_some() || name.parse::<Measure>().is_ok()
}

fn check_name(name: &str, is_kept: bool) -> Result<(), String> {
    let is_word = name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.len() <= MAX_NAME_BYTES
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let rename = format!("declare another name, and read the column into it with --map NAME={name}");
    match (is_word, is_reserved(name)) {
        (false, _) => {
            Err(format!("{name:?} is not a letter followed by up to 62 letters, digits and _; {rename}"))
        }
        (_, true) if is_kept && name == Field::UserAgent.word() => Ok(()),
        (_, true) if Field::named(name).is_some() || name == CURRENCY => {
            Err(format!("{name:?} is a built-in field; leave it out, or {rename}"))
        }
        (_, true) => Err(format!("{name:?} is the name of a parameter or of a column in results; {rename}")),
        (_, false) => Ok(()),
    }
}

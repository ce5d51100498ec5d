//! Works out the diff file that makes a server agree with outside files. They decide only what they speak of: the
//! types of event and the fields that occur in them.

mod events;
mod totals;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use clicktally_connectors::{Client, ReadingFlags, Source, is_diff_file};
use clicktally_dataflow::Query;
use serde_json::Value;

use self::totals::as_totals;
use crate::outcome::Error;
use crate::send::warn;

/// How many rows of the diff file there are for each cause.
type Differences = BTreeMap<&'static str, u64>;

pub(super) struct Against<'a> {
    pub(super) client: &'a Client,
    pub(super) range: &'a [(&'a str, &'a str)],
    pub(super) step: &'a str,
    pub(super) query: Query,
    pub(super) flags: ReadingFlags,
    /// The advertisers that the files are the truth for, or none for all. No other's bill may change.
    pub(super) advertisers: &'a [String],
}

impl Against<'_> {
    /// Also gives the server's epoch.
    pub(super) fn compare(
        &self,
        files: &[Source],
        diff: &mut impl Write,
    ) -> Result<(u64, Differences), Error> {
        let totals = as_totals(self.flags.clone()).parse()?;
        let are_totals =
            files.iter().map(|file| is_diff_file(file, &totals)).collect::<Result<BTreeSet<_>, _>>()?;
        let (mut differences, mut raised) = (Differences::new(), BTreeSet::new());
        let mut write = |cause, mut row: Value, change: i64| {
            raised.extend(row["ad_id"].as_str().filter(|_| change > 0).map(str::to_owned));
            (row["diff"], row["cause"]) = (change.into(), Value::from(cause));
            *differences.entry(cause).or_default() += 1;
            writeln!(diff, "{row}")
        };
        let epoch = match (are_totals.contains(&true), are_totals.contains(&false)) {
            (true, true) => return Err(Error::Usage("--against: give events or totals, not both".into())),
            (true, false) => self.totals(files, &mut write)?,
            (false, _) => self.events(files, &mut write)?,
        };
        if !self.advertisers.is_empty() && !raised.is_empty() {
            self.check_owners(raised)?;
        }
        Ok((epoch, differences))
    }

    /// Warns of those `ads` that have only other advertisers' clicks in the range.
    fn check_owners(&self, ads: BTreeSet<String>) -> Result<(), Error> {
        let range = Vec::from_iter(self.range.iter().copied().filter(|(name, _)| *name != "advertiser_id"));
        let everyone =
            Against { range: &range, query: self.query.clone(), flags: self.flags.clone(), ..*self };
        for (ad, owner) in everyone.owners()?.into_iter().filter(|(ad, _)| ads.contains(ad)) {
            if let Some([_, owner]) = owner.filter(|[_, it]| !it.is_empty() && !self.advertisers.contains(it))
            {
                warn(&format!(
                    "the files bill ad {ad:?}, whose clicks in the range are all {owner:?}'s; check --advertiser-id"
                ));
            }
        }
        Ok(())
    }

    fn download(&self, more: &[(&str, &str)]) -> Result<(u64, tempfile::NamedTempFile), Error> {
        let mut file = tempfile::NamedTempFile::new().map_err(Error::at(&std::env::temp_dir()))?;
        Ok((
            self.client.download("/v1/export", &[self.range, more].concat(), file.as_file_mut(), warn)?,
            file,
        ))
    }
}

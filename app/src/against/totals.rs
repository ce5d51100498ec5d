//! Compares a server with external files of totals. The resulting diff has an adjustment for each total that differs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::Path;

use clicktally_connectors::{Reading, Source, format_minute, read_diff};
use clicktally_dataflow::{Adjustment, CURRENCY, Dimension, Money, Query, Warnings};
use serde_json::Value;

use super::files::{Against, AgainstError, as_totals};

impl Against<'_> {
    /// Returns the campaign, advertiser and currency of each ad in the range, or `None` for an ad that has several. The
    /// currency is empty unless the server has more than one.
    pub(super) fn owners(&self) -> Result<HashMap<String, Option<[String; 3]>>, AgainstError> {
        let by = format!(
            "ad_id,campaign_id,advertiser_id{}",
            if self.currencies.len() > 1 { ",currency" } else { "" }
        );
        let (_, served) = self.download(&[("of", "counts"), ("by", &by), ("step", "1d")])?;
        let mut owners = HashMap::new();
        for total in self.read_served_totals(served.path())? {
            let [ad, campaign, advertiser, ..] = total.values();
            let owner = [campaign, advertiser, total.extras().get(CURRENCY)].map(str::to_owned);
            owners.entry(ad.to_owned()).or_insert(Some(owner.clone())).take_if(|other| *other != owner);
        }
        Ok(owners)
    }

    /// Subtracts the server's totals from those in the files, and passes each nonzero difference to `write` as an
    /// adjustment. Returns the server's epoch.
    pub(super) fn totals(
        &self,
        files: &[Source],
        write: &mut impl FnMut(&'static str, Value, i64) -> io::Result<()>,
    ) -> Result<u64, AgainstError> {
        let (Query { minutes, buckets, .. }, mut theirs) = (&self.query, Vec::new());
        for file in files {
            let (totals, warnings) =
                read_totals(file, &as_totals(self.flags.clone()).parse()?.for_advertisers(self.advertisers))?;
            warnings.iter().for_each(|warning| (self.warn)(&format!("{}: {warning}", file.name())));
            theirs.extend(totals.into_iter().filter(|it| minutes.contains(&it.minute)));
        }
        if theirs.is_empty() {
            return Err(AgainstError::Refused(
                "the files have no total in the range; check --from, --to and --input-tz",
            ));
        } else if [minutes.start, minutes.end]
            .iter()
            .chain(theirs.iter().map(|it| &it.minute))
            .any(|&it| buckets.start(it) != it)
        {
            return Err(AgainstError::Usage(
                "the range and each total must start a bucket; check --step and --tz".into(),
            ));
        }
        let by =
            Dimension::ALL.iter().filter(|&&of| theirs.iter().any(|it| !it.values()[of as usize].is_empty()));
        let extras =
            BTreeSet::from_iter(theirs.iter().flat_map(|it| it.extras().iter()).map(|(name, _)| name));
        let (by, has_cost) = (
            by.map(|it| it.word()).chain(extras).collect::<Vec<_>>().join(","),
            theirs.iter().any(|it| it.cost != Money::default()),
        );
        let metrics = if has_cost { "clicks,cost" } else { "clicks" };
        let (epoch, served) =
            self.download(&[("of", "counts"), ("by", &by), ("step", self.step), ("metrics", metrics)])?;

        let mut due = BTreeMap::<_, (i64, Money)>::new();
        for (rows, sign) in [(theirs, 1), (self.read_served_totals(served.path())?, -1)] {
            for Adjustment { minute, dimensions, clicks, cost } in rows {
                let sum = due.entry((minute, dimensions)).or_default();
                sum.0 += clicks * sign;
                sum.1 += cost * sign;
            }
        }
        let (owners, mut ownerless, mut costless) = (self.owners()?, 0, 0);
        for ((minute, mut dimensions), (clicks, cost)) in
            due.into_iter().filter(|(_, sum)| *sum != Default::default())
        {
            // Fill in the ad's campaign and advertiser, since an adjustment without an advertiser is on nobody's bill.
            let owner = owners.get(&dimensions[0]).cloned().flatten();
            let currency =
                owner.as_ref().map(|it| it[2].clone()).filter(|it| !it.is_empty() && !by.contains(CURRENCY));
            ownerless += u64::from(owner.is_none() && !by.contains("advertiser_id"));
            costless += u64::from(!has_cost);
            for (dimension, value) in
                [Dimension::CampaignId, Dimension::AdvertiserId].into_iter().zip(owner.unwrap_or_default())
            {
                if !by.contains(dimension.word()) {
                    dimensions[dimension as usize] = value;
                }
            }
            if !self.advertisers.is_empty() && dimensions[Dimension::AdvertiserId as usize].is_empty() {
                return Err(AgainstError::Refused(
                    "a total has no advertiser_id, and could be any of several advertisers'; add that column, or reconcile one advertiser at a time",
                ));
            }
            let adjustment = Adjustment { minute, dimensions, clicks, cost };
            let values = Dimension::ALL
                .iter()
                .map(|it| it.word())
                .zip(adjustment.values())
                .filter(|(_, it)| !it.is_empty());
            let mut row: Value = values
                .chain(adjustment.extras().iter())
                .chain(currency.as_deref().map(|it| (CURRENCY, it)))
                .collect();
            (row["time"], row["cost"]) = (format_minute(minute).into(), cost.to_string().into());
            write(["extra", "different", "missing"][(clicks.signum() + 1) as usize], row, clicks)?;
        }
        if ownerless > 0 {
            (self.warn)(&format!(
                "adjustments would be on no advertiser's bill ({ownerless} in all); give the files an advertiser_id"
            ));
        }
        if costless > 0 {
            (self.warn)("the files have no cost, so the clicks are adjusted and what they cost is not");
        }
        Ok(epoch)
    }

    fn read_served_totals(&self, path: &Path) -> Result<Vec<Adjustment>, AgainstError> {
        Ok(read_totals(&Source::file(path), &as_totals(self.plain_flags()).parse()?)?.0)
    }
}

fn read_totals(file: &Source, reading: &Reading) -> Result<(Vec<Adjustment>, Warnings), AgainstError> {
    let mut diff = read_diff(file, reading)?;
    let rows = diff.corrections.remove(&0).unwrap_or_default();
    if rows.actions.is_empty() {
        Ok((rows.adjustments, diff.warnings))
    } else {
        Err(AgainstError::Refused("a file of totals has no ids"))
    }
}

//! Counts the ads that have events and no row in the catalog.

use std::time::{Duration, Instant};

use clicktally_dataflow::QueryError;
use clicktally_engine::{AdsWithoutRows, ads_without_rows};

use crate::state::{App, Uncatalogued};

/// A count that is quicker than this is taken again for every epoch. A slower one may use 2% of a core.
const QUICK: Duration = Duration::from_millis(50);

impl Uncatalogued {
    /// Returns the warning about these ads, if there are any.
    pub fn warning(&self) -> Option<String> {
        let Self { ads, examples, .. } = self;
        (*ads > 0).then(|| {
            format!(
                "ads have events and no row in the catalog ({ads} in all), such as {examples:?}; \
                 add them with `catalog --patch`"
            )
        })
    }
}

/// Counts again if the last count is out of date and no other is under way. The result is in the app's last checks.
pub fn count_uncatalogued(app: &App) -> Result<(), QueryError> {
    let Some(_alone) = app.counting_ads.try_lock() else { return Ok(()) };
    let (at, start) = (app.service.state().history.latest().snapshot.clone(), Instant::now());
    let is_current = |it: &Uncatalogued| {
        it.epoch == at.epoch
            || (it.took > QUICK && it.finished.elapsed() < it.took * 50 && it.catalog_ads == at.catalog.len())
    };
    if app.last.lock().uncatalogued.as_ref().is_some_and(is_current) {
        return Ok(());
    }
    let (max_bytes, folder) = &app.settings.spill;
    let AdsWithoutRows { count: ads, examples } = ads_without_rows(&at, *max_bytes, folder)?;
    let (epoch, catalog_ads, took, finished) = (at.epoch, at.catalog.len(), start.elapsed(), Instant::now());
    app.last.lock().uncatalogued = Some(Uncatalogued { ads, examples, epoch, catalog_ads, took, finished });
    Ok(())
}

//! Makes a scenario from the clicks of a real log, in their order.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use clicktally_dataflow::{CURRENCY, Kind, Record};

use super::folder::{Click, Folder, Manifest};
use super::view::ViewKind;

/// A scenario that is being made from a log. Ids, users and addresses become serial numbers, so it can be shared.
pub struct LogScenario {
    folder: Folder,
    epoch_rows: u64,
    clicks: u64,
    /// The currency of the first priced click, if the view adds prices up.
    currency: Option<String>,
    view: ViewKind,
    serials: [HashMap<String, usize>; 3],
}

impl LogScenario {
    /// Starts a scenario in the folder at `path`, with `epoch_rows` clicks in each epoch.
    pub fn create(path: &Path, view: ViewKind, epoch_rows: u64) -> io::Result<Self> {
        let folder = Folder::create(path, &Manifest { name: "log".into(), view, crashes: Vec::new() })?;
        Ok(Self { folder, epoch_rows, clicks: 0, currency: None, view, serials: Default::default() })
    }

    /// Adds an event if it is a click.
    pub fn add(&mut self, event: Record<'_>) -> io::Result<()> {
        if event.kind() != Kind::Click {
            return Ok(());
        }
        let mut click = Click::from(event.event());
        let currency = event.extras().get(CURRENCY);
        if self.view == ViewKind::Cost
            && click.price_micros > 0
            && self.currency.get_or_insert_with(|| currency.into()) != currency
        {
            return Err(io::Error::other(
                "no scenario is made, because the log has prices in several currencies; pick one, as with --where currency=EUR",
            ));
        }
        let names = [("c", &mut click.click_id), ("u", &mut click.user_id), ("ip", &mut click.ip)];
        for ((prefix, name), serials) in
            names.into_iter().zip(&mut self.serials).filter(|((_, name), _)| !name.is_empty())
        {
            let next = serials.len();
            *name = format!("{prefix}{:010}", serials.entry(std::mem::take(name)).or_insert(next));
        }
        self.clicks += 1;
        self.folder.click(self.clicks.div_ceil(self.epoch_rows), &click, false)
    }

    /// Returns the number of clicks, copies included, and the scenario's checksum.
    pub fn finish(self) -> io::Result<(u64, String)> {
        if self.clicks == 0 {
            return Err(io::Error::other("no scenario is made, because the log has no clicks"));
        }
        Ok((self.clicks, self.folder.finish()?))
    }
}

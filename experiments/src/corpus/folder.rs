//! Writes a scenario's folder: the files that `verify --write` makes too, and `scenario.json`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use clicktally_dataflow::{Dimension, Event, Id, Ip, Money, Pricing};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::view::{RULES, ViewKind};

const FILES: [&str; 4] = ["scenario.json", "commands.jsonl", "events.jsonl", "diffs.jsonl"];

/// What a scenario asks of an engine.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Manifest {
    pub(crate) name: String,
    pub(crate) view: ViewKind,
    /// The epochs during which the engine is killed.
    #[serde(default)]
    pub(crate) crashes: Vec<u64>,
}

/// A click, with the fields that the adapter protocol has. An empty `user_id` or `ip` is unknown.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Click {
    pub(crate) click_id: String,
    pub(crate) ts: i64,
    pub(crate) ad_id: String,
    pub(crate) country: String,
    pub(crate) price_micros: u64,
    pub(crate) user_id: String,
    pub(crate) ip: String,
}

impl From<Event<'_>> for Click {
    fn from(event: Event<'_>) -> Self {
        Self {
            click_id: event.id.to_string(),
            ts: event.ts_ms,
            ad_id: event.dimensions[Dimension::AdId as usize].into(),
            country: event.dimensions[Dimension::Country as usize].into(),
            price_micros: event.price_micros.filter(|_| event.pricing == Some(Pricing::Cpc)).unwrap_or(0),
            user_id: event.user_id.into(),
            ip: event.ip.map(|ip| ip.to_string()).unwrap_or_default(),
        }
    }
}

impl Click {
    pub(crate) fn event(&self) -> Event<'_> {
        let mut event = Event::click(Id::Text(&self.click_id), &self.ad_id, self.ts);
        event.dimensions[Dimension::Country as usize] = &self.country;
        let ip = (!self.ip.is_empty()).then_some(Ip::Opaque(&self.ip));
        Event {
            price_micros: Some(self.price_micros),
            pricing: Some(Pricing::Cpc),
            user_id: &self.user_id,
            ip,
            ..event
        }
    }
}

impl Manifest {
    pub(crate) fn read(folder: &Path) -> io::Result<Self> {
        let path = folder.join(FILES[0]);
        let read = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        read.map_err(|error| {
            io::Error::other(format!(
                "{}: {error}; give the folder of one scenario that `clicktally scenario` has made, such as corpus/copies",
                path.display()
            ))
        })
    }
}

/// Returns the checksum of a scenario's folder: the start of the BLAKE3 hash of those of its files that exist.
pub(crate) fn checksum(path: &Path) -> io::Result<String> {
    let (mut hasher, files) = (blake3::Hasher::new(), FILES.map(|name| path.join(name)));
    for file in files.iter().filter(|it| it.exists()) {
        hasher.update_reader(File::open(file)?)?;
    }
    Ok(hasher.finalize().to_hex()[..16].into())
}

/// A scenario's folder that is being written. The files go to a temporary subfolder until all are complete, so a failure
/// leaves an earlier scenario as it was.
pub(super) struct Folder {
    path: PathBuf,
    draft: tempfile::TempDir,
    events: BufWriter<File>,
    diffs: BufWriter<File>,
}

impl Folder {
    pub(super) fn create(path: &Path, manifest: &Manifest) -> io::Result<Self> {
        let rules = json!({"from_minute": 0, "blocked": false, "bot": false, "ip_rate": RULES.ip_rate, "repeat_ms": RULES.repeat_ms});
        let commands = (manifest.view == ViewKind::Validity)
            .then(|| format!("{}\n", json!({"epoch": 1, "rules": rules})));
        fs::create_dir_all(path)?;
        let draft = tempfile::tempdir_in(path)?;
        fs::write(draft.path().join(FILES[0]), format!("{}\n", json!(manifest)))?;
        fs::write(draft.path().join(FILES[1]), commands.unwrap_or_default())?;
        let open = |name| File::create(draft.path().join(name)).map(BufWriter::new);
        Ok(Self { events: open(FILES[2])?, diffs: open(FILES[3])?, path: path.into(), draft })
    }

    /// Writes a click, or an assert of it.
    pub(super) fn click(&mut self, epoch: u64, click: &Click, is_assert: bool) -> io::Result<()> {
        let Click { click_id, ts, ad_id, country, price_micros, user_id, ip } = click;
        let (ad_id, country, price) =
            (json!(ad_id), json!(country), Money::from_nanos(i128::from(*price_micros) * 1000));
        let (file, diff) = if is_assert { (&mut self.diffs, r#","diff":1"#) } else { (&mut self.events, "") };
        write!(
            file,
            r#"{{"epoch":{epoch},"click_id":"{click_id}","ts":{ts},"ad_id":{ad_id},"country":{country},"#
        )?;
        writeln!(file, r#""price":{price},"pricing":"cpc","user_id":"{user_id}","ip":"{ip}"{diff}}}"#)
    }

    pub(super) fn void(&mut self, epoch: u64, id: &str) -> io::Result<()> {
        writeln!(self.diffs, r#"{{"epoch":{epoch},"click_id":"{id}","diff":-1}}"#)
    }

    /// Moves the files into place, and returns their checksum.
    pub(super) fn finish(mut self) -> io::Result<String> {
        self.events.flush().and(self.diffs.flush())?;
        FILES.iter().try_for_each(|name| fs::rename(self.draft.path().join(name), self.path.join(name)))?;
        if self.diffs.get_ref().metadata()?.len() == 0 {
            fs::remove_file(self.path.join(FILES[3]))?;
        }
        checksum(&self.path)
    }
}

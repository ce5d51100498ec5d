//! The sink target for Kafka. Rows go to a topic keyed by minute and dimensions, where a key's latest message is the
//! row's current value. Each round's cursor and top-K lists go to a second topic, `TOPIC.epochs`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clicktally_dataflow::{CURRENCY, Dimension, Labels, Metric, Metrics, Minute, minute_of};
use rdkafka::consumer::BaseConsumer;
use rdkafka::producer::BaseRecord;

use serde_json::{Value, json};

use super::grouping::labels_of;
use super::kafka_log::{Extent, read};
use super::target::{Cursor, Ending, METRICS, SinkError, Target, Update, read_metrics, top_list};
use crate::formats::{format_minute, is_reserved};
use crate::kafka::{Brokers, Context, PATIENCE, Producer};

/// The age at which a round commits its transaction and starts another, since brokers abort one that lasts a minute.
const TRANSACTION: Duration = Duration::from_secs(15);
/// How many offsets at the end of the epochs topic are searched for the cursor. Without one, all rows are compared.
const CURSOR_OFFSETS: i64 = 100;
/// How many bytes of rows are buffered, while reading the topic back, before they are written to the spool file.
const SPOOL_BYTES: usize = 8 << 20;

/// A connection to the sink's two topics, which are named by `rows` and `epochs`.
pub(super) struct Topics {
    brokers: Brokers,
    producer: Producer,
    rows: String,
    epochs: String,
    surveyor: BaseConsumer<Context>,
    cursor: Option<Cursor>,
    /// What the topic of rows held when the last round ended, or when the sink connected.
    extent: Extent,
    may_lack_rows: bool,
    began: Instant,
    scratch: PathBuf,
    /// The rows read back from the topic: a temporary file of JSON lines, and its index by minute.
    spool: Option<(File, Pieces)>,
}

/// The offset and length of each of a minute's chunks in the spool file.
type Pieces = BTreeMap<Minute, Vec<(u64, usize)>>;

impl Topics {
    /// Connects, unless `check_owner` refuses the cursor that the topics have.
    pub(super) fn connect(
        brokers: &Brokers,
        topic: &str,
        scratch: &Path,
        check_owner: impl Fn(Option<&Cursor>) -> Result<(), SinkError>,
    ) -> Result<Self, SinkError> {
        let epochs = format!("{topic}.epochs");
        let last_round = || {
            let mut last = Value::Null;
            read(brokers, &epochs, CURSOR_OFFSETS, |_, value| {
                last = serde_json::from_slice::<Value>(value)
                    .ok()
                    .filter(|it| it["resume_from"].is_object())
                    .unwrap_or(last.take());
                Ok(())
            })?;
            Ok::<(Option<Cursor>, Option<Extent>), SinkError>((
                serde_json::from_value(last["resume_from"].take()).ok(),
                serde_json::from_value(last["extent"].take()).ok(),
            ))
        };
        // A transactional producer fences the one before it, which must not happen to the topics' rightful owner.
        Producer::connect(brokers, topic, PATIENCE)?.reach(&epochs)?;
        check_owner(last_round()?.0.as_ref())?;
        // The cursor is read again, because creating the producer ends its predecessor's open transaction.
        let producer = Producer::transactional(brokers, topic, &format!("clicktally-{topic}"))?;
        let ((cursor, recorded), surveyor) = (last_round()?, brokers.surveyor()?);
        let extent = Extent::of(&surveyor, topic)?.partitioned_as(recorded.as_ref());
        let may_lack_rows = recorded.is_none_or(|recorded| !extent.covers(&recorded));
        let (brokers, rows, scratch) = (brokers.clone(), topic.to_owned(), scratch.to_owned());
        Ok(Self {
            brokers,
            producer,
            rows,
            epochs,
            surveyor,
            cursor,
            extent,
            may_lack_rows,
            began: Instant::now(),
            scratch,
            spool: None,
        })
    }
}

impl Target for Topics {
    fn begin(&mut self) -> Result<Option<Cursor>, SinkError> {
        // New rows would hide that the log was cut back.
        self.check()?;
        // A transaction starts at the brokers only with its first message.
        self.producer.begin()?;
        self.began = Instant::now();
        Ok(self.cursor.clone())
    }

    fn may_lack_rows(&self) -> bool {
        self.may_lack_rows
    }

    fn check(&mut self) -> Result<(), SinkError> {
        let is_whole = Extent::of(&self.surveyor, &self.rows)?.covers(&self.extent);
        is_whole.then_some(()).ok_or(SinkError::Lost("if retention deletes them, make the topic compacted"))
    }

    fn is_atomic(&self) -> bool {
        false
    }

    /// Reads the whole topic once, since Kafka cannot look up a minute, and spools the wanted rows to a file by minute.
    fn minutes(&mut self, wanted: Option<&BTreeSet<Minute>>) -> Result<BTreeSet<Minute>, SinkError> {
        let (mut file, mut pieces, mut length) = (tempfile::tempfile_in(&self.scratch)?, Pieces::new(), 0);
        let mut spill = |lines: &mut BTreeMap<Minute, Vec<u8>>| {
            std::mem::take(lines).into_iter().try_for_each(|(minute, lines)| {
                pieces.entry(minute).or_default().push((length, lines.len()));
                length += lines.len() as u64;
                file.write_all(&lines)
            })
        };
        let (mut lines, mut size_bytes) = (BTreeMap::<Minute, Vec<u8>>::new(), 0);
        read(&self.brokers, &self.rows, i64::MAX, |key, value| {
            // A value repeats all the fields of its key. A tombstone has only the key, which parses as a row of zeros.
            let time = serde_json::from_slice::<Value>(key).unwrap_or_default()["time"]
                .as_str()
                .and_then(|it| it.parse().ok());
            let minute = time.map(|time: jiff::Timestamp| minute_of(time.as_millisecond()));
            if let Some(minute) = minute.filter(|minute| wanted.is_none_or(|wanted| wanted.contains(minute)))
            {
                let line = if value.is_empty() { key } else { value };
                lines.entry(minute).or_default().extend([line, b"\n"].concat());
                size_bytes += line.len();
            }
            if size_bytes > SPOOL_BYTES {
                size_bytes = 0;
                spill(&mut lines)?;
            }
            Ok(())
        })?;
        spill(&mut lines)?;
        Ok(self.spool.insert((file, pieces)).1.keys().copied().collect())
    }

    fn rows(&mut self, minute: Minute) -> Result<HashMap<Labels, Metrics>, SinkError> {
        let (Some((file, pieces)), mut rows) = (&self.spool, HashMap::new()) else {
            return Ok(HashMap::new());
        };
        for &(offset, length) in pieces.get(&minute).into_iter().flatten() {
            let mut lines = vec![0; length];
            file.read_exact_at(&mut lines, offset)?;
            for row in lines
                .split(|&byte| byte == b'\n')
                .filter_map(|line| serde_json::from_slice::<Value>(line).ok())
            {
                let members = row
                    .as_object()
                    .into_iter()
                    .flatten()
                    .filter(|(name, _)| *name == CURRENCY || !is_reserved(name));
                let extras = members.filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)));
                let labels =
                    labels_of(Dimension::ALL.iter().map(|it| row[it.word()].as_str().unwrap_or("")), extras);
                let text = |value: &Value| {
                    value.as_str().map_or(value.as_i64().unwrap_or(0).to_string(), str::to_owned)
                };
                rows.insert(
                    labels,
                    read_metrics(METRICS.map(|it| text(&row[it.word()])).iter().map(String::as_str)),
                );
            }
        }
        Ok(rows)
    }

    fn put(&mut self, updates: &[Update], ending: &Ending<'_>) -> Result<(), SinkError> {
        let epoch = ending.cursor.epoch.to_string();
        for Update { time, labels, metrics, status } in updates {
            let mut members = format!(r#"{{"time":"{}""#, format_minute(*time));
            for (dimension, value) in
                Dimension::ALL.iter().map(|it| it.word()).zip(labels.texts()).chain(labels.extras())
            {
                members += &format!(r#","{dimension}":{}"#, Value::from(value));
            }
            let key = format!("{members}}}");
            for metric in METRICS {
                let quote = if metric == Metric::Cost { "\"" } else { "" };
                members += &format!(r#","{metric}":{quote}{}{quote}"#, metric.spell(metrics.get(metric)));
            }
            members += &format!(r#","status":"{status}","epoch":{epoch}}}"#);
            let mut record = BaseRecord::to(&self.rows)
                .key(key.as_bytes())
                .partition(self.extent.partition_of(key.as_bytes()));
            record.payload = (*metrics != Metrics::default()).then_some(members.as_bytes());
            self.producer.send_record(record, &[("epoch", &epoch), ("status", status)])?;
        }
        if self.began.elapsed() > TRANSACTION {
            self.producer.commit()?;
            self.begin()?;
        }
        Ok(())
    }

    fn commit(&mut self, Ending { cursor, now, tops }: &Ending<'_>) -> Result<(), SinkError> {
        // Flush the rows first, so that even a `read_uncommitted` consumer sees an epoch only once it is complete.
        self.producer.flush()?;
        self.extent = self.extent.clone().grown_to(Extent::of(&self.surveyor, &self.rows)?);
        let top: serde_json::Map<_, _> =
            tops.iter().map(|(window, it)| (format!("{window}m"), top_list(it))).collect();
        let value = json!({"epoch": cursor.epoch, "time": format_minute(*now), "top": top, "resume_from": cursor, "extent": self.extent}).to_string();
        self.producer.send_record(
            BaseRecord::to(&self.epochs).partition(0).key(&b"epoch"[..]).payload(value.as_bytes()),
            &[],
        )?;
        self.producer.commit()?;
        (self.cursor, self.spool, self.may_lack_rows) = (Some((*cursor).clone()), None, false);
        Ok(())
    }
}

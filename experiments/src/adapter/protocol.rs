//! The messages between the bench and an adapter.

use std::io::{self, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::corpus::{Click, ViewKind};

/// What an adapter may say that it lacks.
pub(super) const FEATURES: [&str; 6] = ["cost", "top", "validity", "corrections", "recovery", "atomicity"];

/// A message from the bench.
#[derive(Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
pub(super) enum Request {
    Start { view: ViewKind, dir: PathBuf, workers: usize },
    Click(Click),
    Assert(Click),
    Void { click_id: String },
    Barrier { epoch: u64 },
}

/// A message from an adapter.
#[derive(Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
pub(super) enum Reply {
    Hello(Hello),
    Ready { epoch: u64 },
    Set { key: Vec<serde_json::Value>, value: i64 },
    Commit,
    Done { epoch: u64 },
}

/// What an adapter says of its engine.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) name: String,
    pub(crate) version: String,
    #[serde(default)]
    pub(crate) settings: String,
    #[serde(default)]
    pub(crate) lacks: Vec<String>,
}

pub(super) fn write_line(out: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, message)?;
    out.write_all(b"\n")
}

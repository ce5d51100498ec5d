//! Generates the corpus. It uses only integers and a hash of its own, so that no upgrade of a library changes a byte.
//! Never change what this file writes without a new [`CORPUS_VERSION`].

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, io};

use clap::ValueEnum;

use super::folder::{Click, Folder, Manifest};
use super::view::ViewKind;

/// The version of the corpus. Scores are comparable only within one version.
pub const CORPUS_VERSION: u32 = 1;
/// A line for each size and case, with its checksum for seed 0.
const CHECKSUMS: &str = include_str!("../../corpus.txt");

/// Returns the version and the size of the frozen corpus, if it has a scenario with this checksum.
pub(crate) fn place_in_corpus(checksum: &str) -> Option<String> {
    let size = CHECKSUMS.lines().find(|line| line.ends_with(checksum))?.split(' ').next()?;
    Some(format!("version {CORPUS_VERSION}, {size}"))
}
/// Each case spans this many minutes of event time, and all but `speed` have an epoch for each.
const MINUTES: u64 = 12;
const START_MS: u64 = 1_767_225_600_000;

/// A scenario of the corpus. Each tests one thing, and all have some copies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Case {
    /// Many rows are copies, up to ten minutes after the original
    Copies,
    /// Copies differ in their time, ad or country
    Conflicts,
    /// A third of the clicks are up to ten minutes late
    Late,
    /// Cost is summed exactly, while one ad has half of the clicks
    Cost,
    /// Every third epoch voids and replaces clicks, some before they arrive
    Corrections,
    /// Many ads tie for the top ten, while clicks are voided
    Top,
    /// Users repeat and addresses flood, and late clicks and differing copies change earlier verdicts
    Validity,
    /// The engine is killed twice, and copies span the restarts
    Crash,
    /// Copies differ only in their price
    Prices,
    /// Epochs grow a hundredfold, to measure latency against throughput
    Speed,
}

/// The number of rows in a scenario.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Size {
    /// About 1,000 rows
    Small,
    /// About 100,000 rows
    Medium,
    /// About 10 million rows
    Large,
}

fn name_of(value: &impl ValueEnum, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.write_str(value.to_possible_value().unwrap_or_else(|| "".into()).get_name())
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        name_of(self, f)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        name_of(self, f)
    }
}

impl Case {
    /// Writes the scenario to `folder`, and returns its checksum. Fails if that of seed 0 is not the frozen one.
    pub fn write(self, size: Size, seed: u64, folder: &Path) -> io::Result<String> {
        let view = match self {
            Self::Cost | Self::Prices => ViewKind::Cost,
            Self::Top => ViewKind::Top,
            Self::Validity => ViewKind::Validity,
            _ => ViewKind::Counts,
        };
        let crashes = if self == Self::Crash { vec![4, 9] } else { Vec::new() };
        let mut out = Folder::create(folder, &Manifest { name: self.to_string(), view, crashes })?;
        let rows = [1000, 100_000, 10_000_000][size as usize];
        let (generator, mut next) = (Generator { case: self, seed, per_minute: rows / MINUTES }, 0);
        let lengths = match self {
            Self::Speed => [1, 10, 100].map(|share| [rows / 500 * share; 5]).concat(),
            _ => vec![generator.per_minute; MINUTES as usize],
        };
        for (epoch, length) in (1..).zip(lengths) {
            if matches!(self, Self::Corrections | Self::Top) && epoch % 3 == 0 {
                generator.correct(&mut out, epoch, next)?;
            } else {
                (next..next + length).try_for_each(|row| out.click(epoch, &generator.row(row), false))?;
                next += length;
            }
        }
        let checksum = out.finish()?;
        let line = format!("{size} {self} {checksum}");
        if seed == 0 && !CHECKSUMS.lines().any(|it| it == line) {
            return Err(io::Error::other(format!(
                "`{line}` is not in version {CORPUS_VERSION} of the corpus"
            )));
        }
        Ok(checksum)
    }
}

struct Generator {
    case: Case,
    seed: u64,
    per_minute: u64,
}

impl Generator {
    /// Returns a number below `bound` that depends only on the seed, the case, the row and `purpose`. This is SplitMix64.
    fn pick(&self, row: u64, purpose: u8, bound: u64) -> u64 {
        let mix = |word: u64| {
            let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            word ^ word >> 31
        };
        mix(mix(self.seed)
            ^ (row << 16 | (self.case as u64) << 8 | u64::from(purpose)).wrapping_mul(0x9e37_79b9_7f4a_7c15))
            % bound
    }

    /// Returns the row whose click this row is, which is an earlier one for a copy.
    fn original(&self, row: u64) -> u64 {
        let (percent, minutes) = match self.case {
            Case::Copies => (50, 10),
            Case::Conflicts | Case::Prices => (40, 1),
            _ => (10, 1),
        };
        let mut earlier = (0..4)
            .filter_map(|turn| row.checked_sub(1 + self.pick(row, 100 + turn, minutes * self.per_minute)));
        let is_copy = |row: u64| self.pick(row, 0, 100) < percent;
        let source = |earlier: &u64| is_copy(row) && !is_copy(*earlier);
        earlier.find(source).unwrap_or(row)
    }

    fn row(&self, row: u64) -> Click {
        let original = self.original(row);
        let (click, other) = (self.click(original), || self.click(row));
        match self.case {
            Case::Conflicts if original != row => self.changed(original, row),
            Case::Prices => Click { price_micros: other().price_micros, ..click },
            Case::Validity if row.is_multiple_of(2) => Click { user_id: other().user_id, ..click },
            Case::Validity => Click { ip: other().ip, ..click },
            _ => click,
        }
    }

    fn click(&self, row: u64) -> Click {
        let (pick, all) = (|purpose, bound| self.pick(row, purpose, bound), self.per_minute * MINUTES);
        let delay_ms = match self.case {
            Case::Late if pick(1, 3) == 0 => 600_000,
            Case::Validity if pick(1, 5) == 0 => 120_000,
            _ => 5000,
        };
        let (ads, is_suspect) = (8 + all / 500, self.case == Case::Validity && pick(2, 10) < 3);
        let user = if is_suspect { pick(3, self.per_minute / 12) } else { all + pick(3, all) };
        let ad = match self.case {
            Case::Top => pick(4, all / 8),
            Case::Cost if pick(2, 2) == 0 => 0,
            _ if is_suspect => user / 2 % ads,
            _ => pick(4, ads) * pick(5, ads + 1) / ads,
        };
        // Times in steps of 2.5 s put many gaps on the limit of `repeat`. These prefixes sort otherwise in UTF-16.
        let step_ms = if self.case == Case::Validity { 2500 } else { 1 };
        let prefix = if self.case == Case::Top {
            ["ad", "Ad", "\u{ff5e}", "\u{1f600}"][ad as usize % 4]
        } else {
            "ad"
        };
        Click {
            click_id: format!("c{:08x}{row:08x}", pick(6, 1 << 32)),
            ts: ((START_MS + row * 60_000 / self.per_minute - pick(7, delay_ms)) / step_ms * step_ms) as i64,
            ad_id: format!("{prefix}{ad}"),
            country: ["BR", "DE", "IN", "JP", "US"][pick(8, 5) as usize].into(),
            price_micros: 1 + pick(9, 2_000_000),
            user_id: if pick(10, 20) == 0 { String::new() } else { format!("u{user}") },
            ip: if pick(11, 20) == 0 { String::new() } else { format!("ip{}", user / 2) },
        }
    }

    /// Returns the click of `original` with another time, ad or country, as `row` picks them.
    fn changed(&self, original: u64, row: u64) -> Click {
        let (click, other) = (self.click(original), self.click(row));
        match self.pick(row, 12, 3) {
            0 => Click { ts: click.ts + self.pick(row, 13, 60_000) as i64 - 30_000, ..click },
            1 => Click { ad_id: other.ad_id, ..click },
            _ => Click { country: other.country, ..click },
        }
    }

    /// Writes an epoch of corrections to the first `sent` rows and to those of the next minute, at most one for each id.
    fn correct(&self, out: &mut Folder, epoch: u64, sent: u64) -> io::Result<()> {
        let turns = (0..self.per_minute).map(|turn| epoch << 32 | turn);
        let targets = BTreeMap::from_iter(
            turns.map(|turn| (self.original(self.pick(turn, 14, sent + self.per_minute)), turn)),
        );
        targets.into_iter().try_for_each(|(row, turn)| {
            match self.case == Case::Top || self.pick(turn, 15, 2) == 0 {
                true => out.void(epoch, &self.click(row).click_id),
                false => out.click(epoch, &self.changed(row, turn), true),
            }
        })
    }
}

//! The clicks of one ad in one minute, indexed for the rules that compare clicks with each other.
//!
//! Most cells hold a few clicks and are searched from end to end. One that grows gets hash indexes, so
//! that a click costs the same however many share its cell, address or user.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::Bound;

use hashbrown::hash_table::{Entry, HashTable};

use crate::model::{RateKey, Reason, Record, Records, Rules, Visitor};
use crate::store::events::Judged;

/// A cell is indexed from this many clicks, or from a rate limit if that is lower.
const INDEXED_CLICKS: u32 = 64;
const NONE: u32 = u32::MAX;

type Hasher = foldhash::quality::RandomState;
/// Where a click stands among its user's: by time, by id, and then by number, since a click that is
/// judged again is briefly there twice.
/// See [`Record::order_in_minute`].
type Turn = (u128, Box<[u8]>, u32);

/// Clicks are known by their number, which counts up. One that is removed keeps its place.
#[derive(Default)]
pub(crate) struct Cell {
    records: Records,
    pub(super) clicks: Vec<Click>,
    live: u32,
    index: Option<Box<Index>>,
}

#[derive(Clone, Copy)]
pub(super) struct Click {
    offset: usize,
    /// 0 without a user.
    user_hash: u32,
    pub(super) is_live: bool,
    pub(super) is_repeat: bool,
    /// What it is counted as.
    pub(super) invalid: Option<Reason>,
}

#[derive(Default)]
struct Index {
    crowds: [HashTable<Members>; 2],
    /// For each click and crowd, the member that came before it.
    links: Vec<[u32; 2]>,
    users: HashTable<(u32, Trail)>,
    /// Finds a click by its bytes. Removals are rare, so it is brought up to date only for one.
    by_record: HashTable<(u32, u32)>,
    by_record_len: u32,
}

struct Members {
    hash: u32,
    last: u32,
    live: u32,
}

/// A user's live clicks. The number is of any click of theirs, to compare users by.
struct Trail(u32, Option<Box<Turns>>);

#[derive(Default)]
struct Turns(BTreeSet<Turn>);

/// The table wants its bits at both ends of the word.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Cell {
    #[inline]
    pub(super) fn record(&self, number: u32) -> Record<'_> {
        self.records.at(self.clicks[number as usize].offset)
    }

    pub(crate) fn judged(&self) -> impl Iterator<Item = Judged<'_>> {
        self.clicks
            .iter()
            .filter(|it| it.is_live)
            .map(|it| (self.records.at(it.offset), it.invalid, it.is_repeat))
    }

    fn live_numbers(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.clicks).filter(|(_, click)| click.is_live).map(|(number, _)| number)
    }

    /// Whether it is mostly made of removed clicks.
    pub(super) fn is_sparse(&self) -> bool {
        self.clicks.len() > 2 * self.live as usize + 8
    }

    /// Reads the ends that the next click is written to.
    #[inline]
    pub(super) fn touch(&self) -> usize {
        self.clicks.last().map_or(0, |click| click.offset) ^ usize::from(self.records.last_byte())
    }

    /// Gives the click's number and [`Self::rate_counts`].
    pub(super) fn add(
        &mut self,
        record: Record<'_>,
        visitor: &Visitor<'_>,
        rules: &Rules,
        hasher: &Hasher,
    ) -> (u32, [u32; 2]) {
        let number = self.clicks.len() as u32;
        let offset = self.records.size_bytes();
        let user_hash = user_hash(visitor.user, hasher);
        self.clicks.push(Click { offset, user_hash, is_live: true, is_repeat: false, invalid: None });
        self.records.push_record(record);
        self.live += 1;
        let least =
            RateKey::BOTH.iter().filter_map(|rate_key| rate_key.limit(rules)).fold(INDEXED_CLICKS, u32::min);
        if self.index.is_none() && self.live < least {
            return (number, [0; 2]);
        }
        let mut index = self.index.take().unwrap_or_default();
        for earlier in index.links.len() as u32..number {
            self.enter(&mut index, earlier, &self.record(earlier).visitor(), hasher);
        }
        let sizes = self.enter(&mut index, number, visitor, hasher);
        self.index = Some(index);
        (number, sizes)
    }

    /// Removes the oldest click with these bytes, and gives its number and [`Self::rate_counts`].
    pub(super) fn remove(&mut self, record: Record<'_>, hasher: &Hasher) -> (u32, [u32; 2]) {
        const ADDED: &str = "a click is removed only after it was added";
        let Some(mut index) = self.index.take() else {
            let number = self.live_numbers().find(|&number| self.record(number) == record).expect(ADDED);
            (self.clicks[number as usize].is_live, self.live) = (false, self.live - 1);
            return (number, [0; 2]);
        };
        for number in
            (index.by_record_len..self.clicks.len() as u32).filter(|&it| self.clicks[it as usize].is_live)
        {
            let hash = hasher.hash_one(self.record(number)) as u32;
            index.by_record.insert_unique(spread(hash), (hash, number), |(hash, _)| spread(*hash));
        }
        index.by_record_len = self.clicks.len() as u32;
        let hash = spread(hasher.hash_one(record) as u32);
        let numbers = index.by_record.iter_hash(hash).map(|(_, number)| *number);
        let number = numbers.filter(|&number| self.record(number) == record).min().expect(ADDED);
        index.by_record.find_entry(hash, |(_, other)| *other == number).ok().map(|entry| entry.remove());
        (self.clicks[number as usize].is_live, self.live) = (false, self.live - 1);

        let (visitor, user_hash) = (record.visitor(), self.clicks[number as usize].user_hash);
        for rate_key in RateKey::BOTH {
            let key = rate_key.of(visitor.ip);
            let is_ours = |members: &Members| rate_key.of(self.record(members.last).visitor().ip) == key;
            if let Some(members) =
                index.crowds[rate_key as usize].find_mut(spread(hasher.hash_one(key) as u32), is_ours)
            {
                members.live -= 1;
            }
        }
        let is_ours = |(_, trail): &(u32, Trail)| self.record(trail.0).visitor().user == visitor.user;
        if let Ok(mut entry) = index.users.find_entry(spread(user_hash), is_ours) {
            match &mut entry.get_mut().1 {
                Trail(_, Some(turns)) => drop(turns.0.remove(&self.turn(number))),
                Trail(_, None) => drop(entry.remove()),
            }
        }
        self.index = Some(index);
        (number, self.rate_counts(number, hasher))
    }

    /// How many live clicks are in each of this one's crowds. A cell too small to break a limit says 0.
    pub(super) fn rate_counts(&self, number: u32, hasher: &Hasher) -> [u32; 2] {
        RateKey::BOTH.map(|rate_key| self.members(rate_key, number, hasher).map_or(0, |members| members.live))
    }

    /// The live clicks that share a crowd with this one.
    pub(super) fn rate_key(&self, rate_key: RateKey, number: u32, hasher: &Hasher) -> Vec<u32> {
        let before = |&number: &u32| {
            Some(self.index.as_ref()?.links[number as usize][rate_key as usize]).filter(|&it| it != NONE)
        };
        let all =
            std::iter::successors(self.members(rate_key, number, hasher).map(|members| members.last), before);
        all.filter(|&number| self.clicks[number as usize].is_live).collect()
    }

    /// The live clicks of this click's user just before and just after it.
    #[inline]
    pub(super) fn neighbours(&self, number: u32) -> (Option<u32>, Option<u32>) {
        let user_hash = self.clicks[number as usize].user_hash;
        let user = || self.record(number).visitor().user;
        if user_hash == 0 {
            return (None, None);
        }
        match self.trail(user_hash, user) {
            Some(Trail(_, Some(turns))) => {
                let turn = self.turn(number);
                let after = turns.0.range((Bound::Excluded(&turn), Bound::Unbounded)).next();
                (turns.0.range(..&turn).next_back().map(|turn| turn.2), after.map(|turn| turn.2))
            }
            trail => {
                let mut others =
                    self.few_clicks(trail, user_hash, user).filter(|&other| other != number).peekable();
                if others.peek().is_none() {
                    return (None, None);
                }
                let (before, after): (Vec<_>, Vec<_>) =
                    others.map(|other| self.turn(other)).partition(|it| *it < self.turn(number));
                (before.iter().max().map(|turn| turn.2), after.iter().min().map(|turn| turn.2))
            }
        }
    }

    /// A user's first and last live click.
    #[inline]
    pub(super) fn ends(&self, user: &[u8], hasher: &Hasher) -> Option<(u32, u32)> {
        let user_hash = user_hash(user, hasher);
        match self.trail(user_hash, || user) {
            Some(Trail(_, Some(turns))) => Some((turns.0.first()?.2, turns.0.last()?.2)),
            trail => {
                let turns: Vec<_> =
                    self.few_clicks(trail, user_hash, || user).map(|number| self.turn(number)).collect();
                Some((turns.iter().min()?.2, turns.iter().max()?.2))
            }
        }
    }

    #[inline]
    fn trail<'a>(&self, user_hash: u32, user: impl Fn() -> &'a [u8]) -> Option<&Trail> {
        let is_ours = |(hash, trail): &(u32, Trail)| {
            *hash == user_hash && self.record(trail.0).visitor().user == user()
        };
        self.index.as_ref()?.users.find(spread(user_hash), is_ours).map(|(_, trail)| trail)
    }

    /// A user's live clicks where they are not in a tree: the one that the index names, or a small cell's.
    #[inline]
    fn few_clicks<'a>(
        &self,
        trail: Option<&Trail>,
        user_hash: u32,
        user: impl Fn() -> &'a [u8],
    ) -> impl Iterator<Item = u32> {
        let unindexed = if self.index.is_none() && user_hash != 0 { &self.clicks[..] } else { &[] };
        let alike =
            (0..).zip(unindexed).filter(move |(_, click)| click.user_hash == user_hash && click.is_live);
        alike
            .map(|(number, _)| number)
            .filter(move |&it| self.record(it).visitor().user == user())
            .chain(trail.map(|trail| trail.0))
    }

    #[inline]
    fn members(&self, rate_key: RateKey, number: u32, hasher: &Hasher) -> Option<&Members> {
        let table = &self.index.as_ref()?.crowds[rate_key as usize];
        let key = Some(rate_key.of(self.record(number).visitor().ip)?);
        let hash = hasher.hash_one(key) as u32;
        table.find(spread(hash), |it| {
            it.hash == hash && (it.last == number || rate_key.of(self.record(it.last).visitor().ip) == key)
        })
    }

    fn enter(&self, index: &mut Index, number: u32, visitor: &Visitor<'_>, hasher: &Hasher) -> [u32; 2] {
        let (click, mut links, mut sizes) = (self.clicks[number as usize], [NONE; 2], [0; 2]);
        for rate_key in RateKey::BOTH {
            let key = rate_key.of(visitor.ip);
            if click.is_live && key.is_some() {
                let hash = hasher.hash_one(key) as u32;
                let is_ours =
                    |it: &Members| it.hash == hash && rate_key.of(self.record(it.last).visitor().ip) == key;
                let entry =
                    index.crowds[rate_key as usize].entry(spread(hash), is_ours, |it| spread(it.hash));
                let members = entry.or_insert(Members { hash, last: NONE, live: 0 }).into_mut();
                links[rate_key as usize] = std::mem::replace(&mut members.last, number);
                members.live += 1;
                sizes[rate_key as usize] = members.live;
            }
        }
        index.links.push(links);
        if click.is_live && click.user_hash != 0 {
            let is_ours = |(hash, trail): &(u32, Trail)| {
                *hash == click.user_hash && self.record(trail.0).visitor().user == visitor.user
            };
            match index.users.entry(spread(click.user_hash), is_ours, |(hash, _)| spread(*hash)) {
                Entry::Vacant(free) => drop(free.insert((click.user_hash, Trail(number, None)))),
                Entry::Occupied(entry) => {
                    let Trail(first, turns) = &mut entry.into_mut().1;
                    turns
                        .get_or_insert_with(|| Box::new(Turns([self.turn(*first)].into())))
                        .0
                        .insert(self.turn(number));
                }
            }
        }
        sizes
    }

    fn turn(&self, number: u32) -> Turn {
        let (start, rest) = self.record(number).order_in_minute();
        (start, rest, number)
    }
}

#[inline]
fn user_hash(user: &[u8], hasher: &Hasher) -> u32 {
    if user.is_empty() { 0 } else { (hasher.hash_one(user) as u32).max(1) }
}

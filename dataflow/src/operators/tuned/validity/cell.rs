//! A cell: the clicks of one ad in one minute, indexed for the rules that compare clicks with each other.
//!
//! Most cells hold a few clicks and are searched linearly. A cell that grows gets hash indexes, so that the cost of a
//! click does not depend on how many others share its cell, address or user.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::Bound;

use hashbrown::hash_table::{Entry, HashTable};

use crate::model::{Ip, LOOKAHEAD, RateKey, Reason, Record, Rules, Visitor};
use crate::operators::tuned::paged::{Page, PagedRecord};
use crate::store::events::Judged;

/// A cell gets an index when it has this many live clicks, or when it reaches a rate limit if that is lower.
const INDEXED_CLICKS: u32 = 64;
const NONE: u32 = u32::MAX;
/// The approximate memory overhead of a click, excluding its record.
pub(super) const CLICK_BYTES: usize = 60;

pub(super) type Hasher = foldhash::quality::RandomState;
/// The sort key of a click among its user's clicks: time and id (see [`Record::order_in_minute`]), then the click's
/// number. The number breaks ties, because a click that is resent for a new verdict is briefly in the cell twice.
type Turn = (u128, Box<[u8]>, u32);

/// The clicks of one ad in one minute. A click is identified by its number, which is its index in `clicks`. A removed
/// click is only marked as not live, so the numbers stay valid.
#[derive(Default)]
pub(crate) struct Cell {
    pub(super) clicks: Vec<Click>,
    /// The sum of the [`click_bytes`] of the clicks, live or not.
    pub(super) size_bytes: usize,
    live: u32,
    index: Option<Box<Index>>,
    /// Whether these are only the clicks since the last freeze, because none of them needed the older ones.
    pub(crate) is_partial: bool,
    /// The number of clicks at the start that came from the frozen state or the store.
    pub(super) older: u32,
}

pub(super) struct Click {
    held: PagedRecord,
    /// The hash of the click's user, or 0 if it has no user.
    user_hash: u32,

    pub(super) is_live: bool,
    pub(super) is_repeat: bool,
    /// The verdict that the click is counted under: the reason it is invalid, or `None` if it is valid.
    pub(super) invalid: Option<Reason>,
}

#[derive(Default)]
struct Index {
    /// The clicks grouped by address and by subnet, indexed by [`RateKey`].
    rate_groups: [HashTable<Members>; 2],
    /// Linked lists through those groups: for each click and [`RateKey`], the previous click of its group, or [`NONE`].
    links: Vec<[u32; 2]>,
    /// Each user's hash and live clicks.
    users: HashTable<(u32, Trail)>,
    /// The hash and number of each live click, to find a click by its bytes. Removals are rare, so this table is only
    /// brought up to date when one happens.
    by_record: HashTable<(u32, u32)>,
    /// The number of the first click that has not been considered for `by_record` yet.
    by_record_len: u32,
}

/// The clicks that share an address or subnet: the key's hash, the click added last, and the number of live clicks.
struct Members {
    hash: u32,
    last: u32,
    live: u32,
}

/// A user's live clicks: the number of any click by that user, from which the user's id is read, and the ordered set of
/// the clicks. The set is created at the second click; until then, the number is the only click.
struct Trail(u32, Option<Box<Turns>>);

#[derive(Default)]
struct Turns(BTreeSet<Turn>);

/// Widens a 32-bit hash by repeating it, because hashbrown uses both the high and the low bits of a 64-bit hash.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Cell {
    pub(super) fn new(is_partial: bool) -> Self {
        Self { is_partial, ..Self::default() }
    }

    #[inline]
    pub(super) fn record(&self, number: u32) -> Record<'_> {
        self.clicks[number as usize].held.record()
    }

    /// Returns the live clicks with their verdicts, in the order they were added.
    pub(crate) fn judged(&self) -> impl Iterator<Item = Judged<'_>> {
        self.clicks.iter().filter(|it| it.is_live).map(|it| (it.held.record(), it.invalid, it.is_repeat))
    }

    /// Returns the `older` clicks of a partial cell, and then its own.
    pub(super) fn after<'a, 'o: 'a>(
        &'a self,
        older: impl Iterator<Item = Judged<'o>>,
    ) -> impl Iterator<Item = Judged<'a>> {
        older
            .map(|(Record(bytes), invalid, is_repeat)| -> Judged<'a> { (Record(bytes), invalid, is_repeat) })
            .chain(self.judged())
    }

    /// Returns the live clicks that are in no frozen or sealed version of the cell.
    pub(super) fn new_clicks(&self) -> impl Iterator<Item = Record<'_>> {
        self.clicks[self.older as usize..].iter().filter(|it| it.is_live).map(|it| it.held.record())
    }

    /// Returns an upper bound on the live clicks that share this address or its subnet.
    pub(super) fn rate_bound(&self, ip: Option<Ip<'_>>, hasher: &Hasher) -> u32 {
        let Some(index) = &self.index else { return self.live };
        let counts = RateKey::BOTH.into_iter().flat_map(|rate_key| {
            let hash = spread(hasher.hash_one(rate_key.of(ip)) as u32);
            index.rate_groups[rate_key as usize].iter_hash(hash).filter(move |it| it.hash == hash as u32)
        });
        counts.map(|members| members.live).max().unwrap_or(0)
    }

    fn live_numbers(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.clicks).filter(|(_, click)| click.is_live).map(|(number, _)| number)
    }

    /// Returns whether most of the cell's clicks have been removed, which makes it worth rebuilding.
    pub(super) fn is_sparse(&self) -> bool {
        self.clicks.len() > 2 * self.live as usize + 8
    }

    /// Reads the end of the list that the next click is appended to, to prefetch it.
    #[inline]
    pub(super) fn touch(&self) -> u32 {
        self.clicks.last().map_or(0, |click| click.user_hash)
    }

    /// Yields `cells` in order. The records of a few cells are first read together, because they are scattered over the
    /// pages, and their cache misses then overlap.
    pub(crate) fn prefetched<'a, K: Copy>(cells: &[(K, &'a Self)]) -> impl Iterator<Item = (K, &'a Self)> {
        cells.chunks(LOOKAHEAD).flat_map(|cells| {
            let records = cells.iter().flat_map(|(_, cell)| &cell.clicks).map(|click| click.held.record());
            std::hint::black_box(records.fold(false, |seen, record| seen ^ record.late()));
            cells.iter().copied()
        })
    }

    /// Adds a click, which lies in `page`, and returns its number and its [`Self::rate_counts`].
    pub(super) fn add(
        &mut self,
        (record, page): (Record<'_>, &Page),
        visitor: &Visitor<'_>,
        rules: &Rules,
        hasher: &Hasher,
    ) -> (u32, [u32; 2]) {
        let number = self.clicks.len() as u32;

        let user_hash = user_hash(visitor.user, hasher);
        self.clicks.push(Click {
            held: page.hold(record),
            user_hash,
            is_live: true,
            is_repeat: false,
            invalid: None,
        });
        self.size_bytes += click_bytes(record);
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

    /// Removes the oldest live click equal to `record`, and returns its number and its [`Self::rate_counts`] after the
    /// removal. Panics if there is no such click.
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
                index.rate_groups[rate_key as usize].find_mut(spread(hasher.hash_one(key) as u32), is_ours)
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

    /// Returns how many live clicks have this click's address, and how many have its subnet. A cell without an index is
    /// too small to reach a limit, and returns zeros.
    pub(super) fn rate_counts(&self, number: u32, hasher: &Hasher) -> [u32; 2] {
        RateKey::BOTH.map(|rate_key| self.members(rate_key, number, hasher).map_or(0, |members| members.live))
    }

    /// Returns the numbers of the live clicks that have this click's address or subnet, as `rate_key` selects.
    pub(super) fn rate_key(&self, rate_key: RateKey, number: u32, hasher: &Hasher) -> Vec<u32> {
        let before = |&number: &u32| {
            Some(self.index.as_ref()?.links[number as usize][rate_key as usize]).filter(|&it| it != NONE)
        };
        let all =
            std::iter::successors(self.members(rate_key, number, hasher).map(|members| members.last), before);
        all.filter(|&number| self.clicks[number as usize].is_live).collect()
    }

    /// Returns the live clicks by the same user that come just before and just after this click.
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

    /// Returns the first and last live click of `user`, if there are any.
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

    /// Returns the live clicks of a user who has no ordered set: the single click that `trail` names, or the result of
    /// a linear search if the cell has no index.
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
        let table = &self.index.as_ref()?.rate_groups[rate_key as usize];
        let key = Some(rate_key.of(self.record(number).visitor().ip)?);
        let hash = hasher.hash_one(key) as u32;
        table.find(spread(hash), |it| {
            it.hash == hash && (it.last == number || rate_key.of(self.record(it.last).visitor().ip) == key)
        })
    }

    /// Adds a click to `index`, and returns its [`Self::rate_counts`].
    fn enter(&self, index: &mut Index, number: u32, visitor: &Visitor<'_>, hasher: &Hasher) -> [u32; 2] {
        let (click, mut links, mut sizes) = (&self.clicks[number as usize], [NONE; 2], [0; 2]);
        for rate_key in RateKey::BOTH {
            let key = rate_key.of(visitor.ip);
            if click.is_live && key.is_some() {
                let hash = hasher.hash_one(key) as u32;
                let is_ours =
                    |it: &Members| it.hash == hash && rate_key.of(self.record(it.last).visitor().ip) == key;
                let entry =
                    index.rate_groups[rate_key as usize].entry(spread(hash), is_ours, |it| spread(it.hash));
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

/// Estimates the memory that a click takes while its cell is loaded. The record counts twice, because the buffer that it
/// is loaded into grows by doubling.
#[inline]
pub(super) fn click_bytes(click: Record<'_>) -> usize {
    CLICK_BYTES + 2 * click.0.len()
}

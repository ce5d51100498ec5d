//! A cursor that merges several SSTables of one partition, and combines the values of equal keys.

use std::io;
use std::sync::{Arc, Weak};

use clicktally_dataflow::{Cursor, Partition};

use super::sstable::{SsTable, SsTableCursor};

pub(super) struct Merged<'a> {
    partition: Partition,
    /// A cursor for each SSTable, newest first.
    cursors: Vec<SsTableCursor<'a>>,
    /// The indexes of the cursors that have not ended, from the greatest key down. Of equal keys, the newest is last.
    order: Vec<usize>,
    /// The number of cursors that are at the least key.
    least: usize,
    /// The combined value of that key. It is valid only if several cursors are at the key.
    value: Vec<u8>,
    /// Makes this cursor count as a reader of its table set for as long as it exists.
    _reading: Weak<()>,
}

impl<'a> Merged<'a> {
    /// Creates a cursor over `sstables`, which must be given oldest first.
    pub(super) fn new(
        partition: Partition,
        sstables: impl DoubleEndedIterator<Item = &'a Arc<SsTable>>,
    ) -> Self {
        let cursors: Vec<_> = sstables.rev().map(|sstable| sstable.cursor()).collect();
        let order = (0..cursors.len()).rev().collect();
        Self { partition, order, cursors, least: 0, value: Vec::new(), _reading: Weak::new() }
    }

    /// Holds a weak reference to `readers` until the cursor is dropped.
    pub(super) fn counted_in(self, readers: &Arc<()>) -> Self {
        Self { _reading: Arc::downgrade(readers), ..self }
    }

    /// Puts the last `moved` cursors of `order` back in their places, and finds the least key and its value.
    #[inline]
    fn settle(&mut self, moved: usize) {
        let Self { cursors, order, .. } = self;
        let rank = |index: usize| (cursors[index].key(), index);
        for at in order.len() - moved..order.len() {
            // One SSTable often has many keys in a row, so the search is seldom needed.
            if at > 0 && rank(order[at - 1]) < rank(order[at]) {
                let place = order[..at - 1].partition_point(|&other| rank(other) > rank(order[at]));
                order[place..=at].rotate_right(1);
            }
        }
        // A cursor that has ended has no key, which sorts last here.
        while order.pop_if(|index| cursors[*index].key().is_none()).is_some() {}
        let mut least = order.iter().rev().map(|&index| &cursors[index]);
        let Some((newest, key)) = least.next().and_then(|cursor| Some((cursor, cursor.key()?))) else {
            return self.least = 0;
        };
        self.least = 1;
        for (_, older) in
            least.take_while(|cursor| cursor.key() == Some(key)).filter_map(SsTableCursor::entry)
        {
            if self.least == 1 {
                newest.entry().unwrap_or_default().1.clone_into(&mut self.value);
            }
            self.partition.combine(key, &mut self.value, older);
            self.least += 1;
        }
    }
}

impl Cursor for Merged<'_> {
    fn seek(&mut self, key: &[u8]) -> io::Result<()> {
        let mut moved = 0;
        for &index in self.order.iter().rev() {
            if self.cursors[index].key() >= Some(key) {
                break;
            }
            self.cursors[index].seek(key)?;
            moved += 1;
        }
        self.settle(moved);
        Ok(())
    }

    #[inline]
    fn step(&mut self) -> io::Result<()> {
        self.order.iter().rev().take(self.least).try_for_each(|&index| self.cursors[index].step())?;
        self.settle(self.least);
        Ok(())
    }

    #[inline]
    fn key(&self) -> Option<&[u8]> {
        self.cursors[*self.order.last().filter(|_| self.least > 0)?].key()
    }

    #[inline]
    fn entry(&self) -> Option<(&[u8], &[u8])> {
        let newest = &self.cursors[*self.order.last().filter(|_| self.least > 0)?];
        if self.least > 1 { Some((newest.key()?, &self.value)) } else { newest.entry() }
    }
}

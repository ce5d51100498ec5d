//! The hash index of [`Winners`](super::winners::Winners).
//!
//! Nearly every incoming id is new, so its main cost is the cache miss on its slot. Flat open-addressed tables let a
//! batch prefetch all its slots and overlap those misses. The index is split into many tables that grow at different
//! load factors, so that no single step pays for rehashing all ids.

use crate::model::prefetch;

/// The number of low bits of a slot that hold a record's place (its page and offset). The high bits hold a [`Tag`]. A
/// free slot is 0.
pub(super) const PLACE_BITS: u32 = 36;
const PLACE_MASK: u64 = (1 << PLACE_BITS) - 1;
/// The number of high bits of a tag that select its table.
const TABLE_BITS: u32 = 6;

/// The high bits of a key's hash. A tag is never 0, because 0 marks a free slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Tag(u64);

impl Tag {
    #[inline]
    pub(super) fn of(hash: u64) -> Self {
        Self((hash & !PLACE_MASK).max(1 << PLACE_BITS))
    }

    #[inline]
    fn table(self) -> usize {
        (self.0 >> (64 - TABLE_BITS)) as usize
    }

    /// Returns the index where probing starts in a table of `slots` slots. It depends only on the tag, so a table can
    /// grow without reading any key.
    #[inline]
    fn home(self, slots: usize) -> usize {
        ((u128::from(self.0 << TABLE_BITS) * slots as u128) >> 64) as usize
    }
}

#[derive(Clone)]
pub(super) struct Slots(Box<[Table; 1 << TABLE_BITS]>);

#[derive(Clone)]
struct Table {
    /// The slots. Their number is a power of two, and at least one is always free.
    slots: Vec<u64>,
    len: usize,
}

impl Default for Slots {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| Table { slots: vec![0; 8], len: 0 })))
    }
}

impl Slots {
    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|table| table.len).sum()
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.0.iter().map(|table| size_of_val(&table.slots[..])).sum()
    }

    /// Prefetches the slots where a search for `tag` starts, which may lie in two cache lines.
    #[inline(always)]
    pub(super) fn prefetch(&self, tag: Tag) {
        let slots = &self.0[tag.table()].slots;
        let home = tag.home(slots.len());
        [home, (home + 3) & (slots.len() - 1)].into_iter().for_each(|index| prefetch(&slots[index]));
    }

    /// Returns the index and place of the slot that has `tag` and whose place satisfies `is_key`. If there is none,
    /// returns `Err` with the index of the free slot to insert at.
    #[inline(always)]
    pub(super) fn find(&self, tag: Tag, is_key: impl Fn(u64) -> bool) -> Result<(usize, u64), usize> {
        let slots = &self.0[tag.table()].slots;
        let mut index = tag.home(slots.len());
        loop {
            match slots[index] {
                0 => return Err(index),
                slot if slot & !PLACE_MASK == tag.0 && is_key(slot & PLACE_MASK) => {
                    return Ok((index, slot & PLACE_MASK));
                }
                _ => index = (index + 1) & (slots.len() - 1),
            }
        }
    }

    /// Writes `tag` and `place` to the slot at `index`, which [`Self::find`] must have just returned.
    #[inline]
    pub(super) fn set(&mut self, tag: Tag, index: usize, place: u64) {
        let table = &mut self.0[tag.table()];
        table.len += usize::from(std::mem::replace(&mut table.slots[index], tag.0 | place) == 0);
        // The load limit depends on the table's number, from 1/2 up to 3/4. Beyond 3/4, probe sequences grow long.
        if table.len << (TABLE_BITS + 2) > table.slots.len() * ((2 << TABLE_BITS) + tag.table()) {
            table.grow();
        }
    }
}

impl Table {
    #[cold]
    fn grow(&mut self) {
        let size = self.slots.len() * 2;
        for slot in std::mem::replace(&mut self.slots, vec![0; size]).into_iter().filter(|&slot| slot != 0) {
            let mut index = Tag(slot & !PLACE_MASK).home(size);
            while self.slots[index] != 0 {
                index = (index + 1) & (size - 1);
            }
            self.slots[index] = slot;
        }
    }
}

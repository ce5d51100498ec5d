//! The hash index of [`Winners`](super::winners::Winners).
//!
//! Nearly every copy is new, so the cost of an id is the cache miss on its slot. These are flat
//! open-addressed tables because that lets a batch touch all its slots first and overlap those misses.
//! There are many, which grow at different loads, so that no step pays for rehashing all ids.

/// A slot is a tag, the top bits of the key's hash, and then a place; 0 if it is free.
pub(super) const PLACE_BITS: u32 = 36;
const PLACE_MASK: u64 = (1 << PLACE_BITS) - 1;
const TABLE_BITS: u32 = 6;

/// Never 0, so that no used slot is.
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

    /// It follows from the tag alone, so growing needs no key.
    #[inline]
    fn home(self, slots: usize) -> usize {
        ((u128::from(self.0 << TABLE_BITS) * slots as u128) >> 64) as usize
    }
}

pub(super) struct Slots(Box<[Table; 1 << TABLE_BITS]>);

struct Table {
    /// A power of two long, and never full.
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

    /// Reads the slot where a search for the tag starts.
    #[inline]
    pub(super) fn touch(&self, tag: Tag) -> u64 {
        let slots = &self.0[tag.table()].slots;
        slots[tag.home(slots.len())]
    }

    /// The index and place of the tag's slot for which `is_key` holds, or else the index of a free one.
    #[inline]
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

    /// Sets the slot that [`Self::find`] has just given.
    #[inline]
    pub(super) fn set(&mut self, tag: Tag, index: usize, place: u64) {
        let table = &mut self.0[tag.table()];
        table.len += usize::from(std::mem::replace(&mut table.slots[index], tag.0 | place) == 0);
        // From half to three quarters full, past which probe runs grow long.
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

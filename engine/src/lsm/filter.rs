//! A split-block Bloom filter of the ids in an SSTable. A look-up reads one cache line, each id takes two bytes, and
//! the false-positive rate is about one in a thousand.
//!
//! Blocks are ordered by hash. A filter can therefore be written one chunk at a time along with its SSTable, and when
//! memory is short, its first chunks alone still filter their range of hashes.

use std::sync::Arc;

const IDS_IN_A_BLOCK: u64 = 16;
/// The number of blocks in a chunk, which is the unit in which a filter is written and loaded.
const CHUNK_BLOCKS: usize = 8000;
pub(super) const CHUNK_BYTES: usize = CHUNK_BLOCKS * size_of::<Block>();

/// The multipliers that Parquet's split-block Bloom filters use.
const SALTS: [u32; 8] =
    [0x47b6137b, 0x44974d91, 0x8824ad5b, 0xa2b7289d, 0x705495c7, 0x2df1424b, 0x9efc4947, 0x5c6bfb31];

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Block([u32; 8]);

/// Returns the bit that `hash` sets in each word of its block.
#[inline]
fn bits(hash: u64) -> [u32; 8] {
    SALTS.map(|salt| 1 << ((hash as u32).wrapping_mul(salt) >> 27))
}

/// Returns the index of the block for `hash`. The mapping preserves the order of the hashes.
#[inline]
fn block_of(hash: u64, blocks: u64) -> usize {
    ((u128::from(hash) * u128::from(blocks)) >> 64) as usize
}

/// The part of a filter that is in memory: its first chunks, or all of them.
#[derive(Clone)]
pub(super) struct Filter {
    blocks: u64,
    chunks: Vec<Arc<[Block]>>,
}

impl Filter {
    /// Creates a filter of `blocks` blocks, with no chunk loaded.
    pub(super) fn new(blocks: u64) -> Self {
        Self { blocks, chunks: Vec::new() }
    }

    /// Keeps exactly the first `count` chunks in memory, and calls `read` with the index of each one that is missing.
    pub(super) fn resize<E>(
        &mut self,
        count: usize,
        read: impl Fn(usize) -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        self.chunks.truncate(count);
        for index in self.chunks.len()..count {
            let block = |words: &[[u8; 4]; 8]| Block(words.map(u32::from_le_bytes));
            self.chunks.push(read(index)?.as_chunks().0.as_chunks().0.iter().map(block).collect());
        }
        Ok(())
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| size_of_val(&**chunk)).sum()
    }

    /// Returns the hashes that the SSTable may contain, each with its index in `hashes`. A hash whose chunk is not in
    /// memory is always returned.
    pub(super) fn sift(&self, hashes: &[u64]) -> Vec<(u64, usize)> {
        let mut maybe = Vec::new();
        for (hashes, start) in hashes.chunks(64).zip((0..).step_by(64)) {
            // Touch all the blocks before testing any, so that the cache misses overlap.
            std::hint::black_box(
                hashes.iter().filter_map(|&hash| self.block(hash)).fold(0, |a, b| a ^ b.0[0]),
            );
            let lacks =
                |block: &Block, hash| bits(hash).iter().zip(block.0).fold(0, |a, (b, c)| a | b & !c) != 0;
            let may_have = |(hash, _): &(u64, usize)| !self.block(*hash).is_some_and(|it| lacks(it, *hash));
            maybe.extend(hashes.iter().copied().zip(start..).filter(may_have));
        }
        maybe
    }

    #[inline]
    fn block(&self, hash: u64) -> Option<&Block> {
        let index = block_of(hash, self.blocks);
        Some(&self.chunks.get(index / CHUNK_BLOCKS)?[index % CHUNK_BLOCKS])
    }
}

/// Builds a filter one chunk at a time from hashes in ascending order.
pub(super) struct FilterWriter {
    pub(super) blocks: u64,
    /// The chunk that is being filled, and the index of its first block.
    chunk: Vec<Block>,
    start: usize,
}

impl FilterWriter {
    /// Creates a writer for a filter of at most `ids` ids.
    pub(super) fn new(ids: u64) -> Self {
        let blocks = ids.div_ceil(IDS_IN_A_BLOCK).max(1);
        Self { blocks, chunk: vec![Block::default(); CHUNK_BLOCKS.min(blocks as usize)], start: 0 }
    }

    /// Finishes the current chunk and returns its bytes, if `hash` belongs to a later chunk. Call this until it returns
    /// `None` before inserting a hash. At the end, do the same with no hash to get the remaining chunks.
    #[inline]
    pub(super) fn chunk_before(&mut self, hash: Option<u64>) -> Option<Vec<u8>> {
        let end = self.start + self.chunk.len();
        if self.chunk.is_empty() || hash.is_some_and(|hash| block_of(hash, self.blocks) < end) {
            return None;
        }
        let bytes = self.chunk.drain(..).flat_map(|block| block.0).flat_map(u32::to_le_bytes).collect();
        self.start = end;
        self.chunk.resize(CHUNK_BLOCKS.min(self.blocks as usize - end), Block::default());
        Some(bytes)
    }

    #[inline]
    pub(super) fn insert(&mut self, hash: u64) {
        let block = &mut self.chunk[block_of(hash, self.blocks) - self.start];
        block.0.iter_mut().zip(bits(hash)).for_each(|(word, bit)| *word |= bit);
    }
}

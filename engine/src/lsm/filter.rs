//! A split-block Bloom filter of the ids in an SSTable. A look-up reads one cache line, each id takes two bytes, and
//! the false-positive rate is about one in a thousand.
//!
//! Blocks are ordered by hash. A filter can therefore be written one chunk at a time along with its SSTable. When memory
//! is short it is **folded**: the union of each pair of adjacent blocks is a valid filter of half the size. Its first
//! chunks alone also still filter their range of hashes.

use parking_lot::RwLock;

const IDS_IN_A_BLOCK: u64 = 16;
/// The number of blocks in a chunk, which is the unit in which a filter is written and loaded.
const CHUNK_BLOCKS: usize = 8000;
const CHUNK_BYTES: usize = CHUNK_BLOCKS * size_of::<Block>();
/// The false positives in a thousand look-ups that each fold adds. One fold leaves 8 bits for an id, and two leave 4.
const FOLD_COSTS: [usize; 2] = [32, 290];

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

/// The part of a filter that is in memory: its first chunks, or all of them. Every snapshot of the SSTables shares it, so
/// a reader that holds an old snapshot keeps no evicted chunk in memory.
pub(super) struct Filter {
    blocks: u64,
    chunks: RwLock<Vec<Chunk>>,
}

struct Chunk {
    blocks: Box<[Block]>,
    folds: u32,
}

/// How much of a filter is to be in memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Residence {
    pub(super) chunks: usize,
    pub(super) folds: u32,
}

impl Filter {
    /// Creates a filter of `blocks` blocks, with no chunk loaded.
    pub(super) fn new(blocks: u64) -> Self {
        Self { blocks, chunks: RwLock::default() }
    }

    /// Brings the chunks in memory to `residence`, and calls `read` with the index of each one that it must load. Only
    /// one thread at a time may call this.
    pub(super) fn load<E>(
        &self,
        Residence { chunks, folds }: Residence,
        read: impl Fn(usize) -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        self.chunks.write().truncate(chunks);
        for index in 0..chunks {
            if self.chunks.read().get(index).is_some_and(|chunk| chunk.folds == folds) {
                continue;
            }
            let union = |blocks: &[[[u8; 4]; 8]]| {
                let word = |at: usize| blocks.iter().fold(0, |bits, it| bits | u32::from_le_bytes(it[at]));
                Block(std::array::from_fn(word))
            };
            let blocks = read(index)?.as_chunks().0.as_chunks().0.chunks(1 << folds).map(union).collect();
            let all = &mut *self.chunks.write();
            all.splice(index..all.len().min(index + 1), [Chunk { blocks, folds }]);
        }
        Ok(())
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.chunks.read().iter().map(|chunk| size_of_val(&*chunk.blocks)).sum()
    }

    /// Returns those of `hashes` that the SSTable may contain. Each hash comes with a number of the caller's. A hash
    /// whose chunk is not in memory is always returned.
    pub(super) fn sift(&self, hashes: &[(u64, usize)]) -> Vec<(u64, usize)> {
        let (chunks, mut maybe) = (self.chunks.read(), Vec::new());
        let block = |hash| {
            let index = block_of(hash, self.blocks);
            let Chunk { blocks, folds } = chunks.get(index / CHUNK_BLOCKS)?;
            Some(&blocks[(index % CHUNK_BLOCKS) >> folds])
        };
        let lacks = |block: &Block, hash| bits(hash).iter().zip(block.0).fold(0, |a, (b, c)| a | b & !c) != 0;
        let mut blocks = Vec::with_capacity(64);
        for hashes in hashes.chunks(64) {
            blocks.extend(hashes.iter().map(|(hash, _)| block(*hash)));
            // Touch all the blocks before testing any, so that the cache misses overlap.
            std::hint::black_box(blocks.iter().flatten().fold(0, |seen, block| seen ^ block.0[0]));
            for (&(hash, number), block) in hashes.iter().zip(blocks.drain(..)) {
                if !block.is_some_and(|block| lacks(block, hash)) {
                    maybe.push((hash, number));
                }
            }
        }
        maybe
    }
}

/// Divides `max_bytes` among filters of these numbers of blocks, so that a new id causes the fewest reads.
///
/// A false positive costs one read whatever the SSTable's size, so the largest filters are folded first. If even that is
/// not enough, they are also the first to be left out.
pub(super) fn divide(blocks: &[u64], mut max_bytes: usize) -> Vec<Residence> {
    let mut plan = vec![Residence::default(); blocks.len()];
    let bytes = |at: usize, plan: &[Residence]| {
        (blocks[at] as usize).div_ceil(1 << plan[at].folds) * size_of::<Block>()
    };
    while (0..plan.len()).map(|at| bytes(at, &plan)).sum::<usize>() > max_bytes {
        let gain = |at: usize| Some((bytes(at, &plan) * 1000 / FOLD_COSTS.get(plan[at].folds as usize)?, at));
        let Some((_, best)) = (0..plan.len()).filter_map(gain).max() else { break };
        plan[best].folds += 1;
    }
    let mut order = Vec::from_iter(0..plan.len());
    order.sort_by_key(|&at| blocks[at]);
    for at in order {
        let (whole_bytes, chunk_bytes) = (bytes(at, &plan), CHUNK_BYTES >> plan[at].folds);
        let fits = whole_bytes <= max_bytes;
        plan[at].chunks = if fits { whole_bytes.div_ceil(chunk_bytes) } else { max_bytes / chunk_bytes };
        max_bytes -= whole_bytes.min(plan[at].chunks * chunk_bytes);
    }
    plan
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_filters_give_way_first() {
        let plan = |chunks: usize| {
            let plan = divide(&[64, 4, 16].map(|chunks| chunks * CHUNK_BLOCKS as u64), chunks * CHUNK_BYTES);
            Vec::from_iter(plan.iter().map(|it| (it.chunks, it.folds)))
        };
        assert_eq!(plan(84), [(64, 0), (4, 0), (16, 0)]);
        assert_eq!(plan(60), [(64, 1), (4, 0), (16, 0)]);
        assert_eq!(plan(42), [(64, 1), (4, 1), (16, 1)]);
        assert_eq!(plan(30), [(64, 2), (4, 1), (16, 1)]);
        assert_eq!(plan(7), [(8, 2), (4, 2), (16, 2)]);
    }
}

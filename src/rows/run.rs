//! Runs: rows written once, as blocks that each end with a checksum, and read by block.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use super::{Arena, ROW_OVERHEAD_BYTES, prefetch};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Evictable, Extent, Kind, MIB, Reservation, Spill, system};
use crate::random::mix;
use crate::work::Work;

pub(super) const CHECKSUM_BYTES: usize = 4;
/// Blocks are gathered and written this much at a time, while they are still in cache.
const STAGING_BYTES: usize = MIB;

/// The bytes and rows of a run up to the end of one block.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BlockEnd(pub u32, pub u32);

/// A file of the cache. Runs are appended in whatever order they finish.
#[derive(Debug)]
pub(crate) struct StoredFile {
    pub file: File,
    pub path: PathBuf,
    pub end: AtomicU64,
}

impl StoredFile {
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // It is synced before it is published, so the disk may as well start now.
        let written = offset..offset + bytes.len() as u64;
        let earlier =
            offset.saturating_sub(64 * MIB as u64)..offset.saturating_sub(32 * MIB as u64);
        (self.file.write_all_at(bytes, offset))
            .and_then(|()| system::write_behind(&self.file, written, false))
            .and_then(|()| match earlier.is_empty() {
                true => Ok(()),
                false => system::write_behind(&self.file, earlier, true),
            })
            .map_err(|cause| {
                Error::io(format_args!("write {}", self.path.display()), cause)
                    .with_help("free some space there, or name another folder with --cache")
            })
    }

    /// Whether `path` still names this file.
    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
        std::fs::metadata(path)
            .map(identity)
            .is_ok_and(|named| self.file.metadata().map(identity).is_ok_and(|own| own == named))
    }

    /// Also removes the file, so that the next run builds a sound one.
    pub fn damaged(&self, detail: impl std::fmt::Display) -> Error {
        let removed = !self.is_at(&self.path) || std::fs::remove_file(&self.path).is_ok();
        Error::state(format!("the snapshot {} is damaged: {detail}", self.path.display()))
            .with_help(match removed {
                true => "it has been removed, and the next run builds it again",
                false => "delete that file, and the next run builds it again",
            })
    }
}

/// Where new runs go.
#[derive(Clone)]
pub(crate) enum Target {
    /// Memory while there is room, and a spill file after that.
    Temporary(Kind),
    File(Arc<StoredFile>),
}

enum Place {
    Memory(Buffer, Arc<Spill>),
    Spill(Extent),
    File(Arc<StoredFile>, u64),
}

pub(crate) struct Run {
    place: RwLock<Place>,
    ends: Vec<BlockEnd>,
    /// A hash of the blocks' checksums.
    pub digest: u64,
    _index: Reservation,
}

impl Run {
    /// Writes `row(0)`, `row(1)`, … with a block ending after each of `cuts` rows.
    pub fn write<'a>(
        row: impl Fn(usize) -> &'a [u8],
        cuts: &[usize],
        target: &Target,
        work: &Work,
    ) -> Result<Arc<Self>> {
        let (mut ends, mut largest) = (Vec::with_capacity(cuts.len()), 0);
        let mut end = BlockEnd::default();
        for &cut in cuts {
            let bytes =
                (end.1 as usize..cut).map(|index| row(index).len()).sum::<usize>() + CHECKSUM_BYTES;
            largest = largest.max(bytes);
            end = BlockEnd(end.0 + bytes as u32, cut as u32);
            ends.push(end);
        }
        let (total, rows) = (end.0 as usize, end.1 as usize);
        let kind = if let Target::Temporary(kind) = target { *kind } else { Kind::Shuffle };
        let index = reserve_index(&ends, kind, work)?;
        let mut place = choose_place(total, target, work)?;
        let mut staging = match place {
            Place::Memory(..) => None,
            _ => {
                Some(Buffer::new(&work.pool, kind, largest.max(STAGING_BYTES), "a block of rows")?)
            }
        };

        let (mut digest, mut flushed, mut start) = (0, 0, BlockEnd::default());
        for (block, &end) in ends.iter().enumerate() {
            let range = start.0 as usize..end.0 as usize;
            let out = match (&mut place, &mut staging) {
                (Place::Memory(buffer, _), _) => &mut buffer[range],
                (place, Some(staging)) => {
                    if range.end - flushed > staging.len() {
                        work.check()?;
                        place.write(flushed, &staging[..range.start - flushed])?;
                        flushed = range.start;
                    }
                    &mut staging[range.start - flushed..range.end - flushed]
                }
                (_, None) => unreachable!("a run on disk has a staging buffer"),
            };
            let mut filled = 0;
            for index in start.1 as usize..end.1 as usize {
                prefetch(row((index + 8).min(rows - 1)));
                let row = row(index);
                out[filled..filled + row.len()].copy_from_slice(row);
                filled += row.len();
            }
            let checksum = checksum(block, &out[..filled]);
            out[filled..].copy_from_slice(&checksum.to_le_bytes());
            digest = mix(digest ^ u64::from(checksum));
            start = end;
        }
        if let Some(staging) = &staging {
            place.write(flushed, &staging[..total - flushed])?;
        }
        let run = Arc::new(Self { place: RwLock::new(place), ends, digest, _index: index });
        if staging.is_none() {
            work.pool.register_evictable(Arc::downgrade(&run) as _);
        }
        Ok(run)
    }

    /// Writes the rows of `arena` in `order`, in even blocks.
    pub fn write_evenly(
        arena: &Arena,
        order: &[u32],
        target: &Target,
        work: &Work,
    ) -> Result<Arc<Self>> {
        let bytes = arena.bytes() * order.len() / arena.rows().max(1);
        Self::write(
            |index| arena.row(order[index] as usize),
            &Self::even_cuts(order.len(), bytes, work),
            target,
            work,
        )
    }

    /// Cuts that give each block the same number of rows, give or take one.
    pub fn even_cuts(rows: usize, bytes: usize, work: &Work) -> Vec<usize> {
        let blocks =
            (bytes + rows * ROW_OVERHEAD_BYTES).div_ceil(work.tuning.block_bytes).min(rows);
        (1..=blocks).map(|block| block * rows / blocks).collect()
    }

    /// A run that `file` holds at `start`.
    pub fn stored(
        file: &Arc<StoredFile>,
        start: u64,
        ends: Vec<BlockEnd>,
        digest: u64,
        work: &Work,
    ) -> Result<Arc<Self>> {
        let index = reserve_index(&ends, Kind::Shuffle, work)?;
        let place = RwLock::new(Place::File(Arc::clone(file), start));
        Ok(Arc::new(Self { place, ends, digest, _index: index }))
    }

    /// Where the run starts in its file of the cache.
    pub fn stored_start(&self) -> Option<u64> {
        if let Place::File(_, start) = &*self.place.read() { Some(*start) } else { None }
    }

    /// Frees the disk under a run that has been copied elsewhere.
    pub fn discard(self: Arc<Self>) {
        if let Place::File(stored, start) = &*self.place.read() {
            system::punch_hole(&stored.file, *start, self.bytes_in(self.all()).len() as u64);
        }
    }

    pub fn ends(&self) -> &[BlockEnd] {
        &self.ends
    }

    pub fn all(&self) -> Range<usize> {
        0..self.ends.len()
    }

    fn before(&self, block: usize) -> BlockEnd {
        block.checked_sub(1).map_or_else(BlockEnd::default, |earlier| self.ends[earlier])
    }

    pub fn rows_in(&self, blocks: Range<usize>) -> usize {
        (self.before(blocks.end).1 - self.before(blocks.start).1) as usize
    }

    pub fn bytes_in(&self, blocks: Range<usize>) -> Range<usize> {
        self.before(blocks.start).0 as usize..self.before(blocks.end).0 as usize
    }

    pub fn weight_in(&self, blocks: Range<usize>) -> usize {
        self.bytes_in(blocks.clone()).len() + self.rows_in(blocks) * ROW_OVERHEAD_BYTES
    }

    /// Reads `blocks` if that needs no wait for the disk. If it does, asks for them and says false.
    pub(super) fn read_if_ready(&self, blocks: Range<usize>, out: &mut [u8]) -> bool {
        let range = self.bytes_in(blocks);
        let place = self.place.read();
        let (file, start) = match &*place {
            Place::Memory(buffer, _) => {
                out.copy_from_slice(&buffer[range]);
                return true;
            }
            Place::Spill(extent) => extent.location(),
            Place::File(stored, start) => (&stored.file, *start),
        };
        system::read_if_cached(file, start + range.start as u64, out)
    }

    pub(super) fn read(&self, blocks: Range<usize>, out: &mut [u8]) -> Result<()> {
        let range = self.bytes_in(blocks);
        match &*self.place.read() {
            Place::Memory(buffer, _) => out.copy_from_slice(&buffer[range]),
            Place::Spill(extent) => extent.read(range.start as u64, out)?,
            Place::File(stored, start) => {
                stored.file.read_exact_at(out, start + range.start as u64).map_err(|cause| {
                    match cause.kind() {
                        std::io::ErrorKind::UnexpectedEof => stored.damaged("it is cut short"),
                        _ => Error::io(format_args!("read {}", stored.path.display()), cause),
                    }
                })?;
            }
        }
        Ok(())
    }

    /// The rows of a block, if they match its checksum.
    pub(super) fn verify<'a>(&self, block: usize, bytes: &'a [u8]) -> Result<&'a [u8]> {
        match bytes.split_last_chunk::<CHECKSUM_BYTES>() {
            Some((rows, stored)) if checksum(block, rows).to_le_bytes() == *stored => Ok(rows),
            _ => Err(match &*self.place.read() {
                Place::File(stored, _) => stored.damaged("a block does not match its checksum"),
                _ => Error::io("read spilled rows", "a block does not match its checksum")
                    .with_help("the spill disk may be faulty: name another with --spill-dir"),
            }),
        }
    }
}

impl Place {
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Memory(..) => Ok(()),
            Self::Spill(extent) => extent.write(offset as u64, bytes),
            Self::File(stored, start) => stored.write(start + offset as u64, bytes),
        }
    }
}

impl Evictable for Run {
    fn evict(&self) -> Result<()> {
        let mut place = self.place.write();
        if let Place::Memory(buffer, spill) = &*place {
            let extent = spill.allocate(buffer.len() as u64)?;
            extent.write(0, buffer)?;
            *place = Place::Spill(extent);
        }
        Ok(())
    }
}

fn checksum(block: usize, rows: &[u8]) -> u32 {
    // Starting from the block's number catches a sound block in the wrong place.
    let mut hasher = crc32fast::Hasher::new_with_initial(block as u32 + 1);
    hasher.update(rows);
    hasher.finalize()
}

fn reserve_index(ends: &[BlockEnd], kind: Kind, work: &Work) -> Result<Reservation> {
    work.pool.reserve(kind, size_of_val(ends) + size_of::<Run>(), "the index of the stored rows")
}

fn choose_place(bytes: usize, target: &Target, work: &Work) -> Result<Place> {
    let kind = match target {
        Target::Temporary(kind) => *kind,
        Target::File(stored) => {
            return Ok(Place::File(
                Arc::clone(stored),
                stored.end.fetch_add(bytes as u64, Ordering::Relaxed),
            ));
        }
    };
    // A third of the pool stays free, so that the next stage seldom has to wait for an eviction.
    let room = work.pool.free_bytes().saturating_sub(work.pool.budget().pool_bytes / 3);
    if bytes <= room.min(work.tuning.resident_bytes) {
        let buffer = Buffer::new(&work.pool, kind, bytes, "a run of rows")?;
        return Ok(Place::Memory(buffer, Arc::clone(&work.spill)));
    }
    Ok(Place::Spill(work.spill.allocate(bytes as u64)?))
}

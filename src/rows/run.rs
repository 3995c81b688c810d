//! Runs: rows written once, as blocks that each end with a checksum, and read by block.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::arena::{Arena, ROW_OVERHEAD_BYTES};
use super::file::StoredFile;
use super::prefetch;
use super::remote::{PartId, RemotePart, fetch};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Evictable, Extent, Kind, MIB, Pool, Reservation, Spill, system};
use crate::random::mix;
use crate::task::TaskContext;
use crate::tuning::Tuning;

pub(super) const CHECKSUM_BYTES: usize = 4;
/// Blocks are gathered and written this much at a time, while they are still in cache.
const STAGING_BYTES: usize = MIB;
/// About this much of the coming rows is on its way from memory at any time.
const PREFETCH_BYTES: usize = 2048;

/// The bytes and rows of a run up to the end of one block.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct BlockEnd(pub u32, pub u32);

/// Where new runs go.
#[derive(Clone)]
pub(crate) enum Target {
    /// Memory while there is room, and a spill file after that.
    Temporary(Kind),
    File(Arc<StoredFile>),
}

/// A task that another process was sent has no file to write to. Its runs leave with its report.
impl Default for Target {
    fn default() -> Self {
        Self::Temporary(Kind::Shuffle)
    }
}

enum RunLocation {
    Memory(Buffer, Arc<Spill>),
    Spill(Extent),
    File(Arc<StoredFile>, u64),
    Remote(Arc<dyn RemotePart>, u64),
    /// Some blocks of a remote run. The run would start at `start` of the extent, if it were whole.
    Downloaded {
        extent: Arc<Extent>,
        start: i64,
        origin: Arc<dyn RemotePart>,
    },
}

pub(crate) struct Run {
    place: RwLock<RunLocation>,
    ends: Arc<[BlockEnd]>,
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
        context: &TaskContext,
    ) -> Result<Arc<Self>> {
        Self::write_stretches(row, cuts, cuts, target, context)
    }

    /// As [`Self::write`], for stretches of rows. Each of `cuts` comes after that of `rows` rows.
    pub fn write_stretches<'a>(
        stretch: impl Fn(usize) -> &'a [u8],
        cuts: &[usize],
        rows: &[usize],
        target: &Target,
        context: &TaskContext,
    ) -> Result<Arc<Self>> {
        let (mut ends, mut largest) = (Vec::with_capacity(cuts.len()), 0);
        let (mut total, mut count) = (0, 0);
        for (&cut, &rows) in cuts.iter().zip(rows) {
            let bytes = (count..cut).map(|it| stretch(it).len()).sum::<usize>() + CHECKSUM_BYTES;
            (largest, total, count) = (largest.max(bytes), total + bytes, cut);
            ends.push(BlockEnd(total as u32, rows as u32));
        }
        let kind = if let Target::Temporary(kind) = target { *kind } else { Kind::Shuffle };
        let index = reserve_index(&ends, kind, &context.pool)?;
        let mut place = choose_place(total, target, context)?;
        let mut staging = match place {
            RunLocation::Memory(..) => None,
            _ => Some(Buffer::new(
                &context.pool,
                kind,
                largest.max(STAGING_BYTES),
                "a block of rows",
            )?),
        };

        let ahead = (PREFETCH_BYTES * count / total.max(1)).clamp(8, 48);
        let (mut digest, mut flushed, mut start) = (0, 0, BlockEnd::default());
        for (block, &end) in ends.iter().enumerate() {
            let range = start.0 as usize..end.0 as usize;
            let out = match (&mut place, &mut staging) {
                (RunLocation::Memory(buffer, _), _) => &mut buffer[range],
                (place, Some(staging)) => {
                    if range.end - flushed > staging.len() {
                        context.cancel.check()?;
                        place.write(flushed, &staging[..range.start - flushed])?;
                        flushed = range.start;
                    }
                    &mut staging[range.start - flushed..range.end - flushed]
                }
                (_, None) => unreachable!("a run on disk has a staging buffer"),
            };
            let mut filled = 0;
            for index in block.checked_sub(1).map_or(0, |earlier| cuts[earlier])..cuts[block] {
                prefetch(stretch((index + ahead).min(count - 1)));
                let own = stretch(index);
                copy_row(own, &mut out[filled..filled + own.len()]);
                filled += own.len();
            }
            let checksum = checksum(block, &out[..filled]);
            out[filled..].copy_from_slice(&checksum.to_le_bytes());
            digest = mix(digest ^ u64::from(checksum));
            start = end;
        }
        if let Some(staging) = &staging {
            place.write(flushed, &staging[..total - flushed])?;
        }
        let run =
            Arc::new(Self { place: RwLock::new(place), ends: ends.into(), digest, _index: index });
        if staging.is_none() {
            context.pool.register_evictable(Arc::downgrade(&run) as _);
        }
        Ok(run)
    }

    /// Writes the rows of `arena` in `order`, in even blocks.
    pub fn write_evenly(
        arena: &Arena,
        order: &[u32],
        target: &Target,
        context: &TaskContext,
    ) -> Result<Arc<Self>> {
        let bytes = arena.bytes() * order.len() / arena.rows().max(1);
        let rows = arena.in_order(order);
        Self::write(
            #[inline(always)]
            move |place| rows.row(place),
            &Self::even_cuts(order.len(), bytes, &context.tuning),
            target,
            context,
        )
    }

    /// Cuts that give each block the same number of rows, give or take one.
    pub fn even_cuts(rows: usize, bytes: usize, tuning: &Tuning) -> Vec<usize> {
        let blocks = (bytes + rows * ROW_OVERHEAD_BYTES).div_ceil(tuning.block_bytes).min(rows);
        (1..=blocks).map(|block| block * rows / blocks).collect()
    }

    /// A run that `file` holds at `start`.
    pub fn stored(
        file: &Arc<StoredFile>,
        start: u64,
        ends: Vec<BlockEnd>,
        digest: u64,
        pool: &Arc<Pool>,
    ) -> Result<Arc<Self>> {
        Self::at(RunLocation::File(Arc::clone(file), start), ends, digest, pool)
    }

    /// A run that `part` holds at `start`.
    pub fn remote(
        part: &Arc<dyn RemotePart>,
        start: u64,
        ends: Vec<BlockEnd>,
        digest: u64,
        pool: &Arc<Pool>,
    ) -> Result<Arc<Self>> {
        Self::at(RunLocation::Remote(Arc::clone(part), start), ends, digest, pool)
    }

    fn at(
        place: RunLocation,
        ends: Vec<BlockEnd>,
        digest: u64,
        pool: &Arc<Pool>,
    ) -> Result<Arc<Self>> {
        let index = reserve_index(&ends, Kind::Shuffle, pool)?;
        Ok(Arc::new(Self { place: RwLock::new(place), ends: ends.into(), digest, _index: index }))
    }

    /// The part of the cache that holds the run, unless the snapshot's own file does, and its
    /// start.
    pub fn stored_at(&self) -> Option<(Option<u64>, u64)> {
        match &*self.place.read() {
            RunLocation::File(_, start) => Some((None, *start)),
            RunLocation::Remote(part, start) => match part.id() {
                PartId::OfSnapshot(_, number) | PartId::OfVolume(_, number) => {
                    Some((Some(number), *start))
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// Where `blocks` lie, if the run is remote.
    pub fn remote_range(&self, blocks: Range<usize>) -> Option<(Arc<dyn RemotePart>, Range<u64>)> {
        let RunLocation::Remote(part, start) = &*self.place.read() else { return None };
        let range = self.bytes_in(blocks);
        Some((Arc::clone(part), start + range.start as u64..start + range.end as u64))
    }

    /// For the blocks from `first` on, which `extent` has at `at`.
    pub(super) fn downloaded(
        &self,
        first: usize,
        extent: &Arc<Extent>,
        at: u64,
        origin: Arc<dyn RemotePart>,
        context: &TaskContext,
    ) -> Result<Self> {
        let (extent, start) = (Arc::clone(extent), at as i64 - i64::from(self.before(first).0));
        Ok(Self {
            place: RwLock::new(RunLocation::Downloaded { extent, start, origin }),
            ends: Arc::clone(&self.ends),
            digest: self.digest,
            _index: reserve_index(&[], Kind::Shuffle, &context.pool)?,
        })
    }

    /// A copy of this process's own, whose blocks have been checked.
    pub fn copy(&self, kind: Kind, context: &TaskContext) -> Result<Arc<Self>> {
        let mut buffer = Buffer::new(&context.pool, kind, self.bytes(), "a run of rows")?;
        self.read_at(0, &mut buffer, context)?;
        self.all()
            .try_for_each(|it| self.verify(it, &buffer[self.bytes_in(it..it + 1)]).map(drop))?;
        let place = RunLocation::Memory(buffer, Arc::clone(&context.pool.spill));
        Self::at(place, self.ends.to_vec(), self.digest, &context.pool)
    }

    /// The same bytes and blocks, in another place.
    pub fn moved_to(
        &self,
        part: &Arc<dyn RemotePart>,
        start: u64,
        pool: &Arc<Pool>,
    ) -> Result<Arc<Self>> {
        Self::remote(part, start, self.ends.to_vec(), self.digest, pool)
    }

    /// Frees the disk under a run that has been copied elsewhere.
    pub fn discard(self: Arc<Self>) {
        if let RunLocation::File(stored, start) = &*self.place.read() {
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

    pub fn footprint_in(&self, blocks: Range<usize>) -> usize {
        self.bytes_in(blocks.clone()).len() + self.rows_in(blocks) * ROW_OVERHEAD_BYTES
    }

    pub fn bytes(&self) -> usize {
        self.bytes_in(self.all()).len()
    }

    pub fn read_at(&self, offset: usize, out: &mut [u8], context: &TaskContext) -> Result<()> {
        match &*self.place.read() {
            RunLocation::Memory(buffer, _) => {
                out.copy_from_slice(&buffer[offset..][..out.len()]);
                Ok(())
            }
            RunLocation::Spill(extent) => extent.read(offset as u64, out),
            RunLocation::Downloaded { extent, start, .. } => {
                extent.read((start + offset as i64) as u64, out)
            }
            RunLocation::File(stored, start) => stored
                .file
                .read_exact_at(out, start + offset as u64)
                .map_err(|cause| match cause.kind() {
                    std::io::ErrorKind::UnexpectedEof => stored.damaged("it is cut short"),
                    _ => Error::io(format_args!("read {}", stored.path.display()), cause),
                }),
            RunLocation::Remote(part, start) => {
                let start = start + offset as u64;
                let range = [(&**part, start..start + out.len() as u64)];
                fetch(range.into_iter(), &context.pool, &context.cancel, |_, at, bytes| {
                    out[at..][..bytes.len()].copy_from_slice(bytes);
                    Ok(())
                })
            }
        }
    }

    /// Reads `blocks` if that needs no wait for the disk. If it does, asks for them and says false.
    pub(super) fn read_if_ready(&self, blocks: Range<usize>, out: &mut [u8]) -> bool {
        let range = self.bytes_in(blocks);
        let place = self.place.read();
        let (file, start) = match &*place {
            RunLocation::Memory(buffer, _) => {
                out.copy_from_slice(&buffer[range]);
                return true;
            }
            RunLocation::Spill(extent) => extent.location(),
            RunLocation::File(stored, start) => (&stored.file, *start),
            RunLocation::Downloaded { extent, start, .. } => {
                let (file, at) = extent.location();
                let offset = (start + range.start as i64) as u64;
                return system::read_if_cached(file, at + offset, out);
            }
            // It is opened for each read, since there may be far more parts than descriptors.
            RunLocation::Remote(part, start) => {
                return part.file().is_some_and(|(path, at)| {
                    let offset = at + start + range.start as u64;
                    File::open(path).is_ok_and(|file| system::read_if_cached(&file, offset, out))
                });
            }
        };
        system::read_if_cached(file, start + range.start as u64, out)
    }

    /// Gives `take` all its bytes in order, with no copy if they are in memory. It must not
    /// reserve any, since that may wait to evict this run.
    #[cfg(feature = "cluster")]
    pub fn in_pieces(
        &self,
        context: &TaskContext,
        take: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        context.cancel.check()?;
        if let RunLocation::Memory(buffer, _) = &*self.place.read() {
            return take(buffer);
        }
        let mut buffer = Buffer::new(&context.pool, Kind::Query, STAGING_BYTES, "a block of rows")?;
        (0..self.bytes()).step_by(STAGING_BYTES).try_for_each(|offset| {
            let piece = &mut buffer[..STAGING_BYTES.min(self.bytes() - offset)];
            self.read_at(offset, piece, context).and_then(|()| take(piece))
        })
    }

    /// The bytes that a run of one block was written from.
    #[cfg(feature = "cluster")]
    pub fn read_only_block(&self, context: &TaskContext) -> Result<(Vec<u8>, Reservation)> {
        let memory = context.pool.reserve(Kind::Query, self.bytes(), "a message of the cluster")?;
        let mut bytes = vec![0; self.bytes()];
        self.read_at(0, &mut bytes, context)?;
        let len = self.verify(0, &bytes)?.len();
        bytes.truncate(len);
        Ok((bytes, memory))
    }

    /// The rows of a block, if they match its checksum.
    pub(super) fn verify<'a>(&self, block: usize, bytes: &'a [u8]) -> Result<&'a [u8]> {
        const MISMATCH: &str = "a block does not match its checksum";
        match sound_rows(block, bytes) {
            Some(rows) => Ok(rows),
            None => Err(match &*self.place.read() {
                RunLocation::File(stored, _) => stored.damaged(MISMATCH),
                RunLocation::Remote(part, _) | RunLocation::Downloaded { origin: part, .. } => {
                    part.damaged(MISMATCH)
                }
                _ => Error::io("read spilled rows", MISMATCH)
                    .with_help("the spill disk may be faulty: name another with --spill-dir"),
            }),
        }
    }
}

impl RunLocation {
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Memory(..) | Self::Remote(..) | Self::Downloaded { .. } => Ok(()),
            Self::Spill(extent) => extent.write(offset as u64, bytes),
            Self::File(stored, start) => stored.write(start + offset as u64, bytes),
        }
    }
}

impl Evictable for Run {
    fn evict(&self) -> Result<()> {
        let mut place = self.place.write();
        if let RunLocation::Memory(buffer, spill) = &*place {
            let extent = spill.allocate(buffer.len() as u64)?;
            extent.write(0, buffer)?;
            *place = RunLocation::Spill(extent);
        }
        Ok(())
    }
}

/// For a short row, a call of `memcpy` costs more than the copy.
#[inline(always)]
fn copy_row(row: &[u8], out: &mut [u8]) {
    #[inline(always)]
    fn both_ends<const BYTES: usize>(row: &[u8], out: &mut [u8]) {
        let last = row.len() - BYTES;
        out[..BYTES].copy_from_slice(&row[..BYTES]);
        out[last..][..BYTES].copy_from_slice(&row[last..][..BYTES]);
    }
    match row.len() {
        8..16 => both_ends::<8>(row, out),
        16..32 => both_ends::<16>(row, out),
        32..64 => both_ends::<32>(row, out),
        _ => out.copy_from_slice(row),
    }
}

pub(super) fn sound_rows(block: usize, bytes: &[u8]) -> Option<&[u8]> {
    let (rows, stored) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
    (checksum(block, rows).to_le_bytes() == *stored).then_some(rows)
}

fn checksum(block: usize, rows: &[u8]) -> u32 {
    // Starting from the block's number catches a sound block in the wrong place.
    let mut hasher = crc32fast::Hasher::new_with_initial(block as u32 + 1);
    hasher.update(rows);
    hasher.finalize()
}

fn reserve_index(ends: &[BlockEnd], kind: Kind, pool: &Arc<Pool>) -> Result<Reservation> {
    pool.reserve(kind, size_of_val(ends) + size_of::<Run>(), "the index of the stored rows")
}

fn choose_place(bytes: usize, target: &Target, context: &TaskContext) -> Result<RunLocation> {
    let kind = match target {
        Target::Temporary(kind) => *kind,
        Target::File(stored) => {
            return Ok(RunLocation::File(
                Arc::clone(stored),
                stored.end.fetch_add(bytes as u64, Ordering::Relaxed),
            ));
        }
    };
    // A third of the pool stays free, so that the next stage seldom has to wait for an eviction.
    let room = context.pool.free_bytes().saturating_sub(context.pool.budget().pool_bytes / 3);
    if bytes <= room.min(context.tuning.resident_bytes) {
        let buffer = Buffer::new(&context.pool, kind, bytes, "a run of rows")?;
        return Ok(RunLocation::Memory(buffer, Arc::clone(&context.pool.spill)));
    }
    Ok(RunLocation::Spill(context.pool.spill.allocate(bytes as u64)?))
}

//! Aligned buffers that are counted in the pool and reused.
//!
//! Large ones are private anonymous mappings, so freeing one returns it to the system whatever
//! allocator the host program uses.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::MmapMut;

use super::{KIB, Kind, Pool, Reservation, show_bytes, system};
use crate::error::{Error, Result};

/// Every buffer, and every tensor in one, starts at a multiple of this.
pub(crate) const ALIGNMENT: usize = 64;
const MIN_MAPPED_BYTES: usize = 128 * KIB;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(super) struct CacheLine([u8; ALIGNMENT]);

pub(super) enum Pages {
    Heap(Vec<CacheLine>),
    Mapped(MmapMut),
}

impl Pages {
    fn allocate(capacity: usize) -> Result<Self> {
        if capacity < MIN_MAPPED_BYTES {
            return Ok(Self::Heap(vec![CacheLine([0; ALIGNMENT]); capacity / ALIGNMENT]));
        }
        let map = MmapMut::map_anon(capacity).map_err(|cause| {
            let size = show_bytes(capacity as u64);
            Error::memory(format!("the system refused {size} of memory: {cause}"))
                .with_help("lower --memory to what this machine can give")
        })?;
        // Rows are read at random, and huge pages save TLB misses. It is only a hint.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self::Mapped(map))
    }

    pub(super) fn capacity(&self) -> usize {
        self.bytes().len()
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice(lines),
            Self::Mapped(map) => map,
        }
    }
}

/// A buffer's pages, waiting to be used again.
pub(super) struct Spare {
    pub pages: Pages,
    pub core: i32,
}

/// Bytes whose first contents are unspecified: a reused buffer is not cleared.
pub(crate) struct Buffer {
    pages: Pages,
    len: usize,
    /// The core that took it, and so the one whose caches are likely to hold it.
    core: i32,
    reservation: Reservation,
}

impl Buffer {
    pub fn new(pool: &Arc<Pool>, kind: Kind, len: usize, what: impl fmt::Display) -> Result<Self> {
        // Sizes come in sixteen steps to each doubling, so that nearly equal buffers can be swapped.
        let step = (1usize << len.max(1).ilog2().saturating_sub(4)).max(ALIGNMENT);
        let capacity = len.div_ceil(step).saturating_mul(step);
        let core = system::current_core();
        let (pages, reservation) = match pool.take_spare(kind, capacity, core) {
            Some(spare) => spare,
            None => {
                let reservation = pool.reserve(kind, capacity, what)?;
                (Pages::allocate(capacity)?, reservation)
            }
        };
        Ok(Self { pages, len, core, reservation })
    }

    pub fn change_kind(&mut self, kind: Kind) {
        self.reservation.change_kind(kind);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages.bytes()[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let bytes: &mut [u8] = match &mut self.pages {
            Pages::Heap(lines) => bytemuck::cast_slice_mut(lines),
            Pages::Mapped(map) => map,
        };
        &mut bytes[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let pages = std::mem::replace(&mut self.pages, Pages::Heap(Vec::new()));
        Arc::clone(self.reservation.pool())
            .keep_spare(Spare { pages, core: self.core }, &mut self.reservation);
    }
}

//! Aligned memory from the system.
//!
//! Large allocations are private anonymous mappings, so freeing one returns it to the system
//! whatever allocator the host program uses.

use memmap2::MmapMut;

use super::budget::{KIB, show_bytes};
use crate::error::{Error, Result};

/// Every buffer, and every tensor in one, starts at a multiple of this.
pub(crate) const ALIGNMENT: usize = 64;

const MIN_MAPPED_BYTES: usize = 128 * KIB;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(super) struct CacheLine([u8; ALIGNMENT]);

pub(super) enum Allocation {
    Heap(Vec<CacheLine>),
    Mapped(MmapMut),
}

impl Allocation {
    pub fn allocate(capacity: usize) -> Result<Self> {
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

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice(lines),
            Self::Mapped(map) => map,
        }
    }
}

/// A buffer's pages, waiting to be used again.
pub(super) struct Spare {
    pub pages: Allocation,
    pub core: i32,
}

//! Aligned buffers that are counted in the pool and reused.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::allocation::{ALIGNMENT, Allocation, Spare};
use super::pool::{Kind, Pool, Reservation};
use super::system;
use crate::error::Result;

/// Bytes whose first contents are unspecified: a reused buffer is not cleared.
pub(crate) struct Buffer {
    pages: Allocation,
    len: usize,
    /// The core that took it, and so the one whose caches are likely to hold it.
    core: i32,
    reservation: Reservation,
}

impl Buffer {
    pub fn new(pool: &Arc<Pool>, kind: Kind, len: usize, what: impl fmt::Display) -> Result<Self> {
        // Sizes come in sixteen steps to each doubling, so that nearly equal buffers can be
        // swapped.
        let step = (1usize << len.max(1).ilog2().saturating_sub(4)).max(ALIGNMENT);
        let capacity = len.div_ceil(step).saturating_mul(step);
        let core = system::current_core();
        let (pages, reservation) = match pool.take_spare(kind, capacity, core) {
            Some(spare) => spare,
            None => {
                let reservation = pool.reserve(kind, capacity, what)?;
                (Allocation::allocate(capacity)?, reservation)
            }
        };
        Ok(Self { pages, len, core, reservation })
    }

    pub fn change_kind(&mut self, kind: Kind) {
        self.reservation.change_kind(kind);
    }

    /// For a holder that counts it by itself. It is still reused when it is dropped.
    pub fn uncounted(mut self) -> Result<Self> {
        self.reservation.resize(0, "").map(|()| self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages.bytes()[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let bytes: &mut [u8] = match &mut self.pages {
            Allocation::Heap(lines) => bytemuck::cast_slice_mut(lines),
            Allocation::Mapped(map) => map,
        };
        &mut bytes[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let pages = std::mem::replace(&mut self.pages, Allocation::Heap(Vec::new()));
        Arc::clone(self.reservation.pool())
            .keep_spare(Spare { pages, core: self.core }, &mut self.reservation);
    }
}

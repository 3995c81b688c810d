//! Rows as bytes, for the snapshot and for everything that spills.
//!
//! A row is one stretch of bytes, so moving it costs one copy whatever its columns are. Rows
//! gather in an [`Arena`], and are written, in any order, as a [`Run`] of checksummed blocks.

mod arena;
mod codec;
mod file;
mod in_place;
mod loaded;
mod narrow;
mod nested;
mod portable;
mod run;
mod size;
mod slots;

pub(crate) use arena::{Arena, ROW_OVERHEAD_BYTES};
pub(crate) use codec::{Codec, plain_type};
pub(crate) use file::{StoredFile, damaged};
pub(crate) use in_place::Items;
pub(crate) use loaded::Loaded;
pub(crate) use portable::{Portable, Unpacker};
pub(crate) use run::{BlockEnd, Run, Target};
pub(crate) use size::{
    array_bytes, batch_bytes, chunk_ranges, least_bytes, range_bytes, row_bytes,
};

use crate::error::Error;

fn malformed() -> Error {
    Error::state("stored rows do not match their schema")
}

fn read_u32(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|bytes| u32::from_le_bytes(*bytes) as usize)
}

/// How many rows ahead of its turn the start of a row is asked for.
const PREFETCH_ROWS: usize = 24;

/// Starts loading the line of the cache in which `bytes` start.
#[inline(always)]
fn prefetch_start(bytes: &[u8]) {
    prefetch(&bytes[..bytes.len().min(1)]);
}

/// Starts loading the first bytes of a row that is about to be read.
#[inline(always)]
pub(crate) fn prefetch(row: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let (start, end) = (row.as_ptr().addr(), row.as_ptr().addr() + row.len().min(512));
        let mut line = start & !63;
        while line < end {
            // SAFETY: a prefetch reads nothing and cannot fault, and every x86-64 processor has it.
            unsafe { _mm_prefetch(row.as_ptr().with_addr(line).cast(), _MM_HINT_T0) };
            line += 64;
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = row;
}

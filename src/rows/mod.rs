//! Rows as bytes, for the snapshot and for everything that spills.
//!
//! A row is one stretch of bytes, so moving it costs one copy whatever its columns are. Rows
//! gather in an [`Arena`], and are written, in any order, as a [`Run`] of checksummed blocks.

mod arena;
mod batches;
mod codec;
mod download;
mod file;
mod in_place;
mod loaded;
mod local_cache;
mod narrow;
mod nested;
mod plain;
mod reader;
mod remote;
mod run;
pub(crate) mod sent;
mod size;
mod slots;

use crate::error::Error;
pub(crate) use arena::{Arena, ROW_OVERHEAD_BYTES};
pub(crate) use batches::{
    appended, batch_of, compact, int64_lists, item_of, nullable, schema_of, untyped, with_columns,
};
pub(crate) use codec::Codec;
pub(crate) use file::{StoredFile, UnsyncedFiles, damaged};
pub(crate) use in_place::Items;
pub(crate) use loaded::LoadedRows;
pub(crate) use local_cache::LocalCache;
pub(crate) use plain::{plain_schema, plain_type};
pub(crate) use reader::RunReader;
pub(crate) use remote::{PartId, RemotePart, Response, fetch};
pub(crate) use run::{BlockEnd, Run, Target};
pub(crate) use size::{
    CHUNK_BYTES, CHUNK_ROWS, array_bytes, batch_bytes, chunk_ranges, decoded_batch_bytes,
    least_bytes, least_row_bytes, most_chunk_rows, range_bytes, row_bytes,
};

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
    prefetch_line(bytes.as_ptr());
}

/// For an item that lies within one line of the cache.
#[inline(always)]
pub(crate) fn prefetch_item<T>(item: &T) {
    prefetch_line(std::ptr::from_ref(item).cast());
}

#[inline(always)]
fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0)
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts loading the first bytes of a row that is about to be read.
#[inline(always)]
pub(crate) fn prefetch(row: &[u8]) {
    let (start, end) = (row.as_ptr().addr(), row.as_ptr().addr() + row.len().min(512));
    let mut line = start & !63;
    while line < end {
        prefetch_line(row.as_ptr().with_addr(line));
        line += 64;
    }
}

//! The budget, the pool that everything reserves from, and the files that take the overflow.
//!
//! A reservation never waits. When it does not fit, the pool frees spare buffers and sends stored
//! rows to disk; if that is not enough it fails, and the caller tries again with fewer threads.

mod allocation;
mod budget;
mod buffer;
mod fault;
mod pool;
mod report;
mod spill;
pub(crate) mod system;

pub(crate) use allocation::ALIGNMENT;
pub use budget::Budget;
pub(crate) use budget::{KIB, MIB, MIN_LIMIT_BYTES, show_bytes};
pub(crate) use buffer::Buffer;
pub(crate) use fault::Fault;
pub(crate) use pool::{Evictable, Kind, Pool, Reservation};
pub use report::{MemoryReport, Usage};
pub(crate) use spill::{Extent, Spill};

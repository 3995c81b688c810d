//! The budget, the pool that everything reserves from, and the files that take the overflow.
//!
//! A reservation never waits. When it does not fit, the pool frees spare buffers and sends stored
//! rows to disk; if that is not enough it fails, and the caller tries again with fewer threads.

mod budget;
mod buffer;
mod fault;
mod pool;
mod spill;
pub(crate) mod system;
mod trim;

pub use budget::Budget;
pub(crate) use budget::{KIB, MIB, MIN_LIMIT_BYTES, show_bytes};
pub(crate) use buffer::{ALIGNMENT, Buffer};
pub(crate) use fault::Fault;
pub(crate) use pool::{Evictable, Kind, Pool, Reservation};
pub use pool::{MemoryReport, Usage};
pub(crate) use spill::{Extent, Spill};

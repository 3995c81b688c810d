#![doc = include_str!("../docs/rust.md")]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
// The stages can hand their work to a cluster in every build. Only that feature has one to give.
#![cfg_attr(not(feature = "cluster"), allow(dead_code, unused_imports))]

#[cfg(not(all(unix, target_endian = "little", target_pointer_width = "64")))]
compile_error!("sql-loader needs a 64-bit, little-endian Unix");

mod batch;
#[cfg(feature = "candle")]
mod candle;
#[cfg(feature = "cluster")]
mod cluster;
mod epoch;
mod error;
mod feed;
mod functions;
#[cfg(test)]
mod fuzz;
mod loader;
mod memory;
mod message;
mod monitor;
mod plan;
mod query;
mod random;
mod rows;
mod secrets;
#[cfg(feature = "cluster")]
mod servers;
mod snapshot;
mod source;
mod spec;
mod tuning;
mod value;
mod warning;
mod work;

pub use batch::{Batch, DType, Element, Tensor, TensorInfo, Text};
/// The version that [`Batch::to_candle`] gives.
#[cfg(feature = "candle")]
pub use candle_core;
pub use epoch::State;
pub use error::{Error, ErrorKind, Result};
pub use functions::function_reference;
pub use loader::{BatchStream, Builder, Closed, Description, Epoch, Loader, Stats};
pub use memory::{Budget, MemoryReport, Usage};
pub use monitor::{Monitor, Progress};
#[cfg(feature = "cluster")]
pub use servers::{Executor, Scheduler};
pub use snapshot::cache::{CacheEntry, clear_cache, list_cache};
pub use spec::Setting;
pub use value::Value;
/// The versions that [`Builder::table`], [`Builder::function`] and [`Tensor::as_slice`] take.
pub use {arrow, datafusion, half};

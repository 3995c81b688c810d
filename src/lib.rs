#![doc = include_str!("../docs/rust.md")]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

#[cfg(not(all(unix, target_endian = "little", target_pointer_width = "64")))]
compile_error!("sql-loader needs a 64-bit, little-endian Unix");

mod bad_rows;
mod batch;
mod build;
mod byte_mask;
#[cfg(feature = "candle")]
mod candle;
mod chunking;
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
mod store;
mod task;
mod tuning;
mod value;
mod warning;
mod wire;

pub use bad_rows::BadRow;
pub use batch::{Axis, Batch, DType, Element, Nulls, Tensor, TensorInfo, Text};
/// The version that [`Batch::to_candle`] gives.
#[cfg(feature = "candle")]
pub use candle_core;
pub use epoch::{Last, State};
pub use error::{Error, ErrorKind, Result};
pub use functions::{ForeignFailure, ForeignFunction, function_reference};
pub use loader::{BatchStream, Builder, Closed, Description, Epoch, Loader, Stats, Transform};
pub use memory::{Budget, MemoryReport, Usage};
pub use monitor::{Monitor, Progress};
#[cfg(feature = "cluster")]
pub use servers::{Executor, Scheduler};
pub use snapshot::CacheEntry;
pub use snapshot::cache::{clear_cache, list_cache};
pub use spec::{Setting, Shuffle};
pub use value::Value;
pub use warning::Warning;
/// The versions that [`Builder::table`], [`Builder::function`] and [`Tensor::as_slice`] take.
pub use {arrow, datafusion, half};

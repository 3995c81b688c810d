mod error;
mod memory;
mod monitor;
mod source;
mod tuning;
mod value;
mod work;

pub use error::{Error, ErrorKind, Result};
pub use memory::{Budget, MemoryReport, Usage};
pub use monitor::{Monitor, Progress};
pub use value::Value;

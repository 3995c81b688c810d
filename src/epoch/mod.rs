//! The arithmetic of an epoch, with no I/O: which block goes to which window, which position to
//! which rank and step, and the state that says how far a run has come.

pub(crate) mod bucket;
mod deal;
mod schedule;
mod state;

pub(crate) use deal::deal;
pub use schedule::Last;
pub(crate) use schedule::{Batching, Division, Schedule, Step};
pub use state::State;
pub(crate) use state::{Cursor, FITTED, Origin, Place, Segment, SourceStamp};

//! The arithmetic of an epoch, with no I/O: which block goes to which window, which rows are drawn
//! and packed together, which position goes to which rank and step, and the state that says how far
//! a run has come.

pub(crate) mod bucket;
mod deal;
mod division;
mod interleave;
mod lanes;
mod phase;
pub(crate) mod pieces;
mod positions;
pub(crate) mod sample;
mod schedule;
mod shares;
mod state;

pub(crate) use deal::{deal, deal_stretches};
pub(crate) use division::Division;
pub use division::Last;
pub(crate) use interleave::{Interleaver, PassLengths, PassSlice};
pub(crate) use lanes::lanes_for;
pub(crate) use phase::MOST_ROWS;
pub(crate) use pieces::{PackMode, Piece};
pub(crate) use schedule::{Batching, Schedule};
pub(crate) use shares::Shares;
pub use state::State;
pub(crate) use state::{Cursor, FITTED, Interleaved, Origin, Place, Segment, SourceStamp};

//! Records one after another, in segments that each lie in memory or in a spill file.

use std::sync::Arc;

use super::MemoryBudget;
use crate::error::{Error, Result};
use crate::memory::{Extent, Kind, Pool, Reservation, Spill};

const OFFSET_BITS: u32 = 20;
const LENGTH_BITS: u32 = 24;
const SEGMENT_BITS: u32 = u64::BITS - OFFSET_BITS - LENGTH_BITS;
/// A segment is closed once it has this much.
const SEGMENT_BYTES: usize = 1 << OFFSET_BITS;
const WHAT: &str = "a part of a table for lookups";

/// A record's segment, its offset there, and its length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RecordAddress(pub u64);

impl RecordAddress {
    fn new(segment: usize, offset: usize, len: usize) -> Self {
        Self(((segment << OFFSET_BITS | offset) << LENGTH_BITS | len) as u64)
    }

    /// In a log whose records all have `len` bytes.
    pub fn of_nth(number: usize, len: usize) -> Self {
        let in_segment = SEGMENT_BYTES.div_ceil(len);
        Self::new(number / in_segment, number % in_segment * len, len)
    }

    pub fn bytes(self) -> usize {
        self.0 as usize % (1 << LENGTH_BITS)
    }

    fn offset(self) -> usize {
        (self.0 >> LENGTH_BITS) as usize % SEGMENT_BYTES
    }

    fn segment(self) -> usize {
        (self.0 >> (LENGTH_BITS + OFFSET_BITS)) as usize
    }
}

enum LogSegment {
    Resident(Box<[u8]>),
    Spilled(Extent),
}

pub(crate) struct RecordLog {
    segments: Vec<LogSegment>,
    open: Vec<u8>,
    memory: Reservation,
    spill: Arc<Spill>,
}

impl RecordLog {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self {
            segments: Vec::new(),
            open: Vec::new(),
            memory: pool.nothing(Kind::Query),
            spill: Arc::clone(&pool.spill),
        }
    }

    /// With no `budget`, the record goes to disk.
    pub fn push(&mut self, record: &[u8], budget: Option<&MemoryBudget>) -> Result<RecordAddress> {
        if record.len() >> LENGTH_BITS > 0 || (self.segments.len() + 1) >> SEGMENT_BITS > 0 {
            return Err(Error::data("a value is over 16 MiB, or all together are over 1 TiB")
                .with_help("join to the table instead"));
        }
        let address = RecordAddress::new(self.segments.len(), self.open.len(), record.len());
        self.open.extend_from_slice(record);
        if self.open.len() >= SEGMENT_BYTES {
            self.close(budget)?;
        }
        Ok(address)
    }

    /// Makes the records so far readable.
    pub fn close(&mut self, budget: Option<&MemoryBudget>) -> Result<()> {
        let bytes = std::mem::take(&mut self.open);
        if bytes.is_empty() {
            return Ok(());
        }
        // The last quarter is for the index of the records, which is read more often.
        let budget = budget.filter(|budget| {
            (budget.left() + self.memory.bytes()) / 4 + bytes.len() <= budget.left()
        });
        if let Some(budget) = budget
            && self.memory.grow(bytes.len(), WHAT).is_ok()
        {
            budget.take(bytes.len());
            self.segments.push(LogSegment::Resident(bytes.as_slice().into()));
            return Ok(());
        }
        let extent = self.spill.allocate(bytes.len() as u64)?;
        extent.write(0, &bytes)?;
        self.segments.push(LogSegment::Spilled(extent));
        Ok(())
    }

    /// The record, if it is in memory.
    #[inline]
    pub fn resident(&self, address: RecordAddress) -> Option<&[u8]> {
        match &self.segments[address.segment()] {
            LogSegment::Resident(bytes) => Some(&bytes[address.offset()..][..address.bytes()]),
            LogSegment::Spilled(_) => None,
        }
    }

    /// `into` is as long as the record.
    pub fn read(&self, address: RecordAddress, into: &mut [u8]) -> Result<()> {
        match &self.segments[address.segment()] {
            LogSegment::Resident(bytes) => {
                into.copy_from_slice(&bytes[address.offset()..][..into.len()]);
                Ok(())
            }
            LogSegment::Spilled(extent) => extent.read(address.offset() as u64, into),
        }
    }
}

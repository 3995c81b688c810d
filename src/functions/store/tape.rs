//! Records one after another, in segments that each lie in memory or in a spill file.

use super::Room;
use crate::error::{Error, Result};
use crate::memory::{Extent, Kind, Reservation};
use crate::work::Work;

const OFFSET_BITS: u32 = 20;
const LENGTH_BITS: u32 = 24;
const SEGMENT_BITS: u32 = u64::BITS - OFFSET_BITS - LENGTH_BITS;
/// A segment is closed once it has this much.
const SEGMENT_BYTES: usize = 1 << OFFSET_BITS;
const WHAT: &str = "a part of a table for lookups";

/// A record's segment, its offset there, and its length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place(pub u64);

impl Place {
    fn new(segment: usize, offset: usize, len: usize) -> Self {
        Self(((segment << OFFSET_BITS | offset) << LENGTH_BITS | len) as u64)
    }

    /// On a tape whose records all have `len` bytes.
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

enum Segment {
    Resident(Box<[u8]>),
    Spilled(Extent),
}

pub(crate) struct Tape {
    segments: Vec<Segment>,
    open: Vec<u8>,
    memory: Reservation,
}

impl Tape {
    pub fn new(work: &Work) -> Self {
        Self { segments: Vec::new(), open: Vec::new(), memory: work.pool.nothing(Kind::Query) }
    }

    /// With no `room`, the record goes to disk.
    pub fn push(&mut self, record: &[u8], room: Option<&Room>, work: &Work) -> Result<Place> {
        if record.len() >> LENGTH_BITS > 0 || (self.segments.len() + 1) >> SEGMENT_BITS > 0 {
            return Err(Error::data("a value is over 16 MiB, or all together are over 1 TiB")
                .with_help("join to the table instead"));
        }
        let place = Place::new(self.segments.len(), self.open.len(), record.len());
        self.open.extend_from_slice(record);
        if self.open.len() >= SEGMENT_BYTES {
            self.close(room, work)?;
        }
        Ok(place)
    }

    /// Makes the records so far readable.
    pub fn close(&mut self, room: Option<&Room>, work: &Work) -> Result<()> {
        let bytes = std::mem::take(&mut self.open);
        if bytes.is_empty() {
            return Ok(());
        }
        // The last quarter is for the index of the records, which is read more often.
        let room = room
            .filter(|room| (room.left() + self.memory.bytes()) / 4 + bytes.len() <= room.left());
        if let Some(room) = room
            && self.memory.grow(bytes.len(), WHAT).is_ok()
        {
            room.take(bytes.len());
            self.segments.push(Segment::Resident(bytes.as_slice().into()));
            return Ok(());
        }
        let extent = work.spill.allocate(bytes.len() as u64)?;
        extent.write(0, &bytes)?;
        self.segments.push(Segment::Spilled(extent));
        Ok(())
    }

    /// The record, if it is in memory.
    #[inline]
    pub fn resident(&self, place: Place) -> Option<&[u8]> {
        match &self.segments[place.segment()] {
            Segment::Resident(bytes) => Some(&bytes[place.offset()..][..place.bytes()]),
            Segment::Spilled(_) => None,
        }
    }

    /// `into` is as long as the record.
    pub fn read(&self, place: Place, into: &mut [u8]) -> Result<()> {
        match &self.segments[place.segment()] {
            Segment::Resident(bytes) => {
                into.copy_from_slice(&bytes[place.offset()..][..into.len()]);
                Ok(())
            }
            Segment::Spilled(extent) => extent.read(place.offset() as u64, into),
        }
    }
}

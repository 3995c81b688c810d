//! A file on the spill disk whose length is known only once it is written.

use std::io::{self, Write};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use crate::error::Result;
use crate::memory::{Extent, KIB, Spill};

const LEAST_PIECE_BYTES: u64 = 64 * KIB as u64;

pub(super) struct SpilledCopy {
    spill: Arc<Spill>,
    expected_bytes: u64,
    /// Each with the offset at which it starts.
    pieces: Vec<(u64, Extent)>,
    room_bytes: u64,
    pub bytes: u64,
    pub hash: Xxh3,
}

impl SpilledCopy {
    pub fn new(spill: Arc<Spill>, expected_bytes: u64) -> Self {
        Self {
            spill,
            expected_bytes,
            pieces: Vec::new(),
            room_bytes: 0,
            bytes: 0,
            hash: Xxh3::new(),
        }
    }

    /// Stores as much of `bytes` as the last piece takes, and says how much that was.
    fn append(&mut self, bytes: &[u8]) -> Result<usize> {
        if self.bytes == self.room_bytes {
            let len = match self.bytes {
                0 if self.expected_bytes > 0 => self.expected_bytes,
                // Few pieces, and little of `max_spill` set aside in vain.
                so_far => LEAST_PIECE_BYTES.max(so_far / 8),
            };
            self.pieces.push((self.bytes, self.spill.allocate(len)?));
            self.room_bytes += len;
        }
        let (start, extent) = &self.pieces[self.pieces.len() - 1];
        let bytes = &bytes[..bytes.len().min((self.room_bytes - self.bytes) as usize)];
        extent.write(self.bytes - start, bytes)?;
        self.hash.update(bytes);
        self.bytes += bytes.len() as u64;
        Ok(bytes.len())
    }

    pub fn read(&self, mut offset: u64, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            let next = self.pieces.partition_point(|(start, _)| *start <= offset);
            let end = self.pieces.get(next).map_or(u64::MAX, |(start, _)| *start);
            let len = (end - offset).min(bytes.len() as u64);
            let ((start, extent), (part, rest)) =
                (&self.pieces[next - 1], bytes.split_at_mut(len as usize));
            extent.read(offset - start, part)?;
            (offset, bytes) = (offset + len, rest);
        }
        Ok(())
    }
}

impl Write for SpilledCopy {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

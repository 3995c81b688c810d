//! Decoded columns that wait on disk, while the other columns of their row group are decoded.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;

use crate::error::Result;
use crate::memory::{Extent, Kind, MIB, Pool, Spill};
use crate::rows::decoded_batch_bytes;
use crate::source::chunk::{Batches, until_error};
use crate::task::CancelToken;

const READ_BUFFER_BYTES: usize = 16 * 1024;

/// Writes `first` and all of `rest` to the spill disk, and gives the same batches from there.
pub(super) fn spool(
    first: RecordBatch,
    rest: impl Iterator<Item = Result<RecordBatch>>,
    pool: &Arc<Pool>,
    cancel: &CancelToken,
) -> Result<Batches> {
    const WHAT: &str = "the columns of a wide table";
    let mut reservation = pool.reserve(Kind::Readers, 2 * MIB, WHAT)?;
    let spool = SpoolFile {
        spill: Arc::clone(&pool.spill),
        unwritten: Vec::new(),
        extents: VecDeque::new(),
        read: 0,
    };
    let mut writer = StreamWriter::try_new(spool, first.schema_ref())?;
    let mut largest = 0;
    for batch in std::iter::once(Ok(first)).chain(rest) {
        cancel.check()?;
        let batch = batch?;
        largest = largest.max(decoded_batch_bytes(&batch, 0..batch.num_rows()));
        writer.write(&batch)?;
    }
    let mut spool = writer.into_inner()?;
    spool.write_out()?;
    reservation.resize(READ_BUFFER_BYTES + largest, WHAT)?;
    let mut reader =
        StreamReader::try_new(io::BufReader::with_capacity(READ_BUFFER_BYTES, spool), None)?;
    Ok(Box::new(until_error(move || {
        let _held = &reservation;
        Ok(reader.next().transpose()?)
    })))
}

/// Bytes that are read back once, in the order written.
struct SpoolFile {
    spill: Arc<Spill>,
    unwritten: Vec<u8>,
    extents: VecDeque<(Extent, usize)>,
    /// How much of the first extent is read.
    read: usize,
}

/// An `io::Error` shows the source of what it wraps, but not that itself, so ours goes one deeper.
fn wrap(error: crate::Error) -> io::Error {
    io::Error::other(ArrowError::ExternalError(Box::new(error)))
}

impl SpoolFile {
    fn write_out(&mut self) -> Result<()> {
        let bytes = std::mem::take(&mut self.unwritten);
        let extent = self.spill.allocate(bytes.len() as u64)?;
        extent.write(0, &bytes)?;
        self.extents.push_back((extent, bytes.len()));
        Ok(())
    }
}

impl Write for SpoolFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unwritten.len() == MIB {
            self.write_out().map_err(wrap)?;
        }
        let len = bytes.len().min(MIB - self.unwritten.len());
        self.unwritten.extend_from_slice(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for SpoolFile {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.extents.pop_front_if(|(_, len)| *len == self.read).is_some() {
            self.read = 0;
        }
        let Some((extent, len)) = self.extents.front() else { return Ok(0) };
        let len = bytes.len().min(len - self.read);
        extent.read(self.read as u64, &mut bytes[..len]).map_err(wrap)?;
        self.read += len;
        Ok(len)
    }
}

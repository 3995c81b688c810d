//! Blocks read back into memory, verified and indexed by row.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;

use super::codec::Codec;
use super::remote::fetch;
use super::run::Run;
use super::size::{chunk_ranges, most_chunk_rows};
use super::{PREFETCH_ROWS, malformed, prefetch_start};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Kind, Reservation};
use crate::task::TaskContext;

pub(crate) struct LoadedRows {
    codec: Arc<Codec>,
    buffer: Buffer,
    /// Where each row starts. Rearranging this rearranges the rows.
    pub starts: Vec<u32>,
    _index: Reservation,
}

impl LoadedRows {
    /// Reads ranges of blocks. `what` names them if they do not fit.
    pub fn read(
        codec: &Arc<Codec>,
        spans: &[(&Run, Range<usize>)],
        kind: Kind,
        what: &str,
        context: &TaskContext,
    ) -> Result<Self> {
        context.cancel.check()?;
        let rows: usize = spans.iter().map(|(run, blocks)| run.rows_in(blocks.clone())).sum();
        let bytes: usize =
            spans.iter().map(|(run, blocks)| run.bytes_in(blocks.clone()).len()).sum();
        if bytes > u32::MAX as usize {
            return Err(Error::data(format!("{what} is over the limit of 4 GiB"))
                .with_help("use smaller rows"));
        }
        let mut buffer = Buffer::new(&context.pool, kind, bytes, what)?;
        let index = context.pool.reserve(kind, rows * size_of::<u32>(), what)?;
        let mut starts = vec![0; rows];

        // What the disk must fetch is asked for first and awaited last, so that it works in
        // parallel.
        let mut waiting = Vec::new();
        let (mut offset, mut row) = (0, 0);
        for (run, blocks) in spans {
            let place = (offset..offset + run.bytes_in(blocks.clone()).len(), row);
            (offset, row) = (place.0.end, row + run.rows_in(blocks.clone()));
            if run.read_if_ready(blocks.clone(), &mut buffer[place.0.clone()]) {
                index_rows(
                    codec,
                    run,
                    blocks.clone(),
                    &buffer,
                    place.0.start,
                    &mut starts[place.1..],
                )?;
            } else {
                waiting.push((run, blocks, place));
            }
        }
        let remote: Vec<_> = (waiting.iter())
            .filter_map(|&(run, blocks, ref place)| {
                Some((run.remote_range(blocks.clone())?, place.0.start))
            })
            .collect();
        let requests = remote.iter().map(|((part, range), _)| (&**part, range.clone()));
        fetch(requests, &context.pool, &context.cancel, |index, offset, bytes| {
            buffer[remote[index].1 + offset..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        })?;
        for (run, blocks, (range, row)) in waiting {
            context.cancel.check()?;
            if run.remote_range(blocks.clone()).is_none() {
                run.read_at(
                    run.bytes_in(blocks.clone()).start,
                    &mut buffer[range.clone()],
                    context,
                )?;
            }
            index_rows(codec, run, blocks.clone(), &buffer, range.start, &mut starts[row..])?;
        }
        Ok(Self { codec: Arc::clone(codec), buffer, starts, _index: index })
    }

    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    #[inline]
    pub fn row_at(&self, start: u32) -> &[u8] {
        self.codec.first_row(&self.buffer[start as usize..]).unwrap_or_default()
    }

    /// Starts loading the row at this place of `starts`, if there is one.
    #[inline]
    pub fn prefetch(&self, place: usize) {
        if let Some(&start) = self.starts.get(place) {
            prefetch_start(&self.buffer[start as usize..]);
        }
    }

    /// Appends the rows at these places of `starts`.
    pub fn append_rows<'a>(&'a self, range: Range<usize>, rows: &mut Vec<&'a [u8]>) {
        let (bytes, codec) = (&*self.buffer, &*self.codec);
        let starts = self.starts[range.clone()].iter().map(|&start| start as usize);
        if let Some(len) = codec.fixed_bytes() {
            return rows.extend(starts.map(|start| &bytes[start..][..len]));
        }
        rows.extend(starts.zip(range).map(|(start, place)| {
            if let Some(&coming) = self.starts.get(place + PREFETCH_ROWS) {
                prefetch_start(&bytes[coming as usize..]);
            }
            codec.first_row(&bytes[start..]).unwrap_or_default()
        }));
    }

    pub fn decode(&self, range: Range<usize>) -> Result<RecordBatch> {
        let mut rows = Vec::new();
        self.append_rows(range, &mut rows);
        self.codec.decode(&rows)
    }

    /// Decodes all the rows, a chunk at a time.
    pub fn chunks(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        let ranges = match self.codec.fixed_bytes() {
            Some(len) => {
                let (rows, step) = (self.starts.len(), most_chunk_rows(len));
                (0..rows).step_by(step).map(|start| start..rows.min(start + step)).collect()
            }
            None => chunk_ranges(self.starts.iter().map(|&start| self.row_at(start).len())),
        };
        ranges.into_iter().map(|range| self.decode(range))
    }
}

/// Verifies the blocks that `buffer` holds from `offset`, and notes where their rows start.
fn index_rows(
    codec: &Codec,
    run: &Run,
    blocks: Range<usize>,
    buffer: &[u8],
    mut offset: usize,
    starts: &mut [u32],
) -> Result<()> {
    let mut starts = starts.iter_mut();
    for block in blocks {
        let len = run.bytes_in(block..block + 1).len();
        let rows = run.verify(block, &buffer[offset..offset + len])?;
        let mut at = 0;
        for start in starts.by_ref().take(run.rows_in(block..block + 1)) {
            *start = (offset + at) as u32;
            at += codec.first_row(&rows[at..]).ok_or_else(malformed)?.len();
        }
        if at != rows.len() {
            return Err(malformed());
        }
        offset += len;
    }
    Ok(())
}

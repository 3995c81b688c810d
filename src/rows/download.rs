//! Copies stretches of runs from a store to the spill disk.

use std::ops::Range;
use std::sync::Arc;

use super::local_cache::LocalCache;
use super::remote::fetch;
use super::run::Run;
use crate::error::{Error, Result};
use crate::task::TaskContext;

impl Run {
    /// Copies `spans` of remote runs to the spill disk. Each result can give only its span's
    /// blocks. Those that `kept` has are not fetched, and the others go there too.
    pub fn download(
        spans: &[(&Self, Range<usize>)],
        kept: Option<&LocalCache>,
        context: &TaskContext,
    ) -> Result<Vec<Self>> {
        let ranges = spans.iter().map(|(run, blocks)| run.remote_range(blocks.clone()));
        let ranges: Vec<_> = (ranges.collect::<Option<_>>())
            .ok_or_else(|| Error::internal("a run to download is not remote"))?;
        let lens = ranges.iter().map(|(_, range)| range.end - range.start);
        let extent = Arc::new(context.pool.spill.allocate(lens.clone().sum())?);
        let starts: Vec<_> =
            lens.scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect();
        // Each with its span, and as bytes of its run.
        let mut missing = Vec::new();
        let place = |span: usize, offset: usize| {
            starts[span] + (offset - spans[span].0.bytes_in(spans[span].1.clone()).start) as u64
        };
        for (span, (run, blocks)) in spans.iter().enumerate() {
            let mut take = |offset, bytes: &[u8]| extent.write(place(span, offset), bytes);
            let lacking = match kept {
                Some(kept) => kept.read(run, blocks.clone(), &mut take, context)?,
                None => vec![blocks.clone()],
            };
            missing.extend(lacking.into_iter().map(|blocks| (span, run.bytes_in(blocks))));
        }
        let requests = missing.iter().map(|(span, bytes)| {
            let (part, whole) = &ranges[*span];
            let start = whole.start + place(*span, bytes.start) - starts[*span];
            (&**part, start..start + bytes.len() as u64)
        });
        fetch(requests, &context.pool, &context.cancel, |index, offset, bytes| {
            let (span, offset) = (missing[index].0, missing[index].1.start + offset);
            kept.inspect(|kept| kept.write(spans[span].0, offset, bytes, context));
            extent.write(place(span, offset), bytes)
        })?;
        let copies = spans.iter().zip(ranges).zip(starts);
        copies
            .map(|(((run, blocks), range), at)| {
                run.downloaded(blocks.start, &extent, at, range.0, context)
            })
            .collect()
    }
}

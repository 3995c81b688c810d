//! An ordered snapshot as a relation again.

use std::ops::Range;
use std::sync::Arc;

use super::Snapshot;
use crate::memory::Kind;
use crate::query::Relation;
use crate::rows::Loaded;
use crate::work::CHUNK_BYTES;

impl Snapshot {
    /// The rows at `positions` of the stored order, as one piece.
    pub fn in_order(self: &Arc<Self>, positions: Range<u64>) -> Relation {
        let bytes = self.bytes() / self.rows().max(1) * (positions.end - positions.start);
        let snapshot = Arc::clone(self);
        Relation::new(self.codec.schema(), 1, bytes, move |_, work, sink| {
            let mut end = 0;
            for run in snapshot.runs() {
                let blocks = run.all().len();
                let step = (CHUNK_BYTES * blocks / run.bytes_in(run.all()).len().max(1)).max(1);
                for first in (0..blocks).step_by(step) {
                    let (span, start) = (first..blocks.min(first + step), end);
                    end += run.rows_in(span.clone()) as u64;
                    let [from, to] = [positions.start, positions.end]
                        .map(|at| (at.clamp(start, end) - start) as usize);
                    if from < to {
                        let spans = [(&**run, span)];
                        let loaded = Loaded::read(
                            &snapshot.codec,
                            &spans,
                            Kind::Query,
                            "stored rows",
                            work,
                        )?;
                        sink(loaded.decode(from..to)?)?;
                    }
                }
            }
            Ok(())
        })
    }
}

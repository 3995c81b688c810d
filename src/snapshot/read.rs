//! An ordered snapshot as a relation again.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Snapshot;
use crate::memory::Kind;
use crate::query::{Flow, Operator, Relation, Sink};
use crate::rows::{CHUNK_BYTES, LoadedRows};
use crate::task::TaskContext;
use crate::wire;

impl Snapshot {
    /// The rows at `positions` of the stored order, as one partition.
    pub fn in_order(self: &Arc<Self>, positions: Range<u64>) -> Relation {
        let bytes = self.bytes() / self.rows().max(1) * (positions.end - positions.start);
        Relation::new(
            self.codec.schema(),
            1,
            bytes,
            ReadSnapshot { snapshot: Arc::clone(self), positions },
        )
    }
}

#[derive(Deserialize, Serialize)]
struct ReadSnapshot {
    #[serde(with = "wire::shared")]
    snapshot: Arc<Snapshot>,
    positions: Range<u64>,
}

#[typetag::serde]
impl Operator for ReadSnapshot {
    fn run(&self, _: usize, context: &TaskContext, sink: Sink) -> Flow {
        let Self { snapshot, positions } = self;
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
                    let loaded = LoadedRows::read(
                        &snapshot.codec,
                        &spans,
                        Kind::Query,
                        "stored rows",
                        context,
                    )?;
                    sink(loaded.decode(from..to)?)?;
                }
            }
        }
        Ok(())
    }
}

//! Where in a snapshot the rows of `skip_rows` are.

use std::collections::BTreeMap;
use std::ops::Range;

use super::provenance::{PlaceIndex, RunOrigin, within};
use super::{Snapshot, StoredRun};
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::task::TaskContext;

pub(crate) struct SkippedRows {
    /// In rising order.
    numbers: Vec<u64>,
    /// Their indexes in each run, unless the snapshot stores its rows' numbers.
    indexes: BTreeMap<RunOrigin, Vec<u32>>,
    _memory: Reservation,
}

impl SkippedRows {
    /// `places` are sorted, and `snapshot` has them all.
    pub fn new(
        snapshot: &Snapshot,
        places: &[u64],
        threads: usize,
        context: &TaskContext,
    ) -> Result<Self> {
        /// A number, and an index for each time that the rows are written.
        const BYTES: usize = 20;
        let _memory = context.pool.reserve(Kind::Shuffle, places.len() * BYTES, "skip_rows")?;
        let provenance = snapshot.provenance(context)?;
        let index = PlaceIndex::new(&provenance.partitions);
        let numbers: Vec<_> = places.iter().map(|&place| index.number(place)).collect();
        let runs = snapshot.stored_runs().map(StoredRun::shape);
        let indexes = match snapshot.arrangement.numbering {
            Some(_) => BTreeMap::new(),
            None => provenance.indexes(runs, &numbers, &context.threads(threads))?,
        };
        Ok(Self { numbers, indexes, _memory })
    }

    pub(super) fn has(&self, number: u64) -> bool {
        self.numbers.binary_search(&number).is_ok()
    }

    /// Those among `rows` of `run`.
    pub(super) fn in_run(&self, run: &StoredRun, rows: Range<u32>) -> &[u32] {
        self.indexes.get(&run.origin).map_or(&[], |all| within(all, rows))
    }
}

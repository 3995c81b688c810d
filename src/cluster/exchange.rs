//! How rows get from the tasks of one stage to those of the next.

use std::sync::Arc;

use super::files::BuildFiles;
use crate::error::Result;
use crate::rows::{PartId, RemotePart, Run, RunReader};
use crate::snapshot::random_number;
use crate::task::TaskContext;

pub(super) trait Exchange: Send + Sync {
    /// A name that no other writer has.
    fn new_part(&self) -> PartId;

    /// Stores `runs` end to end.
    fn write(&self, part: PartId, runs: &[Arc<Run>], context: &TaskContext) -> Result<()>;

    fn open(&self, part: PartId) -> Arc<dyn RemotePart>;
}

/// Through the cache, where the parts of the last stage then stay as the snapshot.
impl Exchange for BuildFiles {
    fn new_part(&self) -> PartId {
        PartId { key: self.key, number: random_number() }
    }

    fn write(&self, part: PartId, runs: &[Arc<Run>], context: &TaskContext) -> Result<()> {
        let len = runs.iter().map(|run| run.bytes() as u64).sum();
        let mut reader = RunReader::new(runs.to_vec());
        self.cache.write_part(part.number, len, &context.cancel, |out| {
            reader.fill(out, context).map(drop)
        })?;
        // The client may have tidied up meanwhile.
        self.check_announced(&context.cancel).inspect_err(|_| self.cache.remove_part(part.number))
    }

    fn open(&self, part: PartId) -> Arc<dyn RemotePart> {
        self.cache.of_key(part.key).part(part.number)
    }
}

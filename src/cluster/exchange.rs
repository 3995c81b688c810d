//! How rows get from the tasks of one stage to those of the next.

use std::sync::Arc;

use super::files::BuildFiles;
use crate::error::Result;
use crate::rows::{PartId, RemotePart, Run};
use crate::snapshot::CacheFiles;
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
        PartId { key: self.key, number: CacheFiles::random_number() }
    }

    fn write(&self, part: PartId, runs: &[Arc<Run>], context: &TaskContext) -> Result<()> {
        let (len, mut index, mut offset) = (runs.iter().map(|run| run.bytes() as u64).sum(), 0, 0);
        self.cache.write_part(part.number, len, &context.cancel, |mut out| {
            while !out.is_empty() {
                let run = &runs[index];
                let (now, rest) = out.split_at_mut(out.len().min(run.bytes() - offset));
                run.read_at(offset, now, context)?;
                (out, offset) = (rest, offset + now.len());
                if offset == run.bytes() {
                    (index, offset) = (index + 1, 0);
                }
            }
            Ok(())
        })?;
        // The client may have tidied up meanwhile.
        self.check_announced(&context.cancel).inspect_err(|_| self.cache.remove_part(part.number))
    }

    fn open(&self, part: PartId) -> Arc<dyn RemotePart> {
        self.cache.of_key(part.key).part(part.number)
    }
}

//! Finding or building shards as a stage, for a cluster. Its scheduler deals the tasks, so they
//! need no claims.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::file::{BuiltShard, ShardFile, runs_of};
use super::{ShardCache, ShardWriter};
use crate::batch::Cuts;
use crate::error::{Error, Result};
use crate::snapshot::cache_files::{CacheFiles, SHARD, shard_file};
use crate::snapshot::{Snapshot, StoredRun, TaskRuns, evict};
use crate::task::{Driver, Memo, Stage, TaskContext, register_stage};
use crate::wire;

impl ShardCache {
    pub(super) fn obtain_as_a_stage(
        &self,
        keys: &[u128],
        like: &Snapshot,
        writer: Arc<dyn ShardWriter>,
        driver: &Driver,
    ) -> Result<Vec<TaskRuns>> {
        let listed = self.protect(keys, &driver.context)?;
        let shards = keys.iter().map(|key| (*key, listed.get(key).copied())).collect();
        let (cache, like, files) = (self.path.clone(), like.with_sections([]), Memo::default());
        let obtained =
            driver.run(&ObtainShards { cache, owner: self.owner, shards, like, writer, files });
        evict::remove_drafts(&self.folder, self.owner);
        let counts = &mut self.held.lock().counts;
        let count = |(runs, cuts, is_new)| {
            *(if is_new { &mut counts.built } else { &mut counts.reused }) += 1;
            // This process has counted none of them.
            counts.reused_cuts = counts.reused_cuts.plus(cuts);
            runs
        };
        Ok(obtained?.into_iter().map(count).collect())
    }
}

/// A task gives its shard's runs, what was cut from them, and whether it built it.
#[derive(Deserialize, Serialize)]
struct ObtainShards {
    cache: PathBuf,
    owner: u64,
    /// Each key, with the length of its shard if that is there.
    shards: Vec<(u128, Option<u64>)>,
    like: Snapshot,
    #[serde(with = "wire::shared")]
    writer: Arc<dyn ShardWriter>,
    #[serde(skip)]
    files: Memo<CacheFiles>,
}

register_stage!(ObtainShards);

impl Stage for ObtainShards {
    type Output = (TaskRuns, Cuts, bool);

    fn tasks(&self) -> usize {
        self.shards.len()
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let (key, listed) = self.shards[task];
        let files = self.files.get_or_make(|| CacheFiles::open(&self.cache, 0, &context.pool))?;
        let (files, folder) = (files.of_key(key), &files.dir.shards());
        let shard = ShardFile { files, folder, like: &self.like, context };
        let open = |len: Option<u64>, is_new| {
            let found = len.map(|len| shard.open(len)).transpose()?.flatten();
            Ok::<_, Error>(
                found.map(|found| (found.cuts, runs_of(found))).map(|it| (it.1, it.0, is_new)),
            )
        };
        if let Some(found) = open(listed, false)? {
            return Ok(found);
        }
        let Some(BuiltShard { mut runs, cuts, .. }) =
            shard.build(self.owner, &|target| self.writer.write(task, target, context))?
        else {
            let name = shard.files.name(SHARD);
            let gone =
                || Error::io(format_args!("publish {}", folder.location(&name)), "it was removed");
            return open(folder.find(&name, &context.cancel)?, true)?.ok_or_else(gone);
        };
        // After an upload, they are still this process's own copies.
        let file = shard_file(folder, key);
        let in_file = |run: &StoredRun| {
            let mut starts = run.in_shard.into_iter().flat_map(|it| it.starts).flatten();
            run.try_map(|own| own.moved_to(&file, starts.next().unwrap_or(0), &context.pool))
        };
        runs.runs = runs.runs.iter().map(in_file).collect::<Result<_>>()?;
        Ok((runs, cuts, true))
    }
}

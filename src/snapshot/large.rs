//! Mixes a large snapshot until each run is a uniform sample of all its rows.
//!
//! An epoch can then make a window of a few long stretches of runs, in place of a block of every
//! run. So its requests are large, and it needs the index of only one volume at a time.

use std::hash::Hash;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::blocks::window_count;
use super::cache_files::CacheFiles;
use super::mix::{Destination, Mixer, chance_of_sharing_a_block, strided};
use super::provenance::Provenance;
use super::shards::ShardCache;
use super::{RowOrder, Snapshot, StoredRun, Volume, volume};
use crate::error::{ErrorKind, Result};
use crate::rows::Target;
use crate::task::Driver;
use crate::tuning::Tuning;

/// So many groups are one stage, whose indexes each executor holds.
const STAGE_GROUPS: usize = 8;
/// A volume's runs have no more blocks than this, which keeps its index small.
const VOLUME_BLOCKS: usize = 64;

/// How a number of windows is mixed.
#[derive(Clone, Copy)]
pub(super) struct MixingPlan {
    /// In each pass. Those of the last are the volumes.
    pub groups: usize,
    pub passes: u64,
    pub block_bytes: usize,
}

impl MixingPlan {
    /// `together` is the chance that two rows of one run share a block.
    pub fn new(windows: usize, together: f64, tuning: &Tuning) -> Self {
        /// Neighbours in the source are to share a run at most so many times as often as chance.
        const MOST_ODDS: f64 = 1.5;
        let groups = windows.div_ceil((tuning.run_bytes / tuning.block_bytes).max(2));
        let outputs = (windows as f64 / groups as f64).max(2.0);
        let (mut odds, mut passes) = (together.max(1.0 / outputs) * windows as f64, 1);
        while odds > MOST_ODDS {
            (odds, passes) = (odds / outputs, passes + 1);
        }
        Self {
            groups,
            passes,
            block_bytes: tuning.block_bytes.max(tuning.run_bytes / VOLUME_BLOCKS),
        }
    }
}

impl Snapshot {
    pub fn needs_volumes(&self, tuning: &Tuning) -> bool {
        self.arrangement.order == RowOrder::Shuffled
            && matches!(&self.sections[..], [runs] if window_count(runs, tuning) > tuning.large_windows)
    }

    /// The volumes go to `shards`, if there are any, for the snapshot `key`. All else goes to
    /// `target`.
    pub fn into_volumes(
        mut self,
        key: u128,
        target: &Target,
        shards: Option<&ShardCache>,
        driver: &Driver,
    ) -> Result<Self> {
        let (_stage, context) = (driver.enter("shuffling again"), &driver.context);
        let mut runs = self.sections.pop().unwrap_or_default();
        let windows = window_count(&runs, driver.tuning());
        let plan = MixingPlan::new(windows, chance_of_sharing_a_block(&runs), driver.tuning());
        let mut mixer = Mixer::new(&self, target, None, driver);
        for pass in 1..plan.passes {
            let mut groups = strided(std::mem::take(&mut runs), plan.groups, pass).into_iter();
            while groups.len() > 0 {
                let some = groups.by_ref().take(STAGE_GROUPS).map(|it| (it, Destination::NextPass));
                let some = some.map(|(group, to)| (mixer.enlist(group), to)).collect();
                runs.extend(mixer.run(some, driver.tuning().block_bytes)?.concat());
            }
        }

        let groups = strided(runs, plan.groups, plan.passes);
        let keys: Vec<_> = groups.iter().map(|(name, runs)| volume_key(key, name, runs)).collect();
        let cache = shards.map(|it| it.for_volumes(key, &keys, context)).transpose()?;
        let (mut volumes, mut groups) = (Vec::new(), groups.into_iter().zip(keys.iter().copied()));
        while groups.len() > 0 {
            let (mut found, mut missing) = (Vec::new(), Vec::new());
            for (group, key) in groups.by_ref().take(STAGE_GROUPS) {
                let (group, stored) =
                    (mixer.enlist(group), self.finished_volume(cache.as_ref(), key, driver)?);
                if stored.is_none() {
                    let to = shards.map_or(Destination::Snapshot, |it| {
                        Destination::Volume(it.path().into(), key)
                    });
                    missing.push((group, to));
                }
                found.push((key, stored));
            }
            let mut made = mixer.run(missing, plan.block_bytes)?.into_iter();
            for (key, stored) in found {
                let is_new = stored.is_none();
                let runs = stored.unwrap_or_else(|| self.with_sections(made.next()));
                if let Some(cache) = cache.as_ref().filter(|_| is_new) {
                    volume::write_head(&cache.volume(key), &runs, context)?;
                }
                let open = Volume::new(key, runs);
                volumes
                    .push(cache.as_ref().map_or(open.clone(), |it| Volume::stored(open.entry, it)));
            }
        }

        let partitions = self.provenance(context)?.partitions.clone();
        let provenance = Provenance { partitions, groups: mixer.groups };
        let large = Self { volumes: vec![volumes], ..self.with_sections([]) };
        let Some(cache) = cache else { return Ok(large.with_provenance(provenance)) };
        volume::write_provenance(&cache.volume(keys[0]), &provenance, context).map(|()| large)
    }

    /// As an earlier build, which was killed or has lost another volume, left it.
    fn finished_volume(
        &self,
        cache: Option<&Arc<CacheFiles>>,
        key: u128,
        driver: &Driver,
    ) -> Result<Option<Self>> {
        match cache.map(|cache| volume::read_head(&cache.volume(key), self, &driver.context)) {
            Some(Err(error)) if error.kind() == ErrorKind::State => Ok(None),
            found => found.transpose().map(Option::flatten),
        }
    }
}

/// With the rows' checksums, since two builds of a query that calls `uuid()` must not be combined.
fn volume_key(snapshot: u128, name: &[u64; 2], runs: &[StoredRun]) -> u128 {
    let mut hash = Xxh3::new();
    (snapshot, name).hash(&mut hash);
    runs.iter().for_each(|run| run.rows.digest.hash(&mut hash));
    hash.digest128()
}

//! Which rows are kept in shards, and under what keys.

use super::Build;
use crate::error::Result;
use crate::plan::Fingerprint;
use crate::query::Relation;
use crate::snapshot::{PartitionKeys, ShardCache, keep_chunks};
use crate::source::{FileGroup, ScannedFiles, place_type};
use crate::task::{Driver, TaskContext};

impl Build {
    /// For the runs that the snapshot has of each partition of `rows`, if shards can hold them.
    pub(super) fn keys_of_snapshot(
        &self,
        rows: &Relation,
        shards: &ShardCache,
        context: &TaskContext,
    ) -> Result<Option<PartitionKeys>> {
        let (arrangement, numbers) = (self.plan.arrangement, rows.numbers_in_files());
        let length = self.settings.pack.filter(|_| !arrangement.packs);
        let layout = format!(
            "({}, {:?}, {length:?}, {:?})",
            arrangement.key(),
            rows.widths,
            context.tuning.order_key()
        );
        let purpose = |partition: usize| {
            // The numbers of rows have that of their partition in them.
            let numbered = arrangement.numbering.map_or(String::new(), |_| partition.to_string());
            // Those of a progressive build must say how they were made: no plan is run on them.
            let kind = if self.plan.is_progressive { "named runs" } else { "runs" };
            format!("{kind} {} {layout}{numbered}", numbers[partition])
        };
        self.keys_of(rows, shards, &purpose, &|_, _| true, context)
    }

    /// `rows` from the cache's shards, where keeping them there pays: they are parsed from text or
    /// tokenized, and are not few.
    pub(super) fn reuse(
        &self,
        rows: Relation,
        shards: Option<&ShardCache>,
        driver: &Driver,
    ) -> Result<Relation> {
        let context = &driver.context;
        // A row's place is told by its file's number, which another file can move.
        let has_places = rows.schema.fields().iter().any(|it| *it.data_type() == place_type());
        let Some(shards) = shards.filter(|_| !has_places) else { return Ok(rows) };
        let pays = |scans: &[ScannedFiles], is_costly: bool| {
            let bytes: u64 = scans.iter().flat_map(|it| &it.groups).map(FileGroup::bytes).sum();
            (is_costly || scans.iter().all(|scan| scan.are_parsed))
                && bytes >= context.tuning.partition_bytes as u64 / 8
        };
        match self.keys_of(&rows, shards, &|_| "chunks".into(), &pays, context)? {
            Some(keys) => keep_chunks(rows, &keys, shards, driver),
            None => Ok(rows),
        }
    }

    /// `purpose` says how a partition's rows are stored.
    fn keys_of(
        &self,
        rows: &Relation,
        shards: &ShardCache,
        purpose: &dyn Fn(usize) -> String,
        pays: &dyn Fn(&[ScannedFiles], bool) -> bool,
        context: &TaskContext,
    ) -> Result<Option<PartitionKeys>> {
        let Some(row_wise) = &rows.row_wise else { return Ok(None) };
        let Some(key) = self.plan.row_wise_key(row_wise)? else { return Ok(None) };
        let scans: Vec<_> = row_wise.scans.iter().filter_map(|(_, scan)| scan.files()).collect();
        if !pays(&scans, key.is_costly) {
            return Ok(None);
        }
        let of_plan = |partition: usize| {
            let drawn_by = if key.draws { partition } else { 0 };
            Fingerprint::default().add(key.hash).add(drawn_by).add(purpose(partition)).number()
        };
        shards.keys_of(&scans, &of_plan, key.is_costly, context).map(Some)
    }
}

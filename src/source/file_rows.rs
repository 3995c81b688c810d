//! Which row of which file a row of a scan is.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::file::Files;
use super::format::{FileSplit, Format, ScanRequest};
use super::table::FileRow;
use crate::error::Result;
use crate::task::Threads;

pub(super) struct RowFinder<'a> {
    pub files: &'a Files,
    pub format: &'a dyn Format,
    pub wanted: &'a ScanRequest,
    pub splits: &'a [FileSplit],
    pub partitions: &'a [Range<usize>],
}

impl RowFinder<'_> {
    /// As [`Scan::file_rows`](super::Scan::file_rows).
    pub fn find(
        &self,
        rows: &[(usize, u64)],
        counts: Option<&[u64]>,
        threads: &Threads,
    ) -> Result<Vec<Option<FileRow>>> {
        let alone = self.partitions.iter().zip(counts.unwrap_or_default());
        let alone = alone.filter(|(splits, _)| splits.len() == 1);
        let mut known: BTreeMap<_, _> = alone.map(|(splits, &rows)| (splits.start, rows)).collect();
        // What is in no other split of its partition is in the last, which need not be counted.
        let but_last = |&(partition, _): &(usize, u64)| {
            self.partitions[partition].start..self.partitions[partition].end - 1
        };
        let mut passing = BTreeMap::new();
        self.count(rows.iter().flat_map(but_last), true, &mut passing, threads)?;
        let in_split = |row: &(usize, u64)| {
            let (mut splits, mut rest) = (but_last(row), row.1);
            while !splits.is_empty() && rest >= passing[&splits.start] {
                rest -= passing[&splits.start];
                splits.start += 1;
            }
            (splits.start, rest)
        };
        let rows: Vec<_> = rows.iter().map(in_split).collect();
        // A filter leaves a split out whole, or not at all.
        known.extend(passing.into_iter().filter(|it| it.1 > 0));
        let before = |split: usize| {
            self.splits.partition_point(|other| other.file < self.splits[split].file)..split
        };
        let splits = BTreeSet::from_iter(rows.iter().map(|row| row.0));
        self.count(splits.iter().copied().flat_map(before), false, &mut known, threads)?;
        let starts = splits.into_iter().map(|it| (it, before(it).map(|own| known[&own]).sum()));
        let starts: BTreeMap<_, u64> = starts.collect();
        let found = |(split, row): (usize, u64)| {
            Some(FileRow {
                file: self.files[self.splits[split].file].to_string(),
                row: self.format.number_in_file(self.splits[split].file, starts[&split] + row),
            })
        };
        Ok(rows.into_iter().map(found).collect())
    }

    /// Adds the rows of those of `splits` that are not `known`, with the scan's filter or without.
    fn count(
        &self,
        splits: impl Iterator<Item = usize>,
        filters: bool,
        known: &mut BTreeMap<usize, u64>,
        threads: &Threads,
    ) -> Result<()> {
        let splits =
            Vec::from_iter(BTreeSet::from_iter(splits.filter(|it| !known.contains_key(it))));
        let filter = self.wanted.filter.clone().filter(|_| filters);
        let no_columns =
            ScanRequest { filter, ..ScanRequest::no_columns(Arc::clone(&self.wanted.table)) };
        let counts = threads.map(splits.len(), |index, threads| {
            let split = &self.splits[splits[index]];
            let batches =
                self.format.read(split, &self.files[split.file], &no_columns, &threads.cancel)?;
            batches.map(|batch| Ok(batch?.num_rows() as u64)).sum::<Result<u64>>()
        })?;
        known.extend(splits.into_iter().zip(counts));
        Ok(())
    }
}

//! A read of some columns of many files, in partitions.

use std::collections::HashSet;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{concat_batches, take};
use arrow::datatypes::Schema;
use xxhash_rust::xxh3::Xxh3;

use super::chunk::{self, Batches, until_error};
use super::conform::conform;
use super::file::{ReadAhead, SourceFile};
use super::file_group::{FileGroup, ScannedFiles};
use super::file_rows::RowFinder;
use super::format::{FileSplit, Format, ScanRequest};
use super::partitioning::Partitioning;
use super::table::{FileRow, Scan};
use super::tensor::shaped_batch;
use super::{hive, schema};
use crate::chunking::groups_by_size;
use crate::error::{Error, Result};
use crate::memory::{self, Reservation};
use crate::rows::{
    CHUNK_BYTES, decoded_batch_bytes, least_bytes, least_row_bytes, most_chunk_rows,
};
use crate::task::{CancelToken, Threads};

/// Opening a file costs about as much as reading this many bytes.
const OPENING_BYTES: u64 = 16 * 1024;

pub(super) struct ScannedTable {
    pub files: Vec<Arc<SourceFile>>,
    pub format: Arc<dyn Format>,
    pub call: Arc<str>,
    /// The columns after these come from the names of folders.
    pub stored_columns: usize,
}

pub(super) struct FileScan(Arc<ScanPlan>);

struct ScanPlan {
    table: ScannedTable,
    columns: Vec<usize>,
    wanted: ScanRequest,
    splits: Vec<FileSplit>,
    /// The splits of each large file, and of each run of small ones.
    groups: Vec<Range<usize>>,
    partitions: Vec<Range<usize>>,
    is_by_file: bool,
}

impl FileScan {
    /// `passing` are the files that the filter leaves.
    pub fn new(
        table: ScannedTable,
        passing: &[usize],
        columns: &[usize],
        wanted: ScanRequest,
        mut partitioning: Partitioning,
    ) -> Self {
        const MOST_SCALE: f64 = 16.0;
        const SAMPLED_SLICES: usize = 8;
        let (files, format) = (&table.files, &table.format);
        let mut most_splits = usize::MAX;
        if files[0].sample_bytes().is_some() {
            most_splits = SAMPLED_SLICES.div_ceil(files.len());
            partitioning = Partitioning::Slices { decoded_bytes: CHUNK_BYTES };
        } else if let Partitioning::SlicesByFile { decoded_bytes } = &mut partitioning
            && !format.is_parsed()
        {
            let scale = column_share(&wanted).recip().clamp(1.0, MOST_SCALE);
            // In coarse steps, so that a file with one more column seldom moves the others' cuts.
            *decoded_bytes <<= (scale as u32).ilog2();
        }
        let most = files[0].root.context.partition_bytes as u64;
        let sizes = passing.iter().map(|&index| files[index].bytes + OPENING_BYTES);
        let (mut splits, mut groups) = (Vec::new(), Vec::new());
        for group in groups_by_size(sizes, most / 8, most) {
            let start = splits.len();
            for &index in &passing[group] {
                let own = format.splits(index, &files[index], partitioning);
                splits.extend(own.into_iter().take(most_splits));
            }
            groups.extend(Some(start..splits.len()).filter(|group| !group.is_empty()));
        }
        let is_by_file = partitioning.is_by_file();
        let partitions = match is_by_file {
            true => {
                groups.iter().flat_map(|it| gather(&splits, it.clone(), partitioning)).collect()
            }
            false => gather(&splits, 0..splits.len(), partitioning),
        };
        let columns = columns.to_vec();
        Self(Arc::new(ScanPlan { table, columns, wanted, splits, groups, partitions, is_by_file }))
    }
}

/// Joins neighbouring splits for as long as they fit in a partition.
fn gather(splits: &[FileSplit], range: Range<usize>, by: Partitioning) -> Vec<Range<usize>> {
    let mut partitions: Vec<Range<usize>> = Vec::new();
    let mut filled = 0u64;
    for index in range {
        let (size, target) = splits[index].measure(by);
        let size = size.max(OPENING_BYTES);
        filled = filled.saturating_add(size);
        match partitions.last_mut() {
            Some(partition) if filled <= target => partition.end += 1,
            _ => {
                partitions.push(index..index + 1);
                filled = size;
            }
        }
    }
    partitions
}

/// Text and lists are taken to hold several times what a number does.
fn likely_row_bytes(schema: &Schema) -> f64 {
    let types = schema.fields().iter().map(|field| field.data_type());
    types.map(|it| it.primitive_width().unwrap_or(least_bytes(it).max(64)) as f64).sum()
}

fn column_share(wanted: &ScanRequest) -> f64 {
    likely_row_bytes(&wanted.schema) / likely_row_bytes(&wanted.table).max(1.0)
}

impl ScanPlan {
    fn group_of(&self, split: usize) -> usize {
        self.groups.partition_point(|group| group.end <= split)
    }

    /// A hash of what decides the values of all the files.
    fn table_hash(&self) -> Xxh3 {
        let (ScanRequest { table, schema, .. }, mut hash) = (&self.wanted, Xxh3::new());
        self.table.call.hash(&mut hash);
        schema
            .fields()
            .iter()
            .for_each(|it| (it.name(), it.data_type().to_string()).hash(&mut hash));
        // Which of a file's columns a name finds depends on the names that differ only in case.
        let folded: HashSet<_> =
            schema.fields().iter().map(|it| it.name().to_lowercase()).collect();
        let names = table.fields().iter().map(|field| field.name());
        names.filter(|it| folded.contains(&it.to_lowercase())).for_each(|it| it.hash(&mut hash));
        hash
    }
}

impl Scan for FileScan {
    fn partitions(&self) -> usize {
        self.0.partitions.len()
    }

    fn estimated_bytes(&self) -> u64 {
        let ScanPlan { wanted, splits, .. } = &*self.0;
        let all: f64 = splits.iter().map(|split| split.decoded_bytes as f64).sum();
        (all * likely_row_bytes(&wanted.schema) / likely_row_bytes(&wanted.table).max(1.0)) as u64
    }

    fn number_in_file(&self, partition: usize) -> usize {
        let plan = &*self.0;
        let start = plan.groups[plan.group_of(plan.partitions[partition].start)].start;
        let first = plan.partitions.partition_point(|other| other.start < start);
        if plan.is_by_file { partition - first } else { partition }
    }

    fn reads_files(&self) -> bool {
        true
    }

    fn files(&self) -> Option<ScannedFiles> {
        let plan = &*self.0;
        let ScanPlan { table: ScannedTable { files, format, .. }, wanted, splits, .. } = plan;
        let members = |group: &Range<usize>| -> Vec<usize> {
            splits[group.clone()].chunk_by(|a, b| a.file == b.file).map(|it| it[0].file).collect()
        };
        let members: Vec<_> = plan.groups.iter().map(members).collect();
        let of_folders: Vec<_> =
            plan.columns.iter().map(|&column| column >= plan.table.stored_columns).collect();
        let mut start = plan.table_hash();
        of_folders.hash(&mut start);
        let part = |group: usize, partition: &Range<usize>| {
            let (own, mut hash) = (&plan.groups[group], start.clone());
            let own = &splits[own.start.max(partition.start)..own.end.min(partition.end)];
            for of_file in own.chunk_by(|a, b| a.file == b.file) {
                let (index, file) = (of_file[0].file, &files[of_file[0].file]);
                let name = file.table_name();
                let folders = name.rsplit_once('/').filter(|_| of_folders.contains(&true));
                let place = members[group].partition_point(|&other| other < index);
                (place, folders.map(|it| it.0), format.reading(index, file, wanted))
                    .hash(&mut hash);
                of_file.iter().for_each(|split| (split.group, &split.range).hash(&mut hash));
            }
            (group, hash.digest128())
        };
        let parts = |partition: &Range<usize>| {
            let groups = plan.group_of(partition.start)..=plan.group_of(partition.end - 1);
            groups.map(|group| part(group, partition)).collect()
        };
        let group = |own: &Vec<usize>| own.iter().map(|&index| Arc::clone(&files[index])).collect();
        Some(ScannedFiles {
            groups: members.iter().map(group).map(FileGroup).collect(),
            partitions: plan.partitions.iter().map(parts).collect(),
            are_parsed: format.is_parsed(),
            read_share: if format.is_parsed() { 1.0 } else { column_share(wanted) },
        })
    }

    fn file_rows(
        &self,
        rows: &[(usize, u64)],
        counts: Option<&[u64]>,
        threads: &Threads,
    ) -> Result<Vec<Option<FileRow>>> {
        let ScanPlan {
            table: ScannedTable { files, format, .. }, wanted, splits, partitions, ..
        } = &*self.0;
        RowFinder { files, format: &**format, wanted, splits, partitions }
            .find(rows, counts, threads)
    }

    fn open(&self, partition: usize, cancel: &CancelToken) -> Result<Batches> {
        let mut partition = PartitionReader {
            plan: Arc::clone(&self.0),
            cancel: cancel.clone(),
            splits: self.0.partitions[partition].clone(),
            split: None,
            most_rows: most_chunk_rows(least_row_bytes(self.0.wanted.schema.fields())),
            ahead: None,
            coming_files: ReadAhead::default(),
            large_rows: self.0.table.files[0].pool().nothing(memory::Kind::Readers),
        };
        // Reading the first batch now makes the reservations that the rest will need.
        partition.ahead = partition.next_chunk()?;
        Ok(Box::new(until_error(move || partition.next_batch())))
    }
}

struct PartitionReader {
    plan: Arc<ScanPlan>,
    cancel: CancelToken,
    splits: Range<usize>,
    split: Option<OpenSplit>,
    most_rows: usize,
    ahead: Option<RecordBatch>,
    large_rows: Reservation,
    coming_files: ReadAhead,
}

struct OpenSplit {
    file: Arc<SourceFile>,
    batches: Batches,
    /// A batch that is too large to give at once, and how many of its rows are given.
    rest: Option<(RecordBatch, usize)>,
    /// Where each of the table's columns is in this file's batches.
    places: Option<Vec<Option<usize>>>,
}

impl PartitionReader {
    /// Joins the small batches of small files and row groups.
    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while rows < self.most_rows.div_ceil(4) && bytes < CHUNK_BYTES / 4 && batches.len() < 64 {
            let next = if self.ahead.is_some() { self.ahead.take() } else { self.next_chunk()? };
            let Some(batch) = next else { break };
            rows += batch.num_rows();
            bytes += decoded_batch_bytes(&batch, 0..batch.num_rows());
            if !batches.is_empty() && (rows > self.most_rows || bytes > CHUNK_BYTES) {
                self.ahead = Some(batch);
                break;
            }
            batches.push(batch);
        }
        if batches.len() <= 1 {
            return Ok(batches.pop());
        }
        Ok(Some(concat_batches(&self.plan.wanted.schema, &batches)?))
    }

    fn next_chunk(&mut self) -> Result<Option<RecordBatch>> {
        let ScanPlan { table, wanted, splits, .. } = &*self.plan;
        loop {
            self.cancel.check()?;
            let Some(split) = &mut self.split else {
                if table.format.opens_files(wanted) {
                    let coming =
                        splits[self.splits.clone()].iter().map(|split| &table.files[split.file]);
                    self.coming_files.fetch(coming, &self.cancel)?;
                }
                let Some(split) = self.splits.next().map(|index| &splits[index]) else {
                    return Ok(None);
                };
                let file = Arc::clone(&table.files[split.file]);
                let batches = table.format.read(split, &file, wanted, &self.cancel)?;
                self.split = Some(OpenSplit { file, batches, rest: None, places: None });
                continue;
            };
            let Some((batch, done)) = split.rest.take() else {
                match split.batches.next().transpose()? {
                    Some(batch) => split.rest = (batch.num_rows() > 0).then_some((batch, 0)),
                    None => self.split = None,
                }
                continue;
            };
            // A thread's own reservation covers ordinary batches only.
            let row_bytes = decoded_batch_bytes(&batch, done..done + 1)
                .max(least_row_bytes(wanted.schema.fields()));
            let large = if row_bytes > 2 * CHUNK_BYTES { row_bytes } else { 0 };
            self.large_rows.resize(large, format_args!("a row of {}", split.file))?;
            let chunk = split.file.decode(|| chunk::next_chunk(&batch, done, self.most_rows))?;
            let done = done + chunk.num_rows();
            split.rest = (done < batch.num_rows()).then_some((batch, done));
            return self.plan.conform(split, &shaped_batch(chunk)?).map(Some);
        }
    }
}

impl ScanPlan {
    fn conform(&self, split: &mut OpenSplit, batch: &RecordBatch) -> Result<RecordBatch> {
        let (file, rows, table) = (&split.file, batch.num_rows(), self.wanted.table.fields());
        let places = split
            .places
            .get_or_insert_with(|| schema::match_names(table, batch.schema_ref().fields()));
        let column = |&index: &usize| -> Result<ArrayRef> {
            let (field, to) = (&table[index], table[index].data_type());
            match places[index] {
                _ if index >= self.table.stored_columns => {
                    Ok(take(&hive::value(file, field)?, &UInt32Array::from(vec![0; rows]), None)?)
                }
                None => Ok(new_null_array(to, rows)),
                Some(place) => conform(batch.column(place), to).map_err(|cause| {
                    let name = field.name();
                    Error::data(format!(
                        "column \"{name}\" of {file} cannot be read as {to}: {cause}"
                    ))
                    .with_help("read files whose types differ apart, and cast the column")
                }),
            }
        };
        let columns = self.columns.iter().map(column).collect::<Result<_>>()?;
        Ok(chunk::with_rows(Arc::clone(&self.wanted.schema), columns, rows)?)
    }
}

//! Writes a relation as a snapshot.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::SchemaRef;
use arrow::row::{OwnedRow, RowConverter, SortField};
use serde::{Deserialize, Serialize};

use super::windows::{BlockIndex, window_count};
use super::{Arrangement, Snapshot, StoredRun};
use crate::epoch::deal;
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::query::Relation;
use crate::random::Rng;
use crate::rows::{Arena, Codec, LoadedRows, Run, Target, batch_of, sent};
use crate::task::{Driver, Stage, TaskContext, register_stage};

impl Snapshot {
    /// `rows` has the `stored` columns and, if grouped, its sort keys after them.
    pub fn build(
        rows: Relation,
        stored: &SchemaRef,
        arrangement: Arrangement,
        target: &Target,
        driver: &Driver,
    ) -> Result<Self> {
        let _stage = driver.enter(if arrangement == Arrangement::Ordered {
            "storing rows"
        } else {
            "shuffling"
        });
        let widths: Vec<_> = rows.widths.iter().copied().take(stored.fields().len()).collect();
        let writer = RunWriter {
            codec: arrangement.codec(stored, &widths)?,
            arrangement,
            target: target.clone(),
        };
        let sections = match arrangement {
            Arrangement::Grouped => {
                driver.run_one(&WriteGroups { rows, writer: writer.clone() })?
            }
            _ => vec![driver.run(&WriteRuns { rows, writer: writer.clone() })?.concat()],
        };
        let sections = sections.into_iter().filter(|section| !section.is_empty());
        let sections =
            sections.map(|section| writer.mix(section, driver)).collect::<Result<_>>()?;
        Ok(Self {
            codec: writer.codec,
            arrangement,
            cuts: Default::default(),
            widths,
            sections,
            _lease: None,
        })
    }
}

#[derive(Clone, Deserialize, Serialize)]
struct RunWriter {
    #[serde(with = "sent::codec")]
    codec: Arc<Codec>,
    arrangement: Arrangement,
    #[serde(skip)]
    target: Target,
}

impl RunWriter {
    fn partition(
        &self,
        rows: &Relation,
        partition: usize,
        context: &TaskContext,
    ) -> Result<Vec<StoredRun>> {
        let mut arena =
            Arena::new(&self.codec, Kind::Shuffle, context.tuning.run_bytes, &context.pool);
        let mut runs = Vec::new();
        let mut write = |arena: &Arena| {
            if arena.rows() > 0 {
                runs.push(self.run(arena, 0..arena.rows(), [0, partition, runs.len()], context)?);
            }
            Ok(())
        };
        rows.read(partition, context, |batch| match self.arrangement {
            Arrangement::Bucketed(column) => arena.extend(
                &self.tagged(&batch, lengths(batch.column(column))?)?,
                None,
                &mut write,
            ),
            _ => arena.extend(&batch, None, &mut write),
        })?;
        write(&arena)?;
        Ok(runs)
    }

    /// Many small groups share a run, which is a section. A group that spans runs is a section too.
    fn groups(&self, rows: &Relation, context: &TaskContext) -> Result<Vec<Vec<StoredRun>>> {
        let first_key = self.codec.schema().fields().len() - 1;
        let key_fields = rows.schema.fields()[first_key..]
            .iter()
            .map(|field| SortField::new(field.data_type().clone()));
        let converter = RowConverter::new(key_fields.collect())?;
        let mut arena =
            Arena::new(&self.codec, Kind::Shuffle, context.tuning.run_bytes, &context.pool);
        let (mut sections, mut open_tag) = (Vec::<Vec<StoredRun>>::new(), 0);
        let mut write = |arena: &Arena| {
            let tags: Vec<_> =
                (0..arena.rows()).map(|row| self.codec.tag(arena.row(row))).collect();
            let Some(&last_tag) = tags.last() else { return Ok(()) };
            let continued = tags.partition_point(|&tag| tag == open_tag);
            let closed = tags.partition_point(|&tag| tag < last_tag).max(continued);
            for (part, range) in
                [0..continued, continued..closed, closed..tags.len()].into_iter().enumerate()
            {
                if range.is_empty() {
                    continue;
                }
                let run = self.run(
                    arena,
                    range,
                    [0, sections.len(), sections.last().map_or(0, Vec::len)],
                    context,
                )?;
                match sections.last_mut().filter(|_| part == 0) {
                    Some(section) => section.push(run),
                    None => sections.push(vec![run]),
                }
            }
            open_tag = last_tag;
            Ok(())
        };
        let (mut previous, mut tag): (Option<OwnedRow>, u64) = (None, 0);
        rows.read_all(context, |batch| {
            let keys: Vec<_> = batch.columns()[first_key..]
                .iter()
                .map(datafusion::common::utils::normalize_float_zero)
                .collect();
            let keys = converter.convert_columns(&keys)?;
            let tags = keys.iter().map(|key| {
                if previous.as_ref().is_none_or(|previous| previous.row() != key) {
                    (previous, tag) = (Some(key.owned()), tag + 1);
                }
                tag
            });
            arena.extend(&self.tagged(&batch, tags.collect())?, None, &mut write)
        })?;
        write(&arena)?;
        Ok(sections)
    }

    fn tagged(&self, batch: &RecordBatch, tags: Vec<u64>) -> Result<RecordBatch> {
        let schema = self.codec.schema();
        let mut columns = batch.columns()[..schema.fields().len() - 1].to_vec();
        columns.push(Arc::new(UInt64Array::from(tags)));
        batch_of(schema, columns, batch.num_rows())
    }

    /// `name` is the pass, the partition and the run's number in it, from which its permutation
    /// follows.
    fn run(
        &self,
        arena: &Arena,
        rows: Range<usize>,
        name: [usize; 3],
        context: &TaskContext,
    ) -> Result<StoredRun> {
        let mut order: Vec<u32> = (rows.start as u32..rows.end as u32).collect();
        if self.arrangement != Arrangement::Ordered {
            Rng::new("run", &name.map(|part| part as u64)).shuffle(&mut order);
        }
        self.with_tags(
            Run::write_evenly(arena, &order, &self.target, context)?,
            |index| arena.row(order[index] as usize),
            context,
        )
    }

    fn with_tags<'a>(
        &self,
        rows: Arc<Run>,
        row: impl Fn(usize) -> &'a [u8],
        context: &TaskContext,
    ) -> Result<StoredRun> {
        if !matches!(self.arrangement, Arrangement::Bucketed(_)) {
            return Ok(StoredRun { rows, tags: None });
        }
        // A row of the tags' codec: a byte of null bits, and the tag.
        let encode = |index| {
            let mut bytes = [0; 9];
            bytes[1..].copy_from_slice(&self.codec.tag(row(index)).to_le_bytes());
            bytes
        };
        let encoded: Vec<_> = (0..rows.rows_in(rows.all())).map(encode).collect();
        let cuts: Vec<_> = rows.ends().iter().map(|end| end.1 as usize).collect();
        Ok(StoredRun {
            tags: Some(Run::write(|index| &encoded[index], &cuts, &self.target, context)?),
            rows,
        })
    }

    /// Shuffles the runs among themselves until neighbours in the source share a window no more
    /// often than chance. That takes a pass when there are more windows than a run has blocks.
    fn mix(&self, mut runs: Vec<StoredRun>, driver: &Driver) -> Result<Vec<StoredRun>> {
        const MAX_PASSES: usize = 4;
        let mut together = 1.0;
        for pass in 1..=MAX_PASSES {
            let windows = window_count(&runs, driver.tuning());
            together *= chance_of_sharing_a_block(&runs);
            if self.arrangement == Arrangement::Ordered || together * windows as f64 <= 1.0 {
                break;
            }
            let _stage = driver.enter("shuffling again");
            // A group takes every so-manyth run, and its old runs are freed before the next starts.
            let count = windows
                .div_ceil((driver.tuning().run_bytes / driver.tuning().block_bytes).max(2))
                .min(runs.len());
            let mut groups = vec![Vec::new(); count];
            runs.drain(..).enumerate().for_each(|(index, run)| groups[index % count].push(run));
            for (number, group) in groups.into_iter().enumerate() {
                runs.extend(self.mix_group(&group, [pass as u64, number as u64], driver)?);
                group
                    .into_iter()
                    .flat_map(|run| run.tags.into_iter().chain([run.rows]))
                    .for_each(Run::discard);
            }
        }
        Ok(runs)
    }

    fn mix_group(
        &self,
        runs: &[StoredRun],
        name: [u64; 2],
        driver: &Driver,
    ) -> Result<Vec<StoredRun>> {
        let blocks = runs.iter().map(|run| run.rows.all().len());
        let windows = deal(blocks, window_count(runs, driver.tuning()), Rng::new("mix", &name));
        driver.run(&MixRuns {
            index: BlockIndex::new(runs.iter()),
            windows,
            name,
            writer: self.clone(),
        })
    }
}

#[derive(Deserialize, Serialize)]
struct WriteRuns {
    rows: Relation,
    writer: RunWriter,
}

register_stage!(WriteRuns);

impl Stage for WriteRuns {
    type Output = Vec<StoredRun>;

    fn tasks(&self) -> usize {
        self.rows.partitions
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        self.writer.partition(&self.rows, task, context)
    }
}

#[derive(Deserialize, Serialize)]
struct WriteGroups {
    rows: Relation,
    writer: RunWriter,
}

register_stage!(WriteGroups);

impl Stage for WriteGroups {
    type Output = Vec<Vec<StoredRun>>;

    fn tasks(&self) -> usize {
        1
    }

    fn run(&self, _: usize, context: &TaskContext) -> Result<Self::Output> {
        self.writer.groups(&self.rows, context)
    }
}

/// A task permutes one window of blocks into a new run.
#[derive(Deserialize, Serialize)]
struct MixRuns {
    index: BlockIndex,
    windows: Vec<Vec<u32>>,
    /// The pass and the group, from which the permutations follow.
    name: [u64; 2],
    writer: RunWriter,
}

register_stage!(MixRuns);

impl Stage for MixRuns {
    type Output = StoredRun;

    fn tasks(&self) -> usize {
        self.windows.len()
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let (writer, [pass, group]) = (&self.writer, self.name);
        let spans = self.index.spans(&self.windows[task], |run| Some(&run.rows));
        let mut loaded = LoadedRows::read(
            &writer.codec,
            &spans,
            Kind::Shuffle,
            "a window of the shuffle",
            context,
        )?;
        Rng::new("mixed run", &[pass, group, task as u64]).shuffle(&mut loaded.starts);
        let row = |index: usize| loaded.row_at(loaded.starts[index]);
        let cuts = Run::even_cuts(loaded.starts.len(), loaded.bytes(), &context.tuning);
        context.monitor.add_rows(loaded.starts.len());
        writer.with_tags(Run::write(row, &cuts, &writer.target, context)?, row, context)
    }
}

/// For two rows of one run.
fn chance_of_sharing_a_block(runs: &[StoredRun]) -> f64 {
    let (mut sum, mut total) = (0.0, 0.0);
    for StoredRun { rows: run, .. } in runs {
        let (rows, blocks) = (run.rows_in(run.all()) as f64, run.all().len() as f64);
        sum += rows * (rows / blocks - 1.0) / (rows - 1.0).max(1.0);
        total += rows;
    }
    sum / f64::max(total, 1.0)
}

fn lengths(column: &ArrayRef) -> Result<Vec<u64>> {
    let mut lengths: Vec<u64> =
        match (column.as_list_opt::<i32>(), column.as_list_opt::<i64>(), column.as_struct_opt()) {
            (Some(list), ..) => list.offsets().lengths().map(|length| length as u64).collect(),
            (_, Some(list), _) => list.offsets().lengths().map(|length| length as u64).collect(),
            (.., Some(fields)) => lengths(fields.column(0))?,
            _ => return Err(Error::internal("the column of bucket_by is not a list")),
        };
    (0..column.len()).filter(|&row| column.is_null(row)).for_each(|row| lengths[row] = 0);
    Ok(lengths)
}

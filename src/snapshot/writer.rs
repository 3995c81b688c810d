//! Writes a relation's rows as permuted runs.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, UInt64Array};
use arrow::datatypes::Int64Type;
use arrow::row::{OwnedRow, RowConverter, SortField};
use serde::{Deserialize, Serialize};

use super::arrangement::{Arrangement, RowNumbering};
use super::numbers::PendingNumbers;
use super::provenance::{self, RunOrigin, run_permutation};
use super::{Snapshot, StoredRun, TaskRuns, tags};
use crate::error::Result;
use crate::memory::Kind;
use crate::query::Relation;
use crate::rows::{Arena, Codec, Run, Target, batch_of, sent};
use crate::task::TaskContext;

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct RunWriter {
    #[serde(with = "sent::codec")]
    pub codec: Arc<Codec>,
    pub arrangement: Arrangement,
    #[serde(skip)]
    pub target: Target,
}

impl RunWriter {
    /// For rows with the columns of `like`.
    pub fn new(like: &Snapshot, target: &Target) -> Self {
        let (codec, target) = (Arc::clone(&like.codec), target.clone());
        Self { codec, arrangement: like.arrangement, target }
    }

    /// The runs' permutations follow from `number`.
    pub fn partition(
        &self,
        rows: &Relation,
        partition: usize,
        number: usize,
        context: &TaskContext,
    ) -> Result<TaskRuns> {
        let Arrangement { weight, size, numbering, .. } = self.arrangement;
        let mut arena =
            Arena::new(&self.codec, Kind::Shuffle, context.tuning.run_bytes, &context.pool);
        let mut pending = PendingNumbers::new(self.arrangement, context)?;
        let (mut runs, mut stored) = (Vec::new(), 0);
        let mut write = |arena: &Arena, pending: &mut PendingNumbers| {
            let (rows, numbers) = (arena.rows(), numbering.map(|_| &*pending));
            if rows > 0 {
                runs.push(self.run(
                    arena,
                    0..rows,
                    numbers,
                    stored,
                    [number, runs.len()],
                    context,
                )?);
                numbering.inspect(|_| pending.remove_first(rows));
                stored += rows as u64;
            }
            Ok(())
        };
        let mut add =
            |batch: &RecordBatch, weights: Option<Vec<u64>>, numbers: Option<ArrayRef>| {
                numbers.map(|numbers| pending.push(numbers)).transpose()?;
                let sizes = size.map(|column| tags::sizes(batch.column(column))).transpose()?;
                let tagged = self.tagged(batch, weights.into_iter().chain(sizes))?;
                arena.extend(&tagged, None, |arena| write(arena, &mut pending))
            };
        let (mut count, mut listed) = (0, Vec::new());
        rows.read(partition, context, |batch| {
            let first = provenance::number(partition, count) as i64;
            count += batch.num_rows() as u64;
            let numbers = |rows: Int64Array| Some(Arc::new(rows) as ArrayRef);
            match (weight, numbering, batch.columns()) {
                (Some(column), ..) => tags::copies(&batch, column, &mut |copies, rows, weights| {
                    let own = rows.iter().map(|&row| first + i64::from(row));
                    add(copies, Some(weights), numbers(own.collect()))
                }),
                (_, Some(RowNumbering::Counted), _) => {
                    add(&batch, None, numbers((first..).take(batch.num_rows()).collect()))
                }
                // No sequence, but the count of the rows that were packed.
                (_, Some(RowNumbering::Listed), [.., lengths, counts]) if lengths.is_null(0) => {
                    let counts = counts.as_list::<i32>().values().as_primitive::<Int64Type>();
                    listed.extend(counts.values().iter().map(|&rows| rows as u64));
                    Ok(())
                }
                (_, Some(RowNumbering::Listed), all) => add(&batch, None, all.last().cloned()),
                _ => add(&batch, None, None),
            }
        })?;
        write(&arena, &mut pending)?;
        let is_listed = numbering == Some(RowNumbering::Listed);
        Ok(TaskRuns { runs, partitions: if is_listed { listed } else { vec![count] } })
    }

    /// Many small groups share a run, which is a section. A group that spans runs is a section too.
    pub fn groups(&self, rows: &Relation, context: &TaskContext) -> Result<Vec<Vec<StoredRun>>> {
        let first_key = self.codec.schema().fields().len() - 1;
        let key_fields = rows.schema.fields()[first_key..]
            .iter()
            .map(|field| SortField::new(field.data_type().clone()));
        let converter = RowConverter::new(key_fields.collect())?;
        let mut arena =
            Arena::new(&self.codec, Kind::Shuffle, context.tuning.run_bytes, &context.pool);
        let (mut sections, mut open_tag, mut stored) = (Vec::<Vec<StoredRun>>::new(), 0, 0);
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
                let name = [sections.len(), sections.last().map_or(0, Vec::len)];
                let run = self.run(arena, range.clone(), None, stored, name, context)?;
                stored += range.len() as u64;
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
            arena.extend(&self.tagged(&batch, [tags.collect()])?, None, &mut write)
        })?;
        write(&arena)?;
        Ok(sections)
    }

    fn tagged(
        &self,
        batch: &RecordBatch,
        tags: impl IntoIterator<Item = Vec<u64>>,
    ) -> Result<RecordBatch> {
        let schema = self.codec.schema();
        if self.arrangement.tags() == 0 && batch.num_columns() == schema.fields().len() {
            return Ok(batch.clone());
        }
        let mut columns =
            batch.columns()[..schema.fields().len() - self.arrangement.tags()].to_vec();
        columns.extend(tags.into_iter().map(|tags| Arc::new(UInt64Array::from(tags)) as ArrayRef));
        batch_of(schema, columns, batch.num_rows())
    }

    /// The partition has stored `first` rows so far. `name` is its number and the run's in it, from
    /// which the permutation follows.
    fn run(
        &self,
        arena: &Arena,
        rows: Range<usize>,
        numbers: Option<&PendingNumbers>,
        first: u64,
        name: [usize; 2],
        context: &TaskContext,
    ) -> Result<StoredRun> {
        let mut order: Vec<u32> = (rows.start as u32..rows.end as u32).collect();
        let name = (!self.arrangement.is_ordered()).then_some(name);
        name.inspect(|&name| run_permutation(name).shuffle(&mut order));
        let rows = Run::write_evenly(arena, &order, &self.target, context)?;
        let numbers =
            numbers.map(|it| self.beside(&rows, |at| it.row(order[at] as usize), context));
        Ok(StoredRun {
            numbers: numbers.transpose()?,
            origin: RunOrigin::Written(0, first, name),
            ..self.with_tags(rows, |index| arena.row(order[index] as usize), context)?
        })
    }

    /// Writes a run whose blocks match those of `rows`.
    pub fn beside<'a>(
        &self,
        rows: &Run,
        row: impl Fn(usize) -> &'a [u8],
        context: &TaskContext,
    ) -> Result<Arc<Run>> {
        let cuts: Vec<_> = rows.ends().iter().map(|end| end.1 as usize).collect();
        Run::write(row, &cuts, &self.target, context)
    }

    /// Adds what follows from the tags of each `row`.
    pub fn with_tags<'a>(
        &self,
        rows: Arc<Run>,
        row: impl Fn(usize) -> &'a [u8],
        context: &TaskContext,
    ) -> Result<StoredRun> {
        let (arrangement, codec, mut run) = (self.arrangement, &*self.codec, StoredRun::new(rows));
        if arrangement.has_sums() {
            let term = |index| match arrangement.weight {
                Some(_) => arrangement.weight_of(codec, row(index)),
                None => codec.tag(row(index)),
            };
            let sum =
                |block| (run.rows.rows_in(0..block)..run.rows.rows_in(0..block + 1)).map(term);
            run.sums = run.rows.all().map(|block| sum(block).sum::<u64>()).collect();
        }
        if arrangement.size.is_some() {
            // A row of the tags' codec: a byte of null bits, and the tags.
            let (count, width) = (run.rows.rows_in(run.rows.all()), 1 + 8 * arrangement.tags());
            let _memory =
                context.pool.reserve(Kind::Shuffle, count * width, "the tags of a run")?;
            let mut encoded = Vec::with_capacity(count * width);
            for row in (0..count).map(row) {
                encoded.push(0);
                for others in (0..arrangement.tags()).rev() {
                    encoded.extend(codec.tag_before(row, others).to_le_bytes());
                }
            }
            run.tags =
                Some(self.beside(&run.rows, |at| &encoded[at * width..][..width], context)?);
        }
        Ok(run)
    }
}

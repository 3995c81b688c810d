//! Writes a relation's rows as permuted runs.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::row::{OwnedRow, RowConverter, SortField};
use serde::{Deserialize, Serialize};

use super::{Arrangement, Snapshot, StoredRun};
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::query::Relation;
use crate::random::Rng;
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
    ) -> Result<Vec<StoredRun>> {
        let mut arena =
            Arena::new(&self.codec, Kind::Shuffle, context.tuning.run_bytes, &context.pool);
        let mut runs = Vec::new();
        let mut write = |arena: &Arena| {
            if arena.rows() > 0 {
                runs.push(self.run(arena, 0..arena.rows(), [0, number, runs.len()], context)?);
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
    pub fn groups(&self, rows: &Relation, context: &TaskContext) -> Result<Vec<Vec<StoredRun>>> {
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

    pub fn with_tags<'a>(
        &self,
        rows: Arc<Run>,
        row: impl Fn(usize) -> &'a [u8],
        context: &TaskContext,
    ) -> Result<StoredRun> {
        if !matches!(self.arrangement, Arrangement::Bucketed(_)) {
            return Ok(StoredRun::new(rows, None));
        }
        // A row of the tags' codec: a byte of null bits, and the tag.
        let encode = |index| {
            let mut bytes = [0; 9];
            bytes[1..].copy_from_slice(&self.codec.tag(row(index)).to_le_bytes());
            bytes
        };
        let encoded: Vec<_> = (0..rows.rows_in(rows.all())).map(encode).collect();
        let cuts: Vec<_> = rows.ends().iter().map(|end| end.1 as usize).collect();
        let tags = Run::write(|index| &encoded[index], &cuts, &self.target, context)?;
        Ok(StoredRun::new(rows, Some(tags)))
    }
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

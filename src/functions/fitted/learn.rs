//! Learning, for all states at once and in bounded memory.
//!
//! Every state reports what it sees as rows of (state, key, count). One spilling `GROUP BY` sums
//! the counts, one sort puts each state's keys in the order that it wants, and a last walk keeps
//! what is to be remembered, in rows of the same form, which a cache can store.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, Float64Array, Int64Array, RecordBatch,
    UInt32Array,
};
use arrow::compute::{SortOptions, cast, filter, is_not_null};
use arrow::datatypes::{DataType, Field, Float64Type, Int64Type, Schema, SchemaRef, UInt32Type};
use datafusion::logical_expr::execution_props::ExecutionProps;

use super::{Learned, Method, State};
use crate::error::{Error, Result};
use crate::functions::keys::{KeyType, float_key, float_of};
use crate::functions::lists;
use crate::query::{Relation, batch_of};
use crate::rows::plain_type;
use crate::snapshot::Snapshot;
use crate::work::Work;

pub(crate) fn learned_schema() -> SchemaRef {
    let fields =
        [("state", DataType::UInt32), ("key", DataType::Binary), ("count", DataType::Int64)];
    Arc::new(Schema::new(fields.map(|(name, type_)| Field::new(name, type_, true)).to_vec()))
}

/// Each pass comes with the place in `states` of each of its columns.
pub(crate) fn learn(
    states: &[Arc<State>],
    passes: Vec<(Relation, Vec<usize>)>,
    props: &ExecutionProps,
    work: &Work,
) -> Result<Relation> {
    let methods: Arc<[_]> = states.iter().map(|state| state.method).collect();
    let observed = passes.into_iter().enumerate().map(|(pass, (rows, owners))| {
        let owners = owners.into_iter().map(|at| (at, methods[at], states[at].key_type()));
        observe(rows, pass, owners.collect())
    });
    let counted = Relation::concat(&learned_schema(), observed.collect()).summed(props, work)?;
    let by_falling_count =
        |state: u32| matches!(methods[state as usize], Method::Categorify { .. });
    let order = |batch: &RecordBatch, _| {
        let ranks =
            rows(batch).map(|(state, _, count)| if by_falling_count(state) { -count } else { 0 });
        let ranks: ArrayRef = Arc::new(Int64Array::from_iter_values(ranks));
        Ok(vec![Arc::clone(batch.column(0)), ranks, Arc::clone(batch.column(1))])
    };
    let fields = [DataType::UInt32, DataType::Int64, DataType::Binary];
    let fields = fields.map(|data_type| (data_type, SortOptions::default())).to_vec();
    let sorted = counted.sorted_by(fields, order, None, work)?;
    Ok(sorted.into_one_piece().wrap(&learned_schema(), move |sorted, _, work, sink| {
        let mut keeper = Keeper::default();
        sorted.run(0, work, &mut |batch| {
            for (state, key, count) in rows(&batch) {
                keeper.take(state, methods[state as usize], key, count);
            }
            sink(keeper.kept.finish()?)
        })?;
        keeper.end_state();
        sink(keeper.kept.finish()?)
    }))
}

fn rows(batch: &RecordBatch) -> impl Iterator<Item = (u32, &[u8], i64)> {
    let states = batch.column(0).as_primitive::<UInt32Type>();
    let keys = batch.column(1).as_binary::<i32>();
    let counts = batch.column(2).as_primitive::<Int64Type>();
    (0..batch.num_rows()).map(|row| (states.value(row), keys.value(row), counts.value(row)))
}

#[derive(Default)]
struct Rows {
    states: Vec<u32>,
    keys: BinaryBuilder,
    counts: Vec<i64>,
}

impl Rows {
    fn push(&mut self, state: u32, key: &[u8], count: i64) {
        self.states.push(state);
        self.keys.append_value(key);
        self.counts.push(count);
    }

    fn finish(&mut self) -> Result<RecordBatch> {
        let Self { states, mut keys, counts } = std::mem::take(self);
        batch(states.into(), Arc::new(keys.finish()), counts.into())
    }
}

fn batch(states: UInt32Array, keys: ArrayRef, counts: Int64Array) -> Result<RecordBatch> {
    let len = keys.len();
    batch_of(&learned_schema(), vec![Arc::new(states), keys, Arc::new(counts)], len)
}

fn observe(rows: Relation, pass: usize, owners: Vec<(usize, Method, KeyType)>) -> Relation {
    rows.wrap(&learned_schema(), move |rows, piece, work, sink| {
        let mut sums = vec![Sums::default(); owners.len()];
        rows.run(piece, work, &mut |chunk| {
            for ((column, &(state, method, key_type)), sums) in
                chunk.columns().iter().zip(&owners).zip(&mut sums)
            {
                let values = lists::leaves(&cast(column, &plain_type(column.data_type())?)?)?;
                let keys: ArrayRef = if method.first_id().is_some() {
                    let keys = key_type.encode(&values)?;
                    filter(&keys, &is_not_null(&keys)?)?
                } else {
                    let numbers = cast(&values, &DataType::Float64)?;
                    let numbers = finite(numbers.as_primitive::<Float64Type>());
                    numbers.clone().for_each(|number| sums.add(number));
                    if method == Method::Standardize {
                        continue;
                    }
                    let keys: Vec<_> = numbers.map(float_key).collect();
                    Arc::new(BinaryArray::from_iter_values(keys))
                };
                let (states, ones) = (vec![state as u32; keys.len()], vec![1; keys.len()]);
                sink(batch(states.into(), keys, ones.into())?)?;
            }
            Ok(())
        })?;
        let mut totals = Rows::default();
        for (column, (&(state, method, _), sums)) in owners.iter().zip(sums).enumerate() {
            let key = match method {
                _ if sums.count == 0 => continue,
                // The origin keeps equal sums apart, and fixes the order in which they merge.
                Method::Standardize => {
                    let origin = [pass, column, piece].map(usize::to_be_bytes);
                    [origin.as_flattened(), &sums.moments().key()].concat()
                }
                // It sorts first, so the quantiles' ranks are known before the values come.
                _ => Vec::new(),
            };
            totals.push(state as u32, &key, sums.count);
        }
        sink(totals.finish()?)
    })
}

fn finite(numbers: &Float64Array) -> impl Iterator<Item = f64> + Clone {
    let valid = (0..numbers.len()).filter(|&row| numbers.is_valid(row));
    valid.map(|row| numbers.value(row)).filter(|number| number.is_finite())
}

/// Sums of distances from the first value, so that a large mean costs no precision.
#[derive(Clone, Copy, Default)]
struct Sums {
    count: i64,
    first: f64,
    sum: f64,
    squares: f64,
}

impl Sums {
    fn add(&mut self, number: f64) {
        if self.count == 0 {
            self.first = number;
        }
        let distance = number - self.first;
        self.count += 1;
        self.sum += distance;
        self.squares += distance * distance;
    }

    fn moments(self) -> Moments {
        let shift = self.sum / self.count as f64;
        let spread = self.squares - shift * self.sum;
        Moments { count: self.count, mean: self.first + shift, spread }
    }
}

#[derive(Clone, Copy, Default)]
struct Moments {
    count: i64,
    mean: f64,
    /// The sum of squared distances from the mean.
    spread: f64,
}

impl Moments {
    fn key(self) -> Vec<u8> {
        [self.mean, self.spread].map(float_key).concat()
    }

    fn from_row(key: &[u8], count: i64) -> Self {
        let (mean, spread) = key[key.len() - 16..].split_at(8);
        Self { count, mean: float_of(mean), spread: float_of(spread) }
    }

    /// The update of Chan, Golub and LeVeque.
    fn merge(&mut self, other: Self) {
        let (gap, weight) = (other.mean - self.mean, self.count as f64);
        self.count += other.count;
        let share = other.count as f64 / self.count as f64;
        self.mean += gap * share;
        self.spread += other.spread + gap * weight * share * gap;
    }
}

/// Walks the sorted rows, and keeps what each state is to remember.
#[derive(Default)]
struct Keeper {
    kept: Rows,
    state: u32,
    /// The state's rows that were kept.
    taken: u64,
    /// For quantiles: the values so far, and in all.
    seen: u64,
    total: u64,
    moments: Moments,
}

impl Keeper {
    fn take(&mut self, state: u32, method: Method, key: &[u8], count: i64) {
        if state != self.state {
            self.end_state();
            (self.state, self.taken, self.seen) = (state, 0, 0);
        }
        let until = match method {
            Method::Categorify { min_count, .. } if (count as u64) < min_count => 0,
            Method::Categorify { max_size: Some(most), .. } => most.min(self.taken + 1),
            Method::Categorify { .. } | Method::LabelEncode => self.taken + 1,
            Method::Standardize => return self.moments.merge(Moments::from_row(key, count)),
            Method::QuantileBucket { .. } if key.is_empty() => return self.total = count as u64,
            Method::QuantileBucket { n } => {
                self.seen += count as u64;
                let reached = u128::from(self.seen) * u128::from(n) / u128::from(self.total);
                (reached as u64).min(n - 1)
            }
        };
        while self.taken < until {
            self.kept.push(state, key, count);
            self.taken += 1;
        }
    }

    fn end_state(&mut self) {
        let moments = std::mem::take(&mut self.moments);
        if moments.count > 0 {
            self.kept.push(self.state, &moments.key(), moments.count);
        }
    }
}

/// Gives each of `states` its part of what [`learn`] made.
pub(crate) fn adopt(states: &[Arc<State>], learned: &Arc<Snapshot>, work: &Work) -> Result<()> {
    let mut lens = vec![0; states.len()];
    learned.in_order(0..learned.rows()).run_all(work, &mut |batch| {
        rows(&batch).for_each(|(state, ..)| lens[state as usize] += 1);
        Ok(())
    })?;
    let mut start = 0;
    for (state, len) in states.iter().zip(lens) {
        let _ = state.learned.set(remembered(state, learned, start..start + len, work)?);
        start += len;
    }
    Ok(())
}

fn remembered(
    state: &State,
    learned: &Arc<Snapshot>,
    range: Range<u64>,
    work: &Work,
) -> Result<Learned> {
    let (len, own) = (range.end - range.start, learned.in_order(range));
    if state.method.first_id().is_some() {
        return Ok(Learned::Vocabulary {
            key_type: state.key_type(),
            rows: own.select(vec![1, 2])?,
            len,
        });
    }
    let (mut boundaries, mut moments) = (Vec::new(), Moments::default());
    own.run_all(work, &mut |batch| {
        rows(&batch).for_each(|(_, key, count)| match state.method {
            Method::Standardize => moments = Moments::from_row(key, count),
            _ => boundaries.push(float_of(key)),
        });
        Ok(())
    })?;
    if state.method != Method::Standardize {
        return Ok(Learned::Boundaries(boundaries));
    }
    let Moments { count, mean, spread } = moments;
    if !(mean.is_finite() && spread.is_finite()) {
        return Err(Error::data(format!(
            "the values of {} are too large to square",
            state.label()
        ))
        .with_help("scale them down, or take their logarithm"));
    }
    let deviation = (spread.max(0.0) / count.max(1) as f64).sqrt();
    Ok(Learned::Moments { count: count as u64, mean, deviation })
}

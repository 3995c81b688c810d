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
use arrow::datatypes::{DataType, Float64Type, Int64Type, SchemaRef, UInt32Type};
use datafusion::common::DFSchema;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::{EmptyRelation, LogicalPlan, LogicalPlanBuilder, col};
use serde::{Deserialize, Serialize};

use super::method::FitMethod;
use super::state::{FittedState, Learned};
use super::targets::{self, LabelTotal, LabelTotals};
use crate::error::{Error, Result};
use crate::functions::keys::{KeyType, float_key, float_of, is_present};
use crate::functions::lists;
use crate::query::{Flow, KeySource, Operator, Relation, Sink};
use crate::rows::{batch_of, plain_type, schema_of};
use crate::snapshot::Snapshot;
use crate::task::{Driver, TaskContext};

/// What a key that a vocabulary has already counts for, so that its sum stays below 0.
const KNOWN: i64 = i64::MIN / 2;

pub(crate) fn learned_schema() -> SchemaRef {
    schema_of([("state", DataType::UInt32), ("key", DataType::Binary), ("count", DataType::Int64)])
}

/// The step that sums the counts of each key. Its input only stands for the rows.
pub(crate) fn summing_step() -> Result<LogicalPlan> {
    let schema = Arc::new(DFSchema::try_from(learned_schema())?);
    let input = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema });
    Ok(LogicalPlanBuilder::from(input)
        .aggregate([col("state"), col("key")], [sum(col("count"))])?
        .build()?)
}

/// What `states` see, for [`summing_step`]. Each pass comes with the place in `states` of each of
/// its columns.
pub(crate) fn observe(
    states: &[Arc<FittedState>],
    passes: Vec<(Relation, Vec<usize>)>,
) -> Relation {
    let observed = passes.into_iter().enumerate().map(|(pass, (rows, owners))| {
        let owners =
            owners.into_iter().map(|at| (at, states[at].method, states[at].key_type())).collect();
        rows.then(&learned_schema(), |input| Observe { input, pass, owners })
    });
    let known = states.iter().enumerate().filter_map(|(state, own)| {
        Some(
            own.earlier()?
                .1
                .clone()
                .then(&learned_schema(), |input| KnownKeys { input, state: state as u32 }),
        )
    });
    Relation::concat(&learned_schema(), observed.chain(known).collect())
}

#[derive(Deserialize, Serialize)]
struct KnownKeys {
    input: Relation,
    state: u32,
}

#[typetag::serde]
impl Operator for KnownKeys {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |known| {
            let (states, counts) =
                (vec![self.state; known.num_rows()], vec![KNOWN; known.num_rows()]);
            sink(batch(states.into(), Arc::clone(known.column(0)), counts.into())?)
        })
    }
}

/// What `states` are to remember of the summed counts.
pub(crate) fn reduce_states(
    states: &[Arc<FittedState>],
    counts: Relation,
    driver: &Driver,
) -> Result<Relation> {
    let methods: Vec<_> = states.iter().map(|state| state.method).collect();
    let fields = [DataType::UInt32, DataType::Int64, DataType::Binary];
    let fields = fields.map(|data_type| (data_type, SortOptions::default())).to_vec();
    let sorted = counts.sorted_by(fields, LearningOrder(methods.clone()), None, driver)?;
    Ok(sorted.into_one_partition().then(&learned_schema(), |input| ReduceStates { input, methods }))
}

/// By state, and then in the order that its method wants.
#[derive(Deserialize, Serialize)]
struct LearningOrder(Vec<FitMethod>);

#[typetag::serde]
impl KeySource for LearningOrder {
    fn keys(&self, batch: &RecordBatch, _: u64) -> Result<Vec<ArrayRef>> {
        let ranks = rows(batch).map(|(state, _, count)| match self.0[state as usize] {
            FitMethod::Categorify { .. } | FitMethod::Mode => -count,
            _ => 0,
        });
        let ranks = Arc::new(Int64Array::from_iter_values(ranks));
        Ok(vec![Arc::clone(batch.column(0)), ranks, Arc::clone(batch.column(1))])
    }
}

#[derive(Deserialize, Serialize)]
struct ReduceStates {
    input: Relation,
    methods: Vec<FitMethod>,
}

#[typetag::serde]
impl Operator for ReduceStates {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let mut reducer = StateReducer::default();
        self.input.run(partition, context, &mut |batch| {
            for (state, key, count) in rows(&batch) {
                reducer.take(state, self.methods[state as usize], key, count);
            }
            sink(reducer.kept.finish()?)
        })?;
        reducer.end_state();
        sink(reducer.kept.finish()?)
    }
}

fn rows(batch: &RecordBatch) -> impl Iterator<Item = (u32, &[u8], i64)> {
    let states = batch.column(0).as_primitive::<UInt32Type>();
    let keys = batch.column(1).as_binary::<i32>();
    let counts = batch.column(2).as_primitive::<Int64Type>();
    (0..batch.num_rows()).map(|row| (states.value(row), keys.value(row), counts.value(row)))
}

#[derive(Default)]
struct KeyCounts {
    states: Vec<u32>,
    keys: BinaryBuilder,
    counts: Vec<i64>,
}

impl KeyCounts {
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

#[derive(Deserialize, Serialize)]
struct Observe {
    input: Relation,
    pass: usize,
    /// For each column: the place, method and type of key of its state.
    owners: Vec<(usize, FitMethod, KeyType)>,
}

#[typetag::serde]
impl Operator for Observe {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let Self { pass, ref owners, .. } = *self;
        let mut sums = vec![Sums::default(); owners.len()];
        self.input.run(partition, context, &mut |chunk| {
            for ((column, &(state, method, key_type)), sums) in
                chunk.columns().iter().zip(owners).zip(&mut sums)
            {
                let mut values = lists::leaves(&cast(column, &plain_type(column.data_type())?)?)?;
                if method == FitMethod::Mode {
                    values = filter(&values, &is_present(&values)?)?;
                }
                let keys: ArrayRef = if let FitMethod::TargetEncode { .. } = method {
                    Arc::new(targets::labelled_keys(&values, key_type)?)
                } else if method.first_id().is_some() {
                    let keys = key_type.encode(&values)?;
                    filter(&keys, &is_not_null(&keys)?)?
                } else {
                    let numbers = cast(&values, &DataType::Float64)?;
                    let numbers = finite(numbers.as_primitive::<Float64Type>());
                    numbers.clone().for_each(|number| sums.add(number));
                    let ends = || [f64::min, f64::max].map(|pick| numbers.clone().reduce(pick));
                    let keys: Vec<_> = match method {
                        _ if method.has_moments() => continue,
                        FitMethod::MinMax => ends().into_iter().flatten().map(float_key).collect(),
                        _ => numbers.map(float_key).collect(),
                    };
                    Arc::new(BinaryArray::from_iter_values(keys))
                };
                let (states, ones) = (vec![state as u32; keys.len()], vec![1; keys.len()]);
                sink(batch(states.into(), keys, ones.into())?)?;
            }
            Ok(())
        })?;
        let mut totals = KeyCounts::default();
        for (column, (&(state, method, _), sums)) in owners.iter().zip(sums).enumerate() {
            let key = match method {
                _ if sums.count == 0 || method == FitMethod::MinMax => continue,
                // The origin keeps equal sums apart, and fixes the order in which they merge.
                _ if method.has_moments() => {
                    let origin = [pass, column, partition].map(usize::to_be_bytes);
                    [origin.as_flattened(), &sums.moments().key()].concat()
                }
                // It sorts first, so the quantiles' ranks are known before the values come.
                _ => Vec::new(),
            };
            totals.push(state as u32, &key, sums.count);
        }
        sink(totals.finish()?)
    }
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
struct StateReducer {
    kept: KeyCounts,
    state: u32,
    /// The state's rows that were kept.
    taken: u64,
    /// For quantiles: the values so far, and in all.
    seen: u64,
    total: u64,
    moments: Moments,
    /// For `min_max`: the last value so far.
    greatest: Option<f64>,
    labels: LabelTotal,
}

impl StateReducer {
    fn take(&mut self, state: u32, method: FitMethod, key: &[u8], count: i64) {
        if state != self.state {
            self.end_state();
            (self.state, self.taken, self.seen) = (state, 0, 0);
        }
        let until = match method {
            _ if count < 0 => 0,
            FitMethod::Categorify { min_count, .. } if (count as u64) < min_count => 0,
            FitMethod::Categorify { max_size: Some(most), .. } => most.min(self.taken + 1),
            FitMethod::Categorify { .. } | FitMethod::LabelEncode => self.taken + 1,
            FitMethod::Mode => 1,
            FitMethod::Standardize | FitMethod::Mean => {
                return self.moments.merge(Moments::from_row(key, count));
            }
            FitMethod::TargetEncode { .. } => {
                return self
                    .labels
                    .add(key, count)
                    .into_iter()
                    .for_each(|it| self.kept.push(state, &it.0, it.1));
            }
            FitMethod::MinMax => {
                self.greatest = Some(float_of(key));
                1
            }
            _ if key.is_empty() => return self.total = count as u64,
            // The two values in the middle, which for an odd count are one.
            FitMethod::Median => {
                self.seen += count as u64;
                u64::from(self.seen > (self.total - 1) / 2) + u64::from(self.seen > self.total / 2)
            }
            FitMethod::QuantileBucket { n } => {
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
        let greatest = self.greatest.take().map(|it| (float_key(it).into(), 1));
        greatest
            .or(self.labels.finish())
            .into_iter()
            .for_each(|it| self.kept.push(self.state, &it.0, it.1));
    }
}

/// Gives each of `states` its part of what [`reduce_states`] made.
pub(crate) fn adopt(
    states: &[Arc<FittedState>],
    learned: &Arc<Snapshot>,
    context: &TaskContext,
) -> Result<()> {
    let mut lens = vec![0; states.len()];
    learned.in_order(0..learned.rows()).read_all(context, |batch| {
        rows(&batch).for_each(|(state, ..)| lens[state as usize] += 1);
        Ok(())
    })?;
    let mut start = 0;
    for (state, len) in states.iter().zip(lens) {
        state.set_learned(remembered(state, learned, start..start + len, context)?);
        start += len;
    }
    Ok(())
}

fn remembered(
    state: &FittedState,
    learned: &Arc<Snapshot>,
    range: Range<u64>,
    context: &TaskContext,
) -> Result<Learned> {
    let (len, own) = (range.end - range.start, learned.in_order(range));
    let key_type = state.key_type();
    if let FitMethod::TargetEncode { .. } = state.method {
        let LabelTotals { rows, len, mean, nulls } =
            targets::totals(&own.select(vec![1, 2])?, context)?;
        return Ok(Learned::Targets { key_type, rows, len, mean, nulls });
    } else if state.method.first_id().is_some() {
        let rows = own.select(vec![1, 2])?;
        let Some((_, earlier, known)) = state.earlier() else {
            return Ok(Learned::Vocabulary { key_type, rows, len });
        };
        let added = match state.method {
            FitMethod::Categorify { max_size: Some(most), .. } => {
                len.min(most.saturating_sub(known))
            }
            _ => len,
        };
        let rows =
            Relation::concat(&earlier.schema, vec![earlier.clone(), rows.limit(0, Some(added))]);
        return Ok(Learned::Vocabulary { key_type, rows, len: known + added });
    }
    let (mut boundaries, mut moments) = (Vec::new(), Moments::default());
    own.read_all(context, |batch| {
        rows(&batch).for_each(|(_, key, count)| match state.method.has_moments() {
            true => moments = Moments::from_row(key, count),
            false => boundaries.push(float_of(key)),
        });
        Ok(())
    })?;
    match (state.method, &boundaries[..]) {
        (FitMethod::Median, &[low, high]) => {
            return Ok(Learned::Boundaries(vec![low.midpoint(high)]));
        }
        (method, _) if !method.has_moments() => return Ok(Learned::Boundaries(boundaries)),
        _ => {}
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

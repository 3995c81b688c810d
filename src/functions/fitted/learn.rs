//! Learning, for all states at once and in bounded memory.
//!
//! Every state reports what it sees as keys with counts, which are split by hash and summed. One
//! sort puts each state's keys in the order that it wants, and a last walk keeps what is to be
//! remembered, as rows of (state, key, count), which a cache can store.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::counts::{KeyCounts, learned_schema, rows};
use super::method::FitMethod;
use super::moments::Moments;
use super::state::{FittedState, Learned};
use super::targets::{self, LabelTotal, LabelTotals};
use crate::error::{Error, Result};
use crate::functions::keys::{float_key, float_of};
use crate::query::{Flow, KeySource, Operator, Relation, Sink};
use crate::snapshot::Snapshot;
use crate::task::{Driver, TaskContext};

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

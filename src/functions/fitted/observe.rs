//! What each state sees in a pass over the rows, as keys and their counts.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, UInt64Array};
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Float64Type};
use serde::{Deserialize, Serialize};

use super::counter::KeyCounter;
use super::counts::{KeyCounts, batch, learned_schema};
use super::method::FitMethod;
use super::moments::Sums;
use super::state::FittedState;
use super::targets;
use crate::error::Result;
use crate::functions::keys::{KeyType, float_key, is_present};
use crate::functions::lists;
use crate::memory::Kind;
use crate::query::{Flow, Operator, Relation, Sink};
use crate::rows::plain_type;
use crate::task::TaskContext;

/// What a key that a vocabulary has already counts for, so that its sum stays below 0.
const KNOWN: i64 = i64::MIN / 2;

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
        let counted = self.owners.iter().filter(|it| !it.1.has_moments()).count();
        let share = context.tuning.part_bytes / 2 / counted.max(1);
        let mut columns = Vec::from_iter(self.owners.iter().map(|&(state, method, key_type)| {
            let counter = KeyCounter::new(if method.has_moments() { 0 } else { share });
            ObservedColumn { state: state as u32, method, key_type, counter, sums: Sums::default() }
        }));
        let bytes = columns.iter().map(|column| column.counter.bytes()).sum();
        let _memory = context.pool.reserve(Kind::Query, bytes, "the counts of common values")?;
        let mut counts = KeyCounts::default();
        self.input.run(partition, context, &mut |chunk| {
            for (values, column) in chunk.columns().iter().zip(&mut columns) {
                column.add(values, &mut counts)?;
                if counts.is_full() {
                    sink(counts.finish()?)?;
                }
            }
            Ok(())
        })?;
        for (number, column) in columns.into_iter().enumerate() {
            column.finish([self.pass, number, partition], &mut counts);
            if counts.is_full() {
                sink(counts.finish()?)?;
            }
        }
        sink(counts.finish()?)
    }
}

struct ObservedColumn {
    state: u32,
    method: FitMethod,
    key_type: KeyType,
    counter: KeyCounter,
    sums: Sums,
}

impl ObservedColumn {
    fn add(&mut self, column: &ArrayRef, counts: &mut KeyCounts) -> Result<()> {
        let Self { state, method, key_type, ref mut counter, ref mut sums } = *self;
        let pass = |key: &[u8], count| counts.push(state, key, count);
        let mut values = lists::leaves(&cast(column, &plain_type(column.data_type())?)?)?;
        if method == FitMethod::Mode {
            values = filter(&values, &is_present(&values)?)?;
        }
        if let FitMethod::TargetEncode { .. } = method {
            counter.add_bytes(&targets::labelled_keys(&values, key_type)?, pass);
        } else if method.first_id().is_some() {
            match key_type.as_numbers(&values)? {
                Some(keys) => counter.add_numbers(&keys, pass),
                None => counter.add_bytes(&key_type.encode(&values)?, pass),
            }
        } else {
            let numbers = cast(&values, &DataType::Float64)?;
            let numbers = finite(numbers.as_primitive::<Float64Type>());
            *sums = numbers.clone().fold(*sums, Sums::with);
            let key = |number| u64::from_be_bytes(float_key(number));
            let ends = || [f64::min, f64::max].map(|pick| numbers.clone().reduce(pick));
            let keys: Vec<_> = match method {
                _ if method.has_moments() => return Ok(()),
                FitMethod::MinMax => ends().into_iter().flatten().map(key).collect(),
                _ => numbers.map(key).collect(),
            };
            counter.add_numbers(&UInt64Array::from(keys), pass);
        }
        Ok(())
    }

    /// `origin` keeps equal sums apart, and fixes the order in which they merge.
    fn finish(self, origin: [usize; 3], counts: &mut KeyCounts) {
        let Self { state, method, counter, sums, .. } = self;
        counter.finish(|key, count| counts.push(state, key, count));
        let key = match method {
            _ if sums.count == 0 || method == FitMethod::MinMax => return,
            _ if method.has_moments() => {
                [origin.map(usize::to_be_bytes).as_flattened(), &sums.moments().key()].concat()
            }
            // It sorts first, so the quantiles' ranks are known before the values come.
            _ => Vec::new(),
        };
        counts.push(state, &key, sums.count);
    }
}

fn finite(numbers: &Float64Array) -> impl Iterator<Item = f64> + Clone {
    let valid = (0..numbers.len()).filter(|&row| numbers.is_valid(row));
    valid.map(|row| numbers.value(row)).filter(|number| number.is_finite())
}

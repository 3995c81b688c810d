//! What each state sees in a pass over the rows, as keys and their counts.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt64Array};
use arrow::compute::{cast, filter, is_not_null};
use arrow::datatypes::{DataType, Float64Type};
use serde::{Deserialize, Serialize};

use super::buckets::{KeyBuckets, bucket_schema};
use super::counter::KeyCounter;
use super::method::FitMethod;
use super::moments::Sums;
use super::state::FittedState;
use super::targets;
use crate::error::Result;
use crate::functions::keys::{KeyType, float_key, is_present};
use crate::functions::lists;
use crate::memory::Kind;
use crate::query::{Flow, Operator, Relation, Sink};
use crate::rows::{CHUNK_ROWS, plain_type};
use crate::task::TaskContext;

/// What `states` see, as rows of buckets. Each pass comes with the place in `states` of each of
/// its columns.
pub(crate) fn observe(
    states: &[Arc<FittedState>],
    passes: Vec<(Relation, Vec<usize>)>,
) -> Relation {
    let observed = passes.into_iter().enumerate().map(|(pass, (rows, owners))| {
        let owners =
            owners.into_iter().map(|at| (at, states[at].method, states[at].key_type())).collect();
        rows.then(&bucket_schema(), |input| Observe { input, pass, owners })
    });
    let known = states.iter().enumerate().filter_map(|(state, own)| {
        Some(
            own.earlier()?
                .1
                .clone()
                .then(&bucket_schema(), |input| KnownKeys { input, state: state as u32 }),
        )
    });
    Relation::concat(&bucket_schema(), observed.chain(known).collect())
}

#[derive(Deserialize, Serialize)]
struct KnownKeys {
    input: Relation,
    state: u32,
}

#[typetag::serde]
impl Operator for KnownKeys {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        with_buckets(context, sink, |fill| {
            self.input.run(partition, context, &mut |known| {
                let keys = known.column(0).as_binary::<i32>();
                fill(&mut |buckets| {
                    keys.iter().flatten().for_each(|key| buckets.add_known(self.state, key));
                    Ok(())
                })
            })
        })
    }
}

/// Has a closure add some keys to the buckets.
type FillBuckets<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&mut KeyBuckets) -> Result<()>) -> Flow;

/// Gives `sink` the buckets that `run` fills, whenever they have many keys, and at the end.
fn with_buckets(context: &TaskContext, sink: Sink, run: impl FnOnce(FillBuckets) -> Flow) -> Flow {
    let (mut buckets, mut memory) = (KeyBuckets::default(), context.pool.nothing(Kind::Query));
    run(&mut |add| {
        add(&mut buckets)?;
        // Their vectors double as they grow, and are copied when they are packed.
        memory.cover(3 * buckets.bytes(), "the counts of rare values")?;
        if buckets.bytes() > context.tuning.part_bytes / 4 { sink(buckets.take()?) } else { Ok(()) }
    })?;
    sink(buckets.take()?)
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
            let counter =
                KeyCounter::new(state as u32, if method.has_moments() { 0 } else { share });
            ObservedColumn { state: state as u32, method, key_type, counter, sums: Sums::default() }
        }));
        let bytes = columns.iter().map(|column| column.counter.bytes()).sum();
        let _memory = context.pool.reserve(Kind::Query, bytes, "the counts of common values")?;
        with_buckets(context, sink, |fill| {
            self.input.run(partition, context, &mut |chunk| {
                for (values, column) in chunk.columns().iter().zip(&mut columns) {
                    let values = lists::leaves(&cast(values, &plain_type(values.data_type())?)?)?;
                    for start in (0..values.len()).step_by(CHUNK_ROWS) {
                        let some = values.slice(start, CHUNK_ROWS.min(values.len() - start));
                        fill(&mut |buckets| column.add(&some, buckets))?;
                    }
                }
                Ok(())
            })?;
            columns.iter_mut().enumerate().try_for_each(|(number, column)| {
                fill(&mut |buckets| {
                    column.finish([self.pass, number, partition], buckets);
                    Ok(())
                })
            })
        })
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
    fn add(&mut self, values: &ArrayRef, rest: &mut KeyBuckets) -> Result<()> {
        let Self { method, key_type, ref mut counter, ref mut sums, .. } = *self;
        let mut values = Arc::clone(values);
        if method == FitMethod::Mode {
            values = filter(&values, &is_present(&values)?)?;
        }
        if let FitMethod::TargetEncode { .. } = method {
            counter.add_bytes(&targets::labelled_keys(&values, key_type)?, rest);
        } else if method.first_id().is_some() {
            match key_type.as_numbers(&values)? {
                Some(keys) => counter.add_numbers(&keys, rest),
                None => counter.add_bytes(&key_type.encode(&values)?, rest),
            }
        } else {
            let numbers = cast(&values, &DataType::Float64)?;
            let numbers = filter(&numbers, &is_not_null(&numbers)?)?;
            let numbers = numbers.as_primitive::<Float64Type>().values().iter().copied();
            let numbers = numbers.filter(|number| number.is_finite());
            *sums = numbers.clone().fold(*sums, Sums::with);
            let key = |number| u64::from_be_bytes(float_key(number));
            let ends = || [f64::min, f64::max].map(|pick| numbers.clone().reduce(pick));
            let keys: Vec<_> = match method {
                _ if method.has_moments() => return Ok(()),
                FitMethod::MinMax => ends().into_iter().flatten().map(key).collect(),
                _ => numbers.map(key).collect(),
            };
            counter.add_numbers(&UInt64Array::from(keys), rest);
        }
        Ok(())
    }

    /// `origin` keeps equal sums apart, and fixes the order in which they merge.
    fn finish(&mut self, origin: [usize; 3], buckets: &mut KeyBuckets) {
        let Self { state, method, ref mut counter, sums, .. } = *self;
        counter.finish(buckets);
        let key = match method {
            _ if sums.count == 0 || method == FitMethod::MinMax => return,
            _ if method.has_moments() => {
                [origin.map(usize::to_be_bytes).as_flattened(), &sums.moments().key()].concat()
            }
            // It sorts first, so the quantiles' ranks are known before the values come.
            _ => Vec::new(),
        };
        buckets.add_long(state, &key, sums.count);
    }
}

//! What the fitted functions learn: in one pass over the rows, or from the files of an earlier run.

mod buckets;
mod counter;
mod counts;
mod learn;
mod manifest;
mod method;
mod moments;
mod observe;
mod save;
mod saved;
mod state;
mod sum;
mod targets;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};

use super::keys::KeyType;
use super::lists;
use super::signature::{Parameter, Takes, parameter};
use super::site::CallSite;
use crate::error::{Error, Result};
pub(crate) use counts::learned_schema;
pub(crate) use learn::{adopt, reduce_states};
pub(super) use method::FitMethod;
pub(crate) use observe::observe;
pub(crate) use save::{TrainedOn, save};
pub(crate) use saved::Saved;
pub(crate) use state::{FittedState, Learned};
pub(crate) use sum::{sum_counts, summing_step};
pub(super) use targets::smoothed;

pub(super) const NAME: Parameter = parameter(
    "name",
    Takes::MaybeConstant,
    "What the state goes by. Calls with one name learn together. Default: the output column or, \
     where that has several fitted calls, the column that this one reads.",
);

/// The type of a function that gives an id for each value.
pub(super) fn id_type(argument: &DataType) -> Result<DataType> {
    KeyType::of(lists::leaf_type(argument))?;
    Ok(lists::around(argument, DataType::Int64))
}

pub(super) fn id_array(ids: Vec<i64>, nulls: Option<NullBuffer>) -> ArrayRef {
    Arc::new(Int64Array::new(ids.into(), nulls))
}

pub(super) fn check_numeric(argument: &DataType) -> Result<()> {
    match lists::leaf_type(argument) {
        DataType::Null | DataType::Boolean => Ok(()),
        leaf if leaf.is_numeric() => Ok(()),
        leaf => Err(Error::spec(format!("it takes numbers, not {leaf}"))
            .with_help("cast the value, as in x::DOUBLE")),
    }
}

pub(super) fn float_for(leaf: &DataType) -> DataType {
    if *leaf == DataType::Float32 { DataType::Float32 } else { DataType::Float64 }
}

/// The type of a function that gives a float for each number.
pub(super) fn float_type(argument: &DataType) -> Result<DataType> {
    check_numeric(argument)?;
    Ok(lists::around(argument, float_for(lists::leaf_type(argument))))
}

pub(super) fn map_floats(
    numbers: &ArrayRef,
    change: impl Fn(Option<f64>) -> Option<f64>,
) -> Result<ArrayRef> {
    lists::map(numbers, &mut |values| {
        let wide = cast(values, &DataType::Float64)?;
        let changed =
            Float64Array::from_iter(wide.as_primitive::<Float64Type>().iter().map(&change));
        Ok(cast(&changed, &float_for(values.data_type()))?)
    })
}

impl FittedState {
    pub(super) fn of(site: &mut CallSite, method: FitMethod) -> Result<Arc<Self>> {
        if !site.has("name") {
            return Err(Error::spec("its state needs a name").with_help("add name => 'a_name'"));
        }
        let name = site.text("name")?;
        let state = site
            .shared
            .states
            .entry(name.clone())
            .or_insert_with(|| Arc::new(Self::new(name, method)));
        if state.method != method {
            let (name, other) = (&state.name, state.method.function());
            return Err(Error::spec(format!(
                "the state \"{name}\" already belongs to a call of {other} that learns something else"
            ))
            .with_help("give one of them another name =>, or both the same arguments"));
        }
        Ok(Arc::clone(state))
    }
}

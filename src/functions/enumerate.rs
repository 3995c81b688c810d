//! `enumerate`: a list's values with their places.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListArray, StructArray};
use arrow::datatypes::{DataType, Field, Fields};

use super::definition::Definition;
use super::kernel::Kernel;
use super::lists;
use super::signature::{Takes, Timing, parameter};
use crate::error::Result;
use crate::rows::{compact, item_of};

pub(super) const DEFINITION: Definition = Definition {
    name: "enumerate",
    timing: Timing::Once,
    parameters: &[parameter("xs", Takes::Expression, "A list.")],
    about: "A list of structs of `index`, an int64 from 0, and `value`. With `unnest`, it turns an \
            array that others point into by position into a table.",
    example: "SELECT e.index, e.value FROM (SELECT unnest(enumerate([70, 80, 90])) AS e);
-- index: [0, 1, 2]
-- value: [70, 80, 90]",
    build: |_| Ok(Arc::new(Enumerate)),
};

struct Enumerate;

fn fields(value: &DataType) -> Fields {
    vec![Field::new("index", DataType::Int64, true), Field::new("value", value.clone(), true)]
        .into()
}

impl Kernel for Enumerate {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let fields = fields(item_of(&arguments[0])?.data_type());
        Ok(DataType::List(lists::item(DataType::Struct(fields))))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let (offsets, values) = compact(&arguments[0])?;
        let indexes: Vec<_> = offsets.lengths().flat_map(|len| 0..len as i64).collect();
        let fields = fields(values.data_type());
        let item = lists::item(DataType::Struct(fields.clone()));
        let pairs =
            StructArray::try_new(fields, vec![Arc::new(Int64Array::from(indexes)), values], None)?;
        Ok(Arc::new(ListArray::try_new(
            item,
            offsets,
            Arc::new(pairs),
            arguments[0].nulls().cloned(),
        )?))
    }
}

//! `stack`: many columns as one matrix.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, FixedSizeListArray, make_array};
use arrow::buffer::Buffer;
use arrow::compute::{CastOptions, cast, cast_with_options, interleave};
use arrow::datatypes::{ArrowNativeType, DataType, Float64Type};

use super::definition::Definition;
use super::kernel::Kernel;
use super::lists;
use super::signature::{Takes, Timing, parameter};
use crate::error::{Error, Result};

pub(super) const DEFINITION: Definition = Definition {
    name: "stack",
    timing: Timing::Once,
    parameters: &[parameter(
        "x",
        Takes::Expressions,
        "Numbers, or values of one type. An argument with `COLUMNS` stands for one per column.",
    )],
    about: "The values as one `[B, N]` tensor.\n\nValues of one type keep it. Mixed integers become \
            int64, and a mix with a float or decimal becomes float64. An integer too large for \
            that type is an error.",
    example: "SELECT stack(a, b, a + b) AS x FROM (VALUES (1, 2), (3, 4)) t(a, b);
-- x: [[1, 2, 3], [3, 4, 7]]",
    build: |_| Ok(Arc::new(Stack)),
};

struct Stack;

fn common_type<'a>(types: impl Iterator<Item = &'a DataType>) -> Result<DataType> {
    let is_whole = |each: &DataType| each.is_integer() || *each == DataType::Boolean;
    let is_number = |each: &DataType| each.is_numeric() || is_whole(each);
    types.filter(|each| !each.is_null()).try_fold(DataType::Null, |common, next| match &common {
        _ if common.is_null() || common == *next => Ok(next.clone()),
        _ if is_whole(&common) && is_whole(next) => Ok(DataType::Int64),
        _ if is_number(&common) && is_number(next) => Ok(DataType::Float64),
        _ => Err(Error::spec(format!("{common} and {next} have no type in common"))
            .with_help("turn each into a number first, for instance with categorify")),
    })
}

fn convert(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    const EXACT_BELOW: f64 = (1u64 << 53) as f64;
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let converted = cast_with_options(values, to, &strict)?;
    if let Some(floats) = converted.as_primitive_opt::<Float64Type>()
        && values.data_type().is_integer()
        && let Some(large) = floats.iter().flatten().find(|float| float.abs() >= EXACT_BELOW)
    {
        return Err(Error::data(format!(
            "an integer near {large:e} is too large for float64 to hold exactly"
        ))
        .with_help("stack ids apart from floats, or cast it to DOUBLE if it may be rounded"));
    }
    Ok(converted)
}

/// Row after row, for values of the width of `T`.
fn transposed<T: ArrowNativeType>(columns: &[ArrayRef]) -> Result<ArrayRef> {
    let mut values = vec![T::default(); columns[0].len() * columns.len()];
    for (place, column) in columns.iter().enumerate() {
        let data = column.to_data();
        for (row, value) in values.chunks_exact_mut(columns.len()).zip(data.buffer::<T>(0)) {
            row[place] = *value;
        }
    }
    let data = ArrayData::builder(columns[0].data_type().clone()).len(values.len());
    Ok(make_array(data.add_buffer(Buffer::from_vec(values)).build()?))
}

impl Kernel for Stack {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let item = lists::item(common_type(arguments.iter())?);
        Ok(DataType::FixedSizeList(item, arguments.len() as i32))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let common = common_type(arguments.iter().map(|each| each.data_type()))?;
        let columns =
            arguments.iter().map(|each| convert(each, &common)).collect::<Result<Vec<_>>>()?;
        let is_dense = columns.iter().all(|column| column.null_count() == 0);
        let values = match common.primitive_width().filter(|_| is_dense) {
            Some(4) => transposed::<u32>(&columns)?,
            Some(8) => transposed::<u64>(&columns)?,
            _ => {
                let row = |row| (0..columns.len()).map(move |column| (column, row));
                let order: Vec<_> = (0..columns[0].len()).flat_map(row).collect();
                let columns: Vec<&dyn Array> = columns.iter().map(AsRef::as_ref).collect();
                cast(&interleave(&columns, &order)?, &common)?
            }
        };
        let size = columns.len() as i32;
        Ok(Arc::new(FixedSizeListArray::try_new(lists::item(common), size, values, None)?))
    }
}

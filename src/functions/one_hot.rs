//! `one_hot`: an id as a vector.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Float32Array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Int64Type};

use super::definition::Definition;
use super::kernel::Kernel;
use super::lists;
use super::signature::{Takes, Timing, parameter};
use crate::error::{Error, Result};
use crate::query::charge;

pub(super) const DEFINITION: Definition = Definition {
    name: "one_hot",
    timing: Timing::Late,
    parameters: &[
        parameter(
            "id",
            Takes::Expression,
            "A whole number from 0 to n − 1, or lists of them. Any other is an error.",
        ),
        parameter("n", Takes::Constant, "How many classes."),
    ],
    about: "n float32 values, of which the one at `id` is 1 and the others are 0. A null gives all 0.",
    example: "SELECT one_hot(value, 3) AS x FROM range(2);\n-- x: [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]",
    build: |site| Ok(Arc::new(OneHot(site.count("n", 1..=1 << 20)? as usize))),
};

struct OneHot(usize);

impl Kernel for OneHot {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match lists::leaf_type(&arguments[0]) {
            id if id.is_integer()
                || matches!(
                    id,
                    DataType::Null | DataType::Boolean | DataType::Decimal128(_, 0)
                ) =>
            {
                Ok(lists::around(
                    &arguments[0],
                    DataType::FixedSizeList(lists::item(DataType::Float32), self.0 as i32),
                ))
            }
            other => Err(Error::spec(format!("it takes whole numbers, not {other}"))
                .with_help("number the values first, as in one_hot(label_encode(x), n)")),
        }
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let (n, strict) = (self.0, CastOptions { safe: false, ..CastOptions::default() });
        lists::map(&arguments[0], &mut |values| {
            let ids = cast_with_options(values, &DataType::Int64, &strict)?;
            charge(ids.len() * n * size_of::<f32>(), "one_hot")?;
            let mut all = vec![0.0; ids.len() * n];
            for (own, id) in all.chunks_mut(n).zip(ids.as_primitive::<Int64Type>()) {
                let Some(id) = id else { continue };
                *usize::try_from(id).ok().and_then(|at| own.get_mut(at)).ok_or_else(|| {
                    Error::data(format!("the id {id} is not from 0 to {}", n - 1)).with_help(
                        "raise n; vocabulary_sizes() gives it for a fitted function's ids",
                    )
                })? = 1.0;
            }
            let all = Arc::new(Float32Array::from(all));
            Ok(Arc::new(FixedSizeListArray::try_new(
                lists::item(DataType::Float32),
                n as i32,
                all,
                None,
            )?))
        })
    }
}

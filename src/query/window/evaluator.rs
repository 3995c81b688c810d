//! What a window function is evaluated over, and what evaluates it.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};

use super::pages::RowPages;
use crate::error::{Error, Result};
use crate::query::measure::Measure;

/// A row, by its number among the sorted rows.
pub(super) struct FramedRow {
    pub number: usize,
    pub partition: Range<usize>,
    pub frame: Range<usize>,
    /// What is left of the frame, if the window has an `EXCLUDE`.
    pub pieces: Option<Box<[Range<usize>; 3]>>,
}

impl FramedRow {
    #[inline]
    pub fn ranges(&self) -> &[Range<usize>] {
        self.pieces.as_ref().map_or(std::slice::from_ref(&self.frame), |pieces| &pieces[..])
    }
}

/// Gives the results for `rows`, or for as many of the first as fit, and at least one. It is asked
/// for each row once, in order.
pub(super) type Evaluator = Box<dyn FnMut(&[FramedRow]) -> Result<ArrayRef>>;

/// What a function is evaluated over.
pub(super) struct Sorted<'a> {
    pub pages: Rc<RowPages>,
    pub order: &'a [PhysicalSortExpr],
    /// The column that numbers each row's group of peers, if any function needs it.
    pub peers: usize,
    /// What one function's results may take at once.
    pub result_bytes: usize,
}

/// An aggregate's arguments for a page, and the rows that pass `FILTER` and have no null among
/// them.
pub(super) fn inputs(
    measure: &Measure,
    page: &RecordBatch,
) -> Result<(Vec<ArrayRef>, Option<NullBuffer>)> {
    let arguments = measure.arguments(page)?;
    let passing =
        measure.passing(page)?.map(|passes: BooleanArray| NullBuffer::new(passes.values().clone()));
    let counted = (arguments.iter().map(|argument| argument.logical_nulls()))
        .fold(passing, |all, nulls| NullBuffer::union(all.as_ref(), nulls.as_ref()));
    Ok((arguments, counted))
}

/// A value for each of `rows`: `of_row` where `counted` allows, and else `otherwise`.
pub(super) fn for_counted<T: Clone>(
    rows: usize,
    counted: Option<&NullBuffer>,
    otherwise: T,
    of_row: impl Fn(usize) -> T,
) -> Vec<T> {
    let counts = |row| counted.is_none_or(|counted| counted.is_valid(row));
    (0..rows).map(|row| if counts(row) { of_row(row) } else { otherwise.clone() }).collect()
}

/// A constant argument that is a whole number, or null.
pub(super) fn whole_constant(name: &str, argument: &Expr) -> Result<Option<i64>> {
    match argument {
        Expr::Literal(value, _) if value.is_null() || value.data_type().is_integer() => {
            let ScalarValue::Int64(number) = value.cast_to(&DataType::Int64)? else {
                return Ok(None);
            };
            Ok(number)
        }
        _ => Err(Error::spec(format!("{name} takes its count as a constant whole number"))),
    }
}

/// What a call takes and gives.
pub(super) struct CallSignature {
    pub data_type: DataType,
    pub arguments: Vec<Arc<dyn PhysicalExpr>>,
    pub ignores_nulls: bool,
}

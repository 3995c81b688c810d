//! `windows`: sliding windows over a list.

use std::sync::Arc;

use arrow::array::{ArrayRef, FixedSizeListArray, ListArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType;

use super::definition::Definition;
use super::kernel::Kernel;
use super::lists;
use super::signature::{Takes, Timing, parameter};
use crate::error::Result;
use crate::memory::{Kind, Pool};
use crate::rows::{compact, item_of};

pub(super) const DEFINITION: Definition = Definition {
    name: "windows",
    timing: Timing::Once,
    parameters: &[
        parameter("xs", Takes::Expression, "A list."),
        parameter("size", Takes::Constant, "The length of each window."),
        parameter("step", Takes::Default("1"), "How far each window starts after the one before."),
    ],
    about: "A list of the whole windows of a list, each a fixed-size list. `unnest` makes a row of \
            each. A list shorter than `size` has none.",
    example: "SELECT unnest(windows([1, 2, 3, 4, 5, 6], 3, step => 2)) AS w;
-- w: [[1, 2, 3], [3, 4, 5]]",
    build: |site| {
        let [size, step] = [site.count("size", 1..=1 << 24)?, site.count("step", 1..=1 << 30)?];
        let pool = Arc::clone(&site.shared.threads.pool);
        Ok(Arc::new(SlidingWindows { size: size as usize, step: step as usize, pool }))
    },
};

struct SlidingWindows {
    size: usize,
    step: usize,
    pool: Arc<Pool>,
}

impl Kernel for SlidingWindows {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let window = DataType::FixedSizeList(item_of(&arguments[0])?, self.size as i32);
        Ok(DataType::List(lists::item(window)))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let (offsets, values) = compact(&arguments[0])?;
        let count = |len: usize| len.checked_sub(self.size).map_or(0, |room| room / self.step + 1);
        let counts: Vec<_> = offsets.lengths().map(count).collect();
        let total = lists::offsets(counts.iter().map(|count| count * self.size).collect())?;
        let item_bytes = size_of::<u32>() + values.data_type().primitive_width().unwrap_or(16);
        let bytes = total[counts.len()] as usize * item_bytes;
        let _memory = self.pool.reserve(Kind::Query, bytes, "the windows of a chunk of rows")?;

        let starts = (offsets.iter().zip(&counts))
            .flat_map(|(&first, &count)| (first as u32..).step_by(self.step).take(count));
        let items = starts.flat_map(|start| start..start + self.size as u32);
        let items = take(&values, &UInt32Array::from_iter_values(items), None)?;
        let item = item_of(arguments[0].data_type())?;
        let windows: ArrayRef =
            Arc::new(FixedSizeListArray::try_new(item, self.size as i32, items, None)?);
        let (item, nulls) =
            (lists::item(windows.data_type().clone()), arguments[0].nulls().cloned());
        Ok(Arc::new(ListArray::try_new(item, lists::offsets(counts)?, windows, nulls)?))
    }
}

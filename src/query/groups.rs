//! The rows of a loaded part, arranged by key.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, RecordBatch};
use arrow::compute::{LexicographicalComparator, SortColumn};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;

use super::integer_keys;
use super::order::{all_canonical, canonical};
use crate::error::Result;
use crate::rows::CHUNK_ROWS;

/// A table that numbers the distinct keys of these types.
pub(super) fn key_table<'a>(
    types: impl Iterator<Item = &'a DataType>,
) -> Result<Box<dyn GroupValues>> {
    let fields: Vec<_> = types.map(|data_type| Field::new("", data_type.clone(), true)).collect();
    if let [only] = &fields[..]
        && let Some(table) = integer_keys::table(only.data_type())
    {
        return Ok(table);
    }
    Ok(new_group_values(Arc::new(Schema::new(fields)), &GroupOrdering::None)?)
}

/// The group of each row, and the key of each group. With no keys, there is one group.
pub(super) fn number_groups(keys: &[ArrayRef], rows: usize) -> Result<(Vec<usize>, Vec<ArrayRef>)> {
    if keys.is_empty() {
        return Ok((vec![0; rows], Vec::new()));
    }
    let keys = all_canonical(keys)?;
    let mut table = key_table(keys.iter().map(|key| key.data_type()))?;
    let (mut numbers, mut chunk_numbers) = (Vec::with_capacity(rows), Vec::new());
    for start in (0..rows).step_by(CHUNK_ROWS) {
        let chunk: Vec<_> =
            keys.iter().map(|key| key.slice(start, CHUNK_ROWS.min(rows - start))).collect();
        table.intern(&chunk, &mut chunk_numbers)?;
        numbers.extend_from_slice(&chunk_numbers);
    }
    Ok((numbers, table.emit(EmitTo::All)?))
}

/// A stable counting sort: the rows in order of group, and the bounds of each group among them.
pub(super) fn sort_by_group(
    groups: impl ExactSizeIterator<Item = usize> + Clone,
    count: usize,
) -> (Vec<u32>, Vec<u32>) {
    let mut bounds = vec![0u32; count + 1];
    groups.clone().for_each(|group| bounds[group + 1] += 1);
    (0..count).for_each(|group| bounds[group + 1] += bounds[group]);
    let (mut next, mut order) = (bounds.clone(), vec![0; groups.len()]);
    for (row, group) in groups.enumerate() {
        order[next[group] as usize] = row as u32;
        next[group] += 1;
    }
    (order, bounds)
}

/// The values of `data`, if they are of 64 bits with a sign, and none is null.
fn whole_numbers(data: &ArrayData) -> Option<&[i64]> {
    let is_whole = matches!(data.data_type(), DataType::Int64 | DataType::Timestamp(..));
    (is_whole && data.null_count() == 0).then(|| &data.buffer(0)[..data.len()])
}

/// Row numbers, group after group.
#[derive(Clone)]
pub(super) struct Groups {
    pub order: Vec<u32>,
    pub bounds: Vec<u32>,
}

impl Groups {
    /// Also gives the key of each group.
    pub fn new(keys: &[ArrayRef], rows: usize) -> Result<(Self, Vec<ArrayRef>)> {
        let (numbers, keys) = number_groups(keys, rows)?;
        let count = keys.first().map_or(1, |key| key.len());
        let (order, bounds) = sort_by_group(numbers.iter().copied(), count);
        Ok((Self { order, bounds }, keys))
    }

    pub fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.bounds.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }

    /// Sorts within each group. Ties keep their order.
    pub fn sort(&mut self, by: &[PhysicalSortExpr], batch: &RecordBatch) -> Result<()> {
        if by.is_empty() {
            return Ok(());
        }
        let columns = by.iter().map(|key| {
            let column = key.evaluate_to_sort_column(batch)?;
            Ok(SortColumn { values: canonical(&column.values)?, ..column })
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        // The usual keys, times and serial numbers, need no comparator.
        let data = Vec::from_iter(columns.iter().map(|column| column.values.to_data()));
        let numbers = columns.iter().zip(&data).map(|(column, data)| {
            let flip = -i64::from(column.options.is_some_and(|it| it.descending));
            whole_numbers(data).map(|keys| move |row: u32| keys[row as usize] ^ flip)
        });
        match numbers.collect::<Option<Vec<_>>>().as_deref() {
            Some([key]) => self.sort_each(|rows| rows.sort_by_key(|&row| key(row))),
            Some([first, second]) => {
                self.sort_each(|rows| rows.sort_by_key(|&row| (first(row), second(row))))
            }
            _ => {
                let comparator = LexicographicalComparator::try_new(&columns)?;
                let compare = |a: &u32, b: &u32| comparator.compare(*a as usize, *b as usize);
                self.sort_each(|rows| rows.sort_by(compare));
            }
        }
        Ok(())
    }

    fn sort_each(&mut self, sort: impl Fn(&mut [u32])) {
        for pair in self.bounds.windows(2) {
            sort(&mut self.order[pair[0] as usize..pair[1] as usize]);
        }
    }

    /// Keeps the rows for which `keep(group, row)` holds. It sees them in order.
    pub fn retain(&mut self, mut keep: impl FnMut(usize, usize) -> bool) {
        let (mut read, mut kept) = (0, 0);
        for group in 0..self.count() {
            while read < self.bounds[group + 1] as usize {
                if keep(group, self.order[read] as usize) {
                    self.order[kept] = self.order[read];
                    kept += 1;
                }
                read += 1;
            }
            self.bounds[group + 1] = kept as u32;
        }
        self.order.truncate(kept);
    }
}

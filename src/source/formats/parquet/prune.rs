//! Leaving out row groups whose statistics show that no row passes the filter.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt64Array};
use arrow::datatypes::DataType;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::{SortOrder, Type as Physical};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;

use super::footer::FileLayout;
use crate::source::conform::conform;
use crate::source::format::ScanRequest;
use crate::source::schema::match_names;

pub(super) fn may_pass(
    group: &RowGroupMetaData,
    layout: &FileLayout,
    wanted: &ScanRequest,
) -> bool {
    wanted.filter.as_ref().is_none_or(|filter| {
        let places = match_names(wanted.table.fields(), &layout.fields);
        filter.prune(&Known { group, layout, wanted, places }).map_or(true, |verdicts| verdicts[0])
    })
}

struct Known<'a> {
    group: &'a RowGroupMetaData,
    layout: &'a FileLayout,
    wanted: &'a ScanRequest,
    places: Vec<Option<usize>>,
}

impl Known<'_> {
    /// The field and the statistics of a column that is not nested, and its type in the table.
    fn find(&self, column: &Column) -> Option<(usize, &Statistics, &DataType)> {
        let (index, field) = self.wanted.table.column_with_name(&column.name)?;
        let place = self.places[index].filter(|_| !field.data_type().is_nested())?;
        let statistics = self.group.columns().get(self.layout.leaves[place].start)?.statistics()?;
        Some((place, statistics, field.data_type()))
    }

    fn bound(&self, column: &Column, is_max: bool) -> Option<ArrayRef> {
        let (place, statistics, data_type) = self.find(column)?;
        let (field, index) = (&self.layout.fields[place], self.layout.leaves[place].start);
        let leaf = self.layout.descriptor.column(index);
        let is_signed_number = leaf.sort_order() == SortOrder::SIGNED
            && matches!(leaf.physical_type(), Physical::INT32 | Physical::INT64);
        // Bounds leave out NaN, which SQL orders beyond them. Old writers compared bytes as signed.
        let is_trusted = !field.data_type().is_floating()
            && leaf.sort_order() != SortOrder::UNDEFINED
            && leaf.physical_type() != Physical::INT96
            && (is_signed_number || !statistics.is_min_max_deprecated());
        // A maximum that was cut short is a bound only if its writer remembered to round it up.
        let is_cut_short = is_max && !statistics.max_is_exact() && {
            let (min, max) = (statistics.min_bytes_opt()?, statistics.max_bytes_opt()?);
            leaf.physical_type() == Physical::BYTE_ARRAY && min == max
        };
        if !is_trusted || is_cut_short {
            return None;
        }
        let converter =
            StatisticsConverter::from_column_index(index, field, &self.layout.descriptor).ok()?;
        let bound = match is_max {
            true => converter.row_group_maxes([self.group]),
            false => converter.row_group_mins([self.group]),
        };
        conform(&bound.ok()?, data_type).ok()
    }
}

impl PruningStatistics for Known<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bound(column, false)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bound(column, true)
    }

    fn num_containers(&self) -> usize {
        1
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from(vec![self.find(column)?.1.null_count_opt()?])))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from(vec![self.group.num_rows() as u64])))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

//! Window functions that share a `PARTITION BY` and an `ORDER BY`.
//!
//! The rows are sorted, and then read as pages: slices of a loaded part with many partitions, or
//! stored pages of one partition of any size. Each function moves a few cursors over the pages as
//! its frame moves, so its time does not depend on the frame's length, and neither does its memory.

mod accumulated;
mod aggregates;
mod counter;
mod evaluator;
mod exclusion;
mod frames;
mod function;
mod large;
mod lists;
mod loaded;
mod pages;
mod picks;
mod quantiles;
mod ranking;
mod ranks;
mod sliding;

use std::sync::Arc;

use super::relation::Relation;
use super::repartition::{KeySlice, by_columns};
use crate::error::Result;
use crate::task::Driver;
pub(crate) use exclusion::Exclusion;
pub(super) use function::WindowCall;
pub(super) use loaded::Window;
use loaded::with_results;

impl Window {
    /// Appends a column for each function.
    pub fn run(self, input: Relation, driver: &Driver) -> Result<Relation> {
        let _stage = driver.enter("computing windows");
        let schema = with_results(&input.schema, &self.functions);
        let (slices, window) = (by_columns(input, &self.keys, driver)?, Arc::new(self));
        let outputs = slices.into_iter().map(|KeySlice { mut parts, hot }| match hot {
            true => window.large_partition(parts.swap_remove(0), driver),
            false => Ok(window.of_loaded(parts.swap_remove(0))),
        });
        Ok(Relation::concat(&schema, outputs.collect::<Result<_>>()?))
    }
}

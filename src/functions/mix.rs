//! The arithmetic of `FROM mix(…)`: how often each row of a view is taken.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};

use super::definition::Definition;
use super::kernel::Kernel;
use super::signature::{Takes, Timing, parameter};
use crate::error::{Error, Result};
use crate::value::Value;

/// What the query that stands for `mix` calls.
pub(crate) const COPIES: &str = "__mix";

pub(super) const DEFINITION: Definition = Definition {
    name: COPIES,
    timing: Timing::Once,
    parameters: &[
        parameter(
            "counts",
            Takes::Expressions,
            "A row's random rank from 1, and each view's rows.",
        ),
        parameter("own", Takes::Constant, "Which view the row is of."),
        parameter("shares", Takes::Constant, "Each view's name and share."),
        parameter("rows", Takes::MaybeConstant, "The rows to give."),
    ],
    about: "",
    example: "",
    build: |site| {
        let shares = site.get("shares", "numbers from 0, not all 0", |value| {
            let Value::Struct(shares) = value else { return None };
            let share = |(name, share): &(String, Value)| {
                Some((name.clone(), share.as_float().filter(|it| (0.0..1e300).contains(it))?))
            };
            let shares: Vec<_> = shares.iter().map(share).collect::<Option<_>>()?;
            shares.iter().any(|(_, share)| *share > 0.0).then_some(shares)
        })?;
        let own = site.count("own", 0..=shares.len() as u64 - 1)? as usize;
        let rows = site.has("rows").then(|| site.count("rows", 1..=1 << 48)).transpose()?;
        Ok(Arc::new(Mix { shares, own, rows }))
    },
};

struct Mix {
    shares: Vec<(String, f64)>,
    own: usize,
    rows: Option<u64>,
}

impl Kernel for Mix {
    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let ranks = cast(&arguments[0], &DataType::Int64)?;
        let count = |counts: &ArrayRef| counts.as_primitive_opt::<Int64Type>()?.iter().next()?;
        let counts: Option<Vec<_>> = arguments[1..].iter().map(count).collect();
        let Some(counts) = counts.filter(|counts| counts.len() == self.shares.len()) else {
            return Ok(ranks);
        };
        let mut views = self.shares.iter().zip(&counts);
        if let Some(((name, _), _)) = views.find(|((_, share), count)| *share > 0.0 && **count == 0)
        {
            return Err(Error::data(format!("\"{name}\" has a share, but no rows"))
                .with_help("check its filter, or give it the share 0"));
        }
        let rows = self.rows.map_or(counts.iter().sum(), |rows| rows as i64);
        let sum = |views: usize| self.shares[..views].iter().map(|(_, share)| share).sum::<f64>();
        // Rounding the running sum makes the parts add up to `rows` exactly.
        let end = |views| (rows as f64 * (sum(views) / sum(self.shares.len()))).round() as i64;
        let (wanted, has) = (end(self.own + 1) - end(self.own), counts[self.own].max(1));
        let copies = |rank| wanted / has + i64::from(rank <= wanted % has);
        Ok(Arc::new(ranks.as_primitive::<Int64Type>().unary::<_, Int64Type>(copies)))
    }
}

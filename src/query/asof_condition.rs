//! The parts of an as-of join's condition.

use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Join, Operator};

use super::range_index::Test;
use crate::error::{Error, Result};
use crate::functions::AS_OF;

/// Each pair has the left side's expression first.
pub(crate) struct AsOfTerms {
    /// With whether nulls match.
    pub(super) keys: Vec<(Expr, Expr, bool)>,
    pub(super) time: (Expr, Expr, Test),
}

impl AsOfTerms {
    /// `None` for any other join.
    pub fn of(join: &Join) -> Option<Result<Self>> {
        match &join.filter {
            Some(Expr::ScalarFunction(marker)) if marker.name() == AS_OF => {
                Some(Self::parse(&marker.args[0], join.left.schema(), join.right.schema()))
            }
            _ => None,
        }
    }

    fn parse(condition: &Expr, left: &DFSchema, right: &DFSchema) -> Result<Self> {
        let wrong = || {
            Error::spec("an ASOF join takes equalities and one inequality, each between its two tables")
                .with_help("write ON a.key = b.key AND a.ts >= b.ts; filter the second table in a subquery, and bound a match's age with CASE WHEN")
        };
        let is_of = |side: &DFSchema, expr: &Expr| {
            expr.any_column_refs() && expr.column_refs().into_iter().all(|it| side.has_column(it))
        };
        let (mut keys, mut times) = (Vec::new(), Vec::new());
        for term in split_conjunction(condition) {
            let Expr::BinaryExpr(BinaryExpr { left: a, op, right: b }) = term else {
                return Err(wrong());
            };
            let mut turns = [(a, Some(*op), b), (b, op.swap(), a)].into_iter();
            let Some((a, Some(op), b)) = turns.find(|it| is_of(left, it.0) && is_of(right, it.2))
            else {
                return Err(wrong());
            };
            let (a, b) = ((**a).clone(), (**b).clone());
            use Operator::*;
            match op {
                Eq | IsNotDistinctFrom => keys.push((a, b, op != Eq)),
                Gt | GtEq | Lt | LtEq => times.push((
                    a,
                    b,
                    Test {
                        descending: matches!(op, Lt | LtEq),
                        or_equal: matches!(op, GtEq | LtEq),
                    },
                )),
                _ => return Err(wrong()),
            }
        }
        let time = times
            .pop()
            .filter(|_| times.is_empty() && !condition.is_volatile())
            .ok_or_else(wrong)?;
        Ok(Self { keys, time })
    }
}

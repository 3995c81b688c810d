//! One call of a window function, and the choice of how to evaluate it.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::functions_aggregate::first_last::{first_value_udaf, last_value_udaf};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment, WindowFunction};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    AggregateUDF, Expr, ExprSchemable, WindowFrame, WindowFrameBound, WindowFrameUnits,
    WindowFunctionDefinition,
};
use datafusion::physical_expr::create_physical_exprs;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_planner::create_window_expr_with_name;

use super::evaluator::{CallSignature, Evaluator, FramedRow, Sorted};
use super::exclusion::{Excluder, Exclusion};
use super::frames::{self, Frames};
use super::picks::{self, Pick};
use super::ranking::Ranking;
use super::{accumulated, aggregates, lists, quantiles};
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::query::builtin::is_builtin;
use crate::query::compiled::Compiled;
use crate::query::measure::Measure;
use crate::rows::batch_bytes;

pub(in crate::query) struct WindowCall {
    pub(super) method: WindowMethod,
    signature: CallSignature,
    /// The aggregate that gives the result for all rows, if each frame is its whole partition.
    pub(super) of_partition: Option<Compiled<Measure>>,
    frame: WindowFrame,
    exclusion: Option<Exclusion>,
    /// Of the first key of the order.
    key_type: Option<DataType>,
}

pub(super) enum WindowMethod {
    Ranking(Ranking),
    Pick(Pick),
    Aggregate(Measure),
    /// The caller's own window function, which DataFusion evaluates.
    Callers(Arc<dyn WindowExpr>),
}

impl WindowCall {
    /// `call`'s operands are columns of `input`, or constants.
    pub fn new(
        mut call: WindowFunction,
        input: &DFSchema,
        props: &ExecutionProps,
        keep: impl FnOnce(Measure) -> Compiled<Measure>,
    ) -> Result<Self> {
        let exclusion = call.params.partition_by.drain(..).find_map(|key| Exclusion::of_expr(&key));
        let (context, params) = (PhysicalPlanningContext::default(), &call.params);
        let (name, whole) = (call.fun.name(), Expr::from(call.clone()));
        let measure = |function: &Arc<AggregateUDF>| {
            let (arguments, filter) = (params.args.clone(), params.filter.clone());
            let (distinct, nulls) = (params.distinct, params.null_treatment);
            let call = AggregateFunction::new_udf(
                Arc::clone(function),
                arguments,
                distinct,
                filter,
                Vec::new(),
                nulls,
            );
            Measure::new(call, input, props)
        };
        let method = match &call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => {
                WindowMethod::Aggregate(measure(function)?)
            }
            _ if params.filter.is_some() || params.distinct => {
                return Err(Error::spec(format!(
                    "{name} is not an aggregate, so FILTER or DISTINCT on it would be ignored"
                ))
                .with_help("remove it; to pass over nulls, write IGNORE NULLS"));
            }
            WindowFunctionDefinition::WindowUDF(function) if is_builtin(&**function) => {
                match Ranking::new(name, &params.args)? {
                    Some(ranking) => WindowMethod::Ranking(ranking),
                    None => WindowMethod::Pick(Pick::new(name, &params.args)?),
                }
            }
            _ => WindowMethod::Callers(create_window_expr_with_name(
                &whole, "window", input, props, &context,
            )?),
        };
        let frame = match &method {
            WindowMethod::Callers(_) if exclusion.is_some() => {
                return Err(Error::spec(format!("{name} cannot take a frame with EXCLUDE")));
            }
            WindowMethod::Ranking(ranking) if ranking.needs_peers() => peers(),
            WindowMethod::Ranking(_)
            | WindowMethod::Pick(Pick::Shifted(_))
            | WindowMethod::Callers(_) => WindowFrame::new(None),
            _ => params.window_frame.clone(),
        };
        let has_frame =
            matches!(method, WindowMethod::Aggregate(_) | WindowMethod::Pick(Pick::Nth(_)));
        let exclusion = exclusion.filter(|_| has_frame);
        let are_peers = params.order_by.iter().all(|key| matches!(key.expr, Expr::Literal(..)));
        let bounds = [&frame.start_bound, &frame.end_bound];
        let is_whole = bounds.iter().all(|bound| {
            let with_peers =
                frame.units != WindowFrameUnits::Rows && **bound == WindowFrameBound::CurrentRow;
            bound.is_unbounded() || are_peers && with_peers
        });
        let of_partition = match (&method, name) {
            _ if !is_whole || exclusion.is_some() => None,
            (WindowMethod::Aggregate(measure), _) => Some(measure.clone()),
            (WindowMethod::Pick(_), "first_value") => Some(measure(&first_value_udaf())?),
            (WindowMethod::Pick(_), "last_value") => Some(measure(&last_value_udaf())?),
            _ => None,
        };
        Ok(Self {
            signature: CallSignature {
                data_type: whole.get_type(input)?,
                arguments: create_physical_exprs(&params.args, input, props, &context)?,
                ignores_nulls: params.null_treatment == Some(NullTreatment::IgnoreNulls),
            },
            key_type: params.order_by.first().map(|key| key.expr.get_type(input)).transpose()?,
            method,
            of_partition: of_partition.map(keep),
            frame,
            exclusion,
        })
    }

    pub(super) fn data_type(&self) -> DataType {
        self.signature.data_type.clone()
    }

    pub(super) fn needs_peers(&self) -> bool {
        frames::needs_peers(&self.frame)
            || self.exclusion.is_some_and(|it| it != Exclusion::CurrentRow)
    }

    pub(super) fn excluder(&self, sorted: &Sorted) -> Result<Option<Excluder>> {
        let Some(exclusion) = self.exclusion else { return Ok(None) };
        let peers =
            (exclusion != Exclusion::CurrentRow).then(|| Frames::new(&peers(), None, sorted));
        Ok(Some(Excluder { peers: peers.transpose()?, keeps_row: exclusion == Exclusion::Ties }))
    }

    pub(super) fn frames(&self, sorted: &Sorted) -> Result<Frames> {
        Frames::new(&self.frame, self.key_type.as_ref(), sorted)
    }

    pub(super) fn evaluator(&self, sorted: &Sorted) -> Result<Evaluator> {
        let measure = match &self.method {
            WindowMethod::Ranking(ranking) => return Ok(ranking.evaluator(sorted)),
            WindowMethod::Pick(pick) => return Ok(pick.evaluator(&self.signature, sorted)),
            WindowMethod::Callers(expr) => return Ok(by_partition(Arc::clone(expr), sorted)),
            WindowMethod::Aggregate(measure) => measure,
        };
        let special = match (measure.name(), &measure.quantile) {
            ("min" | "max", _) => Some(picks::extreme(&self.signature, measure, sorted)?),
            _ if measure.distinct => None,
            ("any_value", _) => Some(picks::first_valid(&self.signature, measure, sorted)),
            ("array_agg", _) | (_, Some(_)) if self.exclusion.is_some() => None,
            ("array_agg", _) => lists::evaluator(&self.signature, measure, sorted),
            (_, Some(quantile)) => Some(quantiles::evaluator(quantile.clone(), measure, sorted)),
            _ => aggregates::evaluator(measure, sorted),
        };
        Ok(special.unwrap_or_else(|| accumulated::evaluator(measure.clone(), sorted)))
    }
}

fn peers() -> WindowFrame {
    let own = WindowFrameBound::CurrentRow;
    WindowFrame::new_bounds(WindowFrameUnits::Range, own.clone(), own)
}

fn by_partition(expr: Arc<dyn WindowExpr>, sorted: &Sorted) -> Evaluator {
    let pages = std::rc::Rc::clone(&sorted.pages);
    let mut memory = pages.context.pool.nothing(Kind::Query);
    let mut results: Option<(usize, ArrayRef)> = None;
    Box::new(move |rows: &[FramedRow]| {
        let FramedRow { number, partition, .. } = &rows[0];
        let own = match results.take().filter(|(start, _)| *start == partition.start) {
            Some((_, own)) => own,
            None => {
                let (mut chunks, mut bytes) = (Vec::new(), 0);
                pages.each(partition.clone(), |chunk| {
                    // DataFusion holds a boxed value for each row while it works.
                    bytes += 2 * batch_bytes(&chunk) + chunk.num_rows() * size_of::<ScalarValue>();
                    chunks.push(chunk);
                    memory.cover(bytes, "a partition for the caller's window function")
                })?;
                expr.evaluate(&concat_batches(chunks[0].schema_ref(), &chunks)?)?
            }
        };
        let wanted = own.slice(number - partition.start, rows.len().min(partition.end - number));
        results = Some((partition.start, own));
        Ok(wanted)
    })
}

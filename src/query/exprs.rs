//! DataFusion's expressions, compiled for a schema, with `random()` drawn from a seed.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, ExprSchemable, SortExpr};
use datafusion::physical_expr::expressions::{BinaryExpr, Column as ColumnExpr};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};

use super::batch_of;
use super::tabled::Tabled;
use crate::error::Result;
use crate::random::Rng;

/// What each `random()` of a spec becomes: a call of this, with the number of its place.
pub(crate) const RANDOM: &str = "__random";

#[derive(Clone)]
pub(crate) struct Exprs {
    pub schema: SchemaRef,
    exprs: Vec<Arc<dyn PhysicalExpr>>,
    /// The parts of the expressions that are looked up first.
    tabled: Arc<[Tabled]>,
    /// The input, and after it a column for each of `sites` and then of `tabled`.
    extended: SchemaRef,
    sites: Vec<u64>,
    seed: [u64; 2],
}

impl Exprs {
    pub fn compile(exprs: &[Expr], input: &DFSchema, props: &ExecutionProps) -> Result<Self> {
        let mut sites = Vec::new();
        let mut draw = |expr: Expr| {
            let Some(site) = random_site(&expr) else { return Ok(Transformed::no(expr)) };
            if !sites.contains(&site) {
                sites.push(site);
            }
            Ok(Transformed::yes(Expr::Column(Column::new_unqualified(format!("{RANDOM}{site}")))))
        };
        let mut rewritten = (exprs.iter().map(|expr| expr.clone().transform_up(&mut draw).data()))
            .collect::<Result<Vec<_>, _>>()?;
        let draws = sites
            .iter()
            .map(|site| Field::new(format!("{RANDOM}{site}"), DataType::Float64, false));
        let input = input.join(&DFSchema::try_from(Schema::new(draws.collect::<Vec<_>>()))?)?;

        let context = PhysicalPlanningContext::default();
        let compile = |expr: &Expr, input: &DFSchema| {
            let planned = create_physical_expr(expr, input, props, &context)?;
            Ok(planned.transform_up(refuse_overflow).data()?)
        };
        let (mut fields, mut tabled) = (Vec::new(), Vec::new());
        for expr in &mut rewritten {
            fields.push(expr.to_field(&input)?.1.as_ref().clone().with_nullable(true));
            Tabled::take_from(expr, &input, &compile, &mut tabled);
        }
        let looked_up: Vec<_> = tabled.iter().map(|each| each.field.clone()).collect();
        let input = input.join(&DFSchema::try_from(Schema::new(looked_up))?)?;
        let extended =
            input.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        Ok(Self {
            schema: Arc::new(Schema::new(fields)),
            exprs: rewritten.iter().map(|expr| compile(expr, &input)).collect::<Result<_>>()?,
            tabled: tabled.into(),
            extended: Arc::new(Schema::new(extended.collect::<Vec<_>>())),
            sites,
            seed: [0; 2],
        })
    }

    /// Draws from `seed`: anew for each `epoch`, or once for `None`.
    pub fn seeded(self, seed: u64, epoch: Option<u64>) -> Self {
        Self { seed: [seed, epoch.map_or(0, |epoch| epoch.wrapping_add(1))], ..self }
    }

    /// Whether any result is more than a column of the input.
    pub fn computes(&self) -> bool {
        self.passed_columns().is_none()
    }

    /// The column of the input that each result is, unless any is computed.
    pub fn passed_columns(&self) -> Option<Vec<usize>> {
        let column =
            |expr: &Arc<dyn PhysicalExpr>| Some(expr.downcast_ref::<ColumnExpr>()?.index());
        self.exprs.iter().map(column).collect::<Option<_>>().filter(|_| !self.is_extended())
    }

    /// Whether any result is computed, and of a type whose values can be any size.
    pub(super) fn can_swell(&self) -> bool {
        let mut results = self.exprs.iter().zip(self.schema.fields());
        results.any(|(expr, field)| {
            !expr.is::<ColumnExpr>()
                && !field.data_type().is_primitive()
                && field.data_type() != &DataType::Boolean
        })
    }

    pub fn is_random(&self) -> bool {
        !self.sites.is_empty()
    }

    /// `numbers` tell the rows apart: a row's random draws follow from its number.
    pub fn evaluate(
        &self,
        batch: &RecordBatch,
        numbers: impl Iterator<Item = u64> + Clone,
    ) -> Result<RecordBatch> {
        batch_of(&self.schema, self.columns(batch, numbers)?, batch.num_rows())
    }

    pub fn columns(
        &self,
        batch: &RecordBatch,
        numbers: impl Iterator<Item = u64> + Clone,
    ) -> Result<Vec<ArrayRef>> {
        let rows = batch.num_rows();
        if !self.is_extended() {
            return evaluate_all(&self.exprs, batch);
        }
        let mut columns = batch.columns().to_vec();
        columns.extend(self.sites.iter().map(|&site| {
            let rng = Rng::new("random()", &[self.seed[0], self.seed[1], site]);
            let values = numbers.clone().take(rows).map(|number| rng.fraction_at(number));
            Arc::new(Float64Array::from_iter_values(values)) as ArrayRef
        }));
        for tabled in self.tabled.iter() {
            columns.push(tabled.evaluate(batch)?);
        }
        evaluate_all(&self.exprs, &batch_of(&self.extended, columns, rows)?)
    }

    fn is_extended(&self) -> bool {
        self.is_random() || !self.tabled.is_empty()
    }
}

pub(super) fn evaluate_all(
    exprs: &[Arc<dyn PhysicalExpr>],
    batch: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    exprs.iter().map(|expr| Ok(expr.evaluate(batch)?.into_array(batch.num_rows())?)).collect()
}

/// DataFusion lets integer arithmetic wrap around, which would be a value that is silently wrong.
fn refuse_overflow(
    expr: Arc<dyn PhysicalExpr>,
) -> datafusion::error::Result<Transformed<Arc<dyn PhysicalExpr>>> {
    Ok(
        match expr
            .downcast_ref::<BinaryExpr>()
            .filter(|binary| binary.op().is_numerical_operators())
        {
            Some(binary) => Transformed::yes(Arc::new(binary.clone().with_fail_on_overflow(true))),
            None => Transformed::no(expr),
        },
    )
}

fn random_site(expr: &Expr) -> Option<u64> {
    let Expr::ScalarFunction(call) = expr else { return None };
    match call.args.as_slice() {
        [Expr::Literal(ScalarValue::Int64(Some(site)), _)] if call.name() == RANDOM => {
            Some(*site as u64)
        }
        _ => None,
    }
}

/// Collects what an aggregate or window reads, so that each is computed and stored once.
#[derive(Default)]
pub(super) struct Operands {
    pub exprs: Vec<Expr>,
    known: HashMap<Expr, usize>,
}

impl Operands {
    pub fn index(&mut self, expr: &Expr) -> usize {
        *self.known.entry(expr.clone()).or_insert_with(|| {
            self.exprs.push(expr.clone().alias(format!("c{}", self.exprs.len())));
            self.exprs.len() - 1
        })
    }

    /// Replaces each of a call's operands with its column.
    pub fn replace_all(
        &mut self,
        arguments: &mut [Expr],
        filter: &mut Option<Box<Expr>>,
        order: &mut [SortExpr],
    ) {
        let order = order.iter_mut().map(|key| &mut key.expr);
        arguments
            .iter_mut()
            .chain(filter.as_deref_mut())
            .chain(order)
            .for_each(|expr| self.replace(expr));
    }

    /// A constant stays, since functions read it when planned.
    fn replace(&mut self, expr: &mut Expr) {
        match expr.clone().unalias() {
            constant @ Expr::Literal(..) => *expr = constant,
            _ => *expr = Expr::Column(Column::new_unqualified(format!("c{}", self.index(expr)))),
        }
    }
}

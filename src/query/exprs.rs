//! DataFusion's expressions, compiled for a schema, with `random()` drawn from a seed.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, RecordBatch};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, ExprSchemable, SortExpr};
use datafusion::physical_expr::expressions::Column as ColumnExpr;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};

use super::allowance::{self, charge};
use super::lookup_table::LookupTable;
use super::predicate::Predicate;
use super::scalar;
use crate::error::{Error, Result};
use crate::memory::{Kind, Pool};
use crate::random::Rng;
use crate::rows::{CHUNK_BYTES, array_bytes, batch_of, least_bytes};

/// What each `random()` of a spec becomes: a call of this, with the number of its place.
pub(crate) const RANDOM: &str = "__random";

#[derive(Clone)]
pub(crate) struct Exprs {
    pub schema: SchemaRef,
    exprs: Vec<Arc<dyn PhysicalExpr>>,
    /// The parts of the expressions that are looked up first.
    tables: Arc<[LookupTable]>,
    /// The input, and after it a column for each of `sites` and then of `tables`.
    extended: SchemaRef,
    sites: Vec<u64>,
    seed: [u64; 2],
    /// Where one large value is reserved.
    pool: Option<Arc<Pool>>,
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
        let drawn: Vec<_> = (input.fields().len()..).take(sites.len()).collect();
        let input = input.join(&DFSchema::try_from(Schema::new(draws.collect::<Vec<_>>()))?)?;

        let context = PhysicalPlanningContext::default();
        let compile = |expr: &Expr, input: &DFSchema| {
            let planned = create_physical_expr(expr, input, props, &context)?;
            scalar::corrected(planned, input.as_arrow(), &drawn)
        };
        let (mut fields, mut tables) = (Vec::new(), Vec::new());
        for expr in &mut rewritten {
            fields.push(expr.to_field(&input)?.1.as_ref().clone().with_nullable(true));
            LookupTable::take_from(expr, &input, &compile, &mut tables);
        }
        let looked_up: Vec<_> = tables.iter().map(|each| each.field.clone()).collect();
        let input = input.join(&DFSchema::try_from(Schema::new(looked_up))?)?;
        let extended =
            input.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        Ok(Self {
            schema: Arc::new(Schema::new(fields)),
            exprs: rewritten.iter().map(|expr| compile(expr, &input)).collect::<Result<_>>()?,
            tables: tables.into(),
            extended: Arc::new(Schema::new(extended.collect::<Vec<_>>())),
            sites,
            seed: [0; 2],
            pool: None,
        })
    }

    /// Draws from `seed`: anew for each `epoch`, or once for `None`.
    pub fn seeded(self, seed: u64, epoch: Option<u64>) -> Self {
        Self { seed: [seed, epoch.map_or(0, |epoch| epoch.wrapping_add(1))], ..self }
    }

    pub fn within(self, pool: &Arc<Pool>) -> Self {
        Self { pool: Some(Arc::clone(pool)), ..self }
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

    /// The short way to run the first as a condition, if there is one.
    pub(super) fn predicate(&self, input: &Schema) -> Option<Predicate> {
        Predicate::of(self.exprs.first().filter(|_| !self.is_extended())?, input)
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
        let (mut chunks, mut bytes) = (Vec::new(), 0);
        let mut memory = self.pool.as_ref().map(|pool| pool.nothing(Kind::Query));
        self.in_chunks::<Error>(batch, numbers, false, &mut |columns, rows| {
            if let Some(memory) = memory.as_mut().filter(|_| rows < batch.num_rows()) {
                bytes += columns.iter().map(array_bytes).sum::<usize>();
                memory.cover(
                    2 * bytes,
                    format_args!("computing {} rows at once", batch.num_rows()),
                )?;
            }
            chunks.push(columns);
            Ok(())
        })?;
        if chunks.len() == 1 {
            return Ok(chunks.remove(0));
        }
        let whole = |column: usize| {
            Ok(concat(&chunks.iter().map(|it| it[column].as_ref()).collect::<Vec<&dyn Array>>())?)
        };
        (0..self.exprs.len()).map(whole).collect()
    }

    /// Gives `take` the results, and their rows, for as many rows at a time as fit. With `streams`
    /// the results count too, since they need not be held together.
    pub(super) fn in_chunks<E: From<Error>>(
        &self,
        batch: &RecordBatch,
        numbers: impl Iterator<Item = u64> + Clone,
        streams: bool,
        take: &mut dyn FnMut(Vec<ArrayRef>, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let computed =
            self.exprs.iter().zip(self.schema.fields()).filter(|(it, _)| !it.is::<ColumnExpr>());
        let row_bytes: usize = computed.map(|(_, field)| least_bytes(field.data_type())).sum();
        let most = if streams { (3 * CHUNK_BYTES / row_bytes.max(1)).max(1) } else { usize::MAX };
        let (mut start, mut step) = (0, most);
        loop {
            let rows = step.min(batch.num_rows() - start);
            let outcome = allowance::within(rows, self.pool.as_ref(), || {
                let chunk = self.extend(batch.slice(start, rows), numbers.clone().skip(start))?;
                let mut held = 0;
                let evaluate = |expr: &Arc<dyn PhysicalExpr>| {
                    charge(if streams { held } else { 0 }, "the query's rows")?;
                    let values = expr.evaluate(&chunk)?.into_array(rows)?;
                    held += if expr.is::<ColumnExpr>() { 0 } else { array_bytes(&values) };
                    Ok(values)
                };
                self.exprs.iter().map(evaluate).collect()
            })?;
            step = outcome.fitting_rows.min(most);
            if let Some(columns) = outcome.value {
                take(columns, rows)?;
                start += rows;
                if start == batch.num_rows() {
                    return Ok(());
                }
            }
        }
    }

    /// Adds the draws, and what is looked up.
    fn extend(
        &self,
        batch: RecordBatch,
        numbers: impl Iterator<Item = u64> + Clone,
    ) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        if !self.is_extended() {
            return Ok(batch);
        }
        let mut columns = batch.columns().to_vec();
        columns.extend(self.sites.iter().map(|&site| {
            let rng = Rng::new("random()", &[self.seed[0], self.seed[1], site]);
            let values = numbers.clone().take(rows).map(|number| rng.fraction_at(number));
            Arc::new(Float64Array::from_iter_values(values)) as ArrayRef
        }));
        for table in self.tables.iter() {
            columns.push(table.evaluate(&batch)?);
        }
        batch_of(&self.extended, columns, rows)
    }

    fn is_extended(&self) -> bool {
        self.is_random() || !self.tables.is_empty()
    }
}

pub(super) fn evaluate_all(
    exprs: &[Arc<dyn PhysicalExpr>],
    batch: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    exprs.iter().map(|expr| Ok(expr.evaluate(batch)?.into_array(batch.num_rows())?)).collect()
}

pub(crate) fn random_site(expr: &Expr) -> Option<u64> {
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

    /// A small constant stays, since functions read it when planned.
    fn replace(&mut self, expr: &mut Expr) {
        const MAX_CONSTANT_BYTES: usize = 1024;
        match expr.clone().unalias() {
            Expr::Literal(value, metadata) if value.size() <= MAX_CONSTANT_BYTES => {
                *expr = Expr::Literal(value, metadata)
            }
            _ => *expr = Expr::Column(Column::new_unqualified(format!("c{}", self.index(expr)))),
        }
    }
}

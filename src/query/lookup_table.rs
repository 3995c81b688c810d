//! Arithmetic on one column of small counts, such as `ln(1 + coalesce(n, 0))`, as a look-up.
//!
//! The table is what the expression itself gives for each count, so no result changes by a bit.

use std::sync::{Arc, OnceLock};

use arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, PrimitiveArray, RecordBatch, UInt32Array,
};
use arrow::compute::{cast, take};
use arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, DataType, Field, Float32Type, Float64Type, Int32Type,
    Int64Type, Schema,
};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::expr::Alias;
use datafusion::logical_expr::{Cast, Expr, Volatility};
use datafusion::physical_expr::PhysicalExpr;

use crate::error::Result;
use crate::rows::batch_of;

/// The counts in the table. One more entry, after them, is for a null.
const COUNTS: usize = 1 << 14;
/// A smaller chunk is not worth making the table for.
const LEAST_ROWS: usize = 1024;
/// Bounds the memory of one select list's tables, which is part of the program's own.
const MOST_TABLES: usize = 32;

/// Plans an expression for a schema.
type Compile<'a> = &'a dyn Fn(&Expr, &DFSchema) -> Result<Arc<dyn PhysicalExpr>>;

pub(super) struct LookupTable {
    /// The column that stands for it.
    pub field: Field,
    column: usize,
    /// The expression again, over that column alone.
    alone: Arc<dyn PhysicalExpr>,
    schema: Arc<Schema>,
    /// `None` if some count gives an error or a null.
    table: OnceLock<Option<ArrayRef>>,
}

impl LookupTable {
    /// Moves the parts of `expr` that suit a table to `found`, and leaves their columns instead.
    /// It goes down only where every row is evaluated, so that no new error can arise.
    pub fn take_from(expr: &mut Expr, input: &DFSchema, compile: Compile, found: &mut Vec<Self>) {
        if found.len() == MOST_TABLES {
            return;
        }
        if let Some(tables) = Self::new(expr, input, compile, found.len()) {
            *expr = Expr::Column(Column::new_unqualified(tables.field.name()));
            return found.push(tables);
        }
        match expr {
            Expr::Alias(Alias { expr, .. }) | Expr::Cast(Cast { expr, .. }) => {
                Self::take_from(expr, input, compile, found)
            }
            Expr::ScalarFunction(call) if !call.func.short_circuits() => {
                call.args.iter_mut().for_each(|each| Self::take_from(each, input, compile, found))
            }
            _ => {}
        }
    }

    fn new(expr: &Expr, input: &DFSchema, compile: Compile, number: usize) -> Option<Self> {
        let [column] = expr.column_refs().into_iter().collect::<Vec<_>>()[..] else { return None };
        let column = input.maybe_index_of_column(column)?;
        let (qualifier, field) = input.qualified_field(column);
        if !matches!(field.data_type(), DataType::Int32 | DataType::Int64) || !is_worth_it(expr) {
            return None;
        }
        let own = vec![(qualifier.cloned(), Arc::clone(field))];
        let alone =
            compile(expr, &DFSchema::new_with_metadata(own, Default::default()).ok()?).ok()?;
        let schema = Arc::new(Schema::new(vec![field.as_ref().clone().with_nullable(true)]));
        let field = Field::new(format!("__tabled{number}"), alone.data_type(&schema).ok()?, true);
        let is_float = matches!(field.data_type(), DataType::Float32 | DataType::Float64);
        (is_float && !input.has_column_with_unqualified_name(field.name())).then(|| Self {
            field,
            column,
            alone,
            schema,
            table: OnceLock::new(),
        })
    }

    pub fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let counts = batch.column(self.column);
        let looked_up = (counts.len() >= LEAST_ROWS).then(|| self.by_table(counts)).flatten();
        looked_up.map_or_else(|| self.compute(Arc::clone(counts)), Ok)
    }

    /// `None` where the expression itself must be evaluated.
    fn by_table(&self, counts: &ArrayRef) -> Option<ArrayRef> {
        let table = self.table.get_or_init(|| {
            let all: Int64Array = (0..COUNTS as i64).map(Some).chain([None]).collect();
            let table = self.compute(cast(&all, counts.data_type()).ok()?).ok()?;
            (table.slice(0, COUNTS).null_count() == 0).then_some(table)
        });
        let table = table.as_ref()?;
        match (counts.data_type(), table.data_type()) {
            (DataType::Int32, DataType::Float32) => {
                self.look_up::<Int32Type, Float32Type>(counts, table)
            }
            (DataType::Int32, DataType::Float64) => {
                self.look_up::<Int32Type, Float64Type>(counts, table)
            }
            (DataType::Int64, DataType::Float32) => {
                self.look_up::<Int64Type, Float32Type>(counts, table)
            }
            (DataType::Int64, DataType::Float64) => {
                self.look_up::<Int64Type, Float64Type>(counts, table)
            }
            _ => None,
        }
    }

    fn compute(&self, counts: ArrayRef) -> Result<ArrayRef> {
        let rows = counts.len();
        Ok(self.alone.evaluate(&batch_of(&self.schema, vec![counts], rows)?)?.into_array(rows)?)
    }

    fn look_up<Count: ArrowPrimitiveType, Float: ArrowPrimitiveType>(
        &self,
        column: &ArrayRef,
        table: &ArrayRef,
    ) -> Option<ArrayRef> {
        let counts = column.as_primitive::<Count>().values();
        let mut misses = Vec::new();
        if counts.iter().fold(0, |bits, count| bits | count.as_usize()) >= COUNTS {
            let is_miss = |&row: &usize| counts[row].as_usize() >= COUNTS && column.is_valid(row);
            misses.extend((0..counts.len()).filter(is_miss).map(|row| row as u32));
        }
        if misses.len() > counts.len() / 4 {
            return None;
        }
        let entries = &table.as_primitive::<Float>().values()[..=COUNTS];
        let mut values: Vec<_> =
            counts.iter().map(|count| entries[count.as_usize() % COUNTS]).collect();
        if let Some(nulls) = column.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| values[row] = entries[COUNTS]);
        }
        if !misses.is_empty() {
            let misses = UInt32Array::from(misses);
            let computed = self
                .compute(take(column, &misses, None).ok()?)
                .ok()
                .filter(|it| it.null_count() == 0)?;
            for (&row, &value) in
                misses.values().iter().zip(computed.as_primitive::<Float>().values())
            {
                values[row as usize] = value;
            }
        }
        let nulls = column.nulls().filter(|_| table.is_null(COUNTS)).cloned();
        Some(Arc::new(PrimitiveArray::<Float>::new(values.into(), nulls)))
    }
}

/// Whether `expr` calls a function of mathematics, and is otherwise only arithmetic and `CASE`.
fn is_worth_it(expr: &Expr) -> bool {
    let is_mathematics = |part: &Expr| match part {
        Expr::ScalarFunction(call) => {
            call.func.signature().volatility == Volatility::Immutable
                && datafusion::functions::math::functions().contains(&call.func)
        }
        _ => false,
    };
    let is_plain = |part: &Expr| {
        use Expr::*;
        matches!(
            part,
            Alias(_)
                | BinaryExpr(_)
                | Case(_)
                | Cast(_)
                | Column(_)
                | IsNotNull(_)
                | IsNull(_)
                | Literal(..)
                | Negative(_)
        )
    };
    let has = |test: &dyn Fn(&Expr) -> bool| expr.exists(|part| Ok(test(part))).unwrap_or(true);
    has(&is_mathematics) && !has(&|part| !is_plain(part) && !is_mathematics(part))
}

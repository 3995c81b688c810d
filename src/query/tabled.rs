//! Arithmetic on one column of small counts, such as `ln(1 + coalesce(n, 0))`, as a look-up.
//!
//! The table is what the expression itself gives for each count, so no result changes by a bit.

use std::sync::{Arc, OnceLock};

use arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, PrimitiveArray, RecordBatch, UInt32Array,
};
use arrow::compute::{cast, take};
use arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, DataType, Float32Type, Float64Type, Int32Type, Int64Type,
    Schema,
};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, Volatility};
use datafusion::physical_expr::PhysicalExpr;

use crate::error::Result;

/// The counts in the table. One more entry, after them, is for a null.
const COUNTS: usize = 1 << 14;
/// A smaller chunk is not worth making the table for.
const LEAST_ROWS: usize = 1024;
/// Bounds the memory of one select list's tables, which is part of the program's own.
pub(super) const MOST_TABLES: usize = 32;

pub(super) struct Tabled {
    column: usize,
    /// The expression again, over that column alone.
    alone: Arc<dyn PhysicalExpr>,
    schema: Arc<Schema>,
    /// `None` if some count gives an error or a null.
    table: OnceLock<Option<ArrayRef>>,
}

impl Tabled {
    /// `compile` plans `expr` for a schema.
    pub fn new(
        expr: &Expr,
        input: &DFSchema,
        compile: impl Fn(&DFSchema) -> Result<Arc<dyn PhysicalExpr>>,
    ) -> Option<Self> {
        let [column] = expr.column_refs().into_iter().collect::<Vec<_>>()[..] else { return None };
        let column = input.maybe_index_of_column(column)?;
        let (qualifier, field) = input.qualified_field(column);
        if !matches!(field.data_type(), DataType::Int32 | DataType::Int64) || !is_worth_it(expr) {
            return None;
        }
        let own = vec![(qualifier.cloned(), Arc::clone(field))];
        let alone = compile(&DFSchema::new_with_metadata(own, Default::default()).ok()?).ok()?;
        let schema = Arc::new(Schema::new(vec![field.as_ref().clone().with_nullable(true)]));
        let is_float =
            matches!(alone.data_type(&schema).ok()?, DataType::Float32 | DataType::Float64);
        is_float.then(|| Self { column, alone, schema, table: OnceLock::new() })
    }

    /// `None` where the expression itself must be evaluated.
    pub fn evaluate(&self, batch: &RecordBatch) -> Option<ArrayRef> {
        let counts = Some(batch.column(self.column)).filter(|it| it.len() >= LEAST_ROWS)?;
        let table = self.table.get_or_init(|| {
            let all: Int64Array = (0..COUNTS as i64).map(Some).chain([None]).collect();
            let table = self.compute(cast(&all, counts.data_type()).ok()?)?;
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

    fn compute(&self, counts: ArrayRef) -> Option<ArrayRef> {
        let batch = RecordBatch::try_new(Arc::clone(&self.schema), vec![counts]).ok()?;
        self.alone.evaluate(&batch).ok()?.into_array(batch.num_rows()).ok()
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

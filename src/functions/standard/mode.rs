//! `mode`: the commonest value, and the least of those that tie.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::{ScalarValue, not_impl_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility,
};

use crate::query::canonical;

/// Over sorted values, which a sort of any size gives, it counts one at a time.
pub(crate) fn aggregates() -> [Arc<AggregateUDF>; 2] {
    let signature = || Signature::any(1, Volatility::Immutable);
    [true, false]
        .map(|is_sorted| Arc::new(ModeFunction { is_sorted, signature: signature() }.into()))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ModeFunction {
    is_sorted: bool,
    signature: Signature,
}

impl AggregateUDFImpl for ModeFunction {
    fn name(&self) -> &str {
        if self.is_sorted { "__mode_of_sorted" } else { "__mode_of_any" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(ModeCounts {
            is_sorted: self.is_sorted,
            converter: RowConverter::new(vec![SortField::new(call.return_type().clone())])?,
            counts: HashMap::new(),
            key_bytes: 0,
            best: (0, Box::default(), ScalarValue::try_from(call.return_type())?),
        }))
    }
}

#[derive(Debug)]
struct ModeCounts {
    is_sorted: bool,
    converter: RowConverter,
    counts: HashMap<Box<[u8]>, u64>,
    key_bytes: usize,
    /// Its count, its key and itself.
    best: (u64, Box<[u8]>, ScalarValue),
}

impl Accumulator for ModeCounts {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let values = canonical(&arrow::compute::cast(&arguments[0], &self.best.2.data_type())?)?;
        let (keys, nulls) =
            (self.converter.convert_columns(&[Arc::clone(&values)])?, values.logical_nulls());
        let mut best_row = None;
        for row in (0..values.len()).filter(|&row| nulls.as_ref().is_none_or(|it| it.is_valid(row)))
        {
            let key = keys.row(row).data();
            let count = match self.counts.get_mut(key) {
                Some(count) => count,
                None => {
                    if self.is_sorted {
                        self.counts.clear();
                        self.key_bytes = 0;
                    }
                    self.key_bytes += key.len();
                    self.counts.entry(key.into()).or_default()
                }
            };
            *count += 1;
            if *count > self.best.0 || *count == self.best.0 && *key < *self.best.1 {
                self.best.0 = *count;
                if *key != *self.best.1 {
                    (self.best.1, best_row) = (key.into(), Some(row));
                }
            }
        }
        if let Some(row) = best_row {
            self.best.2 = ScalarValue::try_from_array(&values, row)?.compacted();
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.best.2.clone())
    }

    fn size(&self) -> usize {
        self.key_bytes + self.counts.capacity() * size_of::<(Box<[u8]>, u64)>() + self.best.2.size()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        not_impl_err!("the counts of a mode are not merged")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        self.state().map(drop)
    }
}

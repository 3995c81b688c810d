//! What `pack` does to a plan's columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{ColumnarValue, Expr, Volatility, col, create_udf};

use crate::batch::{Layout, OutputColumn, POSITIONS, Padding};
use crate::error::{Error, Result};
use crate::functions::Call;
use crate::rows::{compact, int64_lists, plain_type};
use crate::snapshot::Packing;
use crate::spec::Ending;

const LENGTHS: &str = "lengths";

fn numbers() -> DataType {
    DataType::new_list(DataType::Int64, true)
}

/// The type of `data_type`'s packed values, if it is a list or a struct of lists.
fn packed_type(data_type: &DataType) -> Option<DataType> {
    match data_type {
        DataType::List(item) | DataType::FixedSizeList(item, _) => {
            Some(DataType::List(Arc::clone(item)))
        }
        DataType::Struct(fields) if !fields.is_empty() => {
            let field = |field: &Arc<Field>| {
                Some(Field::new(field.name(), packed_type(field.data_type())?, true))
            };
            Some(DataType::Struct(fields.iter().map(field).collect::<Option<_>>()?))
        }
        _ => None,
    }
}

/// The stored column that `late` gives, or looks each element of up.
fn stored_column(late: &Expr) -> Option<&datafusion::common::Column> {
    match (late, Call::of(late)) {
        (Expr::Column(column), _) => Some(column),
        (_, Some((call, [keys]))) if call.definition.name == "lookup" => stored_column(keys),
        _ => None,
    }
}

/// Fixes the length of each of `columns`, and adds the two that packing gives.
pub(super) fn pack_columns(
    length: usize,
    ending: &Ending,
    stored: &DFSchema,
    columns: &mut Vec<OutputColumn>,
    late: &mut Vec<Expr>,
) -> Result<Packing> {
    if ending.shuffled && (ending.sorted || ending.limit.is_some() || ending.offset > 0) {
        return Err(Error::setting(
            "pack joins rows from all over, so the query cannot also group or limit its shuffle",
        )
        .with_help("end the query with ORDER BY random() alone; a LIMIT can go in a subquery"));
    }
    let mut fields: Vec<_> = stored.fields().iter().map(|field| field.as_ref().clone()).collect();
    let mut names = vec![String::new(); fields.len()];
    for (column, late) in columns.iter_mut().zip(late.iter()) {
        let index = stored_column(late).and_then(|own| stored.maybe_index_of_column(own));
        let packed = |index: usize| {
            Some((index, packed_type(&plain_type(fields[index].data_type()).ok()?)?))
        };
        let Some((index, data_type)) = index.and_then(packed) else {
            return Err(Error::setting(format!(
                "pack needs each column to be a list that is computed once, and \"{}\" is not",
                column.name
            ))
                    .with_help("leave it out, compute it in a subquery, or repeat it for each token with array_repeat")
                    .at(column.span));
        };
        (fields[index], names[index]) =
            (Field::new(fields[index].name(), data_type, true), column.name.clone());
        let mut padding = match &column.layout {
            Layout::Plain => Padding::default(),
            Layout::Pad(padding)
                if padding.lengths.first().is_none_or(Option::is_none)
                    && !padding.left
                    && !padding.keep_last
                    && padding.multiple == 1 =>
            {
                padding.clone()
            }
            _ => {
                return Err(Error::setting(format!(
                    "pack chooses the layout of \"{}\"",
                    column.name
                ))
                .with_help("give pad only a value =>, and cut a list with a slice such as x[:512]")
                .at(column.span));
            }
        };
        padding.lengths.splice(..padding.lengths.len().min(1), [Some(length)]);
        column.layout = Layout::Pad(padding);
    }
    fields.push(Field::new(LENGTHS, numbers(), true));
    let added: [(&str, Numbering); 2] =
        [(POSITIONS, |_, place| place), ("__segments", |row, _| row + 1)];
    for (name, number) in added {
        let padding = Padding { lengths: vec![Some(length)], bare: true, ..Padding::default() };
        columns.push(OutputColumn { name: name.into(), layout: Layout::Pad(padding), span: None });
        let numbered = move |arguments: &[ColumnarValue]| {
            Ok(numbered(&arguments[0].to_array(1)?, number)?.into())
        };
        late.push(
            create_udf(name, vec![numbers()], numbers(), Volatility::Immutable, Arc::new(numbered))
                .call(vec![col(LENGTHS)]),
        );
    }
    Ok(Packing::new(length, ending.shuffled, names, Arc::new(Schema::new(fields))))
}

/// A token's number, from its row's place in the sequence and its own in the row.
type Numbering = fn(i64, i64) -> i64;

/// The number of each token of each sequence.
fn numbered(lengths: &ArrayRef, number: Numbering) -> Result<ArrayRef> {
    let (offsets, lengths) = compact(lengths)?;
    let lengths = lengths.as_primitive::<Int64Type>().values();
    let mut values = Vec::with_capacity(lengths.iter().sum::<i64>() as usize);
    let mut ends = vec![0];
    for rows in offsets.windows(2) {
        for (row, &length) in (0..).zip(&lengths[rows[0] as usize..rows[1] as usize]) {
            values.extend((0..length).map(|place| number(row, place)));
        }
        ends.push(values.len() as i32);
    }
    Ok(int64_lists(OffsetBuffer::new(ends.into()), values))
}

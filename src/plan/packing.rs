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
use crate::snapshot::{Packing, has_length};
use crate::spec::Ending;

const LENGTHS: &str = "lengths";

fn numbers() -> DataType {
    DataType::new_list(DataType::Int64, true)
}

/// The type that a column is packed from, and the type that it has in a sequence.
fn packed_types(plain: &DataType) -> Option<[DataType; 2]> {
    match plain {
        DataType::List(item) | DataType::FixedSizeList(item, _) => {
            Some([(); 2].map(|()| DataType::List(Arc::clone(item))))
        }
        DataType::Struct(fields) if !fields.is_empty() => {
            let types = fields.iter().map(|field| packed_types(field.data_type()));
            let types = types.collect::<Option<Vec<_>>>()?;
            let with_types = |side: usize| {
                let field = |(own, types): (&Arc<Field>, &[DataType; 2])| {
                    Field::new(own.name(), types[side].clone(), true)
                };
                DataType::Struct(fields.iter().zip(&types).map(field).collect())
            };
            Some([0, 1].map(with_types))
        }
        one if one.is_primitive() || *one == DataType::Boolean => {
            Some([one.clone(), DataType::new_list(one.clone(), true)])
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
    let (mut rows, mut names) = (fields.clone(), vec![String::new(); fields.len()]);
    for (column, late) in columns.iter_mut().zip(late.iter()) {
        let refuse = |what: &str, help: &str| {
            let message =
                format!("pack needs each column to be {what}, and \"{}\" is not", column.name);
            Error::setting(message).with_help(help).at(column.span)
        };
        let index = stored_column(late).and_then(|own| stored.maybe_index_of_column(own));
        let index = index
            .ok_or_else(|| refuse("computed once", "leave it out, or compute it in a subquery"))?;
        let types =
            packed_types(&plain_type(stored.field(index).data_type())?).ok_or_else(|| {
                refuse(
                    "a list or a number",
                    "leave it out, or turn it into a number, as hash_bucket does",
                )
            })?;
        [rows[index], fields[index]] =
            types.map(|it| Field::new(stored.field(index).name(), it, true));
        names[index] = column.name.clone();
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
    if !rows.iter().any(|field| has_length(field.data_type())) {
        return Err(Error::setting("pack needs a list to join, and no column of the query is one")
            .with_help("select the tokens, as in tokenize(text, 'gpt2') AS ids"));
    }
    fields.push(Field::new(LENGTHS, numbers(), true));
    let added: [(&str, Numbering); 2] = [
        (POSITIONS, |_, length, out| out.extend(0..length)),
        ("__segments", |row, length, out| out.resize(out.len() + length as usize, row + 1)),
    ];
    for (name, number) in added {
        let padding = Padding { lengths: vec![Some(length)], bare: true, ..Padding::default() };
        columns.push(OutputColumn::new(name.into(), Layout::Pad(padding), None));
        let numbered = move |arguments: &[ColumnarValue]| {
            Ok(numbered(&arguments[0].to_array(1)?, number)?.into())
        };
        late.push(
            create_udf(name, vec![numbers()], numbers(), Volatility::Immutable, Arc::new(numbered))
                .call(vec![col(LENGTHS)]),
        );
    }
    let [rows, sequences] = [rows, fields].map(|fields| Arc::new(Schema::new(fields)));
    Ok(Packing { length, names, rows, sequences })
}

/// Appends the numbers of a row's tokens, from its place in the sequence and its length.
type Numbering = fn(i64, i64, &mut Vec<i64>);

/// The number of each token of each sequence.
fn numbered(lengths: &ArrayRef, number: Numbering) -> Result<ArrayRef> {
    let (offsets, lengths) = compact(lengths)?;
    let lengths = lengths.as_primitive::<Int64Type>().values();
    let mut values = Vec::with_capacity(lengths.iter().sum::<i64>() as usize);
    let mut ends = vec![0];
    for rows in offsets.windows(2) {
        for (row, &length) in (0..).zip(&lengths[rows[0] as usize..rows[1] as usize]) {
            number(row, length, &mut values);
        }
        ends.push(values.len() as i32);
    }
    Ok(int64_lists(OffsetBuffer::new(ends.into()), values))
}

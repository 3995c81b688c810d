//! The columns that `bucket_by` and `sample_by` name, and how the snapshot is arranged for them.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable};

use super::cut::has_late;
use crate::batch::OutputColumn;
use crate::error::{Error, Result};
use crate::snapshot::{Arrangement, Packing, RowNumbering, RowOrder, has_length};
use crate::spec::{Ending, Settings};

/// The output columns of `sample_by` and of `bucket_by`. Either picks rows from all over, so there
/// is no source order left to keep, and `ending` is told.
pub(super) fn named_outputs(
    settings: &Settings,
    columns: &[OutputColumn],
    ending: &mut Ending,
) -> Result<[Option<usize>; 2]> {
    let is_cut = ending.limit.is_some() || ending.offset > 0;
    if settings.bucket_by.is_some() && (ending.sorted || is_cut) {
        return Err(Error::setting("bucket_by chooses the order of rows, so the query cannot also sort them or limit a shuffle")
            .with_help("end the query with ORDER BY random() alone; a LIMIT can go in a subquery"));
    } else if settings.sample_by.is_some() && ending.sorted {
        return Err(Error::setting(
            "sample_by shuffles a row's copies apart, so the query cannot also sort its rows",
        )
        .with_help("end the query with ORDER BY random() alone"));
    }
    let find = |setting: &str, name: &str| {
        let exact = columns.iter().position(|column| column.name == name);
        let found =
            exact.or_else(|| columns.iter().position(|it| it.name.eq_ignore_ascii_case(name)));
        found.ok_or_else(|| {
            Error::setting(format!(
                "{setting} names \"{name}\", which is not a column of the query"
            ))
            .suggest(name, columns.iter().map(|column| &column.name))
        })
    };
    let sampled = settings.sample_by.as_deref().map(|name| find("sample_by", name)).transpose()?;
    let bucketed = settings.bucket_by.as_deref().map(|name| find("bucket_by", name)).transpose()?;
    ending.shuffled |= sampled.or(bucketed).is_some();
    Ok([sampled, bucketed])
}

/// The query's columns, and how each is computed from those that are stored.
pub(super) struct Outputs<'a> {
    pub columns: &'a [OutputColumn],
    pub late: &'a [Expr],
    pub stored: &'a DFSchema,
}

impl Outputs<'_> {
    /// The stored column of the weights, and that of the sizes.
    pub fn stored_columns(
        &self,
        [sampled, bucketed]: [Option<usize>; 2],
    ) -> Result<[Option<usize>; 2]> {
        let weight = |output: usize| {
            self.number(output).ok_or_else(|| {
                self.wrong(output, "sample_by needs a number that is computed once for each row")
                    .with_help(
                        "select the weight as a column; for a random one, draw it in a subquery",
                    )
            })
        };
        let size = |output: usize| {
            let read = self.late[output].column_refs().into_iter();
            let read = read.filter_map(|column| self.stored.maybe_index_of_column(column));
            let list = read.filter(|&index| has_length(self.stored.field(index).data_type())).min();
            list.or_else(|| self.number(output)).ok_or_else(|| {
                self.wrong(output, "bucket_by needs a list, or a number that is computed once")
            })
        };
        Ok([sampled.map(weight).transpose()?, bucketed.map(size).transpose()?])
    }

    fn number(&self, output: usize) -> Option<usize> {
        let late = &self.late[output];
        let data_type = late.get_type(self.stored).ok().filter(|_| !has_late(late))?;
        let is_number = data_type.is_numeric()
            || data_type.equals_datatype(&arrow::datatypes::DataType::Boolean);
        self.stored.maybe_index_of_column(late.try_as_col().filter(|_| is_number)?)
    }

    fn wrong(&self, output: usize, need: &str) -> Error {
        let OutputColumn { name, span, .. } = &self.columns[output];
        Error::setting(format!("{need}, and \"{name}\" is not one")).at(*span)
    }
}

pub(super) fn arrangement(
    ending: &Ending,
    [weight, size]: [Option<usize>; 2],
    packing: Option<&Packing>,
    settings: &Settings,
) -> Arrangement {
    let order = match (ending.shuffled, ending.sorted) {
        (false, _) => RowOrder::Ordered,
        (true, false) => RowOrder::Shuffled,
        (true, true) => RowOrder::Grouped,
    };
    let packs = settings.epoch_packing().is_some();
    let tokens = packing.filter(|_| packs).and_then(|packing| {
        packing.rows.fields().iter().position(|field| has_length(field.data_type()))
    });
    let numbering = match (weight, packing) {
        (Some(_), _) => Some(RowNumbering::Counted),
        (None, Some(_)) if !packs => Some(RowNumbering::Listed),
        _ => None,
    };
    Arrangement { order, weight, size: size.or(tokens), packs, numbering }
}

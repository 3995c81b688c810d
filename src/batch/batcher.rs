//! Names the tensors of a schema, and makes a batch of them from a record batch.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};

use super::axis::Axis;
use super::census::{Census, UnseenIds};
use super::draft::Draft;
use super::dtype::DType;
use super::fill::Fill;
use super::leaf::{Leaf, TensorRole};
use super::packed::{Extra, POSITIONS, Packed};
use super::tally::Tally;
use super::tensor::{Batch, TensorInfo, TensorNames, TextInfo};
use super::walk::walk;
use super::{Layout, OutputColumn, TensorOptions};
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::rows::plain_type;

const REAL: &str = "__real";

/// Where a tensor comes from.
#[derive(Clone, Copy, PartialEq)]
enum TensorOrigin {
    Leaf(usize, TensorRole),
    Real,
    Packing(Extra),
}

impl TensorOrigin {
    fn leaf(self) -> Option<usize> {
        if let Self::Leaf(leaf, _) = self { Some(leaf) } else { None }
    }
}

/// A column of text: its name, its leaf, and a place at or before that of its first tensor.
type NamedText = (String, usize, usize);

/// What a batch of packed sequences needs beside its columns.
struct PackedOutputs {
    length: usize,
    /// The column [`POSITIONS`].
    positions: usize,
    extras: Vec<(Extra, usize)>,
    /// The lists that labels may repeat.
    inputs: Vec<Leaf>,
}

pub(crate) struct Batcher {
    pub(super) columns: Vec<(OutputColumn, DataType)>,
    /// Each leaf, with the tensors that it gives.
    pub(super) leaves: Vec<(Leaf, Vec<(TensorRole, usize)>)>,
    pub(super) real: Vec<usize>,
    pub(super) names: Arc<TensorNames>,
    packing: Option<PackedOutputs>,
    /// The tensors of floats, and those of ids that can stand for unseen values.
    pub counted: Vec<(usize, Option<UnseenIds>)>,
    pub keeps_rows: bool,
}

impl Batcher {
    /// `at_risk` says of the first columns whether `pad` would cut a special token off them.
    pub fn new(
        schema: &Schema,
        columns: &[OutputColumn],
        at_risk: &[bool],
        options: &TensorOptions,
    ) -> Result<Self> {
        let (mut typed, mut leaves) = (Vec::new(), Vec::new());
        for (index, (column, field)) in columns.iter().zip(schema.fields()).enumerate() {
            let plain = plain_type(field.data_type()).map_err(|error| error.at(column.span))?;
            if !options.keeps_rows {
                leaves.extend(Leaf::all_of(index, column, &plain, options)?);
            }
            typed.push((column.clone(), plain));
        }
        if options.keeps_rows {
            return Self::of_rows(typed, options);
        }
        let mut tensors: Vec<(TensorOrigin, TensorInfo)> = Vec::new();
        for (index, leaf) in leaves.iter().enumerate() {
            let outputs = leaf.outputs().into_iter();
            tensors.extend(outputs.map(|each| {
                (
                    TensorOrigin::Leaf(index, each.role),
                    TensorInfo::new(&each.name, each.dtype, each.axes, leaf.list_depth() == 1),
                )
            }));
        }
        if options.marks_real {
            tensors.push((
                TensorOrigin::Real,
                TensorInfo::new(REAL, DType::Bool, vec![Axis::Rows], true),
            ));
        }
        let texts = leaves.iter().enumerate().filter(|(_, leaf)| leaf.is_text.is_some());
        let mut texts: Vec<_> = texts.map(|(index, leaf)| (leaf.name.clone(), index, 0)).collect();
        refuse_clashes(&tensors, &texts, &leaves)?;
        if let Some(chosen) = options.chosen {
            let extras = Extra::ALL.into_iter().filter(|_| options.pack.is_some());
            tensors.extend(extras.map(|extra| (TensorOrigin::Packing(extra), extra.info())));
            tensors = choose(chosen, &tensors, &mut texts)?;
            refuse_clashes(&tensors, &[], &leaves)?;
        }
        if tensors.is_empty() {
            return Err(
                Error::spec("the query gives no tensors").with_help("select at least one column")
            );
        }

        let mut wanted = vec![Vec::new(); leaves.len()];
        let (mut real, mut extras) = (Vec::new(), Vec::new());
        for (tensor, (origin, _)) in tensors.iter().enumerate() {
            match *origin {
                TensorOrigin::Leaf(leaf, role) => wanted[leaf].push((role, tensor)),
                TensorOrigin::Real => real.push(tensor),
                TensorOrigin::Packing(extra) => extras.push((extra, tensor)),
            }
        }
        let texts = texts.into_iter().filter_map(|(name, index, first)| {
            let (leaf, own) = (&leaves[index], wanted[index].iter().filter(|it| it.1 >= first));
            let tensor = |role| own.clone().find(|it| it.0 == role).map(|&(_, tensor)| tensor);
            let offsets = (0..=leaf.list_depth()).map(|depth| tensor(TensorRole::Bounds(depth)));
            let (offsets, values) = (offsets.collect::<Option<_>>()?, tensor(TensorRole::Values)?);
            Some(TextInfo { name, is_text: leaf.is_text?, values, offsets })
        });
        let names = Arc::new(TensorNames::new(
            texts.collect(),
            tensors.into_iter().map(|(_, info)| info).collect(),
        ));
        let positions = columns.iter().rposition(|column| column.name == POSITIONS);
        let packing = options.pack.zip(positions).map(|(length, positions)| {
            let is_input =
                |leaf: &&Leaf| leaf.column < positions && leaf.has_tokens() && !leaf.is_labels();
            PackedOutputs {
                length,
                positions,
                extras,
                inputs: leaves.iter().filter(is_input).cloned().collect(),
            }
        });
        let mut leaves: Vec<_> =
            leaves.into_iter().zip(wanted).filter(|(_, wanted)| !wanted.is_empty()).collect();
        // Labels lose the same tokens as their inputs, and `pack` does its own counting.
        let has_inputs = leaves.iter().any(|(leaf, _)| leaf.list_depth() > 0 && !leaf.is_labels());
        for (leaf, _) in &mut leaves {
            leaf.counts_cuts = packing.is_none() && !(has_inputs && leaf.is_labels());
            leaf.cuts_special = at_risk.get(leaf.column) == Some(&true);
        }
        let values = leaves.iter().flat_map(|(leaf, wanted)| {
            let own = wanted.iter().filter(|it| it.0 == TensorRole::Values);
            own.map(|it| (it.1, columns[leaf.column].unseen))
        });
        let counted = values
            .filter(|it| it.1.is_some() || names.tensors[it.0].dtype.name().contains("float"))
            .collect();
        Ok(Self { columns: typed, leaves, real, names, packing, counted, keeps_rows: false })
    }

    fn of_rows(columns: Vec<(OutputColumn, DataType)>, options: &TensorOptions) -> Result<Self> {
        if options.chosen.is_some() {
            return Err(Error::setting(
                "tensors chooses among tensors, and this format has the query's columns",
            )
            .with_help("select only the columns that are wanted, and leave out tensors"));
        }
        let rows = TensorInfo::new("rows", DType::U8, vec![Axis::Rows], true);
        let names = Arc::new(TensorNames::new(Vec::new(), vec![rows]));
        let (leaves, real, counted) = Default::default();
        Ok(Self { columns, leaves, real, names, packing: None, counted, keeps_rows: true })
    }

    /// Whether each column gives any of the tensors.
    pub fn used_columns(&self) -> Vec<bool> {
        (0..self.columns.len()).map(|at| self.leaves.iter().any(|it| it.0.column == at)).collect()
    }

    /// Counts in the real rows, but for a ragged tensor, whose values say nothing of their rows.
    pub fn take_census(&self, batch: &Batch, tally: &mut Tally) {
        let of_tensor = |&(at, unseen): &(usize, _)| {
            let (tensor, is_by_row) =
                (batch.at(at), self.names.tensors[at].typed_axes.first() == Some(&Axis::Rows));
            let rows = if is_by_row { tally.real } else { tensor.shape()[0] };
            (at, Census::of(tensor, rows * tensor.shape()[1..].iter().product::<usize>(), unseen))
        };
        tally.census =
            self.counted.iter().map(of_tensor).filter(|it| it.1 != Census::default()).collect();
    }

    pub fn tensors(&self) -> &[TensorInfo] {
        &self.names.tensors
    }

    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|(column, _)| column.name.as_str())
    }

    /// The fixed length, if any, that `pad` gives a column's outer lists, and what it rounds them
    /// to.
    pub fn outer_padding(&self, column: usize) -> (Option<usize>, usize) {
        match &self.columns[column].0.layout {
            Layout::Pad(padding) => (padding.lengths.first().copied().flatten(), padding.multiple),
            _ => (None, 1),
        }
    }

    /// Of `rows`, the first `real` are real. Allocates one buffer, which the batch owns.
    pub fn make(
        &self,
        rows: &RecordBatch,
        real: usize,
        pool: &Arc<Pool>,
    ) -> Result<(Batch, Tally)> {
        let (mut draft, mut tally) =
            (Draft::new(&self.names, &self.real, rows.num_rows()), Tally::new(real));
        for (leaf, wanted) in &self.leaves {
            let (column, plain) = (rows.column(leaf.column), &self.columns[leaf.column].1);
            let converted =
                (column.data_type() != plain).then(|| cast(column, plain)).transpose()?;
            let column = converted.as_ref().unwrap_or(column);
            walk(leaf, column, &mut tally, &mut |role, shape, fill| {
                draft.add(wanted, role, shape, fill)
            })?;
        }
        if let Some(packing) = &self.packing {
            self.keep_rows_apart(packing, rows, &mut draft)?;
        }
        Ok((draft.finish(real, &mut tally, pool)?, tally))
    }

    /// Makes `rows` of `batch` false in `__real`.
    pub fn mark_skipped(&self, batch: &mut Batch, rows: &[usize]) {
        for &tensor in self.real.iter().filter(|_| !rows.is_empty()) {
            let start = batch.at(tensor).offset();
            rows.iter().for_each(|row| batch.as_bytes_mut()[start + row] = 0);
        }
    }

    fn keep_rows_apart<'a>(
        &'a self,
        packing: &PackedOutputs,
        rows: &RecordBatch,
        draft: &mut Draft<'a>,
    ) -> Result<()> {
        let mut labels = self.leaves.iter().filter(|(leaf, _)| leaf.is_labels()).peekable();
        if labels.peek().is_none() && packing.extras.is_empty() {
            return Ok(());
        }
        let packed = Packed::new(rows.column(packing.positions), packing.length);
        for &(extra, tensor) in &packing.extras {
            let (len, bytes) = packed.tensor(extra)?;
            draft.fill(tensor, &[len], Fill::Bytes(bytes));
        }
        for (leaf, wanted) in labels.filter(|(leaf, _)| leaf.has_tokens()) {
            let places = packed.first_labels(rows, leaf, &packing.inputs)?;
            for &(_, tensor) in wanted.iter().filter(|(role, _)| *role == TensorRole::Values) {
                draft.then(
                    tensor,
                    Fill::Overwrite { places: places.clone(), with: &leaf.pad_value },
                );
            }
        }
        Ok(())
    }
}

fn refuse_clashes(
    tensors: &[(TensorOrigin, TensorInfo)],
    texts: &[NamedText],
    leaves: &[Leaf],
) -> Result<()> {
    let of_tensors = tensors.iter().map(|(origin, info)| (info.name.as_str(), origin.leaf()));
    let of_texts = texts.iter().map(|(name, leaf, _)| (name.as_str(), Some(*leaf)));
    let mut seen = HashMap::new();
    for (name, leaf) in of_tensors.chain(of_texts) {
        let span = leaf.and_then(|leaf| leaves[leaf].span);
        // safetensors keeps this key for itself.
        if name == "__metadata__" {
            return Err(Error::spec(format!("a tensor cannot be named \"{name}\""))
                .with_help("rename it with AS")
                .at(span));
        }
        if let Some(earlier) = seen.insert(name, span) {
            return Err(Error::spec(format!("two tensors would be named \"{name}\""))
                .with_help("rename one with AS")
                .at(span.or(earlier)));
        }
    }
    Ok(())
}

/// Applies `a, b AS c, …`. The name of a text column stands for all of its tensors.
fn choose(
    list: &str,
    tensors: &[(TensorOrigin, TensorInfo)],
    texts: &mut Vec<NamedText>,
) -> Result<Vec<(TensorOrigin, TensorInfo)>> {
    let unquoted = |name: &str| name.trim().trim_matches('"').to_owned();
    let (mut chosen, all_texts) = (Vec::new(), std::mem::take(texts));
    for item in list.split(',').filter(|item| !item.trim().is_empty()) {
        let (from, to) = match item.to_ascii_lowercase().rfind(" as ") {
            Some(at) => (unquoted(&item[..at]), unquoted(&item[at + " as ".len()..])),
            None => (unquoted(item), unquoted(item)),
        };
        let text = all_texts.iter().find(|text| text.0 == from).map(|text| text.1);
        let matches = |(origin, info): &&(TensorOrigin, TensorInfo)| match text {
            Some(text) => origin.leaf() == Some(text),
            None => info.name == from,
        };
        let before = chosen.len();
        for (origin, info) in tensors.iter().filter(matches) {
            let name = format!("{to}{}", &info.name[from.len()..]);
            let renamed = (*origin, TensorInfo { name, ..info.clone() });
            if chosen.contains(&renamed) {
                return Err(Error::setting(format!("tensors names \"{}\" twice", info.name)));
            }
            chosen.push(renamed);
        }
        if chosen.len() == before && Extra::ALL.iter().any(|extra| extra.info().name == from) {
            return Err(Error::setting(format!(
                "tensors names \"{from}\", which comes only with pack"
            ))
            .with_help("set pack to the length of a sequence, or leave the tensor out"));
        } else if chosen.len() == before || to.is_empty() {
            let known = tensors
                .iter()
                .map(|(_, info)| &info.name)
                .chain(all_texts.iter().map(|text| &text.0));
            return Err(Error::setting(format!(
                "tensors names \"{}\", which the query does not give",
                item.trim()
            ))
            .suggest(&from, known));
        }
        texts.extend(text.map(|leaf| (to, leaf, before)));
    }
    Ok(chosen)
}

//! Names the tensors of a schema, and makes a batch of them from a record batch.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};

use super::draft::Draft;
use super::leaf::{Leaf, Role};
use super::tensor::{Names, TextInfo};
use super::walk::walk;
use super::{Batch, Column, DType, Layout, Nulls, TensorInfo};
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::rows::plain_type;

const REAL: &str = "__real";

pub(crate) struct Options<'a> {
    pub nulls: Nulls,
    pub float: Option<DType>,
    /// The `tensors` setting.
    pub chosen: Option<&'a str>,
    /// Adds `__real`.
    pub marks_real: bool,
    /// A list named `labels` is a language model's, even if an expression has lost its mark.
    pub has_labels: bool,
    pub counts_lengths: bool,
}

/// What padding did to a batch.
#[derive(Default)]
pub(crate) struct Tally {
    pub padded_slots: u64,
    pub filled_slots: u64,
    /// The rows that lost elements, each once.
    pub cut_rows: Vec<usize>,
    /// If asked for, the lengths of each level of lists before any cut, by their tensor's name.
    pub lengths: Vec<(String, Vec<usize>)>,
}

/// Where a tensor comes from: a role of a leaf, or `None` for `__real`.
type Origin = Option<(usize, Role)>;

pub(crate) struct Batcher {
    pub(super) columns: Vec<(Column, DataType)>,
    /// Each leaf, with the tensors that it gives.
    pub(super) leaves: Vec<(Leaf, Vec<(Role, usize)>)>,
    pub(super) real: Vec<usize>,
    pub(super) names: Arc<Names>,
}

impl Batcher {
    pub fn new(schema: &Schema, columns: &[Column], options: &Options) -> Result<Self> {
        let (mut typed, mut leaves) = (Vec::new(), Vec::new());
        for (index, (column, field)) in columns.iter().zip(schema.fields()).enumerate() {
            let plain = plain_type(field.data_type()).map_err(|error| error.at(column.span))?;
            leaves.extend(Leaf::all_of(index, column, &plain, options)?);
            typed.push((column.clone(), plain));
        }
        let mut tensors: Vec<(Origin, TensorInfo)> = Vec::new();
        for (index, leaf) in leaves.iter().enumerate() {
            let outputs = leaf.outputs().into_iter();
            tensors.extend(outputs.map(|each| {
                (
                    Some((index, each.role)),
                    TensorInfo { name: each.name, dtype: each.dtype, axes: each.axes },
                )
            }));
        }
        if options.marks_real {
            tensors.push((
                None,
                TensorInfo { name: REAL.into(), dtype: DType::Bool, axes: vec!["B".into()] },
            ));
        }
        let mut text_names: Vec<_> =
            leaves.iter().map(|leaf| leaf.is_text.map(|_| leaf.name.clone())).collect();
        refuse_clashes(&tensors, &text_names, &leaves)?;
        if let Some(chosen) = options.chosen {
            tensors = choose(chosen, &tensors, &mut text_names)?;
            refuse_clashes(&tensors, &[], &leaves)?;
        }
        if tensors.is_empty() {
            return Err(
                Error::spec("the query gives no tensors").with_help("select at least one column")
            );
        }

        let mut wanted = vec![Vec::new(); leaves.len()];
        let mut real = Vec::new();
        for (tensor, (origin, _)) in tensors.iter().enumerate() {
            match *origin {
                Some((leaf, role)) => wanted[leaf].push((role, tensor)),
                None => real.push(tensor),
            }
        }
        let texts =
            leaves.iter().zip(text_names).zip(&wanted).filter_map(|((leaf, name), wanted)| {
                let tensor =
                    |role| wanted.iter().find(|(each, _)| *each == role).map(|&(_, tensor)| tensor);
                let offsets = (0..=leaf.list_depth())
                    .map(|depth| tensor(Role::Bounds(depth)))
                    .collect::<Option<_>>()?;
                Some(TextInfo {
                    name: name?,
                    is_text: leaf.is_text?,
                    values: tensor(Role::Values)?,
                    offsets,
                })
            });
        let names = Arc::new(Names::new(
            texts.collect(),
            tensors.into_iter().map(|(_, info)| info).collect(),
        ));
        let leaves =
            leaves.into_iter().zip(wanted).filter(|(_, wanted)| !wanted.is_empty()).collect();
        Ok(Self { columns: typed, leaves, real, names })
    }

    pub fn tensors(&self) -> &[TensorInfo] {
        &self.names.tensors
    }

    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|(column, _)| column.name.as_str())
    }

    /// The fixed length, if any, that `pad` gives a column's outer lists, and what it rounds them to.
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
        let (mut draft, mut tally) = (Draft::new(self, rows.num_rows()), Tally::default());
        for (leaf, wanted) in &self.leaves {
            let (column, plain) = (rows.column(leaf.column), &self.columns[leaf.column].1);
            let converted =
                (column.data_type() != plain).then(|| cast(column, plain)).transpose()?;
            let column = converted.as_ref().unwrap_or(column);
            walk(leaf, column, &mut tally, &mut |role, shape, fill| {
                draft.add(wanted, role, shape, fill)
            })?;
        }
        Ok((draft.finish(real, &mut tally, pool)?, tally))
    }
}

fn refuse_clashes(
    tensors: &[(Origin, TensorInfo)],
    text_names: &[Option<String>],
    leaves: &[Leaf],
) -> Result<()> {
    let of_tensors =
        tensors.iter().map(|(origin, info)| (info.name.as_str(), origin.map(|(leaf, _)| leaf)));
    let of_texts = text_names
        .iter()
        .enumerate()
        .filter_map(|(leaf, name)| Some((name.as_deref()?, Some(leaf))));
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
    tensors: &[(Origin, TensorInfo)],
    text_names: &mut [Option<String>],
) -> Result<Vec<(Origin, TensorInfo)>> {
    let unquoted = |name: &str| name.trim().trim_matches('"').to_owned();
    let (mut chosen, mut texts): (Vec<(Origin, TensorInfo)>, _) =
        (Vec::new(), vec![None; text_names.len()]);
    for item in list.split(',').filter(|item| !item.trim().is_empty()) {
        let (from, to) = match item.to_ascii_lowercase().rfind(" as ") {
            Some(at) => (unquoted(&item[..at]), unquoted(&item[at + " as ".len()..])),
            None => (unquoted(item), unquoted(item)),
        };
        let text = text_names.iter().position(|name| name.as_ref() == Some(&from));
        let matches = |(origin, info): &&(Origin, TensorInfo)| match text {
            Some(text) => origin.is_some_and(|(leaf, _)| leaf == text),
            None => info.name == from,
        };
        let before = chosen.len();
        for (origin, info) in tensors.iter().filter(matches) {
            if chosen.iter().any(|(earlier, _)| earlier == origin) {
                return Err(Error::setting(format!("tensors names \"{}\" twice", info.name)));
            }
            chosen.push((
                *origin,
                TensorInfo { name: format!("{to}{}", &info.name[from.len()..]), ..info.clone() },
            ));
        }
        if chosen.len() == before || to.is_empty() {
            let known =
                tensors.iter().map(|(_, info)| &info.name).chain(text_names.iter().flatten());
            return Err(Error::setting(format!(
                "tensors names \"{}\", which the query does not give",
                item.trim()
            ))
            .suggest(&from, known));
        }
        text.into_iter().for_each(|text| texts[text] = Some(to.clone()));
    }
    text_names.swap_with_slice(&mut texts);
    Ok(chosen)
}

//! A column as its leaves: one for each field of its structs, with the tensors that each gives.

use arrow::datatypes::DataType;

use super::axis::Axis;
use super::convert::{dtype_of, element_of};
use super::dtype::DType;
use super::{IGNORED_LABEL, LABEL_MARK, Layout, Nulls, OutputColumn, Padding, TensorOptions};
use crate::error::{Error, Result, Span};

/// A way down from an array to the one inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Field(usize),
    /// A list or a map, or the bytes of text.
    List,
    Fixed(usize),
}

/// Which of a leaf's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TensorRole {
    Values,
    Mask,
    Valid,
    /// The lengths or, if ragged, the offsets of this level of lists, counted from the outside.
    Bounds(usize),
}

#[derive(Clone, Debug)]
pub(super) struct Leaf {
    pub column: usize,
    pub name: String,
    pub span: Option<Span>,
    pub levels: Vec<Level>,
    pub dtype: DType,
    /// For text and binary, whether it is text. Their bytes are one more level of lists.
    pub is_text: Option<bool>,
    /// `None` if ragged.
    pub padding: Option<Padding>,
    /// One element, or nothing for zeros.
    pub pad_value: Vec<u8>,
    pub nulls: Nulls,
    pub counts_lengths: bool,
    /// Whether the elements that it loses are counted.
    pub counts_cuts: bool,
    /// Whether a cut takes a tokenizer's special token off its innermost lists.
    pub cuts_special: bool,
}

/// A tensor of a leaf. An axis is a number, or a name where its size differs between batches.
pub(super) struct LeafOutput {
    pub role: TensorRole,
    pub name: String,
    pub dtype: DType,
    pub axes: Vec<Axis>,
}

impl Leaf {
    /// The leaves of a column whose type is plain.
    pub fn all_of(
        index: usize,
        column: &OutputColumn,
        data_type: &DataType,
        options: &TensorOptions,
    ) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        collect(data_type, column.name.clone(), Vec::new(), &mut found);
        let leaves = found.into_iter().map(|(name, levels, data_type)| {
            Self::new(index, column, name, levels, data_type, options)
        });
        let mut leaves =
            leaves.collect::<Result<Vec<_>>>().map_err(|error| error.at(column.span))?;
        let is_alone = leaves.len() == 1;
        leaves.iter_mut().for_each(|leaf| leaf.pad_labels(data_type, is_alone, options));
        let deepest = leaves.iter().map(Self::list_depth).max().unwrap_or(0);
        let misuse =
            |problem: String, help: &str| Err(Error::spec(problem).with_help(help).at(column.span));
        match &column.layout {
            Layout::Pad(_) | Layout::Ragged
                if deepest == 0 && leaves.iter().all(|leaf| leaf.is_text.is_none()) =>
            {
                misuse(
                    format!(
                        "pad and ragged are for lists whose length varies, and \"{}\" is {data_type}",
                        column.name
                    ),
                    "select it as it is",
                )
            }
            Layout::Pad(padding) if padding.lengths.len() > deepest => misuse(
                format!(
                    "pad has {} lengths, and \"{}\" has {deepest} levels of lists",
                    padding.lengths.len(),
                    column.name
                ),
                "give one length for each level",
            ),
            _ => Ok(leaves),
        }
    }

    fn new(
        index: usize,
        column: &OutputColumn,
        name: String,
        levels: Vec<Level>,
        data_type: &DataType,
        options: &TensorOptions,
    ) -> Result<Self> {
        let is_text = match data_type {
            DataType::Utf8 => Some(true),
            DataType::Binary | DataType::FixedSizeBinary(_) => Some(false),
            _ => None,
        };
        let dtype = is_text
            .map(|_| DType::U8)
            .or_else(|| dtype_of(data_type, options.float))
            .ok_or_else(|| {
                Error::spec(format!("column \"{name}\" is {data_type}, which no tensor can hold"))
                    .with_help("turn it into a number, for instance with date_part or a cast")
            })?;
        let padding = match (&column.layout, is_text) {
            (Layout::Pad(_), Some(_)) => {
                return Err(Error::spec(format!("\"{name}\" holds text or bytes, which cannot be padded"))
                    .with_help("turn it into ids first, or select it as it is and cut a list with a slice such as x[:10]"));
            }
            (Layout::Ragged, _) | (_, Some(_)) => None,
            (Layout::Pad(padding), _) => Some(padding.clone()),
            (Layout::Plain, _) => Some(Padding::default()),
        };
        let mut pad_value = match padding.as_ref().and_then(|padding| padding.value.as_ref()) {
            Some(value) => element_of(value, dtype).ok_or_else(|| {
                Error::spec(format!(
                    "the pad value {value} does not fit \"{name}\", which is {dtype}"
                ))
                .with_help("choose a value of that type, or cast the list to a wider one")
            })?,
            None => Vec::new(),
        };
        if pad_value.iter().all(|&byte| byte == 0) {
            pad_value.clear();
        }
        // A field beside a list, in a struct, has nothing to lay out.
        let padding = padding
            .or((is_text.is_none() && !levels.contains(&Level::List)).then(Padding::default));
        Ok(Self {
            column: index,
            name,
            span: column.span,
            levels,
            dtype,
            is_text,
            padding,
            pad_value,
            nulls: options.nulls,
            counts_lengths: options.counts_lengths,
            counts_cuts: true,
            cuts_special: false,
        })
    }

    /// Has labels pad with the value that a loss ignores, unless `pad` gives one for them alone.
    fn pad_labels(&mut self, column_type: &DataType, is_alone: bool, options: &TensorOptions) {
        let is_named =
            options.has_labels && (self.name == "labels" || self.name.ends_with("__labels"));
        let is_chosen =
            is_alone && self.padding.as_ref().is_some_and(|padding| padding.value.is_some());
        if (is_named || is_marked(column_type, &self.levels)) && self.list_depth() > 0 && !is_chosen
        {
            self.pad_value = element_of(&IGNORED_LABEL.into(), self.dtype).unwrap_or_default();
        }
    }

    /// Whether it pads with the value that a loss ignores.
    pub fn is_labels(&self) -> bool {
        element_of(&IGNORED_LABEL.into(), self.dtype).is_some_and(|value| value == self.pad_value)
    }

    /// Whether it is one flat list of whole numbers for each row.
    pub fn has_tokens(&self) -> bool {
        use DType::*;
        let mut levels = self.levels.iter().skip_while(|level| matches!(level, Level::Field(_)));
        (levels.next(), levels.next(), self.is_text) == (Some(&Level::List), None, None)
            && matches!(self.dtype, I16 | I32 | I64 | U16 | U32 | U64)
    }

    pub fn list_depth(&self) -> usize {
        self.levels.iter().filter(|&&level| level == Level::List).count()
    }

    /// In the order in which a walk gives them.
    pub fn outputs(&self) -> Vec<LeafOutput> {
        let output = |role, suffix: &str, dtype, axes: &[Axis]| LeafOutput {
            role,
            name: format!("{}{suffix}", self.name),
            dtype,
            axes: axes.to_vec(),
        };
        let (mut axes, mut bounds, mut mask) = (vec![Axis::Rows], Vec::new(), None);
        let mut valid_axes = None;
        let bytes = self.is_text.map(|_| Level::List);
        for (at, level) in self.levels.iter().copied().chain(bytes).enumerate() {
            if at == self.levels.len() {
                valid_axes = Some(axes.clone());
            }
            let depth = bounds.len();
            let number = if depth == 0 { String::new() } else { (depth + 1).to_string() };
            match (level, &self.padding) {
                (Level::Field(_), _) => {}
                (Level::Fixed(size), _) => axes.push(Axis::Fixed(size)),
                (Level::List, Some(padding)) => {
                    bounds.push(output(
                        TensorRole::Bounds(depth),
                        &format!("__lengths{number}"),
                        DType::I64,
                        &axes,
                    ));
                    let fixed = padding.lengths.get(depth).copied().flatten();
                    axes.push(fixed.map_or(Axis::Padded { depth }, Axis::Fixed));
                    mask = Some(output(TensorRole::Mask, "__mask", DType::Bool, &axes));
                }
                (Level::List, None) => {
                    let count = [Axis::Offsets(axes)];
                    bounds.push(output(
                        TensorRole::Bounds(depth),
                        &format!("__offsets{number}"),
                        DType::I64,
                        &count,
                    ));
                    axes = vec![Axis::Items { depth }];
                }
            }
        }
        let values = output(
            TensorRole::Values,
            if self.padding.is_some() { "" } else { "__values" },
            self.dtype,
            &axes,
        );
        if self.padding.as_ref().is_some_and(|padding| padding.bare) {
            return vec![values];
        }
        let valid = (self.nulls == Nulls::Mask).then(|| {
            output(TensorRole::Valid, "__valid", DType::Bool, &valid_axes.unwrap_or(axes))
        });
        [values].into_iter().chain(mask).chain(bounds).chain(valid).collect()
    }
}

fn is_marked(data_type: &DataType, levels: &[Level]) -> bool {
    match (data_type, levels) {
        (DataType::Struct(fields), [Level::Field(index), rest @ ..]) => {
            is_marked(fields[*index].data_type(), rest)
        }
        (DataType::List(item) | DataType::FixedSizeList(item, _), [_, rest @ ..]) => {
            item.metadata().contains_key(LABEL_MARK) || is_marked(item.data_type(), rest)
        }
        _ => false,
    }
}

fn collect<'a>(
    data_type: &'a DataType,
    name: String,
    levels: Vec<Level>,
    found: &mut Vec<(String, Vec<Level>, &'a DataType)>,
) {
    let below = |level| [&levels[..], &[level]].concat();
    match data_type {
        DataType::List(item) => collect(item.data_type(), name, below(Level::List), found),
        DataType::FixedSizeList(item, size) => {
            collect(item.data_type(), name, below(Level::Fixed(*size as usize)), found)
        }
        DataType::Map(entries, _) => {
            let DataType::Struct(fields) = entries.data_type() else { return };
            // Writers name a map's two fields in several ways.
            for (index, (field, word)) in fields.iter().zip(["key", "value"]).enumerate() {
                let levels = [&levels[..], &[Level::List, Level::Field(index)]].concat();
                collect(field.data_type(), format!("{name}__{word}"), levels, found);
            }
        }
        DataType::Struct(fields) => {
            for (index, field) in fields.iter().enumerate() {
                collect(
                    field.data_type(),
                    format!("{name}__{}", field.name()),
                    below(Level::Field(index)),
                    found,
                );
            }
        }
        _ => found.push((name, levels, data_type)),
    }
}

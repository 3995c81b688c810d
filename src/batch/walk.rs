//! Follows a leaf down through one batch's offsets, to find its tensors' shapes and contents.

use std::ops::Range;
use std::rc::Rc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::Nulls;
use super::convert::values_of;
use super::fill::{Fill, FillSpan};
use super::leaf::{Leaf, Level, TensorRole};
use super::tally::Tally;
use crate::error::{Error, Result};
use crate::rows::Items;

/// Takes each tensor that a walk finds.
pub(super) type Emit<'a, 'b> = &'b mut dyn FnMut(TensorRole, &[usize], Fill<'a>);

/// The elements of one level that reach the tensors, and where each goes.
struct Walk<'a> {
    leaf: &'a Leaf,
    shape: Vec<usize>,
    stretches: Rc<[FillSpan]>,
    /// The nulls of the structs and fixed-size lists above this level.
    inherited: Option<NullBuffer>,
    depth: usize,
    /// The rows that lost elements to `pad`, in rising order, with repeats.
    cut_rows: Vec<usize>,
    /// The elements of this level that real rows lost to `pad`, here or further out.
    lost: Vec<Range<usize>>,
    real: usize,
    /// Those of the last level of lists, if they are counted.
    lengths: Option<Vec<usize>>,
}

pub(super) fn walk<'a>(
    leaf: &'a Leaf,
    column: &ArrayRef,
    tally: &mut Tally,
    emit: Emit<'a, '_>,
) -> Result<()> {
    let rows = column.len();
    let values = |array: &dyn Array| {
        values_of(array, leaf.dtype)
            .map_err(|error| error.within(format_args!("column \"{}\"", leaf.name)).at(leaf.span))
    };
    if leaf.levels.is_empty()
        && leaf.is_text.is_none()
        && leaf.nulls == Nulls::Error
        && column.logical_null_count() == 0
    {
        emit(TensorRole::Values, &[rows], Fill::Bytes(values(column)?));
        return Ok(());
    }
    let mut walk = Walk::new(leaf, rows, tally.real);
    let mut array: &dyn Array = column;
    for &level in &leaf.levels {
        array = walk.descend(array, level, emit);
        walk.note(level, tally, emit);
    }

    let nulls = walk.nulls_of(array);
    let is_null = |nulls: &NullBuffer| {
        walk.stretches.iter().any(|stretch| nulls.slice(stretch.from, stretch.len).null_count() > 0)
    };
    match leaf.nulls {
        Nulls::Error if nulls.as_ref().is_some_and(is_null) => return Err(null_error(leaf)),
        Nulls::Error => {}
        Nulls::Mask => emit(
            TensorRole::Valid,
            &walk.shape,
            Fill::Flags { stretches: Rc::clone(&walk.stretches), nulls: nulls.clone() },
        ),
    }
    let (values, nulls) = match leaf.is_text {
        Some(_) => {
            let bytes = cast(array, &DataType::Binary)?;
            walk.list(bytes.as_binary::<i32>().offsets(), nulls.as_ref(), emit);
            (bytes.as_binary::<i32>().values().clone(), None)
        }
        None => (values(array)?, nulls),
    };
    emit(
        TensorRole::Values,
        &walk.shape,
        Fill::Values { values, stretches: walk.stretches, pad: &leaf.pad_value, nulls },
    );
    Ok(())
}

/// As [`walk`], for a leaf that is one level of lists, whose `items` are still in their rows.
pub(super) fn walk_items<'a>(
    leaf: &'a Leaf,
    items: &'a Items<'a>,
    tally: &mut Tally,
    emit: Emit<'a, '_>,
) {
    let (mut walk, level) = (Walk::new(leaf, items.rows.len(), tally.real), leaf.levels[0]);
    let rows = items.rows.iter().enumerate();
    if let Level::Fixed(size) = level {
        walk.shape.push(size);
        walk.stretches =
            rows.map(|(row, _)| FillSpan { from: 0, to: row * size, len: size }).collect();
    } else {
        let shift = items.width.ilog2();
        let mut lists: Vec<_> =
            rows.map(|(to, bytes)| FillSpan { from: 0, to, len: bytes.len() >> shift }).collect();
        walk.lay_out(&mut lists, emit);
        walk.stretches = lists.into();
    }
    walk.note(level, tally, emit);
    let fill = Fill::Stored { items, stretches: walk.stretches, pad: &leaf.pad_value };
    emit(TensorRole::Values, &walk.shape, fill);
}

impl<'a> Walk<'a> {
    fn new(leaf: &'a Leaf, rows: usize, real: usize) -> Self {
        Self {
            leaf,
            shape: vec![rows],
            stretches: Rc::new([FillSpan { from: 0, to: 0, len: rows }]),
            inherited: None,
            depth: 0,
            cut_rows: Vec::new(),
            lost: Vec::new(),
            real,
            lengths: None,
        }
    }

    /// Counts what the step down `level` did, and gives the mask after the last of the lists.
    fn note(&mut self, level: Level, tally: &mut Tally, emit: Emit<'a, '_>) {
        let leaf = self.leaf;
        if let Some(lengths) = self.lengths.take() {
            let own = leaf
                .outputs()
                .into_iter()
                .find(|each| each.role == TensorRole::Bounds(self.depth - 1));
            tally.lengths.extend(own.map(|output| (output.name, lengths)));
        }
        if level == Level::List && self.depth == leaf.list_depth() && leaf.padding.is_some() {
            emit(
                TensorRole::Mask,
                &self.shape,
                Fill::Flags { stretches: Rc::clone(&self.stretches), nulls: None },
            );
            tally.padded_slots += self.count() as u64;
            tally.filled_slots +=
                self.stretches.iter().map(|stretch| stretch.len as u64).sum::<u64>();
            let lost = self.lost.drain(..).map(|lost| lost.len() as u64).sum();
            tally
                .cut_elements
                .extend((leaf.counts_cuts && lost > 0).then_some((leaf.column, lost)));
            // The fields of a struct are cut alike, so its first speaks for all.
            let is_first = leaf.levels.iter().all(|level| !matches!(level, Level::Field(1..)));
            if leaf.cuts_special && is_first && !self.cut_rows.is_empty() {
                tally
                    .cut_special
                    .extend(self.shape.last().map(|&length| (leaf.name.clone(), length)));
            }
        }
        tally.cut_rows.append(&mut self.cut_rows);
    }

    /// Saturates, and then the pool refuses the batch before anything is written.
    fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &axis| count.saturating_mul(axis))
    }

    fn nulls_of(&mut self, array: &dyn Array) -> Option<NullBuffer> {
        NullBuffer::union(self.inherited.take().as_ref(), array.logical_nulls().as_ref())
            .filter(|nulls| nulls.null_count() > 0)
    }

    fn descend<'b>(
        &mut self,
        array: &'b dyn Array,
        level: Level,
        emit: Emit<'a, '_>,
    ) -> &'b dyn Array {
        let nulls = self.nulls_of(array);
        match level {
            Level::Field(index) => {
                self.inherited = nulls;
                array.as_struct().column(index)
            }
            Level::Fixed(size) => {
                self.inherited = nulls.map(|nulls| nulls.expand(size));
                self.shape.push(size);
                self.lost.iter_mut().for_each(|lost| *lost = lost.start * size..lost.end * size);
                let scale = |each: &FillSpan| FillSpan {
                    from: each.from * size,
                    to: each.to.saturating_mul(size),
                    len: each.len * size,
                };
                self.stretches = self.stretches.iter().map(scale).collect();
                array.as_fixed_size_list().values()
            }
            Level::List => {
                let (offsets, items): (_, &dyn Array) = match array.as_map_opt() {
                    Some(map) => (map.offsets(), map.entries()),
                    None => (array.as_list::<i32>().offsets(), array.as_list::<i32>().values()),
                };
                self.list(offsets, nulls.as_ref(), emit);
                items
            }
        }
    }

    fn list(&mut self, offsets: &[i32], nulls: Option<&NullBuffer>, emit: Emit<'a, '_>) {
        // Each list as its items, with `to` still the list's own place. A null list is empty.
        let mut lists = Vec::with_capacity(self.stretches.iter().map(|stretch| stretch.len).sum());
        for stretch in self.stretches.iter() {
            lists.extend((0..stretch.len).map(|index| {
                let at = stretch.from + index;
                let len = if nulls.is_some_and(|nulls| nulls.is_null(at)) {
                    0
                } else {
                    offsets[at + 1] - offsets[at]
                };
                FillSpan {
                    from: offsets[at] as usize,
                    to: stretch.to.saturating_add(index),
                    len: len as usize,
                }
            }));
        }
        for lost in &mut self.lost {
            *lost = offsets[lost.start] as usize..offsets[lost.end] as usize;
        }
        self.lay_out(&mut lists, emit);
        lists.retain(|list| list.len > 0);
        self.stretches = lists.into();
    }

    /// Moves each of `lists` from its own place to that of its first item.
    fn lay_out(&mut self, lists: &mut [FillSpan], emit: Emit<'a, '_>) {
        self.lengths =
            self.leaf.counts_lengths.then(|| lists.iter().map(|list| list.len).collect());
        match &self.leaf.padding {
            Some(padding) => self.pad(lists, padding, emit),
            None => self.concatenate(lists, emit),
        }
        self.depth += 1;
    }

    fn pad(&mut self, lists: &mut [FillSpan], padding: &super::Padding, emit: Emit<'a, '_>) {
        let longest = || {
            lists
                .iter()
                .map(|list| list.len)
                .max()
                .unwrap_or(0)
                .div_ceil(padding.multiple)
                .saturating_mul(padding.multiple)
        };
        let width = padding.lengths.get(self.depth).copied().flatten().unwrap_or_else(longest);
        let lists_in_row = (self.count() / self.shape[0].max(1)).max(1);
        let mut lengths = Vec::with_capacity(lists.len());
        for list in lists {
            if list.len > width {
                let (row, count) = (list.to / lists_in_row, list.len - width);
                let first = list.from + if padding.keep_last { 0 } else { width };
                self.cut_rows.push(row);
                self.lost.extend((row < self.real).then_some(first..first + count));
                list.from += if padding.keep_last { count } else { 0 };
                list.len = width;
            }
            lengths.push((list.to, list.len));
            list.to = list.to.saturating_mul(width).saturating_add(if padding.left {
                width - list.len
            } else {
                0
            });
        }
        emit(TensorRole::Bounds(self.depth), &self.shape, Fill::Lengths(lengths));
        self.shape.push(width);
    }

    fn concatenate(&mut self, lists: &mut [FillSpan], emit: Emit<'a, '_>) {
        let (mut offsets, mut total) = (Vec::with_capacity(lists.len() + 1), 0);
        offsets.push(0);
        for list in lists {
            list.to = total;
            total += list.len;
            offsets.push(total as i64);
        }
        emit(
            TensorRole::Bounds(self.depth),
            &[offsets.len()],
            Fill::Bytes(Buffer::from_vec(offsets)),
        );
        self.shape = vec![total];
    }
}

fn null_error(leaf: &Leaf) -> Error {
    let name = &leaf.name;
    let (message, fill) = match leaf.levels.iter().any(|level| !matches!(level, Level::Field(_))) {
        true => (
            format!("column \"{name}\" holds a null, and a tensor has no null"),
            "array_transform(…, x -> coalesce(x, 0))".into(),
        ),
        false => {
            let zero = if leaf.is_text.is_some() { "''" } else { "0" };
            (
                format!("column \"{name}\" is null in some row, and a tensor has no null"),
                format!("coalesce({name}, {zero})"),
            )
        }
    };
    Error::data(message)
        .with_help(format!("fill it with {fill}, filter it with WHERE, or pass --nulls mask"))
        .at(leaf.span)
}

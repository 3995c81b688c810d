//! `array_agg` over frames, for as many rows at a time as their lists fit.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BooleanArray, ListArray, MutableArrayData, RecordBatch, make_array,
    new_empty_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, concat, filter};
use arrow::datatypes::{DataType, FieldRef};

use super::counter::RowCounter;
use super::evaluator::{CallSignature, Evaluator, FramedRow, Sorted, for_counted, inputs};
use super::pages::RowPages;
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::query::measure::Measure;
use crate::rows::row_bytes;

/// A page's values, and which of them the lists take.
type Read = Rc<dyn Fn(&RecordBatch) -> Result<(ArrayRef, Option<NullBuffer>)>>;

struct Lists {
    pages: Rc<RowPages>,
    read: Read,
    item: FieldRef,
    /// Of the items and their bytes.
    start: RowCounter,
    end: RowCounter,
    most_bytes: usize,
    /// The items of `held_rows`. So many other items come before them.
    held: ArrayRef,
    held_rows: Range<usize>,
    held_from: usize,
    memory: Reservation,
}

pub(super) fn evaluator(
    function: &CallSignature,
    measure: &Measure,
    sorted: &Sorted,
) -> Option<Evaluator> {
    let DataType::List(item) = function.data_type.clone() else { return None };
    let (measure, ignores_nulls) = (measure.clone(), function.ignores_nulls);
    let read: Read = Rc::new(move |page| {
        let (mut arguments, valid) = inputs(&measure, page)?;
        let passing = measure.passing(page)?.map(|passes| NullBuffer::new(passes.values().clone()));
        Ok((arguments.swap_remove(0), if ignores_nulls { valid } else { passing }))
    });
    let measured = Rc::clone(&read);
    let start = RowCounter::new(sorted.pages.cursor(move |page| {
        let (values, taken) = measured(page)?;
        let sizes = row_bytes(&[values], page.num_rows());
        Ok(for_counted(sizes.len(), taken.as_ref(), 0, |row| sizes[row].max(1)))
    }));
    let mut lists = Lists {
        pages: Rc::clone(&sorted.pages),
        read,
        end: start.clone(),
        start,
        most_bytes: sorted.result_bytes,
        held: new_empty_array(item.data_type()),
        item,
        held_rows: 0..0,
        held_from: 0,
        memory: sorted.pages.context.pool.nothing(Kind::Query),
    };
    Some(Box::new(move |rows| lists.evaluate(rows)))
}

impl Lists {
    fn evaluate(&mut self, rows: &[FramedRow]) -> Result<ArrayRef> {
        let (first, (first_item, first_byte)) =
            (rows[0].frame.start, self.start.before(rows[0].frame.start)?);
        let (mut lists, mut bytes, mut end) = (Vec::new(), 0, first);
        for FramedRow { frame, .. } in rows.iter().take_while(|row| row.frame.start >= first) {
            let (from, to) = (self.start.before(frame.start)?, self.end.before(frame.end)?);
            let more = bytes + to.1 - from.1;
            if !lists.is_empty() && more.max(to.1 - first_byte) > self.most_bytes {
                break;
            }
            lists.push(from.0 - first_item..to.0 - first_item);
            (bytes, end) = (more, end.max(frame.end));
        }
        // The items, their copy as more are added, and the list.
        self.memory.cover_value(bytes, 3, "the list that array_agg makes of one window frame")?;
        self.hold(first..end, first_item)?;
        let (data, count) = (self.held.to_data(), lists.iter().map(Range::len).sum());
        let mut items = MutableArrayData::new(vec![&data], false, count);
        for list in &lists {
            items.try_extend(0, list.start, list.end)?;
        }
        let offsets = OffsetBuffer::from_lengths(lists.iter().map(Range::len));
        let nulls = NullBuffer::from_iter(lists.iter().map(|list| !list.is_empty()));
        let (item, items) = (Arc::clone(&self.item), make_array(items.freeze()));
        Ok(Arc::new(ListArray::try_new(item, offsets, items, Some(nulls))?))
    }

    /// Makes `held` start with the items of `rows`, reading only those that it lacks.
    fn hold(&mut self, rows: Range<usize>, first_item: usize) -> Result<()> {
        let overlaps = (self.held_rows.start..=self.held_rows.end).contains(&rows.start);
        let (dropped, read_from) = match overlaps {
            true => (first_item - self.held_from, self.held_rows.end),
            false => (self.held.len(), rows.start),
        };
        let mut parts = vec![self.held.slice(dropped, self.held.len() - dropped)];
        self.pages.each(read_from..rows.end, |page| {
            let (mut values, taken) = (self.read)(&page)?;
            if let Some(taken) = taken {
                values = filter(&values, &BooleanArray::new(taken.into_inner(), None))?;
            }
            parts.push(cast(&values, self.item.data_type())?);
            Ok(())
        })?;
        self.held = concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?;
        (self.held_rows, self.held_from) = (rows.start..rows.end.max(read_from), first_item);
        Ok(())
    }
}

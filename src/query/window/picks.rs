//! The functions whose result is the value of one other row.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::compute::{CastOptions, cast_with_options, interleave};
use arrow::row::{RowConverter, SortField};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;

use super::aggregates;
use super::counter::RowCounter;
use super::evaluator::{
    CallSignature, Evaluator, FramedRow, Sorted, for_counted, inputs, whole_constant,
};
use super::pages::PageCursor;
use super::sliding::FrameFold;
use crate::error::{Error, Result};
use crate::query::measure::Measure;
use crate::query::order::{has_ordinals, ordinals};
use crate::rows::range_bytes;

/// The pages that one chunk of results may draw on.
const MOST_SOURCES: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Pick {
    /// So many rows after the current one, in the partition. `None` for an offset that is null.
    Shifted(Option<i64>),
    /// Of the frame, from 1, or from its end if negative.
    Nth(i64),
}

impl Pick {
    pub fn new(name: &str, arguments: &[Expr]) -> Result<Self> {
        let count = || arguments.get(1).map_or(Ok(Some(1)), |count| whole_constant(name, count));
        Ok(match name {
            "lag" => Self::Shifted(count()?.map(i64::saturating_neg)),
            "lead" => Self::Shifted(count()?),
            "first_value" => Self::Nth(1),
            "last_value" => Self::Nth(-1),
            "nth_value" if arguments.len() == 2 => Self::Nth(count()?.unwrap_or(0)),
            _ => return Err(Error::spec(format!("{name} cannot take these arguments"))),
        })
    }

    pub fn evaluator(self, function: &CallSignature, sorted: &Sorted) -> Evaluator {
        let value = Arc::clone(&function.arguments[0]);
        let is_null = matches!(self, Self::Shifted(None));
        let counter =
            (function.ignores_nulls && !matches!(self, Self::Shifted(Some(0)))).then(|| {
                RowCounter::new(sorted.pages.cursor(move |page| {
                    let nulls = value.evaluate(page)?.into_array(page.num_rows())?.logical_nulls();
                    Ok(for_counted(page.num_rows(), nulls.as_ref(), 0, |_| 1))
                }))
            });
        let default = function.arguments.get(2).filter(|_| !is_null).cloned();
        gathered(function, default, sorted, self.finder(counter))
    }

    /// With a counter, only the rows that it counts are seen.
    fn finder(
        self,
        counter: Option<RowCounter>,
    ) -> impl FnMut(&FramedRow) -> Result<Option<usize>> {
        let mut of_pieces = vec![counter.clone().map(|it| [it.clone(), it.clone(), it]); 3];
        let mut counters = counter.map(|counter| (counter.clone(), counter));
        move |row| {
            if let (Self::Nth(place), Some(pieces)) = (self, &row.pieces) {
                return nth_of_pieces(place, &pieces[..], &mut of_pieces);
            }
            // The place to count from, and how many rows lie between it and the one wanted.
            let (from, steps, within) = match self {
                Self::Shifted(None) | Self::Nth(0) => return Ok(None),
                Self::Shifted(Some(rows @ 1..)) => (row.number + 1, rows - 1, &row.partition),
                Self::Shifted(Some(rows)) => (row.number, rows, &row.partition),
                Self::Nth(place @ 1..) => (row.frame.start, place - 1, &row.frame),
                Self::Nth(place) => (row.frame.end, place, &row.frame),
            };
            let found = match &mut counters {
                None => from.checked_add_signed(steps as isize),
                Some((origin, target)) => {
                    match origin.before(from)?.0.checked_add_signed(steps as isize) {
                        Some(count) => target.after(count)?,
                        None => None,
                    }
                }
            };
            Ok(found.filter(|found| within.contains(found)))
        }
    }
}

/// With counters, each piece has one for its start, its end and the row that is wanted.
fn nth_of_pieces(
    place: i64,
    pieces: &[Range<usize>],
    counters: &mut [Option<[RowCounter; 3]>],
) -> Result<Option<usize>> {
    let mut counted = Vec::new();
    for (rows, counters) in pieces.iter().zip(&mut *counters) {
        counted.push(match counters {
            Some([start, end, _]) => start.before(rows.start)?.0..end.before(rows.end)?.0,
            None => rows.clone(),
        });
    }
    let all = counted.iter().map(Range::len).sum::<usize>() as i64;
    let Ok(mut rest) = usize::try_from(if place < 0 { all + place } else { place - 1 }) else {
        return Ok(None);
    };
    for (own, counters) in counted.iter().zip(counters) {
        if rest < own.len() {
            let at = own.start + rest;
            return counters.as_mut().map_or(Ok(Some(at)), |[.., wanted]| wanted.after(at));
        }
        rest -= own.len();
    }
    Ok(None)
}

pub(super) fn first_valid(
    function: &CallSignature,
    measure: &Measure,
    sorted: &Sorted,
) -> Evaluator {
    gathered(
        function,
        None,
        sorted,
        Pick::Nth(1).finder(Some(aggregates::counter(measure, sorted))),
    )
}

/// `min` or `max`.
pub(super) fn extreme(
    function: &CallSignature,
    measure: &Measure,
    sorted: &Sorted,
) -> Result<Evaluator> {
    let (own, is_max) = (measure.clone(), measure.name() == "max");
    if has_ordinals(&function.data_type) {
        let keys = sorted.pages.numbered_cursor(move |page, first| {
            let (arguments, counted) = inputs(&own, page)?;
            let keys = ordinals(&arguments[0])?;
            Ok(for_counted(keys.len(), counted.as_ref(), None, |row| {
                Some((keys.value(row), first + row))
            }))
        });
        return Ok(gathered(function, None, sorted, best(keys, is_max)));
    }
    let converter = RowConverter::new(vec![SortField::new(function.data_type.clone())])?;
    let keys = sorted.pages.numbered_cursor(move |page, first| {
        let (arguments, counted) = inputs(&own, page)?;
        let data_type = own.data_type();
        let keys =
            converter.convert_columns(&[arrow::compute::cast(&arguments[0], &data_type)?])?;
        let key = |row| Some((Rc::<[u8]>::from(keys.row(row).data()), first + row));
        Ok(for_counted(page.num_rows(), counted.as_ref(), None, key))
    });
    Ok(gathered(function, None, sorted, best(keys, is_max)))
}

/// Finds the row with the least or greatest key.
fn best<K: Clone + Ord>(
    keys: PageCursor<Option<(K, usize)>>,
    is_max: bool,
) -> impl FnMut(&FramedRow) -> Result<Option<usize>> {
    let mut sliding =
        FrameFold::new(keys, None, move |a: &Option<(K, usize)>, b: &Option<(K, usize)>| {
            match (a, b) {
                (Some((earlier, _)), Some((later, _))) if (later > earlier) != is_max => a.clone(),
                _ => b.as_ref().or(a.as_ref()).cloned(),
            }
        });
    move |row| Ok(sliding.of(row)?.map(|(_, found)| found))
}

/// Takes the first argument's value at the row that `find` gives, and else `default`'s, or null.
fn gathered(
    function: &CallSignature,
    default: Option<Arc<dyn PhysicalExpr>>,
    sorted: &Sorted,
    mut find: impl FnMut(&FramedRow) -> Result<Option<usize>> + 'static,
) -> Evaluator {
    let (pages, most_bytes) = (Rc::clone(&sorted.pages), sorted.result_bytes);
    let (value, data_type) = (Arc::clone(&function.arguments[0]), function.data_type.clone());
    let is_small = data_type.is_primitive();
    Box::new(move |rows| {
        let read = |expr: &Arc<dyn PhysicalExpr>, row| -> Result<(Range<usize>, ArrayRef)> {
            let (numbers, page) = pages.around(row)?;
            let values = expr.evaluate(&page)?.into_array(page.num_rows())?;
            let strict = CastOptions { safe: false, ..CastOptions::default() };
            Ok((numbers, cast_with_options(&values, &data_type, &strict)?))
        };
        let mut sources = vec![match &default {
            Some(default) => read(default, rows[0].number)?,
            None => (0..0, new_null_array(&data_type, 1)),
        }];
        let (mut places, mut bytes) = (Vec::with_capacity(rows.len()), 0);
        for row in rows {
            let (source, at) = match find(row)? {
                None if default.is_some() => (0, row.number - sources[0].0.start),
                None => (0, 0),
                Some(found) => {
                    let known = (1..sources.len()).rev().find(|&it| sources[it].0.contains(&found));
                    if known.is_none() {
                        sources.push(read(&value, found)?);
                    }
                    let source = known.unwrap_or(sources.len() - 1);
                    (source, found - sources[source].0.start)
                }
            };
            places.push((source, at));
            bytes += if is_small { 0 } else { range_bytes(&sources[source].1, at..at + 1) };
            if bytes > most_bytes || sources.len() > MOST_SOURCES {
                break;
            }
        }
        let sources: Vec<&dyn Array> = sources.iter().map(|(_, values)| values.as_ref()).collect();
        Ok(interleave(&sources, &places)?)
    })
}

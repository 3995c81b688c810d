//! Where each row's frame starts and ends.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::array::timezone::Tz;
use arrow::datatypes::{
    DataType, IntervalMonthDayNano, TimeUnit, TimestampMicrosecondType, UInt64Type,
};
use arrow::temporal_conversions::NANOSECONDS_IN_DAY;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};

use super::evaluator::Sorted;
use super::pages::PageCursor;
use crate::error::{Error, Result};
use crate::query::order::{float_of, float_ordinal, has_ordinals, ordinals};

pub(super) struct Frames {
    start: Bound,
    end: Bound,
}

enum Bound {
    Unbounded {
        is_end: bool,
    },
    /// So many rows after the current one.
    Rows(i128),
    Search(Box<Search>),
}

/// Follows the first row whose key is not before the current row's, moved by `shift`.
struct Search {
    own: PageCursor<i128>,
    keys: PageCursor<i128>,
    shift: Shift,
    /// Whether a key that equals the target is passed too.
    is_end: bool,
    at: usize,
}

/// What an offset does to a key. Keys ascend, so those of a descending order are negated, and
/// `sign` is then -1.
enum Shift {
    Whole(i128),
    Float {
        offset: f64,
        sign: i128,
        is_narrow: bool,
    },
    /// Months have no one length, and nor have days where clocks are put forward.
    Calendar {
        offset: IntervalMonthDayNano,
        sign: i128,
        zone: Tz,
        utc: Tz,
    },
}

pub(super) fn needs_peers(frame: &WindowFrame) -> bool {
    let bounds = [&frame.start_bound, &frame.end_bound];
    match frame.units {
        WindowFrameUnits::Rows => false,
        WindowFrameUnits::Range => bounds.contains(&&WindowFrameBound::CurrentRow),
        WindowFrameUnits::Groups => true,
    }
}

/// The number of each row's group of peers.
pub(super) fn peer_numbers(sorted: &Sorted) -> PageCursor<i128> {
    let column = sorted.peers;
    sorted.pages.cursor(move |page| {
        Ok(page
            .column(column)
            .as_primitive::<UInt64Type>()
            .values()
            .iter()
            .map(|&it| it.into())
            .collect())
    })
}

impl Frames {
    pub fn new(frame: &WindowFrame, key_type: Option<&DataType>, sorted: &Sorted) -> Result<Self> {
        let bound = |bound, is_end| Bound::new(frame.units, bound, is_end, key_type, sorted);
        Ok(Self { start: bound(&frame.start_bound, false)?, end: bound(&frame.end_bound, true)? })
    }

    #[inline]
    pub fn of(&mut self, row: usize, partition: &Range<usize>) -> Result<Range<usize>> {
        let start = self.start.of(row, partition)?;
        Ok(start..self.end.of(row, partition)?.max(start))
    }
}

impl Bound {
    fn new(
        units: WindowFrameUnits,
        bound: &WindowFrameBound,
        is_end: bool,
        key_type: Option<&DataType>,
        sorted: &Sorted,
    ) -> Result<Self> {
        let (offset, direction) = match bound {
            _ if bound.is_unbounded() => return Ok(Self::Unbounded { is_end }),
            WindowFrameBound::CurrentRow => (None, 0),
            WindowFrameBound::Preceding(offset) => (Some(offset), -1),
            WindowFrameBound::Following(offset) => (Some(offset), 1),
        };
        let whole = || Ok::<_, Error>(offset.map_or(Ok(0), ordinal)? * direction);
        let (keys, shift) = match (units, offset.zip(key_type)) {
            (WindowFrameUnits::Rows, _) => return Ok(Self::Rows(whole()? + i128::from(is_end))),
            (WindowFrameUnits::Range, Some((offset, key_type))) => {
                let sign = if sorted.order[0].options.descending { -1 } else { 1 };
                (order_keys(key_type, sign, sorted), Shift::new(offset, direction, sign, key_type)?)
            }
            _ => (peer_numbers(sorted), Shift::Whole(whole()?)),
        };
        Ok(Self::Search(Box::new(Search { own: keys.clone(), keys, shift, is_end, at: 0 })))
    }

    #[inline]
    fn of(&mut self, row: usize, partition: &Range<usize>) -> Result<usize> {
        let Range { start, end } = *partition;
        let search = match self {
            Self::Unbounded { is_end } => return Ok(if *is_end { end } else { start }),
            Self::Rows(offset) => {
                return Ok((row as i128 + *offset).clamp(start as i128, end as i128) as usize);
            }
            Self::Search(search) => search,
        };
        let target = search.shift.apply(*search.own.get(row)?);
        let is_end = search.is_end;
        let is_passed = |key: &i128| *key < target || is_end && *key == target;
        let mut at = search.at.clamp(start, end);
        // It goes back too: a month before noon on 30 March is later than a month before the next
        // dawn.
        while at > start && !is_passed(search.keys.get(at - 1)?) {
            at -= 1;
        }
        while at < end && is_passed(search.keys.get(at)?) {
            at += 1;
        }
        search.at = at;
        Ok(at)
    }
}

fn ordinal(offset: &ScalarValue) -> Result<i128> {
    let ordinal = ordinals(&offset.to_array()?)?.value(0);
    if ordinal < 0 { Err(negative_offset()) } else { Ok(ordinal) }
}

fn negative_offset() -> Error {
    Error::spec("the offset of a window's frame cannot be negative")
        .with_help("swap PRECEDING and FOLLOWING instead")
}

/// Times count in nanoseconds, so that an offset is never rounded to their unit. A null lies beyond
/// every other key, and no offset moves it.
fn order_keys(key_type: &DataType, sign: i128, sorted: &Sorted) -> PageCursor<i128> {
    let (expr, options) = (Arc::clone(&sorted.order[0].expr), sorted.order[0].options);
    let null = if options.nulls_first { i128::MIN } else { i128::MAX };
    let unit = match key_type {
        DataType::Date32 => i128::from(NANOSECONDS_IN_DAY),
        DataType::Timestamp(TimeUnit::Second, _) => 1_000_000_000,
        DataType::Date64 | DataType::Timestamp(TimeUnit::Millisecond, _) => 1_000_000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1_000,
        _ => 1,
    };
    sorted.pages.cursor(move |page| {
        let keys = ordinals(&expr.evaluate(page)?.into_array(page.num_rows())?)?;
        Ok(keys.iter().map(|key| key.map_or(null, |key| key * unit * sign)).collect())
    })
}

impl Shift {
    fn new(offset: &ScalarValue, direction: i128, sign: i128, key_type: &DataType) -> Result<Self> {
        let ScalarValue::IntervalMonthDayNano(Some(interval)) = offset else {
            if !(key_type.is_numeric() && has_ordinals(key_type)) {
                return Err(Error::spec(
                    "a RANGE frame with an offset needs an order of numbers or times",
                )
                .with_help("write ROWS or GROUPS in place of RANGE"));
            }
            let offset = ordinal(offset)? * direction;
            let is_narrow = *key_type == DataType::Float32;
            return Ok(match key_type.is_floating() {
                true => Self::Float { offset: float_of(offset * sign), sign, is_narrow },
                false => Self::Whole(offset),
            });
        };
        let IntervalMonthDayNano { months, days, nanoseconds } = *interval;
        let length = (i128::from(months) * 30 + i128::from(days)) * i128::from(NANOSECONDS_IN_DAY)
            + i128::from(nanoseconds);
        if length < 0 {
            return Err(negative_offset());
        }
        let zone = match key_type {
            DataType::Timestamp(_, Some(zone)) if !["+00:00", "UTC"].contains(&&**zone) => {
                Some(zone)
            }
            _ => None,
        };
        if months == 0 && (days == 0 || zone.is_none()) {
            return Ok(Self::Whole(length * direction));
        }
        let utc = "+00:00".parse()?;
        let offset = if direction * sign < 0 { interval.wrapping_neg() } else { *interval };
        Ok(Self::Calendar { offset, sign, zone: zone.map_or(Ok(utc), |zone| zone.parse())?, utc })
    }

    #[inline]
    fn apply(&self, key: i128) -> i128 {
        match *self {
            _ if key == i128::MIN || key == i128::MAX => key,
            Self::Whole(offset) => key.saturating_add(offset).clamp(i128::MIN + 1, i128::MAX - 1),
            Self::Float { offset, sign, is_narrow } => {
                let moved = float_of(key * sign) + offset;
                float_ordinal(if is_narrow { (moved as f32).into() } else { moved }) * sign
            }
            Self::Calendar { offset, sign, zone, utc } => {
                let (time, dates) = (key * sign, IntervalMonthDayNano { nanoseconds: 0, ..offset });
                let micros = i64::try_from(time.div_euclid(1000)).unwrap_or(i64::MAX);
                let add = |zone| TimestampMicrosecondType::add_month_day_nano(micros, dates, zone);
                // A local time that the clocks skip keeps the offset from UTC that it had.
                let moved = add(zone).or_else(|| add(utc)).unwrap_or(
                    match offset.months < 0 || offset.days < 0 {
                        true => i64::MIN,
                        false => i64::MAX,
                    },
                );
                (i128::from(moved) * 1000 + time.rem_euclid(1000) + i128::from(offset.nanoseconds))
                    * sign
            }
        }
    }
}

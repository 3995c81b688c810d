//! Differences of times, intervals of a length that is computed, buckets and parsing.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Int64Array, IntervalMonthDayNanoArray, TimestampMicrosecondArray,
};
use arrow::compute::{CastOptions, cast, cast_with_options, try_binary};
use arrow::datatypes::{
    DataType, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, TimeUnit,
    TimestampMicrosecondType,
};
use arrow::error::ArrowError;
use chrono::format::{Parsed, StrftimeItems};
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime};

use super::text::{check_text, texts};
use crate::error::{Error, Result};
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::keys;
use crate::functions::signature::{Takes, Timing, parameter};
use crate::functions::site::CallSite;

const MICROS: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
const DAY: i64 = 86_400_000_000;
pub(crate) const INTERVAL: &str = "__interval";

pub(crate) const DATE_DIFF: Definition = Definition {
    name: "date_diff",
    timing: Timing::Once,
    parameters: &[
        parameter(
            "unit",
            Takes::Constant,
            "`year`, `quarter`, `month`, `week`, `day`, `hour`, `minute`, `second`, `millisecond` or `microsecond`.",
        ),
        parameter("start", Takes::Expression, "A date or a timestamp."),
        parameter("stop", Takes::Expression, "Another."),
        parameter(
            "whole",
            Takes::Default("false"),
            "Counts only the units that have passed in full, as `date_sub` does.",
        ),
    ],
    about: "How many times the unit changes from `start` to `stop`, in UTC: from 23:00 to 01:00 is one day.\n\n\
            It is negative if `stop` is the earlier. Weeks are the days over 7, rounded toward 0.",
    example: "SELECT date_diff('day', TIMESTAMP '2024-02-28 23:00:00', DATE '2024-03-01') AS days;\n-- days: [2]",
    build: |site| {
        Ok(Arc::new(DateDiff { unit: CalendarUnit::of(site)?, is_whole: site.flag("whole")? }))
    },
};

/// So many units. An interval stays as it is.
pub(crate) const AS_INTERVAL: Definition = Definition {
    name: INTERVAL,
    timing: Timing::Once,
    parameters: &[
        parameter("count", Takes::Expression, ""),
        parameter("unit", Takes::Constant, ""),
    ],
    about: "",
    example: "",
    build: |site| Ok(Arc::new(CalendarUnit::of(site)?)),
};

pub(crate) const TIME_BUCKET: Definition = Definition {
    name: "__time_bucket",
    parameters: &[
        parameter("time", Takes::Expression, ""),
        parameter("width", Takes::Expression, ""),
    ],
    build: |_| Ok(Arc::new(TimeBucket)),
    ..AS_INTERVAL
};

pub(crate) const PARSE: Definition = Definition {
    name: "__parse_time",
    parameters: &[
        parameter("text", Takes::Expression, ""),
        parameter("format", Takes::Constant, "").quoted(),
        parameter("lenient", Takes::Default("false"), ""),
    ],
    build: |site| {
        // To chrono, a bare `%f` counts nanoseconds.
        let format = site.text("format")?.replace(".%f", "%.f").replace("%f", "%6f");
        StrftimeItems::new(&format)
            .parse()
            .map_err(|_| Error::spec("the format has a % that is not known"))?;
        Ok(Arc::new(TimeParser { format, is_lenient: site.flag("lenient")? }))
    },
    ..AS_INTERVAL
};

#[derive(Clone, Copy)]
enum CalendarUnit {
    Months(i64),
    Days(i64),
    Micros(i64),
}

impl CalendarUnit {
    fn of(site: &mut CallSite) -> Result<Self> {
        let singular = site.text("unit")?.to_lowercase().trim_end_matches('s').to_owned();
        site.constants.insert("unit", singular.into());
        let units = [
            ("year", Self::Months(12)),
            ("quarter", Self::Months(3)),
            ("month", Self::Months(1)),
            ("week", Self::Days(7)),
            ("day", Self::Days(1)),
            ("hour", Self::Micros(3_600_000_000)),
            ("minute", Self::Micros(60_000_000)),
            ("second", Self::Micros(1_000_000)),
            ("millisecond", Self::Micros(1000)),
            ("microsecond", Self::Micros(1)),
        ];
        site.choice("unit", &units)
    }
}

fn check_time(argument: &DataType) -> Result<()> {
    match argument {
        DataType::Date32
        | DataType::Date64
        | DataType::Timestamp(..)
        | DataType::Utf8
        | DataType::Null => Ok(()),
        other => Err(Error::spec(format!("it takes dates and timestamps, not {other}")).with_help(
            "make one of a number with to_timestamp_seconds(n) or to_timestamp_millis(n)",
        )),
    }
}

fn micros(times: &ArrayRef) -> Result<TimestampMicrosecondArray> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    Ok(cast_with_options(times, &MICROS, &strict)?
        .as_primitive::<TimestampMicrosecondType>()
        .clone())
}

fn out_of_range() -> ArrowError {
    ArrowError::ComputeError("a time or an interval is out of range".into())
}

fn calendar(micros: i64) -> Result<NaiveDateTime, ArrowError> {
    Ok(DateTime::from_timestamp_micros(micros).ok_or_else(out_of_range)?.naive_utc())
}

fn months(time: NaiveDateTime) -> i64 {
    i64::from(time.year()) * 12 + i64::from(time.month0())
}

struct DateDiff {
    unit: CalendarUnit,
    is_whole: bool,
}

impl DateDiff {
    fn between(&self, start: i64, stop: i64) -> Result<i64, ArrowError> {
        let length = stop.checked_sub(start).ok_or_else(out_of_range)?;
        Ok(match (self.unit, self.is_whole) {
            (CalendarUnit::Micros(each), true) => length / each,
            (CalendarUnit::Days(each), true) => length / DAY / each,
            (CalendarUnit::Micros(each), false) => stop.div_euclid(each) - start.div_euclid(each),
            (CalendarUnit::Days(each), false) => {
                (stop.div_euclid(DAY) - start.div_euclid(DAY)) / each
            }
            (CalendarUnit::Months(each), false) => {
                months(calendar(stop)?).div_euclid(each) - months(calendar(start)?).div_euclid(each)
            }
            (CalendarUnit::Months(each), true) => {
                let (first, last) = (calendar(start.min(stop))?, calendar(start.max(stop))?);
                // From 31 January, a month has passed on the last day of February.
                let due = (first.day().min(last.num_days_in_month().into()), first.time());
                let whole =
                    months(last) - months(first) - i64::from((last.day(), last.time()) < due);
                whole / each * length.signum()
            }
        })
    }
}

impl Kernel for DateDiff {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        arguments.iter().try_for_each(check_time).map(|()| DataType::Int64)
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let (start, stop) = (micros(&arguments[0])?, micros(&arguments[1])?);
        let counts: Int64Array =
            try_binary(&start, &stop, |start, stop| self.between(start, stop))?;
        Ok(Arc::new(counts))
    }
}

impl Kernel for CalendarUnit {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match &arguments[0] {
            own if own.is_numeric() || matches!(own, DataType::Interval(_) | DataType::Null) => {
                Ok(DataType::Interval(IntervalUnit::MonthDayNano))
            }
            other => Err(Error::spec(format!("it takes a number, not {other}"))),
        }
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        if !arguments[0].data_type().is_numeric() {
            return Ok(cast(&arguments[0], &DataType::Interval(IntervalUnit::MonthDayNano))?);
        }
        let interval = |count: f64| {
            let small = |each: i64| {
                Some(count * each as f64)
                    .filter(|it| it.fract() == 0.0 && it.abs() < 2e9)
                    .map(|it| it as i32)
            };
            let interval = match *self {
                Self::Months(each) => {
                    small(each).map(|months| IntervalMonthDayNano::new(months, 0, 0))
                }
                Self::Days(each) => small(each).map(|days| IntervalMonthDayNano::new(0, days, 0)),
                Self::Micros(each) => Some((count * each as f64).round())
                    .filter(|micros| micros.abs() < 9e15)
                    .map(|micros| IntervalMonthDayNano::new(0, 0, micros as i64 * 1000)),
            };
            interval.ok_or_else(|| {
                Error::data(format!(
                    "{count} is too large, or is no whole number of days or months"
                ))
                .with_help("round it, or count in hours or seconds")
            })
        };
        let counts = cast(&arguments[0], &DataType::Float64)?;
        let intervals: IntervalMonthDayNanoArray =
            counts.as_primitive::<Float64Type>().try_unary(interval)?;
        Ok(Arc::new(intervals))
    }
}

/// As in DuckDB, buckets of months count from January 2000, and others from its first Monday.
struct TimeBucket;

impl Kernel for TimeBucket {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        check_time(&arguments[0])?;
        match &arguments[1] {
            DataType::Interval(_) | DataType::Utf8 if arguments[0] == DataType::Date32 => {
                Ok(DataType::Date32)
            }
            DataType::Interval(_) | DataType::Utf8 => Ok(MICROS),
            other => Err(Error::spec(format!("its width is an interval, not {other}"))),
        }
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        const MONDAY: i64 = 10_959 * DAY;
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let widths = cast_with_options(
            &arguments[1],
            &DataType::Interval(IntervalUnit::MonthDayNano),
            &strict,
        )?;
        let start = |time: i64, width: IntervalMonthDayNano| {
            let length = i64::from(width.days)
                .checked_mul(DAY)
                .and_then(|it| it.checked_add(width.nanoseconds / 1000));
            match (i64::from(width.months), length) {
                (0, Some(length @ 1..)) => {
                    Ok(time.saturating_sub(time.saturating_sub(MONDAY).rem_euclid(length)))
                }
                (each @ 1.., Some(0)) => {
                    let own = months(calendar(time)?);
                    let first = own - (own - 2000 * 12).rem_euclid(each);
                    let day = NaiveDate::from_ymd_opt(
                        first.div_euclid(12) as i32,
                        first.rem_euclid(12) as u32 + 1,
                        1,
                    );
                    Ok(day
                        .ok_or_else(out_of_range)?
                        .and_time(NaiveTime::MIN)
                        .and_utc()
                        .timestamp_micros())
                }
                _ => Err(ArrowError::ComputeError(
                    "a bucket is some months, or some days and hours, and above 0".into(),
                )),
            }
        };
        let starts: TimestampMicrosecondArray = try_binary(
            &micros(&arguments[0])?,
            widths.as_primitive::<IntervalMonthDayNanoType>(),
            start,
        )?;
        Ok(cast(&starts, &self.return_type(&[0, 1].map(|at| arguments[at].data_type().clone()))?)?)
    }
}

struct TimeParser {
    format: String,
    /// Gives null for text that does not fit.
    is_lenient: bool,
}

impl TimeParser {
    fn parse(&self, text: &str) -> Option<i64> {
        let mut parts = Parsed::new();
        chrono::format::parse(&mut parts, text, StrftimeItems::new(&self.format)).ok()?;
        if let Some(seconds) = parts.timestamp() {
            return seconds.checked_mul(1_000_000);
        }
        // Each fails, and changes nothing, if the text has that part.
        if parts.hour_mod_12().is_none() {
            let _ = parts.set_hour(0);
        }
        let _ = parts.set_minute(0);
        if parts.to_naive_date().is_err() {
            let _ = (parts.set_month(1), parts.set_day(1));
        }
        let time = parts.to_naive_date().ok()?.and_time(parts.to_naive_time().ok()?);
        Some(time.and_utc().timestamp_micros() - i64::from(parts.offset().unwrap_or(0)) * 1_000_000)
    }
}

impl Kernel for TimeParser {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        check_text(&arguments[0]).map(|()| MICROS)
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let texts = texts(&arguments[0])?;
        let times =
            texts.iter().enumerate().map(|(row, text)| match text.map(|text| self.parse(text)) {
                Some(None) if !self.is_lenient => Err(Error::data(format!(
                    "{} is no time in the format '{}'",
                    keys::show(&texts, row),
                    self.format
                ))
                .with_help("try_strptime gives null for such text")),
                time => Ok(time.flatten()),
            });
        Ok(Arc::new(times.collect::<Result<TimestampMicrosecondArray>>()?))
    }
}

//! Dates and times as people write them.
//!
//! chrono does the calendar. Its parser needs the format, and takes three times as long with it.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime, Timelike};

use super::number::{digits, take};

pub(super) const DAY_NANOSECONDS: i128 = 86_400 * SECOND as i128;
const SECOND: i64 = 1_000_000_000;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// A date, perhaps with a time.
pub(super) struct DateTime {
    /// Days from 1970 if the day is written before the month, and if after. Only `01/02/2024`
    /// and its like leave any doubt.
    pub day_first: Option<i32>,
    pub month_first: Option<i32>,
    /// From midnight, and in UTC where a zone is given.
    pub nanoseconds: Option<i64>,
    pub has_zone: bool,
    /// The year has two digits, so it may not even be the last number.
    pub has_short_year: bool,
    /// As in `01.02.2024`, which has the day first unless the user says otherwise.
    pub is_dotted: bool,
}

impl DateTime {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut rest = text;
        let mut datetime = date(&mut rest)?;
        if !rest.is_empty() {
            [&b"T"[..], b", ", b" "].iter().find(|gap| take(&mut rest, gap))?;
            let time = time(&mut rest)?;
            datetime.has_zone = !rest.is_empty();
            datetime.nanoseconds = Some(time - if datetime.has_zone { zone(rest)? } else { 0 });
        }
        Some(datetime)
    }

    /// By a `strftime` format.
    pub fn parse_as(text: &[u8], format: &str) -> Option<Self> {
        let text = str::from_utf8(text).ok()?;
        let zoned = chrono::DateTime::parse_from_str(text, format).map(|it| it.naive_utc());
        let (date, time) = match zoned.or_else(|_| NaiveDateTime::parse_from_str(text, format)) {
            Ok(datetime) => (datetime.date(), Some(datetime.time())),
            Err(_) => (NaiveDate::parse_from_str(text, format).ok()?, None),
        };
        let since_midnight = |time: NaiveTime| {
            i64::from(time.num_seconds_from_midnight()) * SECOND + i64::from(time.nanosecond())
        };
        let datetime = Self::on(Some(date.to_epoch_days()), Some(date.to_epoch_days()), false)?;
        Some(Self { nanoseconds: time.map(since_midnight), has_zone: zoned.is_ok(), ..datetime })
    }

    fn on(day_first: Option<i32>, month_first: Option<i32>, has_short_year: bool) -> Option<Self> {
        day_first.or(month_first)?;
        Some(Self {
            day_first,
            month_first,
            nanoseconds: None,
            has_zone: false,
            has_short_year,
            is_dotted: false,
        })
    }
}

/// The numbers of a text such as `2024-01-31` and no more.
#[inline(always)]
fn iso_parts(text: &[u8]) -> Option<[u32; 3]> {
    let &[a, b, c, d, b'-', e, f, b'-', g, h] = text else { return None };
    let digits = [a, b, c, d, e, f, g, h].map(|byte| byte.wrapping_sub(b'0'));
    digits.iter().fold(true, |all, &it| all & (it < 10)).then_some(())?;
    let [a, b, c, d, e, f, g, h] = digits.map(u32::from);
    Some([1000 * a + 100 * b + 10 * c + d, 10 * e + f, 10 * g + h])
}

/// Its days from 1970.
#[inline(always)]
pub(super) fn iso_date(text: &[u8]) -> Option<i32> {
    iso_parts(text).and_then(|[year, month, day]| days(year, month, day))
}

/// The calendar is asked only of the last days of a month.
#[inline(always)]
pub(super) fn is_iso_date(text: &[u8]) -> bool {
    iso_parts(text).is_some_and(|[year, month, day]| {
        (1..=12).contains(&month) & (1..=28).contains(&day) || days(year, month, day).is_some()
    })
}

/// Nanoseconds from midnight, for a text that is a time of day and no more.
pub(super) fn time_of_day(text: &[u8]) -> Option<i64> {
    let mut rest = text;
    time(&mut rest).filter(|_| rest.is_empty())
}

/// A number of `least` to `most` digits.
fn number(rest: &mut &[u8], least: usize, most: usize) -> Option<u32> {
    let digits = Some(digits(rest)).filter(|digits| (least..=most).contains(&digits.len()))?;
    Some(digits.iter().fold(0, |value, digit| value * 10 + u32::from(digit - b'0')))
}

fn days(year: u32, month: u32, day: u32) -> Option<i32> {
    Some(NaiveDate::from_ymd_opt(year as i32, month, day)?.to_epoch_days())
}

/// The month, from 0, whose first three letters `text` starts with.
#[inline]
pub(super) fn month_begun(text: &[u8]) -> Option<usize> {
    let start = text.first_chunk::<3>()?.map(|byte| byte.to_ascii_lowercase());
    MONTHS.iter().position(|month| month.as_bytes().first_chunk() == Some(&start))
}

fn month_name(rest: &mut &[u8]) -> Option<u32> {
    let month = month_begun(rest)?;
    let len = rest.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
    let (name, whole) = (rest.split_off(..len)?, MONTHS[month].as_bytes());
    whole.get(..len)?.eq_ignore_ascii_case(name).then_some(month as u32 + 1)
}

/// The year, and whether it has only two digits.
fn year(rest: &mut &[u8]) -> Option<(u32, bool)> {
    let before = rest.len();
    match (number(rest, 2, 4)?, before - rest.len()) {
        (year, 4) => Some((year, false)),
        (year, 2) => Some((year + if year < 69 { 2000 } else { 1900 }, true)),
        _ => None,
    }
}

fn date(rest: &mut &[u8]) -> Option<DateTime> {
    let sure = |days: Option<i32>, has_short_year| DateTime::on(days, days, has_short_year);
    if rest.first()?.is_ascii_alphabetic() {
        let month = month_name(rest)?;
        (take(rest, b". ") || take(rest, b" ")).then_some(())?;
        let day = number(rest, 1, 2)?;
        (take(rest, b", ") || take(rest, b" ")).then_some(())?;
        return sure(days(number(rest, 4, 4)?, month, day), false);
    }
    let before = rest.len();
    let first = number(rest, 1, 4)?;
    let first_digits = before - rest.len();
    let gap = rest.split_off(..1).filter(|gap| b"-/. ".contains(&gap[0]))?;
    let is_named = rest.first()?.is_ascii_alphabetic();
    let second =
        if is_named { month_name(rest)? } else { number(rest, 1, 2).filter(|_| gap != b" ")? };
    take(rest, gap).then_some(())?;
    match first_digits {
        4 => return sure(days(first, second, number(rest, 1, 2)?), false),
        3 => return None,
        _ => {}
    }
    let (year, is_short) = year(rest)?;
    match gap {
        _ if is_named => sure(days(year, second, first), is_short),
        // 1.2.24 and 1-2-24 are as likely versions or codes.
        b"." | b"-" if is_short => None,
        _ => DateTime::on(days(year, second, first), days(year, first, second), is_short)
            .map(|date| DateTime { is_dotted: gap == b".", ..date }),
    }
}

fn time(rest: &mut &[u8]) -> Option<i64> {
    let mut hour = number(rest, 1, 2).filter(|&hour| hour < 24)?;
    let mut sixtieths = || take(rest, b":").then(|| number(rest, 2, 2).filter(|&it| it < 60));
    let minute = sixtieths()??;
    let second = sixtieths().unwrap_or(Some(0))?;
    let mut fraction = 0;
    if take(rest, b".") || take(rest, b",") {
        let before = rest.len();
        fraction = number(rest, 1, 9)? * 10u32.pow(9 - (before - rest.len()) as u32);
    }
    for (half, added) in [(b"am", 0), (b"pm", 12)] {
        if let Some((word, after)) = rest.trim_ascii_start().split_at_checked(2)
            && word.eq_ignore_ascii_case(half)
        {
            hour = (1..=12).contains(&hour).then_some(hour % 12 + added)?;
            *rest = after;
            break;
        }
    }
    Some(i64::from((hour * 60 + minute) * 60 + second) * SECOND + i64::from(fraction))
}

/// Nanoseconds ahead of UTC.
fn zone(text: &[u8]) -> Option<i64> {
    let (sign, offset) = match text.trim_ascii_start() {
        b"Z" | b"z" | b"UTC" | b"GMT" => return Some(0),
        [b'+', offset @ ..] => (1, offset),
        [b'-', offset @ ..] => (-1, offset),
        _ => return None,
    };
    let (mut hours, minutes) = offset.split_at_checked(2)?;
    let mut minutes = minutes.strip_prefix(b":").unwrap_or(minutes);
    let hours = number(&mut hours, 2, 2).filter(|&hours| hours < 24)?;
    let count =
        if minutes.is_empty() { 0 } else { number(&mut minutes, 2, 2).filter(|&it| it < 60)? };
    minutes.is_empty().then_some(sign * i64::from(hours * 60 + count) * 60 * SECOND)
}

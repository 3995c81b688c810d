//! What the values of a column say about its type. The order in which they are seen does not
//! matter.

use arrow::datatypes::{DataType, TimeUnit};

use super::datetime::{DateTime, is_iso_date, month_begun, time_of_day};
use super::number::{DecimalMark, Number, digits, take};
use super::short_number::{CellText, ShortNumber};
use super::{Style, boolean, is_missing};
use crate::source::schema::UTC;

// Readings that every value so far allows.
const BOOLEAN: u16 = 1;
const TIME: u16 = 1 << 1;
const DAY_FIRST: u16 = 1 << 2;
const MONTH_FIRST: u16 = 1 << 3;
const POINT: u16 = 1 << 4;
const COMMA: u16 = 1 << 5;
const WHOLE_BY_POINT: u16 = 1 << 6;
const WHOLE_BY_COMMA: u16 = 1 << 7;
const FITS_SIGNED: u16 = 1 << 8;
const FITS_UNSIGNED: u16 = 1 << 9;
const FITS_FLOAT: u16 = 1 << 10;
const FITS_ALL: u16 = FITS_SIGNED | FITS_UNSIGNED | FITS_FLOAT;
const WHOLE: u16 = POINT | COMMA | WHOLE_BY_POINT | WHOLE_BY_COMMA;

// What at least one value has shown.
const VALUE: u16 = 1;
const HAS_SPACE: u16 = 1 << 1;
const TRUE: u16 = 1 << 2;
const FALSE: u16 = 1 << 3;
const SPELLED_OUT: u16 = 1 << 4;
const HAS_POINT: u16 = 1 << 5;
const HAS_COMMA: u16 = 1 << 6;
const ORDER_MATTERS: u16 = 1 << 7;
const SHORT_YEAR: u16 = 1 << 8;
const HAS_TIME: u16 = 1 << 9;
const NANOSECONDS: u16 = 1 << 10;
const ZONE: u16 = 1 << 11;
const NO_ZONE: u16 = 1 << 12;
const PROSE: u16 = 1 << 13;
const DOTTED_DATE: u16 = 1 << 14;

/// A value this long with spaces in it is running text.
const PROSE_BYTES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::source) struct Evidence {
    possible: u16,
    shown: u16,
}

impl Default for Evidence {
    fn default() -> Self {
        Self { possible: u16::MAX, shown: 0 }
    }
}

/// Why the values alone do not settle how a column is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::source) enum Doubt {
    Point,
    Comma,
    DateOrder,
    ShortYear,
}

/// What is known from outside the column.
#[derive(Clone, Copy, Default)]
pub(in crate::source) struct Context {
    /// The decimal mark that the user gave.
    pub mark: Option<DecimalMark>,
    /// Some column can only have a decimal point, or only a decimal comma.
    pub has_points: bool,
    pub has_commas: bool,
    /// How many columns have commas that can only be decimal marks.
    pub comma_columns: usize,
    /// The file is separated as in countries that write decimal commas.
    pub has_semicolons: bool,
    pub day_first: Option<bool>,
}

impl Evidence {
    pub const WORD: Self = Self { possible: 0, shown: VALUE };

    /// Takes a value with no spaces around it.
    pub fn see(&mut self, value: &[u8]) {
        self.merge(Self::of(value, None));
    }

    #[inline]
    pub fn merge(&mut self, other: Self) {
        self.possible &= other.possible;
        self.shown |= other.shown;
    }

    #[inline]
    pub fn of(value: &[u8], date_format: Option<&str>) -> Self {
        let plain =
            || Self::of_usual(CellText::alone(value)).or_else(|| Self::of_long_number(value));
        let plain = date_format.is_none().then(plain).flatten();
        plain.unwrap_or_else(|| Self::of_unusual(value, date_format))
    }

    /// Of a short number, an ISO date, or a word that can be nothing else and has no unit.
    #[inline(always)]
    pub fn of_usual(text: CellText) -> Option<Self> {
        if let Some(it) = ShortNumber::parse(text) {
            return Self::of_digits(it.is_negative, it.first, it.whole_digits, it.fraction_digits);
        }
        let value = text.bytes();
        let (first, last) = (value.first()?.to_ascii_lowercase(), value.last()?);
        if !first.is_ascii_lowercase() {
            let date = Self { possible: DAY_FIRST | MONTH_FIRST, shown: VALUE | NO_ZONE };
            return is_iso_date(value).then_some(date);
        }
        // Booleans, infinity and the words for no value are short, and start with these.
        let may_be_value =
            (value.len() <= "infinity".len()) & matches!(first, b'f' | b'i' | b'n' | b't' | b'y');
        let is_word = !may_be_value & !last.is_ascii_whitespace() & (value.len() <= PROSE_BYTES);
        (is_word && month_begun(value).is_none()).then_some(Self::WORD)
    }

    /// Of a whole number, or digits around a point.
    fn of_long_number(value: &[u8]) -> Option<Self> {
        let mut rest = value;
        let (is_negative, whole) = (take(&mut rest, b"-"), digits(&mut rest));
        let fraction = take(&mut rest, b".").then(|| digits(&mut rest).len());
        Self::of_digits(
            is_negative,
            *whole.first().filter(|_| rest.is_empty())?,
            whole.len(),
            fraction,
        )
    }

    /// Whether merging `other` would change nothing.
    #[inline(always)]
    pub fn includes(self, other: Self) -> bool {
        (self.possible & !other.possible) | (other.shown & !self.shown) == 0
    }

    /// From the first digit, and how many are before the point and after it.
    #[inline(always)]
    fn of_digits(
        is_negative: bool,
        first: u8,
        whole: usize,
        fraction: Option<usize>,
    ) -> Option<Self> {
        if (first == b'0') & (whole > 1) || whole > 15 || fraction >= Some(100) {
            return None;
        }
        let fits = if is_negative { FITS_SIGNED | FITS_FLOAT } else { FITS_ALL };
        let Some(fraction) = fraction else {
            return Some(Self { possible: WHOLE | fits, shown: VALUE });
        };
        let as_thousands =
            flag(fraction == 3 && whole <= 3 && first != b'0', COMMA | WHOLE_BY_COMMA);
        Some(Self { possible: POINT | as_thousands | fits, shown: VALUE | HAS_POINT })
    }

    fn of_unusual(value: &[u8], date_format: Option<&str>) -> Self {
        if value.is_empty() || is_missing(value) {
            return Self::default();
        } else if value.len() > PROSE_BYTES && memchr::memchr(b' ', value).is_some() {
            return Self { possible: 0, shown: VALUE | PROSE };
        } else if let Some(truth) = boolean(value) {
            let shown = VALUE | if truth { TRUE } else { FALSE };
            return Self { possible: BOOLEAN, shown: shown | flag(value.len() > 1, SPELLED_OUT) };
        }
        let by_format = date_format.and_then(|format| DateTime::parse_as(value, format));
        (by_format.map(Self::of_moment))
            .or_else(|| Self::of_number(value))
            .or_else(|| DateTime::parse(value).map(Self::of_moment))
            .or_else(|| {
                // 3:45 is as likely a score or a length.
                let time = time_of_day(value).filter(|_| value.len() >= "1:00 AM".len())?;
                Some(Self { possible: TIME, shown: VALUE | flag(time % 1000 != 0, NANOSECONDS) })
            })
            .unwrap_or(Self::WORD)
    }

    fn of_number(value: &[u8]) -> Option<Self> {
        match value {
            // The year of a date.
            [_, _, _, b'0'..=b'9', b'-', ..] => return None,
            [b'0'..=b'9' | b'+' | b'-' | b'.' | b',' | 0xe2, ..]
            | [b'i' | b'I', b'n' | b'N', ..] => {}
            _ => return None,
        }
        let mut possible = FITS_ALL;
        for (mark, reading, whole) in [
            (DecimalMark::Point, POINT, WHOLE_BY_POINT),
            (DecimalMark::Comma, COMMA, WHOLE_BY_COMMA),
        ] {
            let Some(number) = Number::parse(value, mark).filter(|it| !it.has_leading_zero) else {
                continue;
            };
            if number.is_whole {
                let value: i128 = number.as_str().parse().ok()?;
                possible |= reading | whole;
                possible &= !(flag(i64::try_from(value).is_err(), FITS_SIGNED)
                    | flag(u64::try_from(value).is_err(), FITS_UNSIGNED)
                    | flag(value as f64 as i128 != value, FITS_FLOAT));
            } else if number.to_float().is_some() {
                possible |= reading;
            }
        }
        let has = |byte, sign| flag(value.contains(&byte), sign);
        let shown = VALUE | has(b'.', HAS_POINT) | has(b',', HAS_COMMA) | has(b' ', HAS_SPACE);
        (possible & (POINT | COMMA) != 0).then_some(Self { possible, shown })
    }

    fn of_moment(datetime: DateTime) -> Self {
        let DateTime { day_first, month_first, nanoseconds, has_zone, has_short_year, is_dotted } =
            datetime;
        Self {
            possible: flag(day_first.is_some(), DAY_FIRST)
                | flag(month_first.is_some(), MONTH_FIRST),
            shown: VALUE
                | flag(day_first != month_first && !is_dotted, ORDER_MATTERS)
                | flag(is_dotted, DOTTED_DATE)
                | flag(has_short_year, SHORT_YEAR)
                | flag(nanoseconds.is_some(), HAS_TIME)
                | flag(nanoseconds.is_some_and(|it| it % 1000 != 0), NANOSECONDS)
                | if has_zone { ZONE } else { NO_ZONE },
        }
    }

    fn allows(self, reading: u16) -> bool {
        self.possible & reading == reading
    }

    fn shows(self, sign: u16) -> bool {
        self.shown & sign == sign
    }

    pub fn has_values(self) -> bool {
        self.shows(VALUE)
    }

    /// No type but text takes the values.
    pub fn is_text(self) -> bool {
        self.possible & (BOOLEAN | TIME | DAY_FIRST | MONTH_FIRST | POINT | COMMA) == 0
    }

    pub fn is_number(self) -> bool {
        self.has_values() && self.possible & (POINT | COMMA) != 0
    }

    /// Whether a column of such values alone could be read in two ways.
    pub fn may_be_doubted(self) -> bool {
        self.shown & (HAS_POINT | HAS_COMMA | HAS_SPACE | ORDER_MATTERS | SHORT_YEAR) != 0
    }

    pub fn is_time(self) -> bool {
        self.has_values() && self.possible & (TIME | DAY_FIRST | MONTH_FIRST) != 0
    }

    pub fn is_prose(self) -> bool {
        self.shows(PROSE)
    }

    /// Adds what this column shows of its file's habits.
    pub fn inform(self, context: &mut Context) {
        context.has_points |= self.has_values() && self.allows(POINT) && !self.allows(COMMA);
        let has_commas = self.has_values() && self.allows(COMMA) && !self.allows(POINT);
        context.has_commas |= has_commas;
        context.comma_columns += usize::from(has_commas && self.shows(HAS_COMMA));
    }

    /// What `mark` makes of numbers that could as well be lists, such as `6,7` or `101 205`, if
    /// nothing else in the file speaks for it.
    pub fn unsupported_reading(self, mark: DecimalMark, context: Context) -> Option<&'static str> {
        let is_comma = mark == DecimalMark::Comma;
        let is_habit = is_comma && (context.has_semicolons || context.comma_columns > 1);
        let is_whole = self.allows(if is_comma { WHOLE_BY_COMMA } else { WHOLE_BY_POINT });
        let has_marks = self.shown & (HAS_POINT | HAS_COMMA) != 0;
        match () {
            _ if context.mark.is_some() => None,
            _ if is_whole && (self.shows(HAS_SPACE) || (has_marks && !is_habit)) => {
                Some("thousands separators")
            }
            _ if is_comma && !is_habit && self.shows(HAS_COMMA) && !self.shows(HAS_POINT) => {
                Some("a decimal comma")
            }
            _ => None,
        }
    }

    /// The type where there is no one to ask: only what programs write is not text.
    pub fn strict_type(self) -> DataType {
        match self.resolve(Context::default()) {
            (data_type, style, None)
                if !data_type.is_null()
                    && style.mark != DecimalMark::Comma
                    && self.shown & (HAS_COMMA | HAS_SPACE | ORDER_MATTERS) == 0
                    && !self.allows(BOOLEAN) =>
            {
                data_type
            }
            _ => DataType::Utf8,
        }
    }

    /// The type and spelling of the column. It is `Null` if every value is missing.
    pub fn resolve(self, context: Context) -> (DataType, Style, Option<Doubt>) {
        let unit =
            if self.shows(NANOSECONDS) { TimeUnit::Nanosecond } else { TimeUnit::Microsecond };
        let mark = context
            .mark
            .or((context.has_commas && !context.has_points).then_some(DecimalMark::Comma));
        let mut style = Style {
            mark: mark.unwrap_or_default(),
            day_first: context.day_first,
            ..Style::default()
        };
        let mut doubt = None;
        // Those who write points put the day first.
        let is_day_first = self.shows(DOTTED_DATE) && context.day_first != Some(false);
        let orders = DAY_FIRST | flag(!is_day_first, MONTH_FIRST);
        let data_type = if !self.has_values() {
            DataType::Null
        } else if self.allows(BOOLEAN) && (self.shows(SPELLED_OUT) || self.shows(TRUE | FALSE)) {
            DataType::Boolean
        } else if self.allows(TIME) {
            DataType::Time64(unit)
        } else if self.is_number() {
            (style.mark, doubt) = self.mark(context, style.mark);
            self.number_type(style.mark, context)
        } else if self.possible & orders != 0 && !self.shows(ZONE | NO_ZONE) {
            let is_open = self.allows(DAY_FIRST | MONTH_FIRST);
            style.day_first = context.day_first.or((!is_open).then_some(self.allows(DAY_FIRST)));
            if self.shows(DOTTED_DATE) && !self.allows(MONTH_FIRST) {
                style.day_first = Some(true);
            }
            if context.day_first.is_none() && self.shows(SHORT_YEAR) {
                doubt = Some(Doubt::ShortYear);
            } else if style.day_first.is_none() && self.shows(ORDER_MATTERS) {
                doubt = Some(Doubt::DateOrder);
            }
            match self.shows(HAS_TIME) {
                true => DataType::Timestamp(unit, self.shows(ZONE).then(|| UTC.into())),
                false => DataType::Date32,
            }
        } else {
            DataType::Utf8
        };
        (data_type, style, doubt)
    }

    /// `usual` is the mark for a column that shows none.
    fn mark(self, context: Context, usual: DecimalMark) -> (DecimalMark, Option<Doubt>) {
        let Context { has_points, has_commas, has_semicolons, .. } = context;
        match (context.mark, self.allows(POINT), self.allows(COMMA)) {
            (Some(mark), ..) => (mark, None),
            (_, true, false) => (DecimalMark::Point, None),
            (_, false, _) => (DecimalMark::Comma, None),
            _ if self.shown & (HAS_POINT | HAS_COMMA) == 0 => (usual, None),
            _ if has_points && !has_commas => (DecimalMark::Point, None),
            _ if has_commas && !has_points && has_semicolons => (DecimalMark::Comma, None),
            _ if self.shows(HAS_COMMA) && has_commas && !has_points => (DecimalMark::Comma, None),
            _ if self.shows(HAS_COMMA) => (DecimalMark::Comma, Some(Doubt::Comma)),
            _ if has_semicolons || (has_commas && !has_points) => {
                (DecimalMark::Point, Some(Doubt::Point))
            }
            _ => (DecimalMark::Point, None),
        }
    }

    fn number_type(self, mark: DecimalMark, context: Context) -> DataType {
        let (reading, whole) = if mark == DecimalMark::Comma {
            (COMMA, WHOLE_BY_COMMA)
        } else {
            (POINT, WHOLE_BY_POINT)
        };
        // Beside decimal points, "1,2" is a pair of numbers.
        let is_pairs = mark == DecimalMark::Comma
            && context.mark.is_none()
            && context.has_points
            && !context.has_semicolons;
        match () {
            _ if !self.allows(reading) || (is_pairs && !self.allows(POINT)) => DataType::Utf8,
            _ if self.allows(whole | FITS_SIGNED) => DataType::Int64,
            _ if self.allows(whole | FITS_UNSIGNED) => DataType::UInt64,
            _ if self.allows(FITS_FLOAT) && !self.allows(whole) => DataType::Float64,
            _ => DataType::Utf8,
        }
    }

    /// For a JSON number, which has no other spelling.
    pub fn of_json_number(value: &[u8]) -> Self {
        match value {
            b"NaN" => Self { possible: POINT | FITS_ALL, shown: VALUE },
            _ => Self::of(value, None),
        }
    }

    pub fn json_number_type(self) -> DataType {
        self.number_type(DecimalMark::Point, Context::default())
    }
}

fn flag(condition: bool, bits: u16) -> u16 {
    if condition { bits } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::super::is_quantity;
    use super::*;
    use crate::random::Rng;

    #[test]
    fn the_short_way_finds_the_type_that_the_long_one_does() {
        let parts = "0|7|12|305|2024|2023-02-|2024-|02-|13-|29|31|.|-|,| |e|kg|$|t|No|n/a|Inf|inity|\
                     yes|False|May|sept|null|a word|#|:|PM";
        let (parts, mut rng) = (Vec::from_iter(parts.split('|')), Rng::new("test", &[]));
        let context = Context { has_commas: true, ..Context::default() };
        for _ in 0..100_000 {
            let value =
                String::from_iter((0..=rng.below(5)).map(|_| parts[rng.below(parts.len())]));
            let Some(found) = Evidence::of_usual(CellText::alone(value.as_bytes())) else {
                continue;
            };
            let expected = Evidence::of_unusual(value.trim().as_bytes(), None);
            assert_eq!(found.resolve(context), expected.resolve(context), "{value}");
            assert_eq!(found.shown, expected.shown, "{value}");
            assert!(found != Evidence::WORD || !is_quantity(value.as_bytes()), "{value}");
        }
    }
}

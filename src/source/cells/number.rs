//! Numbers as people write them.

/// An optional minus and up to 18 digits, which is nearly every whole number.
#[inline]
pub(super) fn small_int(text: &[u8]) -> Option<i64> {
    let (digits, sign) = text.strip_prefix(b"-").map_or((text, 1), |digits| (digits, -1));
    if digits.is_empty() || digits.len() > 18 {
        return None;
    }
    let mut value = 0;
    for digit in digits.iter().map(|byte| byte.wrapping_sub(b'0')) {
        if digit > 9 {
            return None;
        }
        value = value * 10 + i64::from(digit);
    }
    Some(sign * value)
}

/// How a column writes the decimal mark.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
pub(in crate::source) enum DecimalMark {
    /// A point. Nothing is known of commas, so none is taken.
    #[default]
    Plain,
    /// `1,234.5`
    Point,
    /// `1.234,5`
    Comma,
}

/// A number, respelled as Rust parses it.
pub(super) struct Number {
    text: [u8; Self::MAX_BYTES],
    len: usize,
    /// It has no fraction and no exponent.
    pub is_whole: bool,
    /// As in `00501`, which is a code.
    pub has_leading_zero: bool,
}

impl Number {
    /// Any double fits, written out in full.
    const MAX_BYTES: usize = 400;

    pub fn parse(text: &[u8], mark: DecimalMark) -> Option<Self> {
        let (point, separator): (u8, &[u8]) = match mark {
            DecimalMark::Plain => (b'.', b" "),
            DecimalMark::Point => (b'.', b","),
            DecimalMark::Comma => (b',', b"."),
        };
        if text.len() > Self::MAX_BYTES {
            return None;
        }
        let mut number =
            Self { text: [0; Self::MAX_BYTES], len: 0, is_whole: true, has_leading_zero: false };
        let mut rest = text;
        if take(&mut rest, b"-") || take(&mut rest, "\u{2212}".as_bytes()) {
            number.push(b"-");
        } else {
            take(&mut rest, b"+");
        }
        if rest.eq_ignore_ascii_case(b"inf") || rest.eq_ignore_ascii_case(b"infinity") {
            number.push(b"inf");
            return Some(Self { is_whole: false, ..number });
        }

        let whole = digits(&mut rest);
        number.push(whole);
        number.has_leading_zero = whole.len() > 1 && whole[0] == b'0';
        let spaces = [" ", "'", "\u{a0}", "\u{202f}", "\u{2019}"].map(str::as_bytes);
        let separator = spaces.into_iter().chain([separator]).find(|it| rest.starts_with(it));
        if let Some(separator) = separator {
            matches!(whole, [b'1'..=b'9', more @ ..] if more.len() <= 2).then_some(())?;
            while take(&mut rest, separator) {
                number.push(Some(digits(&mut rest)).filter(|group| group.len() == 3)?);
            }
        }
        let mut has_digits = !whole.is_empty();
        if take(&mut rest, &[point]) {
            let fraction = digits(&mut rest);
            has_digits |= !fraction.is_empty();
            number.is_whole = false;
            number.push(b".");
            number.push(fraction);
        }
        if take(&mut rest, b"e") || take(&mut rest, b"E") {
            number.is_whole = false;
            number.push(if take(&mut rest, b"-") { b"e-" } else { b"e" });
            if !number.as_str().ends_with('-') {
                take(&mut rest, b"+");
            }
            number.push(Some(digits(&mut rest)).filter(|exponent| !exponent.is_empty())?);
        }
        (has_digits && rest.is_empty()).then_some(number)
    }

    fn push(&mut self, text: &[u8]) {
        self.text[self.len..self.len + text.len()].copy_from_slice(text);
        self.len += text.len();
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.text[..self.len]).unwrap_or("")
    }

    /// Digits that overflow are not infinity: `12e34567` is more likely an id.
    pub fn to_float(&self) -> Option<f64> {
        let value: f64 = self.as_str().parse().ok()?;
        (value.is_finite() || self.as_str().ends_with("inf")).then_some(value)
    }

    /// The number times ten to the `scale`, if that is whole.
    pub fn to_scaled(&self, scale: i8) -> Option<i128> {
        let (mantissa, exponent) = self.as_str().split_once('e').unwrap_or((self.as_str(), "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let fraction = fraction.trim_end_matches('0');
        let mut digits = whole.trim_start_matches('-').chars().chain(fraction.chars());
        let value = digits.try_fold(0i128, |value, digit| {
            value.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())
        })?;
        let value = if whole.starts_with('-') { -value } else { value };
        let shift =
            i32::from(exponent.parse::<i16>().ok()?) + i32::from(scale) - fraction.len() as i32;
        let factor = 10i128.checked_pow(shift.unsigned_abs())?;
        if shift >= 0 {
            value.checked_mul(factor)
        } else {
            (value % factor == 0).then_some(value / factor)
        }
    }
}

pub(super) fn take(rest: &mut &[u8], prefix: &[u8]) -> bool {
    rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
}

pub(super) fn digits<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let digits;
    (digits, *rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    digits
}

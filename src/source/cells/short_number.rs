//! Up to eight digits, or seven and a point, read at once. Most numbers in a file are that short,
//! and a loop over their digits would be mispredicted at the end of each.

const ONES: u64 = u64::MAX / 255;

/// A value, and whatever follows it in its buffer, which lets it be read a word at a time.
#[derive(Clone, Copy)]
pub(in crate::source) struct CellText<'a> {
    pub rest: &'a [u8],
    pub len: usize,
}

impl<'a> CellText<'a> {
    #[inline(always)]
    pub fn alone(value: &'a [u8]) -> Self {
        Self { rest: value, len: value.len() }
    }

    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        &self.rest[..self.len]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ShortNumber {
    pub is_negative: bool,
    /// A byte for each digit, with the last in the highest and zeros before the first.
    digits: u64,
    pub whole_digits: usize,
    /// The digits after the point, if there is one.
    pub fraction_digits: Option<usize>,
    pub first: u8,
}

impl ShortNumber {
    /// An optional minus, digits, and perhaps a point and more.
    #[inline(always)]
    pub fn parse(CellText { rest, len }: CellText) -> Option<Self> {
        let is_negative = *rest.first()? == b'-';
        let rest = &rest[usize::from(is_negative)..];
        let len = Some(len.wrapping_sub(is_negative.into())).filter(|len| (1..=8).contains(len))?;
        let bytes = rest
            .first_chunk()
            .map_or_else(|| low_bytes(&rest[..len]), |it| u64::from_le_bytes(*it));
        let first = Some(bytes as u8).filter(u8::is_ascii_digit)?;
        let digits = (bytes ^ (ONES * u64::from(b'0'))) << (8 * (8 - len));
        // A carry can only come from a byte that is marked already.
        let others = (digits.wrapping_add(ONES * (0x80 - 10)) | digits) & (ONES * 0x80);
        let whole = Self { is_negative, digits, whole_digits: len, fraction_digits: None, first };
        if others == 0 {
            return Some(whole);
        }
        let shift = others.trailing_zeros() - 7;
        if !others.is_power_of_two() || (digits >> shift) as u8 != b'.' ^ b'0' {
            return None;
        }
        let (before, fraction) = ((1 << shift) - 1, 7 - shift as usize / 8);
        Some(Self {
            digits: digits & (!before << 8) | (digits & before) << 8,
            whole_digits: len - 1 - fraction,
            fraction_digits: Some(fraction),
            ..whole
        })
    }

    /// Its digits as one whole number.
    #[inline(always)]
    fn mantissa(self) -> u32 {
        // Neighbours are joined into numbers of two digits, then four, then eight.
        let pairs = (self.digits * 10 + (self.digits >> 8)) & 0x00ff_00ff_00ff_00ff;
        let quads = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
        (quads * 10_000 + (quads >> 32)) as u32
    }

    #[inline(always)]
    pub fn to_int(self) -> Option<i64> {
        let size = self.fraction_digits.is_none().then(|| i64::from(self.mantissa()))?;
        Some(if self.is_negative { -size } else { size })
    }

    /// A dividend and a divisor. With a point, both are exact even as float32, so that their
    /// quotient is rounded once.
    #[inline(always)]
    pub fn to_ratio(self) -> (u32, i32) {
        const POWERS: [i32; 7] = [1, 10, 100, 1000, 10_000, 100_000, 1_000_000];
        let power = POWERS[self.fraction_digits.unwrap_or(0)];
        (self.mantissa(), if self.is_negative { -power } else { power })
    }
}

/// One to seven bytes, as the low ones of a word. Where the parts overlap, they have the same.
#[inline(always)]
fn low_bytes(text: &[u8]) -> u64 {
    let len = text.len();
    match (text.first_chunk(), text.last_chunk()) {
        (Some(&start), Some(&end)) => {
            let [start, end] = [start, end].map(|it| u64::from(u32::from_le_bytes(it)));
            start | end << (8 * (len - 4))
        }
        _ => [0, len / 2, len - 1].iter().fold(0, |all, &at| all | u64::from(text[at]) << (8 * at)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Rng;

    #[test]
    fn it_takes_just_the_short_numbers_and_reads_them_as_rust_does() {
        const BYTES: &[u8] = b"00112345678899..-+e /:\x80\xff\xb0";
        let pattern = regex::bytes::Regex::new(r"^-?[0-9]+(\.[0-9]*)?$").unwrap();
        let mut rng = Rng::new("test", &[]);
        for round in 0..200_000 {
            let among = &BYTES[..if round % 2 == 0 { 17 } else { BYTES.len() }];
            let text = Vec::from_iter((0..rng.below(11)).map(|_| among[rng.below(among.len())]));
            let is_short = text.strip_prefix(b"-").unwrap_or(&text).len() <= 8;
            let rest = [&text[..], &b"-1.,9999999"[..rng.below(11)]].concat();
            let found = ShortNumber::parse(CellText { rest: &rest, len: text.len() });
            assert_eq!(found.is_some(), is_short && pattern.is_match(&text), "{text:?}");
            let (Some(number), Ok(text)) = (found, str::from_utf8(&text)) else { continue };
            let (dividend, divisor) = number.to_ratio();
            let (wide, narrow) =
                (dividend as f64 / divisor as f64, dividend as f32 / divisor as f32);
            assert_eq!(Ok(wide.to_bits()), text.parse().map(f64::to_bits), "{text}");
            assert_eq!(Ok(narrow.to_bits()), text.parse().map(f32::to_bits), "{text}");
            assert_eq!(number.to_int(), text.parse().ok(), "{text}");
        }
    }
}

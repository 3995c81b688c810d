//! Where some bytes are in 64 of a text. For matches that are only a few bytes apart, a call of
//! `memchr` for each costs several times as much.

pub(crate) const MASK_BYTES: usize = 64;

/// A bit for each byte of `block`, which is set if that is one of `wanted`.
#[inline(always)]
pub(crate) fn byte_mask<const N: usize>(block: &[u8; MASK_BYTES], wanted: [u8; N]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        // SAFETY: every x86-64 processor has SSE2, and each load is of one array of 16 bytes.
        let of_part = |part: &[u8; 16]| unsafe {
            let bytes = _mm_loadu_si128(part.as_ptr().cast());
            let equal = wanted.map(|byte| _mm_cmpeq_epi8(bytes, _mm_set1_epi8(byte as i8)));
            let any = equal.into_iter().fold(_mm_setzero_si128(), |a, b| _mm_or_si128(a, b));
            u64::from(_mm_movemask_epi8(any) as u16)
        };
        block.as_chunks().0.iter().rev().fold(0, |mask, part| mask << 16 | of_part(part))
    }
    #[cfg(not(target_arch = "x86_64"))]
    block.iter().rev().fold(0, |mask, byte| mask << 1 | u64::from(wanted.contains(byte)))
}

/// The places of the bits that are set, from the lowest.
#[inline(always)]
pub(crate) fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        place
    })
}

/// The places of `byte` in `text`.
#[inline]
pub(crate) fn places_of(byte: u8, text: &[u8]) -> impl Iterator<Item = usize> {
    let (mut end, mut mask) = (0, 0u64);
    std::iter::from_fn(
        #[inline(always)]
        move || {
            while mask == 0 {
                let rest = text.get(end..)?;
                let block = rest.first_chunk().copied().unwrap_or_else(|| {
                    let mut block = [!byte; MASK_BYTES];
                    block[..rest.len()].copy_from_slice(rest);
                    block
                });
                (end, mask) = (end + MASK_BYTES, byte_mask(&block, [byte]));
            }
            let place = end - MASK_BYTES + mask.trailing_zeros() as usize;
            mask &= mask - 1;
            Some(place)
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::mix;

    #[test]
    fn the_places_are_those_that_memchr_finds() {
        let text = Vec::from_iter((0..300).map(|at| [0, b' ', 0xa0, 0xff][mix(at) as usize % 4]));
        for (len, byte) in (0..text.len()).flat_map(|len| [0, b' ', 0xff].map(|it| (len, it))) {
            assert!(places_of(byte, &text[..len]).eq(memchr::memchr_iter(byte, &text[..len])));
        }
    }
}

//! The kernels that move fixed-width columns out of rows, and into them.

use std::mem::MaybeUninit;

use super::codec::{Codec, Slot, TILE_ROWS};
use super::{prefetch, prefetch_item};

impl Codec {
    /// Fills each of `outs` with the fixed-width column that it names. Says false, having perhaps
    /// written some of them, if one has a null or does not match its column.
    pub fn copy_columns(&self, rows: &[&[u8]], outs: &mut [(usize, &mut [u8])]) -> bool {
        let mut places = Vec::with_capacity(outs.len());
        for (column, out) in outs {
            let Ok(slot) = self.slots.binary_search_by_key(column, |slot| slot.column) else {
                return false;
            };
            // SAFETY: the layouts are the same, and `gather_slots` writes only bytes of the rows,
            // or zeros, so `out` stays initialised.
            places.push((slot, unsafe { &mut *(&raw mut **out as *mut [MaybeUninit<u8>]) }));
        }
        self.gather_slots(rows, &mut places, 0, |_| Some(())).is_some_and(|any_nulls| {
            places.iter().all(|(slot, _)| any_nulls[slot / 8] & (1 << (slot % 8)) == 0)
        })
    }

    /// Writes every byte of each of `outs` from the slot that it names, and gives `rest` what
    /// follows the slots of each row, of which it reads up to `rest_bytes`. The result is the union
    /// of the rows' null bits.
    pub(super) fn gather_slots(
        &self,
        rows: &[&[u8]],
        outs: &mut [(usize, &mut [MaybeUninit<u8>])],
        rest_bytes: usize,
        mut rest: impl FnMut(&[u8]) -> Option<()>,
    ) -> Option<Vec<u8>> {
        let fits = |(slot, out): &(usize, &mut [_])| {
            out.len() == self.slots[*slot].full_width * rows.len()
        };
        if rows.iter().any(|row| row.len() < self.head_bytes) || !outs.iter().all(fits) {
            return None;
        }
        let mut any_nulls = vec![0u8; self.null_bytes.max(8)];
        // The next tile is asked for a little at a time, since the processor stalls on a long
        // queue.
        let rows_per_slot = if rest_bytes == 0 { TILE_ROWS.div_ceil(outs.len().max(1)) } else { 0 };
        let reach = self.head_bytes + rest_bytes;
        for (number, tile) in rows.chunks(TILE_ROWS).enumerate() {
            let next_tile = rows.get((number + 1) * TILE_ROWS..).unwrap_or_default();
            let mut ahead =
                next_tile.iter().take(TILE_ROWS).map(|row| &row[..row.len().min(reach)]);
            for (slot, out) in outs.iter_mut() {
                ahead.by_ref().take(rows_per_slot).for_each(prefetch);
                let slot = &self.slots[*slot];
                let tile_bytes = TILE_ROWS * slot.full_width;
                // There are too many columns for the processor to see that each is written in order.
                let coming = out.get((number + 1) * tile_bytes..).unwrap_or_default();
                coming.iter().take(tile_bytes).step_by(64).for_each(prefetch_item);
                let out = out[number * tile_bytes..].as_mut_ptr().cast();
                // SAFETY: no row is shorter than `head_bytes`, which covers every slot, and `out`
                // has room for a value of each row.
                unsafe {
                    match (slot.width, slot.full_width) {
                        (1, 1) => gather::<1, 1>(tile, slot, out),
                        (2, 2) => gather::<2, 2>(tile, slot, out),
                        (4, 4) => gather::<4, 4>(tile, slot, out),
                        (8, 8) => gather::<8, 8>(tile, slot, out),
                        (1, 4) => gather::<1, 4>(tile, slot, out),
                        (2, 4) => gather::<2, 4>(tile, slot, out),
                        (1, 8) => gather::<1, 8>(tile, slot, out),
                        (2, 8) => gather::<2, 8>(tile, slot, out),
                        (4, 8) => gather::<4, 8>(tile, slot, out),
                        _ => gather_any(tile, slot, out),
                    }
                };
            }
            for row in tile {
                ahead.next().inspect(|row| prefetch(row));
                match (any_nulls.first_chunk_mut::<8>(), row[self.nulls_at..].first_chunk::<8>()) {
                    // What follows the null bits lands in bytes that are never looked at.
                    (Some(any), Some(bits)) if self.null_bytes <= 8 => {
                        *any = (u64::from_ne_bytes(*any) | u64::from_ne_bytes(*bits)).to_ne_bytes()
                    }
                    _ => any_nulls
                        .iter_mut()
                        .zip(&row[self.nulls_at..])
                        .for_each(|(any, bits)| *any |= bits),
                }
                rest(&row[self.head_bytes..])?;
            }
        }
        Some(any_nulls)
    }
}

/// Writes the slot of each row to `out`. One that is stored narrow is unsigned, so zeros extend it.
///
/// # Safety
/// Every row holds the slot, and `out` has room for them all.
#[inline(always)]
unsafe fn gather<const WIDTH: usize, const FULL: usize>(rows: &[&[u8]], slot: &Slot, out: *mut u8) {
    let offset = slot.offset;
    for (index, row) in rows.iter().enumerate() {
        let mut value = [0; FULL];
        // SAFETY: the caller vouches for both ends.
        unsafe {
            value[..WIDTH].copy_from_slice(&*row.as_ptr().add(offset).cast::<[u8; WIDTH]>());
            out.cast::<[u8; FULL]>().add(index).write(value);
        }
    }
}

/// As [`gather`], for a slot of any width that is not stored narrow.
///
/// # Safety
/// As for [`gather`].
unsafe fn gather_any(rows: &[&[u8]], slot: &Slot, out: *mut u8) {
    let Slot { offset, width, .. } = *slot;
    for (index, row) in rows.iter().enumerate() {
        // SAFETY: the caller vouches for both ends.
        unsafe { row.as_ptr().add(offset).copy_to_nonoverlapping(out.add(index * width), width) };
    }
}

impl Slot {
    /// Copies one of `values`, which have the full width, into the slot of each row.
    ///
    /// # Safety
    /// `out` holds the slot of a row at each of `starts`, and `values` has a value for each.
    #[inline(always)]
    pub unsafe fn scatter(&self, values: &[u8], starts: &[u32], out: &mut [u8]) {
        let (values, out) = (values.as_ptr(), out.as_mut_ptr().wrapping_add(self.offset));
        let full = self.full_width;
        let copy = |width: usize| {
            for (index, &start) in starts.iter().enumerate() {
                // SAFETY: the caller vouches for both ends.
                unsafe {
                    values.add(index * full).copy_to_nonoverlapping(out.add(start as usize), width)
                };
            }
        };
        // With a constant width, a copy is one instruction.
        match self.width {
            1 => copy(1),
            2 => copy(2),
            4 => copy(4),
            8 => copy(8),
            width => copy(width),
        }
    }
}

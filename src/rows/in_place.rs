//! Numbers, and flat lists of them, read where they lie in stored rows, with no Arrow array
//! between.

use arrow::datatypes::DataType;

use super::codec::Codec;
use super::nested::fixed_width;
use super::{PREFETCH_ROWS, prefetch_start};

/// The items that each row has in one column of lists.
#[derive(Clone, Default)]
pub(crate) struct Items<'a> {
    /// The bytes of a stored item, which are fewer than its type's if it is stored narrow.
    pub width: usize,
    pub rows: Vec<&'a [u8]>,
}

/// A list of numbers.
#[derive(Clone, Copy, Debug)]
struct Flat {
    width: usize,
    /// The items of every row, if that is fixed.
    size: Option<usize>,
}

impl Flat {
    fn of(data_type: &DataType) -> Option<Self> {
        let (item, size) = match data_type {
            DataType::List(item) => (item, None),
            DataType::FixedSizeList(item, size) => (item, Some(*size as usize)),
            _ => return None,
        };
        Some(Self { width: fixed_width(item.data_type()).filter(|&width| width > 0)?, size })
    }

    /// Moves `input` past one list. `None` if it is null, holds a null, or is not all there.
    #[inline(always)]
    fn take<'a>(self, input: &mut &'a [u8]) -> Option<&'a [u8]> {
        let count;
        (count, *input) = match (self.size, *input) {
            (Some(size), [0, 0, rest @ ..]) => (size, rest),
            (None, &[0, a, b, c, d, 0, ref rest @ ..]) => {
                (u32::from_le_bytes([a, b, c, d]) as usize, rest)
            }
            _ => return None,
        };
        input.split_off(..count * self.width)
    }
}

impl Codec {
    /// The items of each column, and none for one of a fixed width. `None` unless all the others
    /// are flat lists with no nulls.
    pub fn items<'a>(&self, rows: &[&'a [u8]]) -> Option<Vec<Items<'a>>> {
        let mut columns = vec![Items::default(); self.stored.len()];
        if self.varying.is_empty() {
            return Some(columns);
        }
        let mut rests = rows.to_vec();
        rests.iter_mut().try_for_each(|rest| rest.split_off(..self.head_bytes).map(drop))?;
        for &column in &self.varying {
            let flat = Flat::of(&self.stored[column])?;
            let mut rows = Vec::with_capacity(rests.len());
            for index in 0..rests.len() {
                // Only the lengths are fetched now. The items come while the padding is written.
                rests.get(index + PREFETCH_ROWS).inspect(|rest| prefetch_start(rest));
                rows.push(flat.take(&mut rests[index])?);
            }
            columns[column] = Items { width: flat.width, rows };
        }
        Some(columns)
    }
}

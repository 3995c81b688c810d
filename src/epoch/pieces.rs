//! Which rows, or parts of rows, share a packed sequence.

use std::collections::BTreeSet;

use crate::random::Rng;

/// The setting `pack_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PackMode {
    Whole,
    Split,
    Concat,
}

/// Some tokens of a row, in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    /// Counted from the first that the rows have a part in.
    pub sequence: u32,
    pub row: u32,
    pub start: u32,
    pub len: u32,
}

/// Lays rows end to end, after `offset` tokens that the first sequence has already.
pub(crate) fn concat(lengths: &[u32], capacity: u32, offset: u32) -> Vec<Piece> {
    let (mut pieces, mut sequence, mut used) = (Vec::new(), 0, offset);
    for (row, &length) in (0..).zip(lengths) {
        let mut start = 0;
        while start < length {
            let len = (length - start).min(capacity - used);
            pieces.push(Piece { sequence, row, start, len });
            (start, used) = (start + len, used + len);
            if used == capacity {
                (sequence, used) = (sequence + 1, 0);
            }
        }
    }
    pieces
}

/// Cuts only the rows that are longer than a sequence, and packs the pieces whole: in their order
/// or, given `rng`, by best fit. The sequences are then shuffled, to part those of one long row.
pub(crate) fn split(lengths: &[u32], capacity: u32, rng: Option<Rng>) -> Vec<Piece> {
    let cut = |(row, &length): (u32, &u32)| {
        let piece =
            move |start| Piece { sequence: 0, row, start, len: capacity.min(length - start) };
        (0..length).step_by(capacity as usize).map(piece)
    };
    let mut pieces: Vec<_> = (0..).zip(lengths).flat_map(cut).collect();
    let sizes: Vec<_> = pieces.iter().map(|piece| piece.len as usize).collect();
    let Some(mut rng) = rng else {
        let counts = next_fit(&sizes, capacity as usize).into_iter().zip(0..);
        let sequences = counts.flat_map(|(count, sequence)| std::iter::repeat_n(sequence, count));
        pieces.iter_mut().zip(sequences).for_each(|(piece, sequence)| piece.sequence = sequence);
        return pieces;
    };
    let chosen: Vec<_> = best_fit(&sizes, capacity as usize).flatten().collect();
    let mut order: Vec<_> = (0..chosen.iter().max().map_or(0, |last| last + 1)).collect();
    rng.shuffle(&mut order);
    pieces.iter_mut().zip(chosen).for_each(|(piece, own)| piece.sequence = order[own as usize]);
    pieces.sort_by_key(|piece| piece.sequence);
    pieces
}

/// How many rows each sequence gets, if a row that does not fit starts the next.
pub(crate) fn next_fit(lengths: &[usize], capacity: usize) -> Vec<usize> {
    let (mut sizes, mut used) = (Vec::new(), 0);
    for &length in lengths {
        match sizes.last_mut() {
            Some(size) if used + length <= capacity => *size += 1,
            _ => {
                sizes.push(1);
                used = 0;
            }
        }
        used += length;
    }
    sizes
}

/// The sequence of each row that is not empty: the fullest so far that has room for it. The rows
/// are not sorted by length first, so a sequence is a random mix.
pub(crate) fn best_fit(lengths: &[usize], capacity: usize) -> impl Iterator<Item = Option<u32>> {
    let (mut open, mut count) = (BTreeSet::new(), 0);
    lengths.iter().map(move |&length| {
        let length = Some(length.min(capacity)).filter(|&length| length > 0)?;
        let (room, sequence) =
            open.range((length, 0)..).next().copied().unwrap_or((capacity, count));
        count += u32::from(!open.remove(&(room, sequence)));
        if room > length {
            open.insert((room - length, sequence));
        }
        Some(sequence)
    })
}

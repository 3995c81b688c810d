//! One window in memory, with its rows as its epoch gives them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::provenance::within;
use crate::epoch::Piece;
use crate::memory::Reservation;
use crate::rows::LoadedRows;

pub(crate) struct LoadedWindow {
    /// In the order of their positions or, if they are packed now, as `pieces` number them.
    pub rows: LoadedRows,
    /// The position of its first row or sequence.
    pub(super) first: u64,
    /// In the order of their sequences, without those of skipped rows.
    pub(super) pieces: Vec<Piece>,
    /// Those of `rows` that stand in for a skipped row, in rising order.
    pub(super) copies: Vec<u32>,
    /// For each of `rows` that is a sequence with a skipped row, which of its rows stay.
    pub(super) thinned: BTreeMap<u32, Vec<bool>>,
    /// The window whose blocks `rows` are from: another only if all its own are skipped.
    pub(super) source: usize,
    /// The index of each of `rows` in those blocks, if that was asked for.
    pub(super) indexes: Vec<u32>,
    pub(super) _memory: Option<Reservation>,
}

impl LoadedWindow {
    pub(super) fn new(rows: LoadedRows, source: usize, first: u64) -> Self {
        let (pieces, copies, thinned, indexes, _memory) = Default::default();
        Self { rows, first, pieces, copies, thinned, source, indexes, _memory }
    }

    /// Which of its rows or sequences `positions` are.
    pub fn local(&self, positions: &Range<u64>) -> Range<usize> {
        (positions.start - self.first) as usize..(positions.end - self.first) as usize
    }

    pub fn pieces(&self, sequences: Range<usize>) -> &[Piece] {
        let [start, end] = [sequences.start, sequences.end]
            .map(|at| self.pieces.partition_point(|piece| (piece.sequence as usize) < at));
        &self.pieces[start..end]
    }

    pub fn copies(&self, rows: Range<usize>) -> &[u32] {
        within(&self.copies, rows.start as u32..rows.end as u32)
    }

    pub fn thinned(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, &[bool])> {
        let own = self.thinned.range(rows.start as u32..rows.end as u32);
        own.map(|(&row, stays)| (row as usize, &stays[..]))
    }
}

/// Puts another of `order` in the place of each that `is_skipped`, and gives those places. `None`
/// if no other is left.
///
/// The copies are of the rows before, each of another, which in a window that is sorted by size are
/// no larger. Where there is none before, a sorted window repeats its smallest.
pub(super) fn replace_skipped(
    order: &mut [u32],
    is_skipped: impl Fn(u32) -> bool,
    is_sorted: bool,
) -> Option<Vec<u32>> {
    let real: Vec<_> = order.iter().copied().filter(|&row| !is_skipped(row)).collect();
    let (mut places, mut before, mut in_a_row) = (Vec::new(), 0, 0);
    for (place, row) in (0..).zip(order) {
        if !is_skipped(*row) {
            (before, in_a_row) = (before + 1, 0);
            continue;
        }
        *row = match before {
            0 if is_sorted => *real.first()?,
            0 => *real.iter().rev().nth(in_a_row % real.len().max(1))?,
            _ => real[before - 1 - in_a_row % before],
        };
        places.push(place);
        in_a_row += 1;
    }
    Some(places)
}

//! `EXCLUDE`, which leaves a frame in up to three pieces.

use std::ops::Range;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, lit};

use super::frames::Frames;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exclusion {
    CurrentRow,
    Group,
    Ties,
}

impl Exclusion {
    /// DataFusion's frames have no place for it, so it is a constant key of `PARTITION BY`.
    pub fn key(self) -> &'static str {
        ["__exclude_current_row", "__exclude_group", "__exclude_ties"][self as usize]
    }

    pub fn of_key(key: &str) -> Option<Self> {
        [Self::CurrentRow, Self::Group, Self::Ties].into_iter().find(|it| it.key() == key)
    }

    pub fn as_expr(self) -> Expr {
        lit(self.key())
    }

    pub fn of_expr(key: &Expr) -> Option<Self> {
        let Expr::Literal(ScalarValue::Utf8(Some(key)), _) = key else { return None };
        Self::of_key(key)
    }
}

/// The rows before those that are left out, the current row if it stays, and the rows after them.
pub(super) type FramePieces = [Range<usize>; 3];

pub(super) struct Excluder {
    /// Unless only the current row is left out.
    pub peers: Option<Frames>,
    pub keeps_row: bool,
}

impl Excluder {
    pub fn pieces(
        &mut self,
        row: usize,
        partition: &Range<usize>,
        frame: &Range<usize>,
    ) -> Result<FramePieces> {
        let hole =
            self.peers.as_mut().map_or(Ok(row..row + 1), |peers| peers.of(row, partition))?;
        let within = |at: usize| at.clamp(frame.start, frame.end);
        let own = within(row)..within(row + usize::from(self.keeps_row));
        Ok([frame.start..within(hole.start), own, within(hole.end)..frame.end])
    }
}

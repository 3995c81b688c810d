//! The functions that follow from a row's place, and its peers', in the partition.

use std::sync::Arc;

use arrow::array::{Float64Array, UInt64Array};
use datafusion::logical_expr::Expr;

use super::evaluator::{Evaluator, FramedRow, Sorted, whole_constant};
use super::frames::peer_numbers;
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub(super) enum Ranking {
    RowNumber,
    Ntile(usize),
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
}

impl Ranking {
    pub fn new(name: &str, arguments: &[Expr]) -> Result<Option<Self>> {
        Ok(Some(match name {
            "row_number" => Self::RowNumber,
            "ntile" => match whole_constant(name, &arguments[0])? {
                Some(tiles @ 1..) => Self::Ntile(tiles as usize),
                _ => return Err(Error::spec("ntile takes a whole number from 1")),
            },
            "rank" => Self::Rank,
            "dense_rank" => Self::DenseRank,
            "percent_rank" => Self::PercentRank,
            "cume_dist" => Self::CumeDist,
            _ => return Ok(None),
        }))
    }

    /// If so, each row's frame must be its peers.
    pub fn needs_peers(self) -> bool {
        !matches!(self, Self::RowNumber | Self::Ntile(_))
    }

    pub fn evaluator(self, sorted: &Sorted) -> Evaluator {
        let before = |place: usize, row: &FramedRow| place - row.partition.start;
        match self {
            Self::RowNumber => whole(move |row| Ok(before(row.number, row) + 1)),
            Self::Ntile(tiles) => {
                whole(move |row| Ok(tile_of(before(row.number, row), row.partition.len(), tiles)))
            }
            Self::Rank => whole(move |row| Ok(before(row.frame.start, row) + 1)),
            Self::DenseRank => {
                let (mut peers, mut first) = (peer_numbers(sorted), 0);
                whole(move |row| {
                    let own = *peers.get(row.number)?;
                    first = if row.number == row.partition.start { own } else { first };
                    Ok((own - first) as usize + 1)
                })
            }
            Self::PercentRank => {
                share(move |row| (before(row.frame.start, row), (row.partition.len() - 1).max(1)))
            }
            Self::CumeDist => share(move |row| (before(row.frame.end, row), row.partition.len())),
        }
    }
}

fn whole(mut of_row: impl FnMut(&FramedRow) -> Result<usize> + 'static) -> Evaluator {
    Box::new(move |rows| {
        let numbers = rows.iter().map(|row| Ok(of_row(row)? as u64));
        Ok(Arc::new(UInt64Array::from(numbers.collect::<Result<Vec<_>>>()?)))
    })
}

fn share(of_row: impl Fn(&FramedRow) -> (usize, usize) + 'static) -> Evaluator {
    Box::new(move |rows| {
        let shares = rows.iter().map(&of_row).map(|(part, all)| part as f64 / all as f64);
        Ok(Arc::new(Float64Array::from_iter_values(shares)))
    })
}

/// The earlier tiles take the rows that are left over, one each.
fn tile_of(index: usize, total: usize, tiles: usize) -> usize {
    let (size, larger) = (total / tiles, total % tiles);
    match index.checked_sub(larger * (size + 1)) {
        Some(past) => larger + past / size.max(1) + 1,
        None => index / (size + 1) + 1,
    }
}

//! A join on inequalities whose build side is too large to load, with no equality or one hot key.
//!
//! Both sides are sorted by the first inequality's key, and cut into blocks. A block of the build
//! side is loaded only for the blocks of the probe side that its least keys could match.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;

use super::hash::Keys;
use super::join::{Join, Output};
use super::join_table::JoinTable;
use super::part::Part;
use super::range_index::Inequalities;
use super::relation::Sink;
use super::{Exprs, Relation};
use crate::error::Result;
use crate::memory::Kind;
use crate::work::{CHUNK_BYTES, Work};

struct Block {
    rows: Part,
    /// For each test, the key that is likeliest to pass. Empty if no row can match.
    extremes: Vec<Vec<u8>>,
}

/// `rows` in blocks of `weight`. `better` picks the likelier of two keys to pass.
fn sorted_blocks(
    rows: &Relation,
    (inequalities, side): (&Inequalities, &Exprs),
    weight: usize,
    better: for<'a> fn(&'a [u8], &'a [u8]) -> &'a [u8],
    work: &Work,
) -> Result<Vec<Block>> {
    let first_key = |batch: &_, _| Ok(Keys::new(side.columns(batch, 0..)?)?.0[..1].to_vec());
    let sorted = rows.sorted_by(vec![inequalities.sort_field(0)?], first_key, None, work)?;
    let parts = Part::store(&sorted, work)?.split(weight);
    work.each(parts.len(), |block, work| {
        let mut extremes: Vec<Vec<u8>> = Vec::new();
        parts[block].read(work, &mut |batch| {
            let keys = inequalities.encode(side, &batch)?;
            let of_test = |test: usize| {
                let rows = (0..batch.num_rows()).filter(|&row| keys.is_usable(row));
                let all =
                    rows.map(|row| keys.key(test, row)).chain(extremes.get(test).map(|it| &it[..]));
                all.reduce(better).map(Vec::from)
            };
            extremes = (0..inequalities.tests.len()).filter_map(of_test).collect();
            Ok(())
        })?;
        Ok(Block { rows: parts[block].clone(), extremes })
    })
}

impl Join {
    pub(super) fn by_range(
        self,
        inequalities: Inequalities,
        probe: &Relation,
        build: &Relation,
        work: &Work,
    ) -> Result<Relation> {
        let build_weight = work.tuning.part_bytes / 2;
        let probe_weight = (CHUNK_BYTES / 4).min(build_weight / 8);
        let build = sorted_blocks(
            build,
            (&inequalities, &inequalities.build),
            build_weight,
            |a, b| a.min(b),
            work,
        )?;
        let probe = sorted_blocks(
            probe,
            (&inequalities, &inequalities.probe),
            probe_weight,
            |a, b| a.max(b),
            work,
        )?;
        // Only all of the probe side can tell which build rows have no match.
        let step = match self.output {
            Output::Full => probe.len().max(1),
            _ => (work.tuning.piece_bytes / probe_weight.max(1)).max(1),
        };
        let weight = probe.iter().chain(&build).map(|block| block.rows.weight() as u64).sum();
        let pieces = probe.len().div_ceil(step).max(1);
        Ok(Relation::new(&Arc::clone(&self.schema), pieces, weight, move |piece, work, sink| {
            let own = &probe[piece * step..probe.len().min((piece + 1) * step)];
            self.join_blocks(&inequalities, own, &build, work, sink)
        }))
    }

    fn join_blocks(
        &self,
        inequalities: &Inequalities,
        probe: &[Block],
        build: &[Block],
        work: &Work,
        sink: Sink,
    ) -> Result<()> {
        let mut numbers: Vec<Range<usize>> = Vec::new();
        for block in probe {
            let start = numbers.last().map_or(0, |last| last.end);
            numbers.push(start..start + block.rows.rows());
        }
        let rows = numbers.last().map_or(0, |last| last.end);
        let _memory = work.pool.reserve(Kind::Query, rows / 8, "the matches of a join")?;
        let mut matched = BooleanBufferBuilder::new(rows);
        matched.resize(rows);
        // Where only a first match counts, a block whose rows all have one is done.
        let mut is_done = vec![false; probe.len()];
        for block in build {
            let may_match = |other: &Block| {
                let mut keys = block.extremes.iter().zip(&other.extremes).zip(&inequalities.tests);
                keys.len() > 0 && keys.all(|((ours, theirs), test)| test.passes(ours, theirs))
            };
            let wanted: Vec<_> =
                (0..probe.len()).filter(|&at| !is_done[at] && may_match(&probe[at])).collect();
            if wanted.is_empty() && self.output != Output::Full {
                continue;
            }
            let (rows, memory) = block.rows.load_all("a part of a join", work)?;
            let table = JoinTable::new(rows, memory, &self.condition)?;
            let mut used = self.unused(&table);
            for at in wanted {
                let mut first = numbers[at].start;
                probe[at].rows.read(work, &mut |batch| {
                    first += batch.num_rows();
                    let rows = first - batch.num_rows()..first;
                    let mut own: Vec<_> = rows.clone().map(|row| matched.get_bit(row)).collect();
                    self.emit_pairs(&table, &batch, &mut own, &mut used, work, sink)?;
                    rows.zip(own).for_each(|(row, own)| matched.set_bit(row, own));
                    Ok(())
                })?;
                is_done[at] =
                    !self.gives_pairs() && numbers[at].clone().all(|row| matched.get_bit(row));
            }
            self.emit_unused(&table, &used, sink)?;
        }
        if self.output == Output::Inner {
            return Ok(());
        }
        let mut rows = 0..;
        probe.iter().try_for_each(|block| {
            block.rows.read(work, &mut |batch| {
                let own: Vec<_> =
                    rows.by_ref().take(batch.num_rows()).map(|row| matched.get_bit(row)).collect();
                self.emit_probe_rows(&batch, &own, sink)
            })
        })
    }
}

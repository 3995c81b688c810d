//! Which rows made a batch.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, StringArray};

use super::core::Core;
use super::seek::FoundStep;
use crate::build::Build;
use crate::epoch::Last;
use crate::error::{Error, Result};
use crate::snapshot::{EpochOrder, PlaceIndex, TracedRow, partition_and_row};
use crate::source::FileRow;
use crate::spec::Shuffle;
use crate::task::TaskContext;

/// A row of the trace.
#[derive(Clone)]
struct BatchMember {
    /// The build's part that it is of.
    part: usize,
    /// The row or sequence of the batch that it is, or is in.
    at: usize,
    is_real: bool,
    traced: TracedRow,
    place: u64,
    source: Option<FileRow>,
}

/// The members of a batch so far, and how many rows or sequences they make.
#[derive(Default)]
struct BatchMembers(Vec<BatchMember>, usize);

impl BatchMembers {
    fn add(
        &mut self,
        part: usize,
        order: &EpochOrder,
        positions: Range<u64>,
        context: &TaskContext,
    ) -> Result<()> {
        let member = |traced: TracedRow| {
            let at = self.1 + (traced.position - positions.start) as usize;
            BatchMember { part, at, is_real: traced.is_real, traced, place: 0, source: None }
        };
        let members: Vec<_> = order.trace(&positions, context)?.into_iter().map(member).collect();
        self.0.extend(members);
        self.1 += positions.count();
        Ok(())
    }

    /// Repeats them up to `rows`, of which the first `real` are real.
    fn fill_up(&mut self, real: usize, rows: usize) {
        let laps =
            (1..rows.div_ceil(self.1)).flat_map(|lap| self.0.iter().map(move |it| (lap, it)));
        let copies = laps.map(|(lap, it)| BatchMember { at: it.at + lap * self.1, ..it.clone() });
        let copies: Vec<_> = copies.filter(|copy| copy.at < rows).collect();
        self.0.extend(copies);
        self.0.iter_mut().for_each(|member| member.is_real &= member.at < real);
    }
}

impl Core {
    pub fn trace(&self, epoch: u64, step: u64, context: &TaskContext) -> Result<RecordBatch> {
        let (found, build) =
            (self.find_step("trace", epoch, step)?, &self.build_for(epoch, context)?);
        self.table_of(&self.members(build, epoch, &found, &|_| true, context)?, build)
    }

    /// The place and the source of each of a batch's `rows`, which rise. There are none for packed
    /// sequences, or under the streaming shuffle.
    pub fn sources_in_step(
        &self,
        epoch: u64,
        step: &FoundStep,
        rows: &[usize],
        context: &TaskContext,
    ) -> Result<Vec<(u64, Option<FileRow>)>> {
        if self.settings.pack.is_some() || self.settings.shuffle == Shuffle::Streaming {
            return Ok(Vec::new());
        }
        let (build, is_wanted) = (&self.build_for(epoch, context)?, &|row| rows.contains(&row));
        let members = self.members(build, epoch, step, is_wanted, context)?;
        Ok(members.into_iter().map(|member| (member.place, member.source)).collect())
    }

    /// Those that are, or are in, the rows of the batch that `is_wanted`.
    fn members(
        &self,
        build: &Build,
        epoch: u64,
        found: &FoundStep,
        is_wanted: &dyn Fn(usize) -> bool,
        context: &TaskContext,
    ) -> Result<Vec<BatchMember>> {
        if self.settings.refresh && epoch != self.position.lock().place.epoch {
            return Err(Error::setting(
                "with refresh, another epoch than the present one has other files",
            )
            .with_help("resume from a state that was saved in that epoch, and trace it there"));
        }
        self.check_stated(build, epoch, found)?;
        let run_step = self.run_step(epoch, &found.earlier).saturating_add(found.own);
        if found.is_of_another
            || !build.plan.views.is_empty() && self.had_another_division(run_step)
        {
            return Err(Error::setting("the run took that step with another world, batch or last")
                .with_help("trace it with the settings of that time, and the same state"));
        }
        // The places follow from all the rows.
        let snapshots = self.snapshots(build, context)?;
        snapshots.iter().try_for_each(|snapshot| snapshot.provenance(context).map(drop))?;
        let mut members = BatchMembers::default();
        if build.plan.views.is_empty() {
            let share = self.share_of(build, epoch, found, context)?;
            let step = share.schedule.step(share.rank, found.own - share.first_step);
            step.positions
                .into_iter()
                .try_for_each(|it| members.add(0, &share.order, it, context))?;
            members.fill_up(step.real, step.rows);
        } else {
            let share = self.view_share(build, (epoch, &found.earlier), found.own, context)?;
            for slice in share.slices(found.own, context)? {
                let order = share.views[slice.view].order(slice.pass, context)?;
                members.add(slice.view, &order, slice.positions, context)?;
            }
        }

        members.0.retain(|member| is_wanted(member.at));
        let (mut first, threads) = (0, self.settings.threads);
        for (part, snapshot) in snapshots.iter().enumerate() {
            let mut own: Vec<_> =
                members.0.iter_mut().filter(|member| member.part == part).collect();
            let numbers = snapshot.numbers_of(
                &Vec::from_iter(own.iter().map(|it| it.traced)),
                threads,
                context,
            )?;
            let counts = &snapshot.provenance(context)?.partitions;
            let places = PlaceIndex::new(counts);
            own.iter_mut()
                .zip(&numbers)
                .for_each(|(it, &number)| it.place = first + places.place(number));
            first += places.rows();
            if build.plan.has_source_rows() && !own.is_empty() {
                let rows: Vec<_> = numbers.into_iter().map(partition_and_row).collect();
                let sources = build.parts()[part].source_rows(&rows, counts, context)?;
                own.iter_mut().zip(sources).for_each(|(member, source)| member.source = source);
            }
        }
        Ok(members.0)
    }

    fn table_of(&self, members: &[BatchMember], build: &Build) -> Result<RecordBatch> {
        let (plan, settings, all) = (&build.plan, &self.settings, members.iter());
        let numbers = |number: fn(&BatchMember) -> Option<u64>| {
            Arc::new(Int64Array::from_iter(all.clone().map(|it| Some(number(it)? as i64))))
                as ArrayRef
        };
        let mut columns = vec![("row", numbers(|it| Some(it.place)))];
        if plan.has_source_rows() {
            let files = all.clone().map(|it| Some(&it.source.as_ref()?.file));
            columns.push(("file", Arc::new(StringArray::from_iter(files))));
            columns.push(("file_row", numbers(|it| Some(it.source.as_ref()?.row))));
        }
        if !plan.views.is_empty() {
            let names = all.clone().map(|it| &plan.views[it.part].name);
            columns.push(("view", Arc::new(StringArray::from_iter_values(names))));
        }
        if settings.pack.is_some() {
            columns.push(("sequence", numbers(|it| Some(it.at as u64))));
        }
        if settings.last == Last::Pad || settings.skip_rows.is_some() {
            columns
                .push(("real", Arc::new(BooleanArray::from_iter(all.map(|it| Some(it.is_real))))));
        }
        // The same schema for every step.
        Ok(RecordBatch::try_from_iter_with_nullable(
            columns.into_iter().map(|(name, it)| (name, it, true)),
        )?)
    }
}

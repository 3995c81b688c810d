//! What tells one plan, and one set of files, from another.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Expr, LogicalPlan};
use xxhash_rust::xxh3::Xxh3;

use super::Plan;
use super::inspect::{visit_exprs, visit_steps};
use crate::epoch::{Origin, SourceStamp};
use crate::error::Result;
use crate::query::{Input, InputKind, scan_filter};
use crate::source::Table;
use crate::value::Value;

#[derive(Default)]
struct Hash(Xxh3);

impl Hash {
    fn add(&mut self, text: impl std::fmt::Display) -> &mut Self {
        let text = text.to_string();
        self.0.update(&(text.len() as u64).to_le_bytes());
        self.0.update(text.as_bytes());
        self
    }

    fn hex(&self) -> String {
        format!("{:016x}", self.0.digest())
    }
}

/// A hash of each step of `plan`, of the files that it reads, and of `settings`.
pub(super) fn key(plan: &LogicalPlan, settings: &str) -> Result<u128> {
    let mut hash = Hash::default();
    hash.add(settings);
    visit_steps(plan, &mut |step| {
        hash.add(step.inputs().len());
        step.schema()
            .fields()
            .iter()
            .for_each(|field| _ = hash.add(field.name()).add(field.data_type()));
        let LogicalPlan::TableScan(scan) = step else {
            hash.add(step.display());
            // A step's own line leaves things out: long lists, rows of VALUES, a constant's type.
            return visit_exprs(step, |expr| match expr {
                Expr::Literal(value, _) => _ = hash.add(format_args!("{value:?}")).add(value),
                Expr::Column(column) => _ = hash.add(column.quoted_flat_name()),
                other => _ = hash.add(other.variant_name()),
            })
            .map(|()| match step {
                LogicalPlan::Values(_) => {
                    step.expressions().iter().for_each(|expr| _ = hash.add(expr))
                }
                LogicalPlan::Join(join) => _ = hash.add(format_args!("{:?}", join.null_equality)),
                LogicalPlan::Unnest(unnest) => _ = hash.add(format_args!("{:?}", unnest.options)),
                _ => {}
            });
        };
        let Some(input) = Input::of(&scan.source) else { return Ok(()) };
        hash.add(&input.identity);
        match &input.kind {
            InputKind::Files(table) => {
                table.files().iter().for_each(|file| {
                    _ = hash.add(&file.location).add(file.bytes).add(&file.version)
                });
            }
            InputKind::Memory(table) => _ = hash.add(table.digest()?),
            _ => {}
        }
        Ok(())
    })?;
    Ok(hash.0.digest128())
}

impl Plan {
    /// For each file of `table`, whether any scan of `input` has to open it.
    fn files_read(&self, input: &Input, table: &dyn Table) -> Result<Vec<bool>> {
        let mut read = vec![false; table.files().len()];
        let (mut waiting, mut seen): (Vec<_>, _) =
            (self.needs.plans().chain([&self.once]).cloned().collect(), Vec::new());
        while let Some(plan) = waiting.pop() {
            plan.apply_with_subqueries(|step| {
                let LogicalPlan::TableScan(scan) = step else {
                    return Ok(TreeNodeRecursion::Continue);
                };
                match Input::of(&scan.source) {
                    Some(own) if std::ptr::eq(own, input) => {
                        let passing = table.files_passing(scan_filter(scan, &self.props))?;
                        read.iter_mut().zip(passing).for_each(|(read, passes)| *read |= passes);
                    }
                    Some(Input { label, kind: InputKind::Computed { optimized, .. }, .. })
                        if !seen.contains(label) =>
                    {
                        seen.push(label.clone());
                        waiting.push(optimized.clone());
                    }
                    _ => {}
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        Ok(read)
    }

    /// What a saved state must have come from, as hashes, so that it holds no secret.
    pub fn origin(&self) -> Result<Origin> {
        let mut sources = Vec::new();
        for input in &self.inputs {
            let (mut listing, mut versions) = (Hash::default(), Hash::default());
            let mut read = None;
            let (files, bytes) = match &input.kind {
                InputKind::Files(table) => {
                    let files = table.files();
                    for file in &files {
                        listing.add(&file.name).add(file.bytes);
                        versions.add(&file.version);
                    }
                    let mut own = Hash::default();
                    for (file, _) in
                        files.iter().zip(self.files_read(input, &**table)?).filter(|it| it.1)
                    {
                        own.add(&file.name).add(file.bytes).add(&file.version);
                    }
                    read = Some(own.hex());
                    (files.len(), files.iter().map(|file| file.bytes).sum())
                }
                InputKind::Memory(table) => {
                    versions.add(table.digest()?);
                    (0, 0)
                }
                _ => continue,
            };
            sources.push(SourceStamp {
                name: input.label.clone(),
                files,
                bytes,
                listing: listing.hex(),
                versions: versions.hex(),
                read,
            });
        }
        // The program passes every parameter as text, so 5 and '5' are one value.
        let digest = |value: &Value| {
            Hash::default().add(value.as_text().map_or_else(|| value.to_string(), Into::into)).hex()
        };
        let params =
            self.params.iter().map(|(name, value)| (name.clone(), digest(value))).collect();
        Ok(Origin { spec: format!("{:016x}", self.spec_digest), params, sources })
    }
}

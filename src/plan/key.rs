//! What tells one plan from another.

use datafusion::logical_expr::{Expr, LogicalPlan};
use xxhash_rust::xxh3::Xxh3;

use super::inspect::{visit_exprs, visit_steps};
use crate::error::Result;
use crate::query::{Input, InputKind};

#[derive(Default)]
pub(super) struct Fingerprint(Xxh3);

impl Fingerprint {
    pub fn add(&mut self, text: impl std::fmt::Display) -> &mut Self {
        let text = text.to_string();
        self.0.update(&(text.len() as u64).to_le_bytes());
        self.0.update(text.as_bytes());
        self
    }

    pub fn hex(&self) -> String {
        format!("{:016x}", self.0.digest())
    }
}

/// A hash of each step of `plan`, of the files that it reads, and of `settings`.
pub(crate) fn plan_key(plan: &LogicalPlan, settings: &str) -> Result<u128> {
    let mut hash = Fingerprint::default();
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
        if let InputKind::Table(table) = &input.kind {
            for file in table.files() {
                hash.add(&file.location).add(file.bytes).add(&file.version);
            }
            table.version()?.inspect(|version| _ = hash.add(version));
        }
        Ok(())
    })?;
    Ok(hash.0.digest128())
}

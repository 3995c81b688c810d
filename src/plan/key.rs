//! What tells one plan from another.

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan};
use xxhash_rust::xxh3::Xxh3;

use super::inspect::{visit_exprs, visit_steps};
use crate::error::Result;
use crate::query::{Input, InputKind};

#[derive(Default)]
pub(crate) struct Fingerprint(Xxh3);

impl Fingerprint {
    pub fn add(&mut self, text: impl std::fmt::Display) -> &mut Self {
        let text = text.to_string();
        self.0.update(&(text.len() as u64).to_le_bytes());
        self.0.update(text.as_bytes());
        self
    }

    pub fn number(&self) -> u128 {
        self.0.digest128()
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
        step.schema().fields().iter().for_each(|it| _ = hash.add(it.name()).add(it.data_type()));
        hash.add_step(step)
    })?;
    Ok(hash.number())
}

/// As [`plan_key`], but for the paths and files of the tables that `is_left_out` picks. A table is
/// named after its path, so it also goes by the places of columns, and not by their names.
pub(super) fn plan_key_without(
    plan: &LogicalPlan,
    settings: &str,
    is_left_out: &dyn Fn(&Input) -> bool,
) -> Result<u128> {
    let mut hash = Fingerprint::default();
    hash.add(settings);
    visit_steps(plan, &mut |step| {
        hash.add(step.inputs().len());
        step.schema().fields().iter().for_each(|field| _ = hash.add(field.data_type()));
        match step {
            LogicalPlan::SubqueryAlias(_) => _ = hash.add("alias"),
            LogicalPlan::Unnest(it) => {
                let lists = it.list_type_columns.iter().map(|(at, list)| (at, list.depth));
                let lists: Vec<_> = lists.collect();
                hash.add(format_args!("{:?}", (lists, &it.struct_type_columns, &it.options)));
            }
            LogicalPlan::TableScan(scan) => {
                step.schema().fields().iter().for_each(|field| _ = hash.add(field.name()));
                match Input::of(&scan.source).is_some_and(is_left_out) {
                    true => _ = hash.add("left out"),
                    false => hash.add_step(step)?,
                }
            }
            _ => hash.add_step(&by_places(step)?)?,
        }
        Ok(())
    })?;
    Ok(hash.number())
}

/// `step` with each column called by its place in each input. It is only fit to be shown.
fn by_places(step: &LogicalPlan) -> Result<LogicalPlan> {
    let inputs = step.inputs();
    let rename = |expr: Expr| {
        Ok(match expr {
            Expr::Alias(alias) => Transformed::yes(*alias.expr),
            Expr::Column(column) => {
                let places = inputs.iter().map(|it| it.schema().maybe_index_of_column(&column));
                let places: Vec<_> = places.collect();
                let is_found = places.iter().any(Option::is_some);
                let column =
                    if is_found { Column::from_name(format!("{places:?}")) } else { column };
                Transformed::yes(Expr::Column(column))
            }
            other => Transformed::no(other),
        })
    };
    Ok(step.clone().map_expressions(|expr| expr.transform_up(rename))?.data)
}

impl Fingerprint {
    fn add_step(&mut self, step: &LogicalPlan) -> Result<()> {
        if let LogicalPlan::TableScan(scan) = step {
            return Input::of(&scan.source).map_or(Ok(()), |input| self.add_input(input));
        }
        self.add(step.display());
        // A step's own line leaves things out: long lists, rows of VALUES, a constant's type.
        visit_exprs(step, |expr| match expr {
            Expr::Literal(value, _) => _ = self.add(format_args!("{value:?}")).add(value),
            Expr::Column(column) => _ = self.add(column.quoted_flat_name()),
            other => _ = self.add(other.variant_name()),
        })?;
        match step {
            LogicalPlan::Values(_) => step.expressions().iter().for_each(|it| _ = self.add(it)),
            LogicalPlan::Join(join) => _ = self.add(format_args!("{:?}", join.null_equality)),
            LogicalPlan::Unnest(unnest) => _ = self.add(format_args!("{:?}", unnest.options)),
            _ => {}
        }
        Ok(())
    }

    fn add_input(&mut self, input: &Input) -> Result<()> {
        self.add(&input.identity);
        if let InputKind::Table(table) = &input.kind {
            for file in table.files() {
                self.add(&file.location).add(file.bytes).add(&file.version);
            }
            table.version()?.inspect(|version| _ = self.add(version));
        }
        Ok(())
    }
}

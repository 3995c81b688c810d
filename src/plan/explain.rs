//! The plan in words, for `describe`.

use std::fmt::Write;
use std::sync::LazyLock;

use datafusion::logical_expr::{Expr, LogicalPlan};
use regex::{Captures, Regex};

use super::Plan;
use crate::message::shorten;
use crate::query::{Input, InputKind};

impl Plan {
    /// Each table that is read, with what was detected about it.
    pub fn source_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for input in &self.inputs {
            let InputKind::Table(table) = &input.kind else { continue };
            let mut own = table.describe().into_iter();
            lines.extend(own.next().map(|what| format!("{}: {what}", input.label)));
            lines.extend(own.map(|note| format!("  {note}")));
        }
        lines
    }

    pub fn once_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        lines.extend(self.packed_once.as_ref().map(|packing| packing.line()));
        step_lines(&self.once, lines.len(), &mut lines, &mut Vec::new());
        lines.iter().map(|line| self.readable(line)).collect()
    }

    /// The columns that are computed for each batch.
    pub fn late_lines(&self) -> Vec<String> {
        let columns = self.batcher.column_names().zip(&self.late_exprs);
        let computed = columns.filter(|(_, expr)| !matches!(expr, Expr::Column(_)));
        computed
            .map(|(name, expr)| self.readable(&format!("{name} = {}", expr.human_display())))
            .collect()
    }

    /// With what the cut's own names stand for in their place.
    fn readable(&self, line: &str) -> String {
        static NAME: LazyLock<Option<Regex>> =
            LazyLock::new(|| Regex::new(r"( AS )?\b([a-z]+\d+)\b").ok());
        let defined = |found: &Captures| match self.definitions.get(&found[2]) {
            Some(_) if found.get(1).is_some() => String::new(),
            Some(expr @ Expr::BinaryExpr(_)) => format!("({})", expr.human_display()),
            Some(expr) => expr.human_display().to_string(),
            None => found[0].into(),
        };
        shorten(NAME.as_ref().map_or(line.into(), |name| name.replace_all(line, defined).into()))
    }

    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

fn step_lines(step: &LogicalPlan, depth: usize, lines: &mut Vec<String>, shown: &mut Vec<String>) {
    let mut line = "  ".repeat(depth);
    let mut inputs = step.inputs();
    match step {
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Extension(_) => {
            return step_lines(inputs[0], depth, lines, shown);
        }
        LogicalPlan::TableScan(scan) => {
            let Some(input) = Input::of(&scan.source) else { return };
            let columns: Vec<_> =
                scan.projected_schema.fields().iter().map(|field| field.name().as_str()).collect();
            let _ = write!(line, "Read {}: {}", input.label, columns.join(", "));
            if let InputKind::Computed { optimized, .. } = &input.kind
                && !shown.contains(&input.label)
            {
                shown.push(input.label.clone());
                inputs.push(optimized);
            }
        }
        other => _ = write!(line, "{}", other.display()),
    }
    lines.push(line);
    inputs.into_iter().for_each(|input| step_lines(input, depth + 1, lines, shown));
}

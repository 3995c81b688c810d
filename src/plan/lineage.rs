//! What each column of a plan was computed from, and the warnings that follow from that.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::utils::{grouping_set_to_exprlist, merge_schema};
use datafusion::logical_expr::{BinaryExpr, Distinct, Expr, ExprSchemable, LogicalPlan, Operator};

use crate::batch::UnseenIds;
use crate::functions::{Call, leaf_type};
use crate::monitor::Monitor;
use crate::query::{Input, InputKind, builtin_name, builtin_window_name};
use crate::warning::Warning;

/// The functions whose values are some of those of their first argument.
const PASSING_ON: &[&str] = &[
    "array_agg",
    "array_element",
    "array_pop_back",
    "array_pop_front",
    "array_reverse",
    "array_slice",
    "first_value",
    "flatten",
    "lag",
    "last_value",
    "lead",
    "nth_value",
];

#[derive(Clone, Copy, Default)]
pub(super) struct Lineage {
    /// It is a sum or a count.
    is_total: bool,
    /// It is a table's column as it stands, whose type another file could change for a hash.
    has_loose_type: bool,
    /// Decimals went into it that were made of positions or lengths, which are unsigned.
    from_unsigned: bool,
    /// Decimals went into it that could have been meant as such.
    from_decimals: bool,
    pub from_negatives: bool,
    /// If it holds ids of `categorify`, and nothing else.
    pub unseen: Option<UnseenIds>,
}

impl Lineage {
    /// Whether any decimals in it are whole numbers that DataFusion widened, as in
    /// `row_number() - 1`.
    pub fn is_whole(self) -> bool {
        self.from_unsigned && !self.from_decimals
    }

    /// Of something that is computed from both.
    fn and(self, other: Self) -> Self {
        Self {
            from_unsigned: self.from_unsigned || other.from_unsigned,
            from_decimals: self.from_decimals || other.from_decimals,
            from_negatives: self.from_negatives || other.from_negatives,
            ..Self::default()
        }
    }

    /// Of something that holds the values of both.
    fn beside(self, other: Self) -> Self {
        let both = self.unseen.zip(other.unseen).filter(|(a, b)| a.count == b.count);
        let unseen = both.map(|(a, b)| UnseenIds { can_occur: a.can_occur || b.can_occur, ..a });
        Self { unseen, ..self.and(other) }
    }
}

pub(super) struct LineageTracer<'a> {
    monitor: &'a Monitor,
    /// Of each `CREATE TABLE … AS`.
    computed: HashMap<String, Vec<Lineage>>,
}

/// The columns that a step reads.
struct Scope {
    schema: DFSchema,
    columns: HashMap<Column, Lineage>,
}

impl<'a> LineageTracer<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, computed: HashMap::new() }
    }

    /// Of each column of `plan`.
    pub fn columns(&mut self, plan: &LogicalPlan) -> Vec<Lineage> {
        let inputs: Vec<_> = plan.inputs().into_iter().map(|input| self.columns(input)).collect();
        let named = plan.inputs().into_iter().zip(&inputs);
        let columns =
            named.flat_map(|(input, own)| input.schema().columns().into_iter().zip(own.clone()));
        let scope = Scope { schema: merge_schema(&plan.inputs()), columns: columns.collect() };
        let mut of_all = |exprs: &mut dyn Iterator<Item = &Expr>| {
            exprs.map(|expr| self.of(expr, &scope)).collect::<Vec<_>>()
        };
        let mut found = match plan {
            LogicalPlan::TableScan(scan) => Input::of(&scan.source)
                .map(|input| self.table(input, plan.schema()))
                .unwrap_or_default(),
            LogicalPlan::Projection(select) => of_all(&mut select.expr.iter()),
            LogicalPlan::Distinct(Distinct::On(select)) => of_all(&mut select.select_expr.iter()),
            LogicalPlan::Window(window) => {
                [inputs[0].clone(), of_all(&mut window.window_expr.iter())].concat()
            }
            LogicalPlan::Aggregate(group) => {
                let mut keys = of_all(
                    &mut grouping_set_to_exprlist(&group.group_expr)
                        .unwrap_or_default()
                        .into_iter(),
                );
                keys.resize(
                    plan.schema().fields().len() - group.aggr_expr.len(),
                    Lineage::default(),
                );
                [keys, of_all(&mut group.aggr_expr.iter())].concat()
            }
            LogicalPlan::Unnest(unnest) => {
                unnest.dependency_indices.iter().map(|&at| inputs[0][at]).collect()
            }
            LogicalPlan::Union(_) => {
                let merge = |a: Vec<Lineage>, b: Vec<_>| {
                    a.into_iter().zip(b).map(|(a, b)| a.beside(b)).collect()
                };
                inputs.into_iter().reduce(merge).unwrap_or_default()
            }
            LogicalPlan::SubqueryAlias(_) => inputs.concat(),
            _ => {
                of_all(&mut plan.expressions().iter());
                plan.schema()
                    .columns()
                    .iter()
                    .map(|it| scope.columns.get(it).copied().unwrap_or_default())
                    .collect()
            }
        };
        found.resize(plan.schema().fields().len(), Lineage::default());
        found
    }

    fn table(&mut self, input: &Input, schema: &DFSchema) -> Vec<Lineage> {
        let retyped = match &input.kind {
            InputKind::Computed { plan, .. } | InputKind::View(plan) => {
                if !self.computed.contains_key(&input.label) {
                    let columns = self.columns(plan);
                    self.computed.insert(input.label.clone(), columns);
                }
                return self.computed[&input.label].clone();
            }
            InputKind::Table(table) => {
                table.disagreements().map(|it| it.types.clone()).unwrap_or_default()
            }
        };
        let column = |field: &arrow::datatypes::FieldRef| Lineage {
            has_loose_type: leaf_type(field.data_type()).is_floating()
                || retyped.contains(field.name()),
            from_decimals: leaf_type(field.data_type()).is_decimal(),
            ..Lineage::default()
        };
        schema.fields().iter().map(column).collect()
    }

    fn of(&mut self, expr: &Expr, scope: &Scope) -> Lineage {
        let mut parts = Vec::new();
        let _ = expr.apply_children(|child| {
            parts.push(self.of(child, scope));
            Ok(TreeNodeRecursion::Continue)
        });
        let (all, first) = (
            parts.iter().fold(Lineage::default(), |all, part| all.and(*part)),
            parts.first().copied().unwrap_or_default(),
        );
        let is_total = |name: &str| Lineage {
            is_total: matches!(name, "sum" | "count"),
            unseen: first.unseen.filter(|_| PASSING_ON.contains(&name)),
            ..all
        };
        match (expr, Call::of(expr).map(|(call, _)| call.definition.name)) {
            (Expr::Column(column), _) => scope.columns.get(column).copied().unwrap_or_default(),
            (Expr::Alias(_), _) => first,
            (Expr::ScalarSubquery(inner), _) => {
                self.columns(&inner.subquery).first().copied().unwrap_or_default()
            }
            (
                Expr::InSubquery(datafusion::logical_expr::expr::InSubquery { subquery, .. })
                | Expr::Exists(datafusion::logical_expr::expr::Exists { subquery, .. }),
                _,
            ) => {
                self.columns(&subquery.subquery);
                Lineage::default()
            }
            (Expr::AggregateFunction(call), _) => is_total(builtin_name(&*call.func)),
            (Expr::WindowFunction(call), _) => is_total(builtin_window_name(&call.fun)),
            (Expr::Cast(cast), _) => {
                let from = cast.expr.get_type(&scope.schema).unwrap_or(DataType::Null);
                let (from, to_decimal) =
                    (leaf_type(&from), leaf_type(cast.field.data_type()).is_decimal());
                Lineage {
                    is_total: first.is_total,
                    unseen: first.unseen.filter(|_| leaf_type(cast.field.data_type()).is_integer()),
                    from_unsigned: all.from_unsigned || to_decimal && *from == DataType::UInt64,
                    from_decimals: all.from_decimals
                        || to_decimal && (from.is_floating() || from.is_string()),
                    ..all
                }
            }
            (_, Some("categorify")) => {
                let own = Call::of(expr).and_then(|(call, _)| call.unseen_ids());
                let unseen =
                    own.map(|it| UnseenIds { can_occur: it.can_occur || all.from_negatives, ..it });
                Lineage { unseen, ..all }
            }
            (_, Some("stack")) => parts.into_iter().reduce(Lineage::beside).unwrap_or_default(),
            (_, Some("windows")) => Lineage { unseen: first.unseen, ..all },
            (_, Some("negatives")) => Lineage { from_negatives: true, ..all },
            (_, Some(name @ ("hash_fraction" | "hash_bucket")))
                if parts.iter().any(|it| it.has_loose_type) =>
            {
                self.monitor.warn(Warning::HashedType, format_args!(
                    "{name} is given a column of floats, or one whose files differ in type, and 5, 5.0 and '5' all hash apart; \
                     cast it to the type that is meant, as in {name}(id::BIGINT)"
                ));
                all
            }
            (Expr::ScalarFunction(call), _)
                if matches!(builtin_name(&*call.func), "coalesce" | "nullif" | "greatest") =>
            {
                Lineage { is_total: first.is_total, unseen: first.unseen, ..all }
            }
            (Expr::ScalarFunction(call), _) if builtin_name(&*call.func) == "to_char" => {
                let pattern = call.args.get(1).and_then(|it| it.as_literal()?.try_as_str()?);
                if let Some(pattern) = pattern.filter(|it| !it.contains('%') && *it != "pretty") {
                    self.monitor.warn(Warning::DatePattern, format_args!(
                        "the pattern '{pattern}' has no %, so every time gives that very text; write it as in '%Y-%m-%d %H:%M'"
                    ));
                }
                all
            }
            (Expr::ScalarFunction(call), _) if PASSING_ON.contains(&builtin_name(&*call.func)) => {
                Lineage { unseen: first.unseen, ..all }
            }
            (Expr::BinaryExpr(binary), _) => {
                self.check_operator(binary, parts.iter().all(|part| part.is_total), &scope.schema);
                // As in `100 * sum(x)`.
                let scales = binary.op == Operator::Multiply
                    && [&binary.left, &binary.right].iter().any(|it| it.as_literal().is_some());
                Lineage { is_total: scales && parts.iter().any(|part| part.is_total), ..all }
            }
            _ => all,
        }
    }

    fn check_operator(
        &self,
        BinaryExpr { left, op, right }: &BinaryExpr,
        of_totals: bool,
        schema: &DFSchema,
    ) {
        let constant = |expr: &Expr| match expr {
            Expr::Literal(ScalarValue::Int64(number), _) => *number,
            _ => None,
        };
        let (a, b) = (constant(left), constant(right));
        let is_fraction =
            a.zip(b).is_some_and(|(a, b)| a != 0 && a.unsigned_abs() < b.unsigned_abs());
        match op {
            Operator::Divide
                if (of_totals || is_fraction)
                    && left.get_type(schema).is_ok_and(|it| it.is_integer()) =>
            {
                let what = a
                    .zip(b)
                    .map_or("a sum or count over another".into(), |(a, b)| format!("{a} / {b}"));
                self.monitor.warn(Warning::IntegerDivision, format_args!(
                    "{what} is a division of whole numbers, which drops the fraction; cast one side, as in sum(x)::DOUBLE / count(*)"
                ));
            }
            Operator::BitwiseXor if matches!(b, Some(2 | 3)) || matches!(a, Some(2 | 10)) => {
                self.monitor.warn(
                    Warning::Xor,
                    "^ is the exclusive or of bits; for a power, write power(x, y)",
                );
            }
            _ => {}
        }
    }
}

/// `data_type` with Int64 in place of decimals that have no fraction, if it has any.
pub(super) fn as_whole(data_type: &DataType) -> Option<DataType> {
    let item = |item: &arrow::datatypes::FieldRef| {
        Some(item.as_ref().clone().with_data_type(as_whole(item.data_type())?).into())
    };
    Some(match data_type {
        DataType::Decimal128(_, 0) => DataType::Int64,
        DataType::List(inner) => DataType::List(item(inner)?),
        DataType::FixedSizeList(inner, size) => DataType::FixedSizeList(item(inner)?, *size),
        _ => return None,
    })
}

//! A short way to run a `WHERE` of comparisons and tests of text, joined by `AND` and `OR`.
//!
//! None of those can fail, so they may run in any order: numbers first, and texts only for the rows
//! that are left. DataFusion copies the whole chunk to leave rows out, and compiles a pattern anew
//! for each chunk.

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal,
};
use memchr::memmem::Finder;

use super::scalar::{ExprNode, before_canonical};
use crate::error::Result;

/// A longer list is quicker to search by hash, as DataFusion does.
const MOST_LISTED_TEXTS: usize = 8;

pub(super) enum Predicate {
    All(Vec<Self>),
    Any(Vec<Self>),
    /// Costs little even for the rows that are already decided.
    Quick(ExprNode),
    Text { column: usize, test: TextTest, is_negated: bool },
}

pub(super) enum TextTest {
    OneOf(Vec<Vec<u8>>),
    /// What lies before, between and after the `%` of a pattern.
    Like { start: Vec<u8>, middle: Vec<Finder<'static>>, end: Vec<u8> },
}

impl Predicate {
    /// `None` if `node` has any other kind of part.
    pub fn of(node: &ExprNode, schema: &Schema) -> Option<Self> {
        let has_type = |node: &ExprNode, test: fn(&DataType) -> bool| {
            node.data_type(schema).is_ok_and(|own| test(&own))
        };
        let is_given = |node: &ExprNode| node.is::<Column>() || node.is::<Literal>();
        let is_number =
            |node: &ExprNode| is_given(before_canonical(node)) && has_type(node, DataType::is_primitive);
        let text_test = |subject: &ExprNode, test: TextTest, is_negated: bool| {
            let column = subject.downcast_ref::<Column>()?.index();
            has_type(subject, |it| *it == DataType::Utf8)
                .then_some(Self::Text { column, test, is_negated })
        };
        let quick = || Some(Self::Quick(ExprNode::clone(node)));
        if let Some(binary) = node.downcast_ref::<BinaryExpr>() {
            use Operator::*;
            let (left, op, right) = (binary.left(), *binary.op(), binary.right());
            return match op {
                And | Or => Some(Self::of(left, schema)?.joined(Self::of(right, schema)?, op == And)),
                Eq | NotEq | Lt | LtEq | Gt | GtEq if is_number(left) && is_number(right) => quick(),
                Eq | NotEq => text_test(left, TextTest::OneOf(vec![text(right)?.into()]), op == NotEq),
                _ => None,
            };
        }
        if let Some(test) = node.downcast_ref::<InListExpr>() {
            if is_number(test.expr()) && test.list().iter().all(|item| item.is::<Literal>()) {
                return quick();
            }
            let texts = test.list().iter().map(|item| text(item).map(Vec::from));
            let texts = texts.collect::<Option<Vec<_>>>().filter(|it| it.len() <= MOST_LISTED_TEXTS)?;
            return text_test(test.expr(), TextTest::OneOf(texts), test.negated());
        }
        if let Some(like) = node.downcast_ref::<LikeExpr>().filter(|it| !it.case_insensitive()) {
            return text_test(like.expr(), TextTest::like(text(like.pattern())?)?, like.negated());
        }
        let asks_for_null = node.is::<IsNullExpr>() || node.is::<IsNotNullExpr>();
        (asks_for_null && is_given(node.children()[0])).then(quick)?
    }

    fn joined(self, other: Self, is_and: bool) -> Self {
        let parts_of = |side: Self| match side {
            Self::All(parts) if is_and => parts,
            Self::Any(parts) if !is_and => parts,
            one => vec![one],
        };
        let mut parts = parts_of(self);
        parts.extend(parts_of(other));
        parts.sort_by_key(|part| !matches!(part, Self::Quick(_)));
        if is_and { Self::All(parts) } else { Self::Any(parts) }
    }

    /// The rows for which it is true, and so neither false nor null.
    pub fn passing(&self, batch: &RecordBatch) -> Result<BooleanArray> {
        Ok(BooleanArray::new(self.among(batch, BooleanBuffer::new_set(batch.num_rows()))?, None))
    }

    fn among(&self, batch: &RecordBatch, open: BooleanBuffer) -> Result<BooleanBuffer> {
        if open.count_set_bits() == 0 {
            return Ok(open);
        }
        let not_null = |rows: BooleanBuffer, array: &dyn Array| match array.nulls() {
            Some(nulls) => &rows & nulls.inner(),
            None => rows,
        };
        match self {
            Self::All(parts) => parts.iter().try_fold(open, |open, part| part.among(batch, open)),
            Self::Any(parts) => {
                let mut failed = open.clone();
                for part in parts {
                    failed = &failed ^ &part.among(batch, failed.clone())?;
                }
                Ok(&open ^ &failed)
            }
            Self::Quick(node) => {
                let passes = node.evaluate(batch)?.into_array(batch.num_rows())?;
                Ok(not_null(&open & passes.as_boolean().values(), &passes))
            }
            Self::Text { column, test, is_negated } => {
                let texts = batch.column(*column).as_string::<i32>();
                let (offsets, bytes) = (texts.value_offsets(), texts.value_data());
                let open = not_null(open, texts);
                let mut words = vec![0u64; open.len().div_ceil(64)];
                for row in open.set_indices() {
                    let text = &bytes[offsets[row] as usize..offsets[row + 1] as usize];
                    words[row / 64] |= u64::from(test.holds(text) != *is_negated) << (row % 64);
                }
                Ok(BooleanBuffer::new(Buffer::from_vec(words), 0, open.len()))
            }
        }
    }
}

fn text(node: &ExprNode) -> Option<&str> {
    node.downcast_ref::<Literal>().map(Literal::value).and_then(ScalarValue::try_as_str)?
}

impl TextTest {
    /// `None` if `pattern` has any other wildcard than `%`, or an escape.
    fn like(pattern: &str) -> Option<Self> {
        if pattern.contains(['_', '\\']) {
            return None;
        }
        let mut parts = pattern.split('%');
        let start = Vec::from(parts.next()?);
        let Some(end) = parts.next_back() else { return Some(Self::OneOf(vec![start])) };
        let middle = parts.map(|part| Finder::new(part).into_owned()).collect();
        Some(Self::Like { start, middle, end: end.into() })
    }

    #[inline]
    fn holds(&self, text: &[u8]) -> bool {
        match self {
            // The first byte tells most texts apart, and needs no call.
            Self::OneOf(texts) => texts.iter().any(|own| {
                (own.len() == text.len()) & (own.first() == text.first()) && own[..] == *text
            }),
            Self::Like { start, middle, end } => {
                let inner = text.strip_prefix(&start[..]).and_then(|it| it.strip_suffix(&end[..]));
                let rest = inner.and_then(|inner| {
                    middle.iter().try_fold(inner, |rest, part| {
                        Some(&rest[part.find(rest)? + part.needle().len()..])
                    })
                });
                rest.is_some()
            }
        }
    }
}

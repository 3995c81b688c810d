//! A short way to run a `WHERE` of comparisons and tests of text, joined by `AND` and `OR`.
//!
//! None of those can fail, so they may run in any order: numbers first, and texts only for the rows
//! that are left. DataFusion copies the whole chunk to leave rows out, and compiles a pattern anew
//! for each chunk.

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, StringArray};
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

const HEAD_BYTES: usize = 7;

pub(super) enum Predicate {
    All(Vec<Self>),
    Any(Vec<Self>),
    /// Costs little even for the rows that are already decided.
    Quick(ExprNode),
    Text {
        column: usize,
        test: TextTest,
        is_negated: bool,
    },
}

pub(super) enum TextTest {
    /// Each with its [`head`].
    OneOf(Vec<(Vec<u8>, u64)>),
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
        let is_number = |node: &ExprNode| {
            is_given(before_canonical(node)) && has_type(node, DataType::is_primitive)
        };
        let text_test = |subject: &ExprNode, test: TextTest, is_negated: bool| {
            let column = subject.downcast_ref::<Column>()?.index();
            has_type(subject, |it| *it == DataType::Utf8).then_some(Self::Text {
                column,
                test,
                is_negated,
            })
        };
        let quick = || Some(Self::Quick(ExprNode::clone(node)));
        if let Some(binary) = node.downcast_ref::<BinaryExpr>() {
            use Operator::*;
            let (left, op, right) = (binary.left(), *binary.op(), binary.right());
            return match op {
                And | Or => {
                    Some(Self::of(left, schema)?.joined(Self::of(right, schema)?, op == And))
                }
                Eq | NotEq | Lt | LtEq | Gt | GtEq if is_number(left) && is_number(right) => {
                    quick()
                }
                Eq | NotEq => text_test(left, TextTest::one_of(&[text(right)?]), op == NotEq),
                _ => None,
            };
        }
        if let Some(test) = node.downcast_ref::<InListExpr>() {
            if is_number(test.expr()) && test.list().iter().all(|item| item.is::<Literal>()) {
                return quick();
            }
            let texts = test.list().iter().map(text);
            let texts =
                texts.collect::<Option<Vec<_>>>().filter(|it| it.len() <= MOST_LISTED_TEXTS)?;
            return text_test(test.expr(), TextTest::one_of(&texts), test.negated());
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
                let open = not_null(open, texts);
                let passing = test.among(texts, &open);
                Ok(if *is_negated { &open ^ &passing } else { passing })
            }
        }
    }
}

/// Those of `rows` for which `holds` does.
fn kept(rows: &BooleanBuffer, holds: impl Fn(usize) -> bool) -> BooleanBuffer {
    let chunks = rows.bit_chunks();
    let words = chunks.iter_padded().enumerate().map(|(place, mut open)| {
        let mut word = 0u64;
        while open != 0 {
            let bit = open.trailing_zeros();
            word |= u64::from(holds(place * 64 + bit as usize)) << bit;
            open &= open - 1;
        }
        word
    });
    BooleanBuffer::new(Buffer::from_vec(words.collect()), 0, rows.len())
}

fn text(node: &ExprNode) -> Option<&str> {
    node.downcast_ref::<Literal>().map(Literal::value).and_then(ScalarValue::try_as_str)?
}

/// The first seven of the first `len` of `bytes`, and `len` up to 255: all of a shorter text.
#[inline(always)]
fn head(bytes: &[u8], len: usize) -> u64 {
    let word = match bytes.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    word & !(u64::MAX << (8 * len.min(HEAD_BYTES))) | (len.min(255) as u64) << (8 * HEAD_BYTES)
}

impl TextTest {
    fn one_of(texts: &[&str]) -> Self {
        Self::OneOf(texts.iter().map(|&it| (it.into(), head(it.as_bytes(), it.len()))).collect())
    }

    /// `None` if `pattern` has any other wildcard than `%`, or an escape.
    fn like(pattern: &str) -> Option<Self> {
        if pattern.contains(['_', '\\']) {
            return None;
        }
        let mut parts = pattern.split('%');
        let start = parts.next()?;
        let Some(end) = parts.next_back() else { return Some(Self::one_of(&[start])) };
        let middle = parts.map(|part| Finder::new(part).into_owned()).collect();
        Some(Self::Like { start: start.into(), middle, end: end.into() })
    }

    fn among(&self, texts: &StringArray, open: &BooleanBuffer) -> BooleanBuffer {
        let (offsets, bytes) = (texts.value_offsets(), texts.value_data());
        let whole = |row: usize| self.holds(texts.value(row).as_bytes());
        let Self::OneOf(wanted) = self else { return kept(open, whole) };
        // Heads are compared with no branch, which would often be mispredicted.
        let alike = kept(open, |row| {
            let (start, end) = (offsets[row] as usize, offsets[row + 1] as usize);
            let own = head(&bytes[start..], end - start);
            wanted.iter().fold(false, |any, it| any | (it.1 == own))
        });
        if wanted.iter().all(|it| it.0.len() <= HEAD_BYTES) { alike } else { kept(&alike, whole) }
    }

    fn holds(&self, text: &[u8]) -> bool {
        match self {
            Self::OneOf(texts) => texts.iter().any(|own| own.0 == text),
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

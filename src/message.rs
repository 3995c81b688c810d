//! Makes text fit to show: other libraries' messages and plans, and anything that came from a file.

use std::sync::LazyLock;

use regex::Regex;

/// A longer message loses its middle, where a value of any length may stand.
const MOST_CHARACTERS: usize = 1200;

/// One line, cut short, with control characters escaped, so that data cannot forge a message or
/// drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in cut(text, MOST_CHARACTERS).chars() {
        match c.is_control() && c != '\t' {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

pub(crate) fn cut(text: &str, most_characters: usize) -> String {
    let Some((head, _)) = text.char_indices().nth(most_characters / 2) else { return text.into() };
    match text.char_indices().nth_back(most_characters / 2) {
        Some((tail, _)) if tail > head => format!("{}…{}", &text[..head], &text[tail..]),
        _ => text.into(),
    }
}

/// Patterns, and what takes their place, in turn.
type Rewrites = LazyLock<Vec<(Regex, &'static str)>>;

fn compiled(rewrites: &[(&str, &'static str)]) -> Vec<(Regex, &'static str)> {
    rewrites.iter().filter_map(|(pattern, to)| Some((Regex::new(pattern).ok()?, *to))).collect()
}

fn rewrite(text: &str, rewrites: &Rewrites) -> String {
    rewrites.iter().fold(text.into(), |text, (pattern, to)| pattern.replace_all(&text, *to).into())
}

/// An expression or a plan as DataFusion prints it, closer to how the spec spells it.
pub(crate) fn as_sql(text: &str) -> String {
    static REWRITES: Rewrites = LazyLock::new(|| {
        compiled(&[
            (r#"\b(?:Large)?Utf8(?:View)?\("((?:[^"\\]|\\.)*)"\)"#, "'$1'"),
            (r"\b(?:U?Int\d+|Float\d+|Boolean|Utf8)\(([-\w.]+)\)", "$1"),
            (r"__random\(\d+\)", "random()"),
            (r"\bcount\(1\)", "count(*)"),
            (r"__unnest_placeholder\(([^,()]*)(?:,depth=\d+)?\)", "unnest($1)"),
            (r"__unnest_placeholder", "unnest"),
            (r"\b__table\d+\.| AS __item\d+\w*", ""),
            (r"\b__table\d+", "the table"),
            (r"\b__(\w+?)_[0-9a-f]{8}_*\b", "$1"),
            (r"\b__(?:whole|named)\(", "("),
            (r"\b__(common_expr|subquery|correlated|left|right|item|mix|rank|cop|grouping)", "$1"),
        ])
    });
    rewrite(text, &REWRITES)
}

/// A message of DataFusion's or Arrow's, without their labels, pleas and dumps of their structures.
pub(crate) fn foreign(message: &str, most_characters: usize) -> String {
    static REWRITES: Rewrites = LazyLock::new(|| {
        let field = r#"Field \{ (?:name: "[^"]*", )?data_type: ([^{}]*?)(?:, (?:nullable|dict_id|metadata): [^{}]*(?:\{[^{}]*\})?)? \}"#;
        compiled(&[
            (r"\.?\nThis issue was likely caused by a bug[^\n]*", ""),
            (
                r"(?:Internal|Execution|Arrow|Cast|Compute|Parser|Schema|Invalid argument) error: |Error during planning: ",
                "",
            ),
            (r"\n\tCandidate functions:\n\t", " It takes: "),
            (r"\n\t|\ncaused by\n", "; "),
            (
                r"Unsupported ast node(?: in sqltorel:)?|Physical plan does not support logical expression",
                "SQL of this form:",
            ),
            // Types nest, and each turn takes the innermost.
            (field, "$1"),
            (field, "$1"),
            (field, "$1"),
            (r"\b([A-Z]\w+)(?:[(\[]+\w*)* ?\{ \w+: (?s:.*)", "$1"),
            (r"\bSome\(([^()]*)\)", "$1"),
        ])
    });
    // Cut first too, so that a huge value costs no time.
    cut(as_sql(&rewrite(&cut(message, 100_000), &REWRITES)).trim_end(), most_characters)
}

/// The longest line that a step is given, in characters.
const MAX_STEP_WIDTH: usize = 240;

pub(super) fn shorten(line: String) -> String {
    let line = as_sql(&line).replace('\n', " ");
    match line.char_indices().nth(MAX_STEP_WIDTH) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dumps_and_inner_names_are_removed() {
        let cases = [
            (
                r#"Internal error: bad List(Field { name: "item", data_type: Int64, nullable: true })"#,
                "bad List(Int64)",
            ),
            (
                r#"Unsupported ast node Pivot { table: Table { name: x } } in it"#,
                "SQL of this form: Pivot",
            ),
            (
                r#"no __table1.a + Int64(1) in __categorify_0badf00d(Utf8("x"))"#,
                "no a + 1 in categorify('x')",
            ),
        ];
        for (message, shown) in cases {
            assert_eq!(foreign(message, 100), shown);
        }
    }

    #[test]
    fn a_value_is_cut_and_escaped() {
        let shown = printable(&format!("a\nerror: {} end", "é".repeat(100_000)));
        assert!(
            shown.starts_with("a\\nerror: é") && shown.ends_with("é end") && shown.len() < 3000
        );
    }
}

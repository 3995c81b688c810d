//! How an error comes back from an executor.

use std::fmt::Write;

use crate::error::{Error, ErrorKind, Span};

const FAILURE_MARK: &str = "sql-loader-failure:";

const KINDS: [ErrorKind; 7] = {
    use ErrorKind::*;
    [Internal, Spec, Setting, Data, Memory, Io, State]
};

/// Ballista wraps and escapes a task's error on its way to the client, so ours travels as hex.
pub(super) fn seal(error: &Error) -> String {
    let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
    let span = error.span().map(|span| [span.line, span.column, span.width]);
    let json = serde_json::json!([kind, error.message(), error.help(), span]).to_string();
    json.bytes().fold(FAILURE_MARK.into(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

pub(super) fn unseal(text: &str) -> Option<Error> {
    let pairs = text.split_once(FAILURE_MARK)?.1.as_bytes().chunks_exact(2);
    let json: Vec<u8> =
        pairs.map_while(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect();
    let (kind, message, help, span): (usize, String, Option<String>, Option<[usize; 3]>) =
        serde_json::from_slice(&json).ok()?;
    let error = Error::new(*KINDS.get(kind)?, message).at(span.map(|[line, column, width]| Span {
        line,
        column,
        width,
    }));
    Some(help.into_iter().fold(error, Error::with_help))
}

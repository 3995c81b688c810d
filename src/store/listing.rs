//! Carries the keys of a listing through object_store as they are.
//!
//! It reads each key as a path. So it fails a whole page for a key with `//`, takes the slash off a
//! folder's marker, and on Azure drops a key that is no longer than the prefix. It does none of
//! that to a key that is escaped.

use std::sync::LazyLock;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use regex::{Captures, Regex};

use super::failure::Lasting;

/// What an escaped key starts with.
const MARK: &str = "%%";

/// The extension of a request for a page of a listing.
#[derive(Clone)]
pub(super) struct ListingRequest;

pub(super) fn escape_keys(page: &[u8]) -> Result<String, Lasting> {
    static KEY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("(<Key>|<Name>)([^<]+)</").expect("the pattern is fixed"));
    let page = std::str::from_utf8(page).map_err(|_| broken("is not UTF-8"))?;
    if page.contains("<IsTruncated>true<") && !page.contains("<NextContinuationToken>") {
        return Err(broken("is cut short, with no token for its next page"));
    }
    let escaped =
        KEY.replace_all(page, |found: &Captures| match quick_xml::escape::unescape(&found[2]) {
            Ok(key) => {
                format!("{}{MARK}{}</", &found[1], utf8_percent_encode(&key, NON_ALPHANUMERIC))
            }
            Err(_) => found[0].to_owned(),
        });
    Ok(escaped.into_owned())
}

pub(super) fn unescape_key(key: &str) -> String {
    key.strip_prefix(MARK)
        .map_or(key.into(), |it| percent_decode_str(it).decode_utf8_lossy().into())
}

/// `problem` completes "the server's listing …".
pub(super) fn broken(problem: &str) -> Lasting {
    Lasting {
        reason: format!("the server's listing {problem}"),
        help: "name the files in a list, which needs no listing, and tell whoever runs the store",
    }
}

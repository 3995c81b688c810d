//! Keeps the secrets that URLs can hold out of messages and files.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// `text` with stars for the passwords and the queries of the URLs in it, character for character.
pub(crate) fn hide_secrets(text: &str) -> Cow<'_, str> {
    static SECRETS: LazyLock<Regex> = LazyLock::new(|| {
        let password = r"[^ /'\x22@]*:[^ '\x22@]*@";
        let pattern = format!(
            r"(https?://)([^ /'\x22]*@)?([^ '\x22?]*\??)([^ '\x22]*)|(://)({password})|(\?)([^ '\x22]*(?:sig|Signature)=[^ '\x22]*)"
        );
        Regex::new(&pattern).expect("the pattern is fixed")
    });
    if !text.contains("://") {
        return text.into();
    }
    // Every other group is a secret.
    SECRETS.replace_all(text, |found: &Captures| {
        let parts = found
            .iter()
            .enumerate()
            .skip(1)
            .filter_map(|(group, part)| Some((group, part?.as_str())));
        let shown = |(group, part): (usize, &str)| match group % 2 {
            0 => part.chars().map(|c| if c == '@' { c } else { '*' }).collect(),
            _ => part.to_owned(),
        };
        parts.map(shown).collect::<String>()
    })
}

//! The setting `skip_rows`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::value::Value;

#[derive(Clone, Debug)]
pub(crate) enum SkipList {
    Places(Arc<[u64]>),
    /// With the folder that a relative path starts at.
    File(String, PathBuf),
}

impl SkipList {
    /// The error is what the value should have been.
    pub(super) fn parse(value: &Value) -> Result<Self, String> {
        let place = |value: &Value| u64::try_from(value.as_int()?).ok();
        let places = match value {
            Value::List(places) => places.iter().map(place).collect(),
            Value::Text(text)
                if !text.chars().all(|c| is_separator(c) || "0123456789-".contains(c)) =>
            {
                return Ok(Self::File(text.clone(), std::env::current_dir().unwrap_or_default()));
            }
            Value::Text(text) => Self::places_in(text),
            one => place(one).map(|place| vec![place]),
        };
        let places =
            places.ok_or("a list of whole numbers from 0, or the path of a file of them")?;
        Ok(Self::Places(places.into()))
    }

    pub(super) fn start_at(&mut self, folder: &Path) {
        if let Self::File(_, base) = self {
            *base = folder.into();
        }
    }

    /// `None` unless `text` is only whole numbers from 0, on lines of their own or as a list.
    pub fn places_in(text: &str) -> Option<Vec<u64>> {
        let words = |text| str::split(text, is_separator).filter(|word: &&str| !word.is_empty());
        // Lines of several numbers are a table with no header, or have commas between thousands.
        let lines = text.trim().lines().map(|line| words(line).count());
        if !text.trim_start().starts_with('[') && lines.clone().count() > 1 && lines.max()? > 1 {
            return None;
        }
        words(text).map(|word| word.parse().ok()).collect()
    }
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || ",[]".contains(c)
}

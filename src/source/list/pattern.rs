//! Which files below a folder a path takes.

use globset::{GlobBuilder, GlobMatcher};

use crate::error::{Error, Result};

const WILD: [char; 4] = ['*', '?', '[', '{'];

/// Splits a glob into the folder where the search starts, and the rest.
pub(super) fn split(path: &str) -> Option<(&str, &str)> {
    let first_wild = path.find(WILD)?;
    Some(path.split_at(path[..first_wild].rfind('/').map_or(0, |slash| slash + 1)))
}

/// What all names that match `glob` start with.
pub(super) fn fixed_start(glob: &str) -> &str {
    glob.split(WILD).next().unwrap_or("").split('\\').next().unwrap_or("")
}

pub(super) struct Pattern {
    /// `None` takes the whole folder.
    glob: Option<GlobMatcher>,
    /// What the folders at each depth must match, as far as that is fixed.
    levels: Vec<GlobMatcher>,
    /// The first characters of names that are passed over.
    hidden: Vec<char>,
}

impl Pattern {
    /// Names with a leading `_` are markers and metadata beside tables, but not among loose files.
    pub fn new(glob: &str, loose_files: bool) -> Result<Self> {
        let glob = glob.trim_end_matches('/');
        let compile = |text: &str| {
            GlobBuilder::new(text)
                .literal_separator(true)
                .build()
                .map(|glob| glob.compile_matcher())
        };
        let wrong = |cause: globset::Error| {
            Error::spec(format!("'{glob}' is not a valid glob: {}", cause.kind()))
        };
        const MAX_GLOB_BYTES: usize = 4096;
        if glob.len() > MAX_GLOB_BYTES || glob.matches('{').count() > 64 {
            return Err(Error::spec("a glob may have at most 4,096 bytes and 64 braces"));
        }
        let asked_for = |mark: char| glob.split('/').any(|level| level.starts_with(mark));
        let marks = if loose_files { &['.'][..] } else { &['.', '_'] };
        Ok(Self {
            glob: (!glob.is_empty()).then(|| compile(glob)).transpose().map_err(wrong)?,
            levels: (glob.split('/').take_while(|level| !level.is_empty() && *level != "**"))
                .map_while(|level| compile(level).ok())
                .collect(),
            hidden: marks.iter().copied().filter(|&mark| !asked_for(mark)).collect(),
        })
    }

    pub fn enters(&self, folder: &str) -> bool {
        !folder.split('/').any(|level| self.hides(level))
            && folder.split('/').zip(&self.levels).all(|(level, glob)| glob.is_match(level))
    }

    /// A glob that matches a folder takes what is in it.
    pub fn takes(&self, name: &str) -> bool {
        let mut ends = name.match_indices('/').map(|(slash, _)| slash).chain([name.len()]);
        !name.split('/').any(|level| self.hides(level))
            && self.glob.as_ref().is_none_or(|glob| ends.any(|end| glob.is_match(&name[..end])))
    }

    /// Whether the glob names the file itself, rather than a folder above it.
    pub fn names(&self, name: &str) -> bool {
        self.glob
            .as_ref()
            .is_some_and(|glob| !glob.glob().glob().ends_with('*') && glob.is_match(name))
    }

    fn hides(&self, level: &str) -> bool {
        let is_partition = level.starts_with('_') && level.contains('=');
        (level.starts_with(&self.hidden[..]) && !is_partition)
            || matches!(level, "_SUCCESS" | "__MACOSX" | "Thumbs.db" | "desktop.ini")
            || level.ends_with(".crc")
            || level.ends_with("_$folder$")
    }
}

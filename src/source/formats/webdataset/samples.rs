//! Neighbouring members whose names differ only in their extensions, as one sample.

use super::archive::{TarMember, TarReader};
use crate::error::{Error, Result};

pub(super) struct SampleReader {
    pub tar: TarReader,
    /// The first member of the next sample, whose contents are not read yet.
    ahead: Option<SampleMember>,
}

pub(super) struct SampleMember {
    pub key: String,
    /// In lower case.
    pub extension: String,
    pub stored: TarMember,
}

impl SampleReader {
    pub fn new(tar: TarReader) -> Result<Self> {
        let mut reader = Self { tar, ahead: None };
        reader.advance().map(|()| reader)
    }

    /// Where the next sample starts, if there is one.
    pub fn position(&self) -> Option<u64> {
        self.ahead.as_ref().map(|member| member.stored.start)
    }

    /// Shows `each` the members of the next sample, and gives its key.
    pub fn next(
        &mut self,
        mut each: impl FnMut(&SampleMember, &mut TarReader) -> Result<()>,
    ) -> Result<Option<String>> {
        let Some(key) = self.ahead.as_ref().map(|member| member.key.clone()) else {
            return Ok(None);
        };
        let mut seen = std::collections::HashSet::new();
        while let Some(member) = self.ahead.take_if(|member| member.key == key) {
            each(&member, &mut self.tar)?;
            if !seen.insert(member.extension) {
                let (name, file) = (&member.stored.name, &self.tar.handle.file);
                return Err(Error::data(format!("{file} has {name} twice in one sample"))
                    .with_help("give each sample a key of its own"));
            }
            self.advance()?;
        }
        Ok(Some(key))
    }

    fn advance(&mut self) -> Result<()> {
        while let Some(stored) = self.tar.next_member()? {
            if let Some((key, extension)) = parts(&stored.name) {
                self.ahead = Some(SampleMember {
                    key: key.into(),
                    extension: extension.to_lowercase(),
                    stored,
                });
                break;
            }
        }
        Ok(())
    }
}

/// The extension starts at the first dot of the last level. `None` for a name with none, a hidden
/// one such as macOS adds, and metadata under `__name__`.
fn parts(name: &str) -> Option<(&str, &str)> {
    let own = name.rfind('/').map_or(0, |slash| slash + 1);
    let dot = own + name[own..].find('.').filter(|&dot| dot > 0)?;
    let top = name.split('/').next()?;
    let is_metadata = top.len() >= 4 && top.starts_with("__") && top.ends_with("__");
    (!is_metadata).then(|| (&name[..dot], &name[dot + 1..]))
}

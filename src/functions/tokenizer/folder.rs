//! Where a tokenizer's files are: in a local folder, or in a model on the Hub.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::hub::Model;
use crate::error::{Error, Result};
use crate::functions::site::{CallSite, LoadedFile};

/// What can hold a tokenizer, from the one that counts first.
const FILES: [&str; 2] = ["tokenizer.json", "vocab.txt"];

pub(crate) struct Folder {
    /// As the spec spells it.
    spelled: PathBuf,
    location: FolderLocation,
}

enum FolderLocation {
    Local(PathBuf),
    Hub(Box<Model>),
}

impl Folder {
    /// The folder of the tokenizer that a spec calls `name`, with its file's name and path.
    pub(super) fn locate(name: &str, site: &CallSite) -> Result<(Self, PathBuf, PathBuf)> {
        let (base, spelled) = (&site.shared.base, PathBuf::from(name));
        let path = base.join(name);
        // A slip in a local path is not sent to the Hub.
        let is_local = name.ends_with(".json")
            || name.ends_with(".txt")
            || spelled.iter().next().is_some_and(|first| base.join(first).exists());
        let model = match name.strip_prefix("hf://") {
            Some(model) => {
                Some(Model::named(model, &site.shared.threads.cancel).ok_or_else(|| {
                    Error::spec(format!("'{name}' is not a model's name"))
                        .with_help("write hf://owner/name, or hf://owner/name@revision")
                })?)
            }
            None => Model::named(name, &site.shared.threads.cancel).filter(|_| !is_local),
        };
        let location = match model {
            Some(model) => FolderLocation::Hub(Box::new(model)),
            None if path.is_dir() => FolderLocation::Local(path),
            None => {
                let parent = spelled.parent().unwrap_or(Path::new("")).to_owned();
                let location = FolderLocation::Local(base.join(&parent));
                return Ok((Self { spelled: parent, location }, spelled, path));
            }
        };
        let folder = Self { spelled, location };
        for file in FILES {
            if let Some(path) = folder.find(file)? {
                let spelled = folder.spelled(file);
                return Ok((folder, spelled, path));
            }
        }
        let problem = match folder.location {
            FolderLocation::Local(_) => "the folder has",
            FolderLocation::Hub(_) => "it is no local path, and on the Hub it has",
        };
        let files = FILES.join(" or ");
        Err(Error::spec(format!("cannot read '{name}': {problem} no {files}")).with_help(
            "check the name; transformers' save_pretrained writes a tokenizer.json for any model",
        ))
    }

    pub fn spelled(&self, name: &str) -> PathBuf {
        self.spelled.join(name)
    }

    /// Where the file `name` is on this machine, if the folder has it.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.location {
            FolderLocation::Local(folder) => {
                Ok(Some(folder.join(name)).filter(|path| path.is_file()))
            }
            FolderLocation::Hub(model) => model.file(name),
        }
    }

    /// As [`CallSite::read`], if the folder has the file.
    pub(in crate::functions) fn read(
        &self,
        site: &mut CallSite,
        name: &str,
    ) -> Result<Option<LoadedFile>> {
        let file = self
            .find(name)?
            .map(|path| LoadedFile::read(&path, &site.shared.threads.pool))
            .transpose()?;
        Ok(file.inspect(|file| site.note(&self.spelled(name), file.digest())))
    }

    /// Null if the folder has no such file.
    pub fn json(&self, site: &mut CallSite, name: &str) -> Result<Json> {
        self.read(site, name)?.map_or(Ok(Json::Null), |file| file.json(&self.spelled(name)))
    }
}

pub(in crate::functions) const CONFIG: &str = "tokenizer_config.json";

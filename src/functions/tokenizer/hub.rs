//! A model's files on the Hugging Face Hub, through the cache that huggingface_hub keeps.
//!
//! What the cache has is used without asking the Hub, and whatever it lacks is fetched from the
//! same commit. So a model's files always belong together, and no run changes because the model
//! did.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::{Client, Response, StatusCode, Url, redirect};
use tempfile::NamedTempFile;

use crate::error::{Error, ErrorKind, Result};
use crate::store::hub_account::{folder, home, is_commit, is_on, token, url_of};
use crate::task::{CancelToken, on_own_thread};

const CONNECT_TIME: Duration = Duration::from_secs(10);
const READ_TIME: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);
const MAX_REDIRECTS: usize = 10;
const ATTEMPTS: u32 = 4;
/// What files are kept under when a mirror does not say which commit they are of.
const UNKNOWN_COMMIT: &str = "0000000000000000000000000000000000000000";

pub(super) struct Model {
    name: String,
    revision: String,
    /// Its folder in the cache.
    cache: PathBuf,
    cancel: CancelToken,
}

struct Answer {
    commit: Option<String>,
    /// `None` if the model has no such file.
    file: Option<NamedTempFile>,
}

enum HubFailure {
    Unreachable(String),
    Refused(StatusCode),
    Other(Error),
}

impl Model {
    /// `None` unless `text` is `name` or `owner/name`, with any `@revision`.
    pub fn named(text: &str, cancel: &CancelToken) -> Option<Self> {
        let (name, revision) = text.split_once('@').unwrap_or((text, "main"));
        // Both become parts of a path and of a URL.
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        let is_name = name.split('/').count() <= 2 && !name.contains("--");
        (is_name && name.split('/').chain(revision.split('/')).all(is_word)).then(|| {
            let cache = folder(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]);
            let own = format!("models--{}", name.replace('/', "--"));
            let cache = cache.unwrap_or_else(|| home().join("hub")).join(own);
            Self { name: name.into(), revision: revision.into(), cache, cancel: cancel.clone() }
        })
    }

    /// Where the file `name` is in the cache, or `None` if the model has no such file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let reference = self.cache.join("refs").join(&self.revision);
        let noted = std::fs::read_to_string(&reference).unwrap_or_else(|_| self.revision.clone());
        let known = Some(noted.trim()).filter(|commit| is_commit(commit));
        let path = |kind: &str, commit: &str| self.cache.join(kind).join(commit).join(name);
        if let Some(commit) = known {
            if path("snapshots", commit).is_file() {
                return Ok(Some(path("snapshots", commit)));
            } else if path(".no_exist", commit).exists() {
                return Ok(None);
            }
        }
        let is_cached =
            known.is_some_and(|commit| self.cache.join("snapshots").join(commit).is_dir());
        if is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]) {
            return match is_cached {
                true => Ok(None),
                false => {
                    Err(self.missing("it is not in the Hub's cache, and HF_HUB_OFFLINE is set"))
                }
            };
        }
        let answer =
            self.fetch(&self.revision, name).and_then(|answer| match (known, &answer.commit) {
                (Some(known), Some(commit)) if known != commit && known != UNKNOWN_COMMIT => {
                    self.fetch(known, name)
                }
                _ => Ok(answer),
            });
        let Answer { commit, file } = match answer {
            Ok(answer) => answer,
            // As in transformers, a cached model serves on a machine with no network or no token.
            Err(HubFailure::Unreachable(_)) if is_cached => return Ok(None),
            Err(HubFailure::Refused(status))
                if is_cached && matches!(status.as_u16(), 401 | 403) =>
            {
                return Ok(None);
            }
            Err(failure) => return Err(self.explain(failure, name)),
        };
        let commit = known.or(commit.as_deref());
        let Some(file) = file else {
            if let Some(commit) = commit {
                // Only to spare the next run a request.
                let _ = self.scratch().and_then(|empty| keep(empty, &path(".no_exist", commit)));
            }
            return Ok(None);
        };
        let commit = commit.unwrap_or(UNKNOWN_COMMIT);
        let store = || {
            keep(file, &path("snapshots", commit))?;
            if known.is_none() {
                let mut note = self.scratch()?;
                note.write_all(commit.as_bytes())?;
                keep(note, &reference)?;
            }
            Ok(Some(path("snapshots", commit)))
        };
        store().map_err(|cause| self.unwritable(cause))
    }

    fn scratch(&self) -> std::io::Result<NamedTempFile> {
        std::fs::create_dir_all(&self.cache)?;
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(&self.cache)
    }

    fn fetch(&self, revision: &str, name: &str) -> Result<Answer, HubFailure> {
        let path = self.name.split('/').chain(["resolve", revision]).chain(name.split('/'));
        let url = url_of(path).map_err(HubFailure::Other)?;
        let attempts = async {
            for attempt in 1..ATTEMPTS {
                match self.download(&url).await {
                    Err(HubFailure::Refused(status))
                        if status.is_server_error() || status == 429 =>
                    {
                        tokio::time::sleep(POLL * 4u32.pow(attempt)).await
                    }
                    outcome => return outcome,
                }
            }
            self.download(&url).await
        };
        let stopped = async {
            while self.cancel.check().is_ok() {
                tokio::time::sleep(POLL).await;
            }
        };
        // The caller may be inside another runtime.
        let outcome = on_own_thread(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(|cause| Error::io("start a download", cause))?;
            let outcome = runtime.block_on(async {
                tokio::select! {
                    outcome = attempts => Ok(outcome),
                    () = stopped => Err(Error::closed()),
                }
            });
            runtime.shutdown_timeout(POLL);
            outcome
        });
        outcome.map_err(HubFailure::Other)?
    }

    async fn download(&self, url: &Url) -> Result<Answer, HubFailure> {
        let (commit, mut response) = follow(url).await?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Ok(Answer { commit, file: None }),
            status => return Err(HubFailure::Refused(status)),
        }
        let unwritable = |cause| HubFailure::Other(self.unwritable(cause));
        let cut_short = |cause| {
            HubFailure::Other(Error::io(format_args!("download '{}'", self.name), reason(cause)))
        };
        let mut file = self.scratch().map_err(unwritable)?;
        while let Some(chunk) = response.chunk().await.map_err(cut_short)? {
            file.write_all(&chunk).map_err(unwritable)?;
        }
        Ok(Answer { commit, file: Some(file) })
    }

    fn missing(&self, why: impl std::fmt::Display) -> Error {
        Error::spec(format!("cannot read '{}': it is no local path, and {why}", self.name))
            .with_help("check the name; a private or gated model needs HF_TOKEN")
    }

    fn explain(&self, failure: HubFailure, name: &str) -> Error {
        let help = "try again, or name a local folder";
        match failure {
            HubFailure::Refused(status) if matches!(status.as_u16(), 401 | 403) => {
                self.missing(format!("the Hub answered {status}"))
            }
            HubFailure::Refused(status) => {
                let action = format!("fetch {name} of '{}'", self.name);
                Error::io(action, format!("the Hub answered {status}")).with_help(help)
            }
            HubFailure::Unreachable(cause) => {
                let error = self.missing(format_args!("the Hub cannot be reached: {cause}"));
                error.with_kind(ErrorKind::Io).with_help(help)
            }
            HubFailure::Other(error) => error,
        }
    }

    fn unwritable(&self, cause: std::io::Error) -> Error {
        Error::io(format_args!("write to {}", self.cache.display()), cause)
            .with_help("set HF_HOME to a folder that can be written")
    }
}

/// The last response, and the commit that the Hub named before it passed the request on.
async fn follow(first: &Url) -> Result<(Option<String>, Response), HubFailure> {
    let unreachable = |cause| HubFailure::Unreachable(reason(cause));
    let client = Client::builder().redirect(redirect::Policy::none());
    let client = client.connect_timeout(CONNECT_TIME).read_timeout(READ_TIME);
    let client = client.user_agent(concat!("sql-loader/", env!("CARGO_PKG_VERSION")));
    let client = client.build().map_err(unreachable)?;
    let (mut url, mut commit, mut token) = (first.clone(), None, token());
    for _ in 0..MAX_REDIRECTS {
        token = token.filter(|_| url.origin() == first.origin());
        let request = token.iter().fold(client.get(url.clone()), |it, token| it.bearer_auth(token));
        let response = request.send().await.map_err(unreachable)?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        commit = commit.or(header("x-repo-commit").filter(|it| is_commit(it)).map(String::from));
        let next = header("location").filter(|_| response.status().is_redirection());
        match next.and_then(|next| url.join(next).ok()) {
            Some(next) => url = next,
            None => return Ok((commit, response)),
        }
    }
    Err(HubFailure::Unreachable("it redirects without end".into()))
}

/// Without the URL, which may be signed.
fn reason(error: reqwest::Error) -> String {
    let error: &dyn std::error::Error = &error.without_url();
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// Whole or not at all, since other ranks may be reading.
fn keep(file: NamedTempFile, path: &Path) -> std::io::Result<()> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    Ok(file.persist(path).map(drop)?)
}

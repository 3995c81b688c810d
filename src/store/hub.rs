//! A dataset on the Hugging Face Hub, at one commit.

use std::collections::HashSet;

use futures::TryStreamExt;
use http::header::LINK;
use object_store::client::{HttpError, HttpRequest, HttpRequestBody};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::address::HubRepository;
use super::failure::{Lasting, StoreResult, status};
use super::hub_account::{is_commit, url_of};
use super::{Object, Store};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::MIB;
use crate::task::CancelToken;

const MAX_PAGE_BYTES: usize = 16 * MIB;

#[derive(Deserialize)]
struct HubRevision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    /// Git's hash of the file, or of its pointer, which stays the same from commit to commit.
    #[serde(default)]
    oid: String,
}

fn not_the_api(problem: impl std::fmt::Display) -> object_store::Error {
    Lasting { reason: format!("the Hub's answer {problem}"), help: "check HF_ENDPOINT" }.into()
}

impl Store {
    /// The commit that the revision names when it is first asked for.
    pub(super) fn commit(&self, cancel: &CancelToken) -> Result<&str> {
        if let Some(commit) = self.commit.get() {
            return Ok(commit);
        }
        let HubRepository { name, revision } = HubRepository::of(&self.bucket);
        let mut url = url_of(
            ["api", "datasets"].into_iter().chain(name.split('/')).chain(["revision", &revision]),
        )?;
        url.set_query(Some("expand=sha"));
        let found = self.ask::<HubRevision>(url, cancel)?.and_then(|(HubRevision { sha }, _)| {
            is_commit(&sha).then_some(sha).ok_or_else(|| not_the_api("names no commit"))
        });
        let commit = found.map_err(|cause| {
            let error = self.failure(format_args!("find {}", self.bucket), &cause);
            match status(&cause) {
                Some(401 | 403 | 404) => error.with_kind(ErrorKind::Spec).with_help(
                    "check the name and the revision; a private or gated dataset needs HF_TOKEN",
                ),
                _ => error,
            }
        })?;
        Ok(self.commit.get_or_init(|| commit))
    }

    /// As [`list`](Self::list). Without `is_recursive`, it stays in the prefix's last folder.
    pub(super) fn list_on_hub(
        &self,
        prefix: &str,
        (is_recursive, is_one_page): (bool, bool),
        cancel: &CancelToken,
        mut each: impl FnMut(Object) -> Result<()>,
    ) -> Result<()> {
        let (commit, name) = (self.commit(cancel)?, HubRepository::of(&self.bucket).name);
        let folders = prefix.rsplit_once('/').into_iter().flat_map(|(folder, _)| folder.split('/'));
        let mut url = url_of(
            ["api", "datasets"]
                .into_iter()
                .chain(name.split('/'))
                .chain(["tree", commit])
                .chain(folders),
        )?;
        url.set_query(is_recursive.then_some("recursive=true"));
        let failed = |cause| self.failure(format_args!("list {}", self.url(prefix)), &cause);
        let mut seen = HashSet::new();
        while seen.insert(url.clone()) {
            let (entries, next) = match self.ask::<Vec<TreeEntry>>(url, cancel)? {
                Err(cause) if status(&cause) == Some(404) && seen.len() == 1 => return Ok(()),
                page => page.map_err(failed)?,
            };
            for TreeEntry { kind, path, size, oid } in entries {
                if kind == "file" && path.starts_with(prefix) {
                    let version = if oid.is_empty() { commit.into() } else { oid };
                    each(Object {
                        key: path,
                        bytes: size,
                        version,
                        modified: std::time::UNIX_EPOCH,
                    })?;
                }
            }
            let Some(next) = next.filter(|_| !is_one_page) else { return Ok(()) };
            url = next;
        }
        Err(failed(not_the_api("repeats a page, and would never end")))
    }

    /// An answer of the Hub's API, and the URL of its next page.
    fn ask<T: DeserializeOwned + Send + 'static>(
        &self,
        url: Url,
        cancel: &CancelToken,
    ) -> Result<StoreResult<(T, Option<Url>)>> {
        let uri: http::Uri = url.as_str().parse().map_err(Error::setting)?;
        let answer = self.start(move |client| {
            let (url, mut request) = (url.clone(), HttpRequest::new(HttpRequestBody::empty()));
            *request.uri_mut() = uri.clone();
            async move {
                let failed = |cause: HttpError| object_store::Error::Generic {
                    store: "client",
                    source: cause.into(),
                };
                let hub = client.hub.ok_or_else(|| not_the_api("cannot be asked for"))?;
                let (head, body) = hub.execute(request).await.map_err(failed)?.into_parts();
                let (mut json, mut body) = (Vec::new(), body.bytes_stream());
                while let Some(chunk) = body.try_next().await.map_err(failed)? {
                    json.extend_from_slice(&chunk);
                    if json.len() > MAX_PAGE_BYTES {
                        return Err(not_the_api("is over 16 MiB"));
                    }
                }
                let answer = serde_json::from_slice(&json)
                    .map_err(|_| not_the_api("is not the JSON of its API"))?;
                let mut links =
                    head.headers.get_all(LINK).into_iter().filter_map(|it| it.to_str().ok());
                Ok((answer, links.find_map(|links| url.join(next_link(links)?).ok())))
            }
        });
        answer?.wait(cancel)
    }
}

/// From a header such as `<https://…>; rel="next"`.
fn next_link(header: &str) -> Option<&str> {
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, about)| about.replace('"', "").contains("rel=next")).map(|(url, _)| url)
}

//! S3, Google Cloud Storage, Azure, HTTP and the Hugging Face Hub, behind calls that block.

mod address;
mod aws_credentials;
mod aws_profile;
mod blocks;
mod client;
mod config;
mod copy;
mod failure;
mod hub;
pub(crate) mod hub_account;
mod hub_client;
mod listing;
mod remote_dir;
mod session;
mod transport;
mod web;

use std::collections::HashSet;
use std::fmt::Display;
use std::future::Future;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use object_store::list::PaginatedListOptions;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::secrets::hide_secrets;
use crate::task::CancelToken;
pub(crate) use address::is_url;
use address::{Address, Service};
pub(crate) use blocks::{Blocks, ObjectReader, ObjectVersion, RemoteFile, SmallFile, changed};
use client::Client;
use config::Config;
pub(crate) use config::StoreOptions;
use copy::SpilledCopy;
use failure::{StoreResult, status};
use listing::ListingRequest;
pub(crate) use remote_dir::{FileInfo, RemoteDir};
use session::{LazySession, Pending};

/// A bucket, a dataset on the Hub, or one file on a web server.
pub(crate) struct Store {
    service: Service,
    /// The URL, which for a web server may hold secrets.
    bucket: String,
    config: Config,
    /// Shared by the stores of one table.
    session: Arc<LazySession>,
    /// The file of a web server that cannot give ranges of one version.
    copy: OnceLock<SpilledCopy>,
    /// On the Hub, the one that all listings and reads are of.
    commit: OnceLock<String>,
}

/// An object as it was listed.
pub(crate) struct Object {
    pub key: String,
    pub bytes: u64,
    pub version: String,
    pub modified: SystemTime,
}

impl From<ObjectMeta> for Object {
    fn from(meta: ObjectMeta) -> Self {
        Self {
            version: version(&meta),
            key: meta.location.to_string(),
            bytes: meta.size,
            modified: meta.last_modified.into(),
        }
    }
}

/// The ETag, which a listing may give without its quotes, or else the time of change.
fn version(meta: &ObjectMeta) -> String {
    match &meta.e_tag {
        Some(tag) => tag.replace('"', ""),
        None => format!("@{}", meta.last_modified.timestamp()),
    }
}

impl Store {
    /// The store that `url` is in, and the key or glob that it names there.
    pub fn open<'a>(
        url: &'a str,
        options: &StoreOptions,
        opened: &mut Vec<Arc<Self>>,
    ) -> Result<(Arc<Self>, &'a str)> {
        let Address { service, bucket, key } = Address::parse(url)?;
        if let Some(store) = opened.iter().find(|store| store.bucket == bucket) {
            return Ok((Arc::clone(store), key));
        }
        let store = Arc::new(Self {
            service,
            bucket: bucket.into(),
            config: Config::new(service, bucket, options, &config::environment())?,
            session: opened.first().map_or_else(Arc::default, |store| Arc::clone(&store.session)),
            copy: OnceLock::new(),
            commit: OnceLock::new(),
        });
        opened.push(Arc::clone(&store));
        Ok((store, key))
    }

    pub fn is_web(&self) -> bool {
        self.service == Service::Http
    }

    pub fn is_hub(&self) -> bool {
        self.service == Service::Hub
    }

    /// False only for a URL on a web server.
    pub fn can_list(path: &str) -> bool {
        !Address::parse(path).is_ok_and(|address| address.service == Service::Http)
    }

    /// The URL of a key in a bucket.
    pub fn url(&self, key: &str) -> String {
        format!("{}/{key}", self.bucket)
    }

    fn start<T: Send + 'static, F: Future<Output = StoreResult<T>> + Send>(
        &self,
        attempt: impl Fn(Client) -> F + Send + 'static,
    ) -> Result<Pending<T>> {
        let pending = self.session.with(|session| {
            let client = session.client(self.service, &self.bucket, &self.config)?;
            Ok(session.request(client, attempt))
        });
        pending.map_err(|cause| {
            self.failure(format_args!("connect to {}", hide_secrets(&self.bucket)), &cause)
        })
    }

    fn path(&self, key: &str) -> Result<Path> {
        let key = if self.is_web() { "" } else { key };
        let whole = self.commit.get().map_or(key.into(), |commit| format!("{commit}/{key}"));
        // A path loses its outer slashes, and would then name another object.
        Path::parse(&whole).ok().filter(|path| path.as_ref() == whole).ok_or_else(|| {
            Error::spec(format!(
                "cannot use {}: its key has //, a level named . or .., or a control character",
                self.url(key)
            ))
            .with_help("copy the object to a plain key, or use a glob that leaves it out")
        })
    }

    /// The object at `key`, if there is one.
    pub fn find(&self, key: &str, cancel: &CancelToken) -> Result<Option<Object>> {
        if self.is_hub() {
            let mut found = None;
            self.list_on_hub(key, (false, false), cancel, |object| {
                found = found.take().or((object.key == key).then_some(object));
                Ok(())
            })?;
            return Ok(found);
        }
        let path = self.path(key)?;
        let head = self.start(move |client| {
            let path = path.clone();
            async move { client.objects.head(&path).await }
        });
        match head?.wait(cancel)? {
            Ok(meta) => Ok(Some(meta.into())),
            Err(cause) if status(&cause) == Some(404) => Ok(None),
            Err(cause) => Err(self.failure(format_args!("read {}", self.url(key)), &cause)),
        }
    }

    /// Gives `each` the objects whose keys start with `prefix`, up to `most` if that is given.
    /// The markers of folders are left out.
    pub fn list(
        &self,
        prefix: &str,
        most: Option<usize>,
        cancel: &CancelToken,
        mut each: impl FnMut(Object) -> Result<()>,
    ) -> Result<()> {
        if self.is_hub() {
            return self.list_on_hub(prefix, (true, most.is_some()), cancel, each);
        }
        let failed = |cause| self.failure(format_args!("list {}", self.url(prefix)), &cause);
        let (mut page_token, mut seen_tokens) = (None, HashSet::new());
        loop {
            let (start, token) = (prefix.to_owned(), page_token.take());
            let page = self.start(move |client| {
                let mut options = PaginatedListOptions {
                    page_token: token.clone(),
                    max_keys: most,
                    ..Default::default()
                };
                options.extensions.insert(ListingRequest);
                let start = start.clone();
                async move {
                    client
                        .cloud()?
                        .list_paginated(Some(&*start).filter(|it| !it.is_empty()), options)
                        .await
                }
            });
            let page = page?.wait(cancel)?.map_err(failed)?;
            for meta in page.result.objects {
                let key = listing::unescape_key(meta.location.as_ref());
                if !key.ends_with('/') {
                    each(Object { key, ..meta.into() })?;
                }
            }
            page_token = page.page_token.filter(|token| !token.is_empty() && most.is_none());
            let Some(token) = &page_token else { return Ok(()) };
            if !seen_tokens.insert(xxh3_64(token.as_bytes())) {
                return Err(failed(listing::broken("repeats a page, and would never end").into()));
            }
        }
    }

    fn failure(&self, action: impl Display, cause: &object_store::Error) -> Error {
        let error = failure::explain(action, cause, &self.config.secrets());
        match status(cause) {
            Some(401 | 403) if self.is_hub() => error.with_help(
                "a private or gated dataset needs HF_TOKEN, of an account that has access",
            ),
            _ => error,
        }
    }
}

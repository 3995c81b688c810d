//! S3, Google Cloud Storage, Azure and HTTP, through object_store, behind calls that block.

mod address;
mod blocks;
mod config;
mod remote_dir;
mod session;
mod web;

use std::fmt::Display;
use std::future::Future;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use object_store::list::PaginatedListOptions;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use crate::error::{Error, Result};
use crate::memory::Extent;
use crate::secrets::hide_secrets;
use crate::task::CancelToken;
pub(crate) use address::is_url;
use address::{Address, Service};
pub(crate) use blocks::{Blocks, ObjectReader, ObjectVersion, RemoteFile, SmallFile, changed};
use config::Config;
pub(crate) use config::StoreOptions;
pub(crate) use remote_dir::{FileInfo, RemoteDir};
use session::{Client, LazySession, Pending, StoreResult};

/// A bucket, or one file on a web server.
pub(crate) struct Store {
    service: Service,
    /// The URL, which for a web server may hold secrets.
    bucket: String,
    config: Config,
    /// Shared by the stores of one table.
    session: Arc<LazySession>,
    /// The file of a web server that cannot give ranges of one version.
    copy: OnceLock<Extent>,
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
            config: Config::new(service, options, &config::environment())?,
            session: opened.first().map_or_else(Arc::default, |store| Arc::clone(&store.session)),
            copy: OnceLock::new(),
        });
        opened.push(Arc::clone(&store));
        Ok((store, key))
    }

    pub fn is_web(&self) -> bool {
        self.service == Service::Http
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
        Path::parse(if self.is_web() { "" } else { key })
            .map_err(|cause| Error::spec(format!("{} is not a valid key: {cause}", self.url(key))))
    }

    /// The object at `key`, if there is one.
    pub fn find(&self, key: &str, cancel: &CancelToken) -> Result<Option<Object>> {
        let path = self.path(key)?;
        let head = self.start(move |client| {
            let path = path.clone();
            async move { client.objects.head(&path).await }
        });
        match head?.wait(cancel)? {
            Ok(meta) => Ok(Some(meta.into())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(self.failure(format_args!("read {}", self.url(key)), &cause)),
        }
    }

    /// Gives `each` the objects whose keys start with `prefix`, up to `most` if that is given.
    pub fn list(
        &self,
        prefix: &str,
        most: Option<usize>,
        cancel: &CancelToken,
        mut each: impl FnMut(Object) -> Result<()>,
    ) -> Result<()> {
        let mut page_token = None;
        loop {
            let (start, token) = (prefix.to_owned(), page_token.take());
            let page = self.start(move |client| {
                let options = PaginatedListOptions {
                    page_token: token.clone(),
                    max_keys: most,
                    ..Default::default()
                };
                let start = start.clone();
                async move {
                    client
                        .cloud()?
                        .list_paginated(Some(&*start).filter(|it| !it.is_empty()), options)
                        .await
                }
            });
            let page = page?
                .wait(cancel)?
                .map_err(|cause| self.failure(format_args!("list {}", self.url(prefix)), &cause))?;
            page.result.objects.into_iter().try_for_each(|meta| each(meta.into()))?;
            page_token = page.page_token.filter(|token| !token.is_empty() && most.is_none());
            if page_token.is_none() {
                return Ok(());
            }
        }
    }

    /// The client's own message holds URLs and the server's reply, either of which may hold
    /// secrets.
    fn failure(&self, action: impl Display, cause: &object_store::Error) -> Error {
        let (text, status) = (cause.to_string(), session::status(cause));
        let code =
            text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|it| it.0);
        let code =
            code.filter(|code| code.len() < 64 && code.bytes().all(|it| it.is_ascii_alphabetic()));
        let mut reason = match (status, code) {
            (Some(status), Some(code)) => format!("the server answered {status} ({code})"),
            (Some(status), None) => format!("the server answered {status}"),
            _ => hide_secrets(
                &session::causes(cause).last().map_or(text.clone(), ToString::to_string),
            )
            .into_owned(),
        };
        for secret in self.config.secrets() {
            reason = reason.replace(&secret, "***");
        }
        let error = Error::io(action, reason);
        match status {
            _ if text.contains("without LOCATION")
                || code == Some("AuthorizationHeaderMalformed") =>
            {
                error.with_help("name the bucket's region, in AWS_REGION or the option region")
            }
            Some(401 | 403) => {
                error.with_help("check that the credentials are current, and allow this")
            }
            Some(404) => error.with_kind(crate::ErrorKind::Spec),
            _ => error,
        }
    }
}

//! A folder in a store that is written as well as read, for the cache.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use object_store::path::Path;
use object_store::{GetOptions, MultipartId, ObjectStoreExt, PutMode};

use super::Store;
use super::blocks::whole_body;
use super::client::Client;
use super::config::StoreOptions;
use super::failure::{StoreResult, in_time, may_pass, status};
use crate::error::{Error, Result};
use crate::memory::{Kind, MIB, Pool};
use crate::secrets::hide_secrets;
use crate::task::CancelToken;

const PART_BYTES: u64 = 8 * MIB as u64;
/// S3 takes 10,000 parts.
const MOST_PARTS: u64 = 9000;
const UPLOAD: &str = "a part of the snapshot's upload";

#[derive(Clone)]
pub(crate) struct RemoteDir {
    store: Arc<Store>,
    pool: Arc<Pool>,
    folder: String,
}

pub(crate) struct FileInfo {
    pub name: String,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl RemoteDir {
    pub fn open(url: &str, pool: &Arc<Pool>) -> Result<Self> {
        let (store, key) = Store::open(url, &StoreOptions::default(), &mut Vec::new())?;
        if store.is_web() || store.is_hub() {
            return Err(Error::setting(format!("{} cannot hold a cache", hide_secrets(url)))
                .with_help("name a folder, or an s3://, gs:// or az:// URL"));
        }
        let folder = key.trim_end_matches('/');
        Ok(Self {
            store,
            pool: Arc::clone(pool),
            folder: if folder.is_empty() { String::new() } else { format!("{folder}/") },
        })
    }

    pub fn subfolder(&self, name: &str) -> Self {
        Self { folder: format!("{}{name}/", self.folder), ..self.clone() }
    }

    pub fn url(&self, name: &str) -> String {
        self.store.url(&format!("{}{name}", self.folder))
    }

    fn path(&self, name: &str) -> Result<Path> {
        self.store.path(&format!("{}{name}", self.folder))
    }

    /// Makes one request about `name`. `verb` completes "cannot … it".
    fn call<T: Send + 'static, F: Future<Output = StoreResult<T>> + Send>(
        &self,
        verb: &str,
        name: &str,
        cancel: &CancelToken,
        attempt: impl Fn(Client, Path) -> F + Send + 'static,
    ) -> Result<T> {
        let path = self.path(name)?;
        let outcome =
            self.store.start(move |client| attempt(client, path.clone()))?.wait(cancel)?;
        outcome
            .map_err(|cause| self.store.failure(format_args!("{verb} {}", self.url(name)), &cause))
    }

    /// The objects whose names start with `prefix`.
    pub fn items(&self, prefix: &str, cancel: &CancelToken) -> Result<Vec<FileInfo>> {
        let mut items = Vec::new();
        self.store.list(&format!("{}{prefix}", self.folder), None, cancel, |object| {
            let name = object.key.strip_prefix(&self.folder).filter(|name| !name.contains('/'));
            items.extend(name.map(|name| FileInfo {
                name: name.into(),
                bytes: object.bytes,
                modified: object.modified,
            }));
            Ok(())
        })?;
        Ok(items)
    }

    /// The contents of an object that is small enough to hold, if it is there.
    pub fn read(&self, name: &str, cancel: &CancelToken) -> Result<Option<Bytes>> {
        let room = self.pool.budget().pool_bytes as u64 / 4;
        let found = self.call("read", name, cancel, move |client, path| async move {
            match client.objects.get(&path).await {
                Err(cause) if status(&cause) == Some(404) => Ok(Ok(None)),
                Ok(response) if response.meta.size > room => Ok(Err(response.meta.size as usize)),
                response => Ok(Ok(Some(response?.bytes().await?))),
            }
        })?;
        found.map_err(|bytes| self.pool.refusal(4 * bytes, 0, &self.url(name)))
    }

    pub fn write(&self, name: &str, contents: Bytes, cancel: &CancelToken) -> Result<()> {
        self.call("write", name, cancel, move |client, path| {
            let contents = contents.clone();
            async move { client.objects.put(&path, contents.into()).await.map(drop) }
        })
    }

    /// Writes a small object unless there is one, and gives what is there then.
    pub fn write_if_absent(
        &self,
        name: &str,
        contents: Bytes,
        cancel: &CancelToken,
    ) -> Result<Option<Bytes>> {
        self.call("write", name, cancel, move |client, path| {
            let contents = contents.clone();
            async move {
                match client.objects.put_opts(&path, contents.into(), PutMode::Create.into()).await
                {
                    // Each store has its own way to say that one is there.
                    Err(cause)
                        if matches!(status(&cause), Some(304 | 409 | 412)) && !may_pass(&cause) =>
                    {
                        Ok(())
                    }
                    other => other.map(drop),
                }
            }
        })?;
        self.read(name, cancel)
    }

    /// Writes `name` with new contents once every `period`, until the result is dropped.
    pub fn keep_fresh(
        &self,
        name: &str,
        token: &str,
        period: Duration,
    ) -> Result<impl Send + use<>> {
        let (path, token) = (self.path(name)?, token.to_owned());
        self.store.start(move |client| {
            let (path, token) = (path.clone(), token.clone());
            async move {
                for beat in 0u64.. {
                    tokio::time::sleep(period).await;
                    // A beat that is lost costs at worst a second build.
                    let _ = client.objects.put(&path, format!("{token} {beat}").into()).await;
                }
                Ok(())
            }
        })
    }

    pub fn remove(&self, names: &[impl AsRef<str>], cancel: &CancelToken) -> Result<()> {
        const AT_ONCE: usize = 256;
        let start = |name: &str| {
            let path = self.path(name)?;
            self.store.start(move |client| {
                let path = path.clone();
                async move {
                    match client.objects.delete(&path).await {
                        Err(cause) if status(&cause) == Some(404) => Ok(()),
                        other => other,
                    }
                }
            })
        };
        names.chunks(AT_ONCE).try_for_each(|names| {
            let started: Vec<_> = names.iter().map(|name| start(name.as_ref())).collect();
            names.iter().zip(started).try_for_each(|(name, pending)| {
                let url = self.url(name.as_ref());
                pending?
                    .wait(cancel)?
                    .map_err(|cause| self.store.failure(format_args!("remove {url}"), &cause))
            })
        })
    }

    /// Starts reading `range` of `name`. The answer is `None` if the object is gone, or too short.
    pub fn request(
        &self,
        name: &str,
        range: Range<u64>,
    ) -> Result<impl FnOnce(&CancelToken) -> Result<Option<Vec<u8>>> + Send + use<>> {
        let (path, store, url) = (self.path(name)?, Arc::clone(&self.store), self.url(name));
        let pending = self.store.start(move |client| {
            let (path, range) = (path.clone(), range.clone());
            in_time(async move {
                let options =
                    GetOptions { range: Some(range.clone().into()), ..Default::default() };
                let response = client.objects.get_opts(&path, options).await?;
                match response.range == range {
                    true => {
                        whole_body(response, (range.end - range.start) as usize).await.map(Some)
                    }
                    false => Ok(None),
                }
            })
        })?;
        Ok(move |cancel: &CancelToken| match pending.wait(cancel)? {
            Err(cause) if matches!(status(&cause), Some(404 | 416)) => Ok(None),
            outcome => outcome.map_err(|cause| store.failure(format_args!("read {url}"), &cause)),
        })
    }

    /// Stores `len` bytes, which `read` gives in order.
    pub fn upload(
        &self,
        name: &str,
        len: u64,
        cancel: &CancelToken,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if len <= PART_BYTES {
            let _memory = self.pool.reserve(Kind::Shuffle, len as usize, UPLOAD)?;
            let mut bytes = vec![0; len as usize];
            read(&mut bytes)?;
            return self.write(name, bytes.into(), cancel);
        }
        let id = self.call("write", name, cancel, |client, path| async move {
            client.cloud()?.create_multipart(&path).await
        })?;
        self.upload_parts(name, &id, len, cancel, read).inspect_err(|_| {
            let id = id.clone();
            let _ = self.call("write", name, cancel, move |client, path| {
                let id = id.clone();
                async move { client.cloud()?.abort_multipart(&path, &id).await }
            });
        })
    }

    fn upload_parts(
        &self,
        name: &str,
        id: &MultipartId,
        len: u64,
        cancel: &CancelToken,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        const IN_FLIGHT: usize = 3;
        let part_bytes = PART_BYTES.max(len.div_ceil(MOST_PARTS));
        let failed = |cause| self.store.failure(format_args!("write {}", self.url(name)), &cause);
        let mut starts = (0..len).step_by(part_bytes as usize).enumerate();
        let (mut sending, mut parts) = (VecDeque::new(), Vec::new());
        loop {
            while sending.len() < IN_FLIGHT
                && let Some((index, start)) = starts.next()
            {
                let size = part_bytes.min(len - start) as usize;
                let reservation = self.pool.reserve(Kind::Shuffle, size, UPLOAD)?;
                let mut bytes = vec![0; size];
                read(&mut bytes)?;
                let (bytes, path, id) = (Bytes::from(bytes), self.path(name)?, id.clone());
                let pending = self.store.start(move |client| {
                    let (bytes, path, id) = (bytes.clone(), path.clone(), id.clone());
                    async move { client.cloud()?.put_part(&path, &id, index, bytes.into()).await }
                })?;
                sending.push_back((pending, reservation));
            }
            let Some((pending, _reservation)) = sending.pop_front() else { break };
            parts.push(pending.wait(cancel)?.map_err(failed)?);
        }
        let id = id.clone();
        self.call("write", name, cancel, move |client, path| {
            let (id, parts) = (id.clone(), parts.clone());
            async move {
                match client.cloud()?.complete_multipart(&path, &id, parts).await {
                    // An earlier attempt may have succeeded, and lost only its response.
                    Err(cause) if status(&cause) == Some(404) => {
                        client.objects.head(&path).await.map(drop)
                    }
                    other => other.map(drop),
                }
            }
        })
    }
}

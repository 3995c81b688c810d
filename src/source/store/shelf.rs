//! A folder in a store that is written as well as read, for the cache.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use object_store::path::Path;
use object_store::{MultipartId, ObjectStoreExt, PutMode};

use super::session::{Client, Outcome};
use super::{Store, hide_secrets};
use crate::error::{Error, Result};
use crate::memory::{Kind, MIB};
use crate::source::file::{Root, SourceFile, Stretch};
use crate::source::options::Options;
use crate::work::Work;

const PART_BYTES: u64 = 8 * MIB as u64;
/// S3 takes 10,000 parts.
const MOST_PARTS: u64 = 9000;
const MOST_NOTE_BYTES: u64 = MIB as u64;

pub(crate) struct Shelf {
    store: Arc<Store>,
    folder: String,
}

pub(crate) struct Item {
    pub name: String,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl Shelf {
    pub fn open(url: &str) -> Result<Self> {
        let (store, key) = Store::open(url, Options(&BTreeMap::new()), &mut Vec::new())?;
        if store.is_web() {
            return Err(Error::setting(format!("{} cannot hold a cache", hide_secrets(url)))
                .with_help("name a folder, or an s3://, gs:// or az:// URL"));
        }
        let folder = key.trim_end_matches('/');
        Ok(Self {
            store,
            folder: if folder.is_empty() { String::new() } else { format!("{folder}/") },
        })
    }

    pub fn url(&self, name: &str) -> String {
        self.store.url(&format!("{}{name}", self.folder))
    }

    fn path(&self, name: &str) -> Result<Path> {
        self.store.path(&format!("{}{name}", self.folder))
    }

    /// Makes one request about `name`. `verb` completes "cannot … it".
    fn call<T: Send + 'static, F: Future<Output = Outcome<T>> + Send>(
        &self,
        verb: &str,
        name: &str,
        work: &Work,
        attempt: impl Fn(Client, Path) -> F + Send + 'static,
    ) -> Result<T> {
        let path = self.path(name)?;
        let outcome = self.store.start(move |client| attempt(client, path.clone()))?.wait(work)?;
        outcome
            .map_err(|cause| self.store.failure(format_args!("{verb} {}", self.url(name)), &cause))
    }

    pub fn items(&self, work: &Work) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        self.store.list(&self.folder, None, work, |object| {
            let name = object.key.strip_prefix(&self.folder).filter(|name| !name.contains('/'));
            items.extend(name.map(|name| Item {
                name: name.into(),
                bytes: object.bytes,
                modified: object.modified,
            }));
            Ok(())
        })?;
        Ok(items)
    }

    /// The contents of a small object, if it is there. One that is not small counts as empty.
    pub fn note(&self, name: &str, work: &Work) -> Result<Option<Bytes>> {
        self.call("read", name, work, |client, path| async move {
            match client.objects.get(&path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Ok(response) if response.meta.size > MOST_NOTE_BYTES => Ok(Some(Bytes::new())),
                response => response?.bytes().await.map(Some),
            }
        })
    }

    /// Writes a small object unless there is one, and gives what is there then.
    pub fn note_if_absent(
        &self,
        name: &str,
        contents: Bytes,
        work: &Work,
    ) -> Result<Option<Bytes>> {
        self.call("write", name, work, move |client, path| {
            let contents = contents.clone();
            async move {
                match client.objects.put_opts(&path, contents.into(), PutMode::Create.into()).await
                {
                    Err(
                        object_store::Error::AlreadyExists { .. }
                        | object_store::Error::Precondition { .. },
                    ) => Ok(()),
                    other => other.map(drop),
                }
            }
        })?;
        self.note(name, work)
    }

    /// Writes `name` with new contents once every `period`, until the result is dropped.
    pub fn keep_fresh(
        &self,
        name: &str,
        token: &str,
        period: Duration,
    ) -> Result<impl Sized + use<>> {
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

    pub fn remove(&self, name: &str, work: &Work) -> Result<()> {
        self.call("remove", name, work, |client, path| async move {
            match client.objects.delete(&path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                other => other,
            }
        })
    }

    /// Gives `each` the contents of `name` in order, and says whether it is there.
    pub fn download(
        &self,
        name: &str,
        work: &Work,
        mut each: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<bool> {
        let Some(object) = self.store.find(&format!("{}{name}", self.folder), work)? else {
            return Ok(false);
        };
        let (store, key) = (Some(Arc::clone(&self.store)), self.folder.clone());
        let root = Root {
            location: self.url(""),
            spelled: self.url(""),
            branch: String::new(),
            store,
            key,
        };
        let file = SourceFile {
            root: root.into(),
            name: name.into(),
            bytes: object.bytes,
            version: object.version.into(),
        };
        let mut stretch = Stretch::new(&Arc::new(file).open(work)?, 0..object.bytes, 1);
        for start in (0..object.bytes).step_by(MIB) {
            each(start, &stretch.read(start..object.bytes.min(start + MIB as u64), "a part")?)?;
        }
        Ok(true)
    }

    /// Stores the first `len` bytes of `file`, which `each` also sees in order.
    pub fn upload(
        &self,
        name: &str,
        file: &File,
        len: u64,
        work: &Work,
        each: impl FnMut(&[u8]),
    ) -> Result<()> {
        let id = self.call("write", name, work, |client, path| async move {
            client.cloud()?.create_multipart(&path).await
        })?;
        self.upload_parts(name, &id, file, len, work, each).inspect_err(|_| {
            let id = id.clone();
            let _ = self.call("write", name, work, move |client, path| {
                let id = id.clone();
                async move { client.cloud()?.abort_multipart(&path, &id).await }
            });
        })
    }

    fn upload_parts(
        &self,
        name: &str,
        id: &MultipartId,
        file: &File,
        len: u64,
        work: &Work,
        mut each: impl FnMut(&[u8]),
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
                let reservation =
                    work.pool.reserve(Kind::Shuffle, size, "a part of the snapshot's upload")?;
                let mut bytes = vec![0; size];
                file.read_exact_at(&mut bytes, start)
                    .map_err(|cause| Error::io("read the snapshot", cause))?;
                each(&bytes);
                let (bytes, path, id) = (Bytes::from(bytes), self.path(name)?, id.clone());
                let pending = self.store.start(move |client| {
                    let (bytes, path, id) = (bytes.clone(), path.clone(), id.clone());
                    async move { client.cloud()?.put_part(&path, &id, index, bytes.into()).await }
                })?;
                sending.push_back((pending, reservation));
            }
            let Some((pending, _reservation)) = sending.pop_front() else { break };
            parts.push(pending.wait(work)?.map_err(failed)?);
        }
        let id = id.clone();
        self.call("write", name, work, move |client, path| {
            let (id, parts) = (id.clone(), parts.clone());
            async move {
                match client.cloud()?.complete_multipart(&path, &id, parts).await {
                    // An earlier attempt may have succeeded, and lost only its response.
                    Err(object_store::Error::NotFound { .. }) => {
                        client.objects.head(&path).await.map(drop)
                    }
                    other => other.map(drop),
                }
            }
        })
    }
}

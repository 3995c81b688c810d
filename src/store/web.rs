//! One file on a web server.

use std::sync::Arc;

use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStoreExt};
use url::Url;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::session::{in_time, status};
use super::{Object, Store, version};
use crate::error::{Error, Result};
use crate::memory::Spill;
use crate::secrets::hide_secrets;
use crate::task::CancelToken;

impl Store {
    /// The file, with its URL for a key, but for any password and query.
    pub fn find_on_web(&self, spill: &Arc<Spill>, cancel: &CancelToken) -> Result<Object> {
        let wrong = |cause| {
            Error::spec(format!("'{}' is not a valid URL: {cause}", hide_secrets(&self.bucket)))
        };
        let url = Url::parse(&self.bucket).map_err(wrong)?;
        let key = format!("{}{}", url.origin().ascii_serialization(), url.path());
        if url.path().ends_with('/') && url.query().is_none() || url.path().contains('*') {
            return Err(Error::spec(format!("'{key}' names a folder or a glob, and a web server has no listing"))
                .with_help("name the files in a list, as in read_parquet(['https://…/a.parquet', 'https://…/b.parquet'])"));
        }
        // A signed URL allows GET but not HEAD.
        let probe = self.start(|client| async move {
            let options = GetOptions { range: Some((0..1).into()), ..GetOptions::default() };
            Ok(in_time(client.objects.get_opts(&Path::default(), options)).await?.meta)
        });
        let failed = |cause| self.failure(format_args!("read {key}"), &cause);
        match probe?.wait(cancel)? {
            Ok(meta) if meta.e_tag.is_some() || meta.last_modified.timestamp() != 0 => {
                // The query may choose the file, so all of it counts but a signature's parts.
                let is_signed =
                    url.query_pairs().any(|(name, _)| name == "sig" || name.ends_with("Signature"));
                let query = url.query().filter(|_| !is_signed);
                let choice = query.map_or(String::new(), |query| {
                    format!("\n{:08x}", xxh3_64(query.as_bytes()) as u32)
                });
                return Ok(Object { version: version(&meta) + &choice, key, ..meta.into() });
            }
            Ok(_) | Err(object_store::Error::NotSupported { .. }) => {}
            Err(cause) if status(&cause) == Some(416) => {}
            Err(cause) => return Err(failed(cause)),
        }

        let spill = Arc::clone(spill);
        let download = self.start(move |client| {
            let spill = Arc::clone(&spill);
            async move {
                let response = in_time(client.objects.get(&Path::default())).await?;
                let (bytes, mut body) = (response.meta.size, response.into_stream());
                let (mut written, mut hash) = (0, Xxh3::new());
                let mut extent = spill.allocate(bytes);
                while let Ok(copy) = &extent
                    && let Some(chunk) = in_time(body.try_next()).await?
                {
                    hash.update(&chunk);
                    extent = copy.write(written, &chunk).and(extent);
                    written += chunk.len() as u64;
                }
                Ok(extent.map(|extent| (extent, bytes, hash.digest128())))
            }
        });
        let (extent, bytes, hash) = download?.wait(cancel)?.map_err(failed)??;
        self.copy.get_or_init(|| extent);
        Ok(Object { key, bytes, version: format!("{hash:032x}"), modified: std::time::UNIX_EPOCH })
    }
}

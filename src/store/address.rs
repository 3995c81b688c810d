//! The parts of a URL, and how it is shown without its secrets.

use std::sync::LazyLock;

use regex::Regex;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Service {
    S3,
    Gcs,
    Azure,
    Http,
    /// Hugging Face's.
    Hub,
}

pub(super) struct Address<'a> {
    pub service: Service,
    /// The scheme and the bucket, with no slash after them. For HTTP, the whole URL.
    pub bucket: &'a str,
    /// As it is written: a key is not percent-decoded.
    pub key: &'a str,
}

pub(crate) fn is_url(path: &str) -> bool {
    let is_scheme =
        |scheme: &str| scheme.len() > 1 && scheme.bytes().all(|it| it.is_ascii_alphanumeric());
    path.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme) && scheme != "file")
}

const DATASETS: &str = "hf://datasets/";

/// What the bucket of a dataset on the Hub names.
pub(super) struct HubRepository<'a> {
    /// With its owner.
    pub name: &'a str,
    pub revision: String,
}

impl<'a> HubRepository<'a> {
    pub fn of(bucket: &'a str) -> Self {
        let rest = bucket.trim_start_matches(DATASETS);
        let (name, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let revision = match revision {
            // As DuckDB spells the Hub's own conversion.
            "~parquet" => "refs/convert/parquet".into(),
            _ => percent_encoding::percent_decode_str(revision).decode_utf8_lossy().into(),
        };
        Self { name, revision }
    }
}

impl<'a> Address<'a> {
    fn on_hub(url: &'a str) -> Result<Self> {
        static BUCKET: LazyLock<Regex> = LazyLock::new(|| {
            let (word, revision) = (r"\w[\w.-]*", r"refs/convert/\w+|refs/pr/\d+|[\w~][\w.%~-]*");
            let pattern = format!("(?-u)^({DATASETS}{word}/{word}(?:@(?:{revision}))?)(?:/|$)");
            Regex::new(&pattern).expect("the pattern is fixed")
        });
        let found =
            BUCKET.captures(url).and_then(|it| it.get(1).map(|own| (own, it.get_match().end())));
        let (bucket, end) = found.ok_or_else(|| {
            Error::spec(format!("'{url}' does not name a dataset on the Hub"))
                .with_help("write hf://datasets/owner/name/glob, with any @revision after the name")
        })?;
        Ok(Self { service: Service::Hub, bucket: bucket.as_str(), key: &url[end..] })
    }

    pub fn parse(url: &'a str) -> Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let service = match scheme {
            "s3" | "s3a" => Service::S3,
            "gs" => Service::Gcs,
            "az" | "azure" | "abfs" | "abfss" => Service::Azure,
            "http" | "https" => return Ok(Self { service: Service::Http, bucket: url, key: "" }),
            "hf" => return Self::on_hub(url),
            _ => {
                return Err(Error::spec(format!(
                    "{scheme}:// is not a kind of URL that can be read"
                ))
                .with_help("use s3://, gs://, az://, abfss://, hf://, http:// or https://"));
            }
        };
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        // As joining `s3://bucket/` and `/key` gives.
        let key = key.strip_prefix('/').unwrap_or(key);
        let is_allowed = |it: u8| {
            it.is_ascii_alphanumeric()
                || b"-._".contains(&it)
                || (it == b'@' && service == Service::Azure)
        };
        let has_signature = key.contains("?")
            && key
                .rsplit('?')
                .next()
                .is_some_and(|query| query.contains("sig=") || query.contains("Signature="));
        if bucket.is_empty() || !bucket.bytes().all(is_allowed) || has_signature {
            return Err(Error::spec(format!(
                "this {scheme}:// URL must name a bucket and a key, and no credentials"
            ))
            .with_help("give credentials in the environment, or use a signed https:// URL"));
        }
        Ok(Self { service, bucket: &url[..scheme.len() + "://".len() + bucket.len()], key })
    }
}

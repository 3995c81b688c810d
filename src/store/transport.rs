//! What lies between object_store and the network.
//!
//! object_store gives a refusal only as text, so it is made a typed error here. This also mends
//! the requests and responses on which object_store and real servers disagree.

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::TryStreamExt;
use http::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, RANGE, TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Version};
use object_store::client::{
    HttpClient, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

use super::address::Service;
use super::failure::{Lasting, Refusal};
use super::listing::{ListingRequest, escape_keys};
use crate::memory::KIB;

/// What is read of a reply that may be an error.
const REPLY_BYTES: usize = 64 * KIB;

#[derive(Debug)]
pub(super) struct Transport {
    pub service: Service,
    pub network: HttpClient,
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.prepare(&mut request);
        let is_listing = request.extensions().get::<ListingRequest>().is_some();
        let ends_upload = request.method() == Method::POST
            && request.uri().query().is_some_and(|query| query.starts_with("uploadId="));
        let asks_for_token = request.headers().contains_key("x-aws-ec2-metadata-token-ttl-seconds");

        let (mut head, mut body) = self.network.execute(request).await?.into_parts();
        // On this answer object_store may fall back on the first version of the metadata service.
        let falls_back = asks_for_token && head.status == StatusCode::FORBIDDEN;
        let is_refused = !head.status.is_success() && !falls_back;
        if is_refused || ends_upload {
            let reply = start_of(body).await?;
            let code = error_code(&reply);
            if is_refused || code.is_some() {
                let refusal = Refusal { status: head.status.as_u16(), code };
                return Err(HttpError::new(HttpErrorKind::Unknown, refusal));
            }
            body = reply.into();
        } else if is_listing {
            body = escape_keys(&body.bytes().await?)?.into();
        }
        self.mend(&mut head.headers, head.version)?;
        Ok(HttpResponse::from_parts(head, body))
    }
}

impl Transport {
    fn prepare(&self, request: &mut HttpRequest) {
        let reads = request.method() == Method::HEAD || request.headers().contains_key(RANGE);
        let encoding = match self.service {
            // Otherwise it unpacks an object that is stored with gzip, and ignores the range.
            Service::Gcs if reads => "gzip",
            Service::Http => {
                send_password(request);
                "identity"
            }
            Service::Hub => "identity",
            _ => return,
        };
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static(encoding));
    }

    fn mend(&self, headers: &mut HeaderMap, version: Version) -> Result<(), Lasting> {
        // object_store fails on a file name or a note that is not ASCII, and we need neither.
        let plain = headers.iter().filter(|(_, value)| value.to_str().is_ok());
        *headers = plain.map(|(name, value)| (name.clone(), value.clone())).collect();

        let encoding = headers.get(CONTENT_ENCODING).and_then(|it| it.to_str().ok()).unwrap_or("");
        if ["br", "compress", "deflate"].iter().any(|it| encoding.eq_ignore_ascii_case(it)) {
            return Err(Lasting {
                reason: format!("the server sends it with Content-Encoding: {encoding}"),
                help: "store it unpacked or with gzip, or download it and read the copy",
            });
        }
        if self.service == Service::Http && !headers.contains_key(CONTENT_LENGTH) {
            let marks_its_end = version >= Version::HTTP_2
                || headers.contains_key(TRANSFER_ENCODING)
                || is_gzip(encoding);
            if !marks_its_end {
                return Err(Lasting {
                    reason: "the server gives no length, so a cut download would look whole".into(),
                    help: "download the file, and read the copy",
                });
            }
            // object_store insists on one. We take it from Content-Range, or count as we read.
            headers.insert(CONTENT_LENGTH, 0.into());
        }
        Ok(())
    }
}

pub(super) fn is_gzip(encoding: &str) -> bool {
    ["gzip", "x-gzip"].iter().any(|it| encoding.eq_ignore_ascii_case(it))
}

/// Moves `user:password@` from the URL to a header, which a redirect to another host drops.
fn send_password(request: &mut HttpRequest) -> Option<()> {
    let mut url = Url::parse(&request.uri().to_string()).ok()?;
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or(""));
    if pair == ":" {
        return None;
    }
    let encoded = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&pair)));
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    value.set_sensitive(true);
    request.headers_mut().insert(AUTHORIZATION, value);
    url.set_username("").and(url.set_password(None)).ok()?;
    *request.uri_mut() = url.as_str().parse().ok()?;
    Some(())
}

async fn start_of(body: HttpResponseBody) -> Result<Vec<u8>, HttpError> {
    let (mut bytes, mut body) = (Vec::new(), body.bytes_stream());
    while bytes.len() < REPLY_BYTES
        && let Some(chunk) = body.try_next().await?
    {
        // While it joins an upload's parts, S3 sends spaces to keep the connection open.
        bytes.extend_from_slice(if bytes.is_empty() { chunk.trim_ascii_start() } else { &chunk });
    }
    Ok(bytes)
}

/// The code of the error document that S3, Google Cloud Storage and Azure share.
fn error_code(reply: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct ErrorDocument {
        #[serde(rename = "Code")]
        code: String,
    }
    let ErrorDocument { code } = quick_xml::de::from_reader(reply).ok()?;
    (code.len() < 64 && code.bytes().all(|byte| byte.is_ascii_alphabetic())).then_some(code)
}

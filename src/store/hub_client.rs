//! Requests to the Hugging Face Hub, whose token goes to no other host.

use std::collections::HashMap;

use async_trait::async_trait;
use http::HeaderValue;
use http::header::{AUTHORIZATION, LOCATION};
use object_store::client::{
    HttpClient, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse, HttpService,
};
use parking_lot::Mutex;
use url::Url;

use super::failure::{Lasting, REQUEST_TIME, StoreResult};

const MAX_REDIRECTS: usize = 10;
const MAX_KNOWN_TARGETS: usize = 256;

#[derive(Debug)]
pub(super) struct HubClient {
    /// It follows no redirect by itself.
    network: HttpClient,
    hub: url::Origin,
    authorization: Option<HeaderValue>,
    /// Where files were last found. The Hub limits requests, and a file is read in many ranges.
    targets: Mutex<HashMap<Url, Url>>,
}

fn lasting(reason: &str, help: &'static str) -> Lasting {
    Lasting { reason: reason.into(), help }
}

impl HubClient {
    pub fn new(hub: &Url, token: Option<&String>) -> StoreResult<Self> {
        let network = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        let network = network
            .timeout(REQUEST_TIME)
            .user_agent(concat!("sql-loader/", env!("CARGO_PKG_VERSION")));
        let network = network
            .build()
            .map_err(|it| lasting(&it.to_string(), "check the proxy's variables"))?;
        let header =
            token.map(|token| HeaderValue::try_from(format!("Bearer {token}"))).transpose();
        let mut authorization =
            header.map_err(|_| lasting("the token is not plain text", "check HF_TOKEN"))?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Self {
            network: HttpClient::new(network),
            hub: hub.origin(),
            authorization,
            targets: Mutex::default(),
        })
    }

    /// The last response, and where it came from.
    async fn follow(
        &self,
        like: &http::request::Parts,
        mut url: Url,
    ) -> Result<(HttpResponse, Url), HttpError> {
        let mut authorization = self.authorization.as_ref();
        for _ in 0..MAX_REDIRECTS {
            authorization = authorization.filter(|_| url.origin() == self.hub);
            let mut request = HttpRequest::from_parts(like.clone(), HttpRequestBody::empty());
            *request.uri_mut() =
                url.as_str().parse().map_err(|it| HttpError::new(HttpErrorKind::Request, it))?;
            request.headers_mut().extend(authorization.map(|value| (AUTHORIZATION, value.clone())));
            let response = self.network.execute(request).await?;
            let next =
                response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match next.and_then(|next| url.join(next.to_str().ok()?).ok()) {
                Some(next) => url = next,
                None => return Ok((response, url)),
            }
        }
        Err(lasting("the Hub redirects without end", "check HF_ENDPOINT").into())
    }
}

#[async_trait]
impl HttpService for HubClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (request, _) = request.into_parts();
        let url = Url::parse(&request.uri.to_string())
            .map_err(|it| HttpError::new(HttpErrorKind::Request, it))?;
        let known = self.targets.lock().get(&url).cloned();
        if let Some(target) = known {
            // Its signature runs out after a time.
            match self.follow(&request, target).await {
                Ok((response, _)) if response.status().is_success() => return Ok(response),
                _ => _ = self.targets.lock().remove(&url),
            }
        }
        let (response, target) = self.follow(&request, url.clone()).await?;
        if target != url && response.status().is_success() {
            let mut targets = self.targets.lock();
            if targets.len() == MAX_KNOWN_TARGETS {
                targets.clear();
            }
            targets.insert(url, target);
        }
        Ok(response)
    }
}

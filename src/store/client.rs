//! Builds object_store's client for a bucket, or for a file on a web server.

use std::sync::{Arc, OnceLock};

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::http::HttpBuilder;
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{ClientOptions, ObjectStore, RetryConfig, StaticCredentialProvider};

use super::address::Service;
use super::config::Config;
use super::failure::{REQUEST_TIME, StoreResult};
use super::hub_client::HubClient;
use super::transport::Transport;

#[derive(Clone)]
pub(super) struct Client {
    pub objects: Arc<dyn ObjectStore>,
    cloud: Option<Arc<dyn Cloud>>,
    /// For the Hub's API.
    pub hub: Option<HttpClient>,
}

/// What a bucket can do and a web server cannot.
pub(super) trait Cloud: PaginatedListStore + MultipartStore {}
impl<T: PaginatedListStore + MultipartStore> Cloud for T {}

/// One pool of connections, for the clients of all files on web servers.
pub(super) type WebConnections = Arc<OnceLock<HttpClient>>;

impl Client {
    pub fn connect(
        service: Service,
        bucket: &str,
        config: &Config,
        web: &WebConnections,
    ) -> StoreResult<Self> {
        // Plain HTTP is used only where the user's own URL or endpoint says so.
        let options = ClientOptions::new()
            .with_allow_http(true)
            .with_timeout(REQUEST_TIME)
            .with_pool_max_idle_per_host(most_requests());
        // Its own retries leave out listings that are cut short, so all are ours.
        let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let connector = StoreConnector { service, web: Arc::clone(web) };
        macro_rules! common {
            ($builder:expr, $options:expr) => {
                ($builder.with_url(bucket).with_client_options($options))
                    .with_retry(retry)
                    .with_http_connector(connector)
            };
        }
        macro_rules! cloud {
            ($builder:expr) => {{
                let known = (config.settings.iter())
                    .filter_map(|(name, value)| Some((name.parse().ok()?, value)));
                let builder = known.fold(common!($builder, options), |builder, (key, value)| {
                    builder.with_config(key, value)
                });
                let store = Arc::new(builder.build()?);
                Self { objects: store.clone(), cloud: Some(store), hub: None }
            }};
        }
        Ok(match service {
            Service::S3 => cloud!(match &config.aws_credentials {
                Some(source) => AmazonS3Builder::new().with_credentials(source.provider()?),
                None => AmazonS3Builder::new(),
            }),
            // Even when told not to sign, it would ask the metadata service before a write.
            Service::Gcs if config.is_on("google_skip_signature") => {
                let nobody = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
                cloud!(GoogleCloudStorageBuilder::new().with_credentials(Arc::new(nobody)))
            }
            Service::Gcs => cloud!(GoogleCloudStorageBuilder::new()),
            Service::Azure => cloud!(MicrosoftAzureBuilder::new()),
            Service::Http => {
                // A server without ranges sends a file in one response, however long that takes.
                let builder = common!(HttpBuilder::new(), options.with_timeout_disabled());
                Self { objects: Arc::new(builder.build()?), cloud: None, hub: None }
            }
            Service::Hub => {
                let files = &config.settings["files"];
                let url = files.parse().map_err(|it| object_store::Error::Generic {
                    store: "client",
                    source: Box::new(it),
                })?;
                let network = HttpClient::new(HubClient::new(&url, config.settings.get("token"))?);
                let hub = HttpClient::new(Transport { service, network });
                let connector = StoreConnector { service, web: Arc::new(hub.clone().into()) };
                let builder = HttpBuilder::new()
                    .with_url(files)
                    .with_client_options(options)
                    .with_retry(retry);
                let objects = Arc::new(builder.with_http_connector(connector).build()?);
                Self { objects, cloud: None, hub: Some(hub) }
            }
        })
    }

    pub fn cloud(&self) -> StoreResult<&dyn Cloud> {
        let source = "a web server only gives files".into();
        self.cloud.as_deref().ok_or(object_store::Error::NotSupported { source })
    }
}

/// Each request in flight takes a descriptor.
pub(super) fn most_requests() -> usize {
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    (descriptors.unwrap_or(u64::MAX) / 12).clamp(2, 32) as usize
}

#[derive(Debug)]
struct StoreConnector {
    service: Service,
    web: WebConnections,
}

impl HttpConnector for StoreConnector {
    fn connect(&self, options: &ClientOptions) -> StoreResult<HttpClient> {
        let is_web = matches!(self.service, Service::Http | Service::Hub);
        if let Some(client) = self.web.get().filter(|_| is_web) {
            return Ok(client.clone());
        }
        let network = ReqwestConnector::default().connect(options)?;
        let client = HttpClient::new(Transport { service: self.service, network });
        Ok(if is_web { self.web.get_or_init(|| client).clone() } else { client })
    }
}

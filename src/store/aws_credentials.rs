//! Credentials for S3 from the providers of AWS's SDK, renewed before they expire.
//!
//! The SDK's default chain is not used, since it always ends at the machine's metadata service.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_config::{Region, imds};
use aws_credential_types::Credentials;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_runtime::env_config::file::EnvConfigFiles;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::Provider;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::{Builder, Connector};
use aws_smithy_types::error::ErrorMetadata;
use object_store::CredentialProvider;
use object_store::aws::{AwsCredential, AwsCredentialProvider};
use tokio::sync::Mutex;

use super::failure::{Lasting, StoreResult, cause_of, passing, root_cause};

/// Set to 1, it lets a client ask the machine's metadata service for credentials.
pub(super) const ASK_INSTANCE: &str = "SQL_LOADER_INSTANCE_METADATA";

const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// Less than a request has, since the first request waits for it.
const LOAD_TIME: Duration = Duration::from_secs(45);
const LOAD_ATTEMPTS: u32 = 5;
const HELP: &str = "check the AWS profile, or the variables of the web identity or the container; \
                    for single sign-on, run `aws sso login`";

pub(super) enum AwsOrigin {
    /// Its keys, role, single sign-on or credential process.
    Profile(String, EnvConfigFiles),
    WebIdentity,
    Container,
}

pub(super) struct AwsCredentialSource {
    pub origin: AwsOrigin,
    pub region: String,
    pub may_ask_instance: bool,
    pub metadata_endpoint: Option<String>,
}

impl AwsCredentialSource {
    /// Its connections belong to the runtime that first uses it, so each session makes its own.
    pub fn provider(&self) -> StoreResult<AwsCredentialProvider> {
        let http = Builder::new().build_with_connector_fn(|settings, components| {
            let mut connector = Connector::builder().proxy_config(ProxyConfig::from_env());
            connector.set_connector_settings(settings.cloned());
            connector.set_sleep_impl(components.and_then(|it| it.sleep_impl()));
            connector.tls_provider(Provider::Rustls(CryptoMode::Ring)).build()
        });
        let config = ProviderConfig::without_region()
            .with_region(Some(Region::new(self.region.clone())))
            .with_retry_config(RetryConfig::standard().with_max_attempts(LOAD_ATTEMPTS))
            .with_http_client(http);
        let provider = match &self.origin {
            AwsOrigin::Profile(name, files) => SharedCredentialsProvider::new(
                (ProfileFileCredentialsProvider::builder().configure(&config).profile_name(name))
                    .profile_files(files.clone())
                    .with_custom_provider("Ec2InstanceMetadata", self.instance(&config)?)
                    .build(),
            ),
            AwsOrigin::WebIdentity => SharedCredentialsProvider::new(
                WebIdentityTokenCredentialsProvider::builder().configure(&config).build(),
            ),
            AwsOrigin::Container => SharedCredentialsProvider::new(
                EcsCredentialsProvider::builder().configure(&config).build(),
            ),
        };
        Ok(Arc::new(RenewingCredentials { provider, held: Mutex::default() }))
    }

    /// What a profile gets that names the metadata service as its source.
    fn instance(&self, config: &ProviderConfig) -> StoreResult<SharedCredentialsProvider> {
        if !self.may_ask_instance {
            return Ok(SharedCredentialsProvider::new(provide_credentials_fn(|| async {
                Err(CredentialsError::invalid_configuration(format!(
                    "the profile uses this machine's own role, which needs {ASK_INSTANCE}=1"
                )))
            })));
        }
        let mut client = imds::Client::builder().configure(config);
        if let Some(endpoint) = &self.metadata_endpoint {
            client = client.endpoint(endpoint).map_err(|cause| Lasting {
                reason: format!("AWS_METADATA_ENDPOINT is not a URL: {cause}"),
                help: "correct it, or unset it",
            })?;
        }
        let provider = ImdsCredentialsProvider::builder().imds_client(client.build());
        Ok(SharedCredentialsProvider::new(provider.build()))
    }
}

#[derive(Debug)]
struct RenewingCredentials {
    provider: SharedCredentialsProvider,
    /// With the time to renew them, if they expire.
    held: Mutex<Option<(Credentials, Option<SystemTime>)>>,
}

impl RenewingCredentials {
    async fn load(&self) -> Result<Credentials, Lasting> {
        let loaded = tokio::time::timeout(LOAD_TIME, self.provider.provide_credentials()).await;
        loaded.unwrap_or(Err(CredentialsError::provider_timed_out(LOAD_TIME))).map_err(|cause| {
            // The message of a refused signature repeats the request, with its token.
            let reason = match cause_of::<ErrorMetadata>(&cause) {
                Some(reply) => format!("the server answered {}", reply.code().unwrap_or("no")),
                None => root_cause(&cause),
            };
            Lasting { reason: format!("AWS credentials could not be loaded: {reason}"), help: HELP }
        })
    }
}

#[async_trait]
impl CredentialProvider for RenewingCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> StoreResult<Arc<AwsCredential>> {
        let mut held = self.held.lock().await;
        let current = match held.clone() {
            Some((current, due)) if due.is_none_or(|due| SystemTime::now() < due) => current,
            earlier => {
                let current = match (self.load().await, earlier) {
                    (Ok(fresh), _) => fresh,
                    (Err(cause), None) => return Err(cause.into()),
                    (Err(_), Some((old, _))) if old.expiry() > Some(SystemTime::now()) => old,
                    // The source has worked, so it gets as long to come back as a store does.
                    (Err(cause), _) => return Err(passing(std::io::Error::other(cause.reason))),
                };
                *held = Some((current.clone(), current.expiry().map(renewal_time)));
                current
            }
        };
        Ok(Arc::new(AwsCredential {
            key_id: current.access_key_id().into(),
            secret_key: current.secret_access_key().into(),
            token: current.session_token().map(String::from),
        }))
    }
}

/// A source may give the same credentials until near their end, so that is approached by halves.
fn renewal_time(expiry: SystemTime) -> SystemTime {
    let left = expiry.duration_since(SystemTime::now()).unwrap_or_default();
    expiry - RENEWAL_MARGIN.min(left / 2)
}

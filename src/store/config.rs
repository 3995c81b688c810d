//! Where a store is and who asks, from the environment. Nothing here touches the network.
//!
//! A spec cannot name an endpoint: that would let a file send the user's tokens to any host.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use super::address::{HubRepository, Service};
use super::aws_credentials::{ASK_INSTANCE, AwsCredentialSource, AwsOrigin};
use super::aws_profile::AwsProfile;
use super::hub_account::{token, url_of};
use crate::error::{Error, Result};

pub(super) type Variables = BTreeMap<String, String>;

pub(super) fn environment() -> Variables {
    let pairs = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    pairs.filter(|(_, value)| !value.is_empty()).collect()
}

/// What a spec says of a store, which wins over the environment.
#[derive(Default)]
pub(crate) struct StoreOptions<'a> {
    pub anonymous: Option<bool>,
    pub profile: Option<&'a str>,
    pub region: Option<&'a str>,
}

#[derive(Default)]
pub(super) struct Config {
    /// Under object_store's names for them, which are those of the variables in lower case.
    pub settings: Variables,
    /// Without it, object_store takes the keys in `settings`, or asks the metadata service.
    pub aws_credentials: Option<AwsCredentialSource>,
}

impl Config {
    pub fn new(
        service: Service,
        bucket: &str,
        options: &StoreOptions,
        variables: &Variables,
    ) -> Result<Self> {
        let (prefix, name) = match service {
            Service::S3 => ("AWS_", "S3"),
            Service::Gcs => ("GOOGLE_", "Google Cloud Storage"),
            Service::Azure => ("AZURE_", "Azure"),
            Service::Http => return Ok(Self::default()),
            Service::Hub => {
                let name = HubRepository::of(bucket).name.split('/');
                let files = url_of(["datasets"].into_iter().chain(name).chain(["resolve"]))?;
                let token = token().filter(|_| options.anonymous != Some(true));
                let settings = [("files".into(), files.into())].into_iter();
                let settings = settings.chain(token.map(|token| ("token".into(), token))).collect();
                return Ok(Self { settings, aws_credentials: None });
            }
        };
        let own = variables.iter().filter(|(name, _)| name.starts_with(prefix));
        let settings = own.map(|(name, value)| (name.to_ascii_lowercase(), value.clone()));
        let mut config = Self { settings: settings.collect(), aws_credentials: None };
        let skip_signature = format!("{}skip_signature", prefix.to_ascii_lowercase());
        if let Some(is_anonymous) = options.anonymous {
            config.set(&skip_signature, &is_anonymous.to_string());
        }
        let is_anonymous = config.is_on(&skip_signature);
        let (has_credentials, how) = match service {
            Service::S3 => (
                config.complete_s3(options, variables, is_anonymous)?,
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
            ),
            Service::Gcs => (
                config.complete_gcs(variables),
                "set GOOGLE_APPLICATION_CREDENTIALS, or run gcloud auth application-default login",
            ),
            _ => (
                config.complete_azure(bucket, variables),
                "set AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY or \
                 AZURE_STORAGE_SAS_TOKEN, or AZURE_STORAGE_CONNECTION_STRING",
            ),
        };
        if !(has_credentials || is_anonymous || is_on(variables.get(ASK_INSTANCE))) {
            return Err(Error::setting(format!("there are no credentials for {name}")).with_help(
                format!(
                    "{how}; for public data, pass anonymous => true to read_parquet or its like; \
                 for this machine's own role, set {ASK_INSTANCE}=1"
                ),
            ));
        }
        Ok(config)
    }

    fn set(&mut self, name: &str, value: &str) {
        self.settings.insert(name.into(), value.into());
    }

    pub fn is_on(&self, name: &str) -> bool {
        is_on(self.settings.get(name))
    }

    fn has(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.settings.contains_key(*name))
    }

    fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.settings.contains_key(*name))
    }

    /// Values that no message may show.
    pub fn secrets(&self) -> Vec<String> {
        let is_secret = |name: &str| {
            ["key", "secret", "token", "connection"].iter().any(|it| name.contains(it))
                && !name.ends_with("file")
        };
        self.settings
            .iter()
            .filter(|(name, value)| is_secret(name) && value.len() >= 4)
            .map(|(_, value)| value.clone())
            .collect()
    }

    fn complete_s3(
        &mut self,
        options: &StoreOptions,
        variables: &Variables,
        is_anonymous: bool,
    ) -> Result<bool> {
        let named = options.profile.or(variables.get("AWS_PROFILE").map(String::as_str));
        let name = named.unwrap_or("default");
        let profile = AwsProfile::read(name, &HashMap::from_iter(variables.clone()).into())?;
        let from_variables = variables.get("AWS_REGION").or(variables.get("AWS_DEFAULT_REGION"));
        let region = options.region.or(from_variables.map(String::as_str)).or(profile.region());
        let region = region.unwrap_or("us-east-1");
        // It becomes part of a host's name.
        if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(Error::spec(format!("'{region}' is not the name of a region")));
        }
        self.set("aws_region", region);
        if let Some(endpoint) = profile.s3_endpoint()
            && !self.has_any(&["aws_endpoint", "aws_endpoint_url"])
        {
            self.set("aws_endpoint_url", &endpoint);
        }

        // In the order of the SDK's own chain, except that a spec's profile comes first.
        let is_chosen = options.profile.is_some();
        if is_anonymous || !is_chosen && self.has(&["aws_access_key_id", "aws_secret_access_key"]) {
            return Ok(true);
        }
        let container =
            ["aws_container_credentials_relative_uri", "aws_container_credentials_full_uri"];
        let origin = if profile.has_credentials() {
            AwsOrigin::Profile(name.into(), profile.1.clone())
        } else if !is_chosen && self.has(&["aws_web_identity_token_file", "aws_role_arn"]) {
            AwsOrigin::WebIdentity
        } else if !is_chosen && self.has_any(&container) {
            AwsOrigin::Container
        } else if named.is_some() {
            let problem = if profile.exists() { "has no credentials" } else { "is not in ~/.aws" };
            return Err(Error::setting(format!("the AWS profile \"{name}\" {problem}"))
                .with_help(format!("set it up with `aws configure --profile {name}`")));
        } else {
            return Ok(false);
        };
        self.aws_credentials = Some(AwsCredentialSource {
            origin,
            region: region.into(),
            may_ask_instance: is_on(variables.get(ASK_INSTANCE)),
            metadata_endpoint: variables.get("AWS_METADATA_ENDPOINT").cloned(),
        });
        Ok(true)
    }

    fn complete_gcs(&mut self, variables: &Variables) -> bool {
        if let Some(host) =
            variables.get("STORAGE_EMULATOR_HOST").filter(|_| !self.has(&["google_base_url"]))
        {
            self.set(
                "google_base_url",
                &if host.contains("://") { host.clone() } else { format!("http://{host}") },
            );
        }
        let usual = variables.get("HOME").map(|home| {
            PathBuf::from(home).join(".config/gcloud/application_default_credentials.json")
        });
        usual.is_some_and(|path| path.is_file())
            || self.has_any(&[
                "google_application_credentials",
                "google_service_account",
                "google_service_account_path",
                "google_service_account_key",
            ])
    }

    fn take_connection_string(&mut self, bucket: &str, text: &str) {
        let field = |wanted: &str| {
            let mut pairs = text.split(';').filter_map(|pair| pair.split_once('='));
            Some(pairs.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))?.1.trim())
        };
        for (from, name) in [
            ("AccountName", "azure_storage_account_name"),
            ("AccountKey", "azure_storage_account_key"),
            ("SharedAccessSignature", "azure_storage_sas_token"),
        ] {
            field(from).into_iter().for_each(|value| self.set(name, value));
        }
        if let Some(endpoint) = field("BlobEndpoint") {
            self.set("azure_storage_endpoint", endpoint.trim_end_matches('/'));
            // object_store insists on a name, though it needs one only to sign with a key.
            if field("SharedAccessSignature").is_some() && field("AccountKey").is_none() {
                self.settings.entry("azure_storage_account_name".into()).or_insert("unused".into());
            }
        } else if let Some(suffix) = field("EndpointSuffix")
            && let Some(account) = field("AccountName")
            // A URL that names its account also names its host.
            && !bucket.contains('@')
            && !self.has_any(&["azure_storage_endpoint", "azure_endpoint"])
            && !self.is_on("azure_use_fabric_endpoint")
        {
            let scheme = field("DefaultEndpointsProtocol").unwrap_or("https");
            self.set("azure_storage_endpoint", &format!("{scheme}://{account}.blob.{suffix}"));
        }
    }

    fn complete_azure(&mut self, bucket: &str, variables: &Variables) -> bool {
        if let Some(text) = variables.get("AZURE_STORAGE_CONNECTION_STRING") {
            self.take_connection_string(bucket, text);
        }
        // The Azure program's own names, and that of the endpoint of a managed identity.
        let aliases = [
            ("AZURE_STORAGE_ACCOUNT", "azure_storage_account_name"),
            ("AZURE_STORAGE_KEY", "azure_storage_account_key"),
            ("IDENTITY_ENDPOINT", "azure_msi_endpoint"),
        ];
        for (alias, name) in aliases {
            if let Some(value) = variables.get(alias).filter(|_| !self.has(&[name])) {
                self.set(name, value);
            }
        }
        let has_application = self.has_any(&["azure_client_id", "azure_storage_client_id"])
            && self.has_any(&["azure_tenant_id", "azure_storage_tenant_id"])
            && self.has_any(&[
                "azure_client_secret",
                "azure_storage_client_secret",
                "azure_federated_token_file",
            ]);
        has_application
            || self.is_on("azure_use_azure_cli")
            || self.has_any(&[
                "azure_storage_account_key",
                "azure_storage_access_key",
                "azure_storage_sas_token",
                "azure_storage_sas_key",
                "azure_storage_token",
            ])
    }
}

fn is_on(value: Option<&String>) -> bool {
    value.is_some_and(|value| {
        ["1", "true", "yes", "on"].contains(&value.to_ascii_lowercase().as_str())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(service: Service, variables: &[(&str, &str)]) -> Result<Config> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Config::new(service, "", &StoreOptions::default(), &variables.collect())
    }

    /// No client is built without a `Config`, so none can fall back on the metadata service.
    #[test]
    fn no_credentials_is_an_error_that_says_how_to_give_them() {
        let halves = [
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AZURE_CLIENT_ID", "id"),
            ("AZURE_STORAGE_ACCOUNT", "a"),
        ];
        for (service, variable) in [
            (Service::S3, "AWS_PROFILE"),
            (Service::Gcs, "GOOGLE_APPLICATION"),
            (Service::Azure, "AZURE_STORAGE"),
        ] {
            let error = config(service, &halves).err().expect("a refusal").to_string();
            assert!(
                error.contains(variable)
                    && error.contains("anonymous => true")
                    && error.contains(ASK_INSTANCE),
                "{error}"
            );
            assert!(config(service, &[(ASK_INSTANCE, "0")]).is_err());
            assert!(config(service, &[(ASK_INSTANCE, "1")]).is_ok());
        }
    }
}

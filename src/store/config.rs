//! Where a store is and who asks, from the environment. Nothing here touches the network.
//!
//! A spec cannot name an endpoint: that would let a file send the user's tokens to any host.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::address::Service;
use crate::error::{Error, Result};

/// Set to 1, it lets the client ask the machine's metadata service for credentials.
const ASK_INSTANCE: &str = "SQL_LOADER_INSTANCE_METADATA";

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

/// Settings under object_store's names for them, which are those of the variables in lower case.
pub(super) struct Config(pub Variables);

impl Config {
    pub fn new(service: Service, options: &StoreOptions, variables: &Variables) -> Result<Self> {
        let (prefix, name) = match service {
            Service::S3 => ("AWS_", "S3"),
            Service::Gcs => ("GOOGLE_", "Google Cloud Storage"),
            Service::Azure => ("AZURE_", "Azure"),
            Service::Http => return Ok(Self(Variables::new())),
        };
        let own = variables.iter().filter(|(name, _)| name.starts_with(prefix));
        let mut config =
            Self(own.map(|(name, value)| (name.to_ascii_lowercase(), value.clone())).collect());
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
                config.complete_azure(variables),
                "set AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, or AZURE_STORAGE_CONNECTION_STRING",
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
        self.0.insert(name.into(), value.into());
    }

    pub fn is_on(&self, name: &str) -> bool {
        is_on(self.0.get(name))
    }

    fn has(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.0.contains_key(*name))
    }

    fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.0.contains_key(*name))
    }

    /// Values that no message may show.
    pub fn secrets(&self) -> Vec<String> {
        let is_secret = |name: &str| {
            ["key", "secret", "token", "connection"].iter().any(|it| name.contains(it))
                && !name.ends_with("file")
        };
        self.0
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
        const KEYS: [&str; 3] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
        let chosen = options.profile;
        let named = chosen.or(variables.get("AWS_PROFILE").map(String::as_str));
        let profile = read_profile(named.unwrap_or("default"), variables);
        let has_role = self.has(&["aws_web_identity_token_file", "aws_role_arn"])
            || self.has(&["aws_container_credentials_relative_uri"])
            || self.has(&[
                "aws_container_credentials_full_uri",
                "aws_container_authorization_token_file",
            ]);
        if !is_anonymous && (chosen.is_some() || !self.has(&KEYS[..2])) {
            if profile.contains_key(KEYS[0]) && profile.contains_key(KEYS[1]) {
                self.0.retain(|name, _| !KEYS.contains(&name.as_str()));
                self.0.extend(
                    KEYS.iter().filter_map(|&key| Some((key.into(), profile.get(key)?.clone()))),
                );
            } else if let Some(name) = named.filter(|_| chosen.is_some() || !has_role) {
                let problem =
                    if profile.is_empty() { "is not in ~/.aws" } else { "holds no access keys" };
                let message = format!("the AWS profile \"{name}\" {problem}");
                return Err(Error::setting(message).with_help(
                    "for single sign-on, a role or a credential process, set the variables that \
                     `aws configure export-credentials --format env` prints",
                ));
            }
        }
        let from_variables = self.0.get("aws_region").or(self.0.get("aws_default_region"));
        let region =
            options.region.or(from_variables.or(profile.get("region")).map(String::as_str));
        if let Some(region) = region.map(str::to_owned) {
            // It becomes part of a host's name.
            if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
                return Err(Error::spec(format!("'{region}' is not the name of a region")));
            }
            self.set("aws_region", &region);
        }
        if let Some(endpoint) = profile
            .get("endpoint_url")
            .filter(|_| !self.has_any(&["aws_endpoint", "aws_endpoint_url"]))
        {
            self.set("aws_endpoint_url", endpoint);
        }
        Ok(has_role || self.has(&KEYS[..2]))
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
        let usual = in_home(variables, ".config/gcloud/application_default_credentials.json");
        usual.is_some_and(|path| path.is_file())
            || self.has_any(&[
                "google_application_credentials",
                "google_service_account",
                "google_service_account_path",
                "google_service_account_key",
            ])
    }

    fn complete_azure(&mut self, variables: &Variables) -> bool {
        let connection =
            variables.get("AZURE_STORAGE_CONNECTION_STRING").map_or("", String::as_str);
        for (name, value) in connection.split(';').filter_map(|pair| pair.split_once('=')) {
            match name.trim() {
                "AccountName" => self.set("azure_storage_account_name", value),
                "AccountKey" => self.set("azure_storage_account_key", value),
                "SharedAccessSignature" => self.set("azure_storage_sas_token", value),
                "BlobEndpoint" => self.set("azure_storage_endpoint", value),
                _ => {}
            }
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

fn in_home(variables: &Variables, path: &str) -> Option<PathBuf> {
    variables.get("HOME").map(|home| PathBuf::from(home).join(path))
}

/// One profile's settings from AWS's two files, of which that for credentials wins.
fn read_profile(name: &str, variables: &Variables) -> Variables {
    let mut profile = Variables::new();
    for (variable, usual) in
        [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")]
    {
        let path = variables.get(variable).map(PathBuf::from).or_else(|| in_home(variables, usual));
        let text = path.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        let mut is_inside = false;
        for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
            if let Some((section, _)) = line.strip_prefix('[').and_then(|line| line.split_once(']'))
            {
                is_inside = section.strip_prefix("profile ").unwrap_or(section).trim() == name;
            } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
                profile.insert(key.trim().to_ascii_lowercase(), value.trim().into());
            }
        }
    }
    profile
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(service: Service, variables: &[(&str, &str)]) -> Result<Config> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Config::new(service, &StoreOptions::default(), &variables.collect())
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

    #[test]
    fn a_profile_fills_in_what_variables_leave_open() {
        let home = tempfile::tempdir().unwrap();
        std::fs::create_dir(home.path().join(".aws")).unwrap();
        let write = |name: &str, text: &str| {
            std::fs::write(home.path().join(".aws").join(name), text).unwrap()
        };
        write(
            "config",
            "[default]\nregion = one\n[profile lab]\nregion=two\n[profile sso]\nsso_session = x\n",
        );
        write(
            "credentials",
            "[lab]\naws_access_key_id = id\n# a remark\naws_secret_access_key = hush=\n",
        );
        let home = ("HOME", home.path().to_str().unwrap());

        let lab =
            config(Service::S3, &[home, ("AWS_PROFILE", "lab"), ("AWS_SESSION_TOKEN", "stale")])
                .unwrap();
        assert_eq!((&*lab.0["aws_region"], &*lab.0["aws_secret_access_key"]), ("two", "hush="));
        assert!(!lab.has(&["aws_session_token"]));
        let keys = [home, ("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")];
        assert_eq!(config(Service::S3, &keys).unwrap().0["aws_region"], "one");
        let error = config(Service::S3, &[home, ("AWS_PROFILE", "sso")]).err().unwrap();
        assert!(error.to_string().contains("export-credentials"));
    }
}

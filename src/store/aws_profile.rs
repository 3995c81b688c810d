//! A profile in AWS's two files, as its SDK reads them.

use std::path::PathBuf;

use aws_config::profile::{ProfileSet, load};
use aws_runtime::env_config::EnvConfigValue;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_types::os_shim_internal::{Env, Fs};
use futures::FutureExt;

use super::failure::root_cause;
use crate::error::{Error, Result};

pub(super) struct AwsProfile(ProfileSet, pub EnvConfigFiles);

impl AwsProfile {
    /// `variables` say where the files are.
    pub fn read(name: &str, variables: &Env) -> Result<Self> {
        let parse = |files: &EnvConfigFiles, path: &PathBuf| {
            // Given the contents, the SDK waits for nothing.
            let profiles = load(&Fs::real(), variables, files, Some(name.to_owned().into()))
                .now_or_never()
                .ok_or_else(|| Error::internal("AWS's profiles were not read at once"))?;
            profiles.map_err(|cause| {
                let reason = Vec::from_iter(root_cause(&cause).split_whitespace()).join(" ");
                Error::setting(format!("cannot read {}: {reason}", path.display()))
                    .with_help("correct that line")
            })
        };
        let read = |variable: &str, usual: &str, kind| {
            let path = variables.get(variable).unwrap_or_else(|_| usual.into());
            let in_home = path.strip_prefix("~/").zip(variables.get("HOME").ok());
            let path =
                in_home.map_or(PathBuf::from(&path), |(rest, home)| [&home, rest].iter().collect());
            (tidied(&std::fs::read_to_string(&path).unwrap_or_default(), kind), path)
        };
        let (config, credentials) = (EnvConfigFileKind::Config, EnvConfigFileKind::Credentials);
        let (config_text, config_path) = read("AWS_CONFIG_FILE", "~/.aws/config", config);
        let (keys, keys_path) =
            read("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", credentials);
        let files = EnvConfigFiles::builder().with_contents(config, &config_text);
        parse(&files.clone().build(), &config_path)?;
        let files = files.with_contents(credentials, keys).build();
        let profiles = parse(&files, &keys_path)?;

        // The SDK passes over a missing section, and requests would then go to AWS itself.
        if let Some(services) = profiles.get("services")
            && !config_text.lines().filter_map(section).any(|it| it == ["services", services])
        {
            return Err(Error::setting(format!(
                "the AWS profile \"{name}\" names the services \"{services}\", which are not defined"
            ))
            .with_help(format!("add [services {services}] to {}", config_path.display())));
        }
        Ok(Self(profiles, files))
    }

    pub fn exists(&self) -> bool {
        self.0.get_profile(self.0.selected_profile()).is_some()
    }

    pub fn has_credentials(&self) -> bool {
        let sources = [
            "aws_access_key_id",
            "role_arn",
            "credential_source",
            "credential_process",
            "sso_role_name",
        ];
        sources.iter().any(|source| self.0.get(source).is_some())
    }

    pub fn region(&self) -> Option<&str> {
        self.0.get("region")
    }

    /// That of its `services` section, or else its own.
    pub fn s3_endpoint(&self) -> Option<String> {
        let (setting, no_variables) =
            (EnvConfigValue::new().profile("endpoint_url").service_id("S3"), Env::from_slice(&[]));
        let endpoint = setting.load(&no_variables, Some(&self.0)).map(|(url, _)| url.into_owned());
        // Before AWS had such a setting, a plug-in of its program nested it under `s3`.
        endpoint.or_else(|| {
            let mut nested = self.0.get("s3")?.lines().filter_map(|line| line.split_once('='));
            Some(nested.find(|(name, _)| name.trim() == "endpoint_url")?.1.trim().to_owned())
        })
    }
}

/// The words between a line's brackets.
fn section(line: &str) -> Option<Vec<&str>> {
    Some(line.trim().strip_prefix('[')?.split_once(']')?.0.split_whitespace().collect())
}

/// The SDK refuses indented settings, and passes over a profile whose heading suits the other file.
fn tidied(text: &str, kind: EnvConfigFileKind) -> String {
    let mut indent = None;
    let tidy = |line: &str| {
        let own = line.len() - line.trim_ascii_start().len();
        let Some(words) = section(line) else {
            let is_setting = own < line.len() && !line[own..].starts_with(['#', ';']);
            let usual = if is_setting { *indent.get_or_insert(own) } else { own };
            return format!("{}\n", &line[own.min(usual)..]);
        };
        indent = None;
        match (&words[..], kind) {
            ([name], EnvConfigFileKind::Config) if *name != "default" => {
                format!("[profile {name}]\n")
            }
            (["profile", name], EnvConfigFileKind::Credentials) => format!("[{name}]\n"),
            _ => format!("{}\n", line.trim()),
        }
    };
    text.lines().map(tidy).collect()
}

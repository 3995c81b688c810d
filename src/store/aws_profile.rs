//! A profile in AWS's two files, as its SDK reads them.

use aws_config::profile::{ProfileSet, load};
use aws_runtime::env_config::EnvConfigValue;
use aws_types::os_shim_internal::{Env, Fs};
use futures::FutureExt;

use super::failure::root_cause;
use crate::error::{Error, Result};

pub(super) struct AwsProfile(ProfileSet);

impl AwsProfile {
    /// `variables` say where the files are.
    pub fn read(name: &str, variables: &Env) -> Result<Self> {
        // The SDK's reads of files block, so this is ready at once.
        let profiles =
            load(&Fs::real(), variables, &Default::default(), Some(name.to_owned().into()))
                .now_or_never()
                .ok_or_else(|| Error::internal("AWS's profiles were not read at once"))?;
        profiles.map(Self).map_err(|cause| {
            let reason = Vec::from_iter(root_cause(&cause).lines().map(str::trim)).join(" ");
            Error::setting(format!("cannot read the AWS profiles: {reason}"))
                .with_help("correct that line; only a nested setting may be indented")
        })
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

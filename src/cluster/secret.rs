//! The secret that the processes of a cluster share.
//!
//! Ballista lets us change its connections, and not its requests. The one header that a connection
//! sets is the user agent, so the secret travels in that.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ballista_core::extension::{BallistaConfigGrpcEndpoint, EndpointOverrideFn};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use subtle::ConstantTimeEq;

use crate::error::Error;

/// It is no flag, since any user of a machine can see those.
const VARIABLE: &str = "SQL_LOADER_CLUSTER_SECRET";
const PRODUCT: &str = "sql-loader/";

/// It is empty if there is none.
#[derive(Clone)]
pub(crate) struct Secret(Arc<str>);

impl Secret {
    pub fn from_environment() -> Self {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        Self(BASE64_URL_SAFE_NO_PAD.encode(text.as_bytes().trim_ascii()).into())
    }

    pub fn is_set(&self) -> bool {
        !self.0.is_empty()
    }

    pub(super) fn user_agent(&self) -> String {
        format!("{PRODUCT}{}", self.0)
    }

    /// Having one where there is none is refused too, since its owner takes the cluster for closed.
    pub(super) fn admits(&self, user_agent: &str) -> bool {
        let theirs = user_agent.split(' ').find_map(|word| word.strip_prefix(PRODUCT));
        theirs.unwrap_or("").as_bytes().ct_eq(self.0.as_bytes()).into()
    }

    pub fn on_connections(&self) -> EndpointOverrideFn {
        let user_agent = self.user_agent();
        Arc::new(move |endpoint| Ok(endpoint.user_agent(user_agent.as_str())?))
    }

    pub(super) fn on_flight_connections(&self) -> Option<Arc<BallistaConfigGrpcEndpoint>> {
        Some(Arc::new(BallistaConfigGrpcEndpoint::new(self.on_connections())))
    }

    /// For a server that is about to listen on `address`.
    pub fn warning(&self, address: SocketAddr) -> Option<String> {
        (!self.is_set() && !address.ip().is_loopback()).then(|| {
            format!(
                "warning: there is no secret, so anyone who can reach {address} can read and write all that the executors can, \
                 with their credentials; set {VARIABLE} to one long random text for the scheduler, the executors and the client"
            )
        })
    }
}

pub(super) fn refusal(who: impl std::fmt::Display) -> Error {
    Error::setting(format!("{who} does not have the same secret")).with_help(format!(
        "set {VARIABLE} to one text for the scheduler, the executors and the client"
    ))
}

pub(super) async fn guard(State(secret): State<Secret>, request: Request, next: Next) -> Response {
    let user_agent = request.headers().get(http::header::USER_AGENT);
    match secret.admits(user_agent.and_then(|it| it.to_str().ok()).unwrap_or("")) {
        true => next.run(request).await,
        false => http::StatusCode::UNAUTHORIZED.into_response(),
    }
}

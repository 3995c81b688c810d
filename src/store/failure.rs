//! The ways in which a request fails: which may pass, and what the user is told.

use std::error::Error as Cause;
use std::fmt::{self, Display};
use std::time::Duration;

use object_store::client::{HttpError, HttpErrorKind};

use crate::error::{Error, ErrorKind};
use crate::secrets::hide_secrets;

pub(super) const REQUEST_TIME: Duration = Duration::from_secs(60);

pub(super) type StoreResult<T> = object_store::Result<T>;

/// A server's reply, reduced to what cannot hold a secret.
#[derive(Debug)]
pub(super) struct Refusal {
    pub status: u16,
    pub code: Option<String>,
}

impl Refusal {
    fn may_pass(&self) -> bool {
        // S3 sends these with a status of 200, 400 or 409.
        const CODES: [&str; 6] = [
            "InternalError",
            "ServiceUnavailable",
            "SlowDown",
            "RequestTimeout",
            "ConditionalRequestConflict",
            "OperationAborted",
        ];
        matches!(self.status, 408 | 429 | 500 | 502..=504)
            || self.code.as_deref().is_some_and(|code| CODES.contains(&code))
    }

    fn help(&self) -> Option<&'static str> {
        match (self.status, self.code.as_deref()) {
            (301, _) | (_, Some("AuthorizationHeaderMalformed")) => {
                Some("name the bucket's region, in AWS_REGION or the option region")
            }
            (401 | 403, _) => Some("check that the credentials are current, and allow this"),
            _ => None,
        }
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the server answered {}", self.status)?;
        self.code.iter().try_for_each(|code| write!(f, " ({code})"))
    }
}

impl Cause for Refusal {}

/// A failure that another attempt would only repeat.
#[derive(Debug)]
pub(super) struct Lasting {
    pub reason: String,
    pub help: &'static str,
}

impl Display for Lasting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl Cause for Lasting {}

impl From<Lasting> for HttpError {
    fn from(cause: Lasting) -> Self {
        Self::new(HttpErrorKind::Decode, cause)
    }
}

impl From<Lasting> for object_store::Error {
    fn from(cause: Lasting) -> Self {
        Self::Generic { store: "client", source: Box::new(cause) }
    }
}

/// A failure that is worth another attempt.
pub(super) fn passing(cause: impl Cause + Send + Sync + 'static) -> object_store::Error {
    let source = Box::new(HttpError::new(HttpErrorKind::Interrupted, cause));
    object_store::Error::Generic { store: "client", source }
}

/// Gives up on `step` if it takes longer than a request may.
pub(super) async fn in_time<T>(step: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
    tokio::time::timeout(REQUEST_TIME, step).await.unwrap_or_else(|elapsed| Err(passing(elapsed)))
}

fn causes<'a>(error: &'a (dyn Cause + 'static)) -> impl Iterator<Item = &'a (dyn Cause + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

pub(super) fn cause_of<'a, T: Cause + 'static>(error: &'a (dyn Cause + 'static)) -> Option<&'a T> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

/// The outer messages of a client hold URLs and the server's reply, and so perhaps secrets.
pub(super) fn root_cause(error: &(dyn Cause + 'static)) -> String {
    hide_secrets(&causes(error).last().unwrap_or(error).to_string()).into_owned()
}

/// The HTTP status of a refusal.
pub(super) fn status(error: &object_store::Error) -> Option<u16> {
    match error {
        // Azure's answer to a removal is one of a batch.
        object_store::Error::NotFound { .. } => Some(404),
        _ => cause_of::<Refusal>(error).map(|refusal| refusal.status),
    }
}

pub(super) fn is_unreachable(error: &object_store::Error) -> bool {
    cause_of::<Refusal>(error).is_none() && may_pass(error)
}

pub(super) fn may_pass(error: &object_store::Error) -> bool {
    match cause_of::<Refusal>(error) {
        Some(refusal) => refusal.may_pass(),
        None => cause_of::<HttpError>(error).is_some() && cause_of::<Lasting>(error).is_none(),
    }
}

/// What the user is told. `action` completes "cannot …".
pub(super) fn explain(
    action: impl Display,
    cause: &object_store::Error,
    secrets: &[String],
) -> Error {
    let reason = secrets.iter().fold(root_cause(cause), |text, it| text.replace(it, "***"));
    let error = Error::io(action, reason);
    let help = cause_of::<Refusal>(cause).and_then(Refusal::help);
    match help.or(cause_of::<Lasting>(cause).map(|cause| cause.help)) {
        Some(help) => error.with_help(help),
        None if status(cause) == Some(404) => error.with_kind(ErrorKind::Spec),
        None => error,
    }
}

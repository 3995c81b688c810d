//! The one error type: what went wrong, where in the spec, and the cure.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;

use crate::message::{foreign, printable};
use crate::secrets::hide_secrets;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The ways to fail that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The spec is wrong: its syntax, a name, a type, a parameter, or a path that matches nothing.
    Spec,
    /// A setting or an argument of a call is wrong.
    Setting,
    /// The data is wrong: a damaged file, a null, a value that does not fit its type.
    Data,
    /// Something that cannot spill does not fit in the memory limit.
    Memory,
    /// Reading or writing failed, or the spill disk is full.
    Io,
    /// Stored state is damaged, or belongs to another spec, other parameters or other files.
    State,
    /// The loader was closed, or the work was stopped.
    Closed,
    /// A fault in this crate.
    Internal,
}

/// A failure. Its `Display` is the full message, with the line of the spec and the cure.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
    span: Option<Span>,
    excerpt: Option<String>,
    /// It is only ever read, so a panic cannot leave it half changed.
    source: Option<Arc<AssertUnwindSafe<Box<Cause>>>>,
}

type Cause = dyn std::error::Error + Send + Sync;

/// A stretch of one line of a spec, counted in characters from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub line: usize,
    pub column: usize,
    pub width: usize,
}

/// Characters of a long line that are shown on each side of an error's column.
const EXCERPT_REACH: usize = 70;
/// What is shown of another library's message about the spec, and about a value.
const SPEC_CHARACTERS: usize = 800;
const DATA_CHARACTERS: usize = 300;

macro_rules! constructors {
    ($($name:ident => $kind:ident),*) => {$(
        pub(crate) fn $name(message: impl fmt::Display) -> Self {
            Self::new(ErrorKind::$kind, message)
        }
    )*};
}

impl Error {
    /// Which way it failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What went wrong, without the place or the cure.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The cure, where one is known.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The line and column of the spec that the error points at, both from 1.
    pub fn position(&self) -> Option<(usize, usize)> {
        self.0.span.map(|span| (span.line, span.column))
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn span(&self) -> Option<Span> {
        self.0.span
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            message: printable(&hide_secrets(&message.to_string())),
            help: None,
            span: None,
            excerpt: None,
            source: None,
        }))
    }

    constructors!(
        spec => Spec, setting => Setting, data => Data, memory => Memory,
        state => State, internal => Internal
    );

    /// `action` completes "cannot …", as in `read data.csv`.
    pub(crate) fn io(action: impl fmt::Display, cause: impl Into<Box<Cause>>) -> Self {
        let cause = cause.into();
        let error = Self::new(ErrorKind::Io, format!("cannot {action}: {cause}"));
        if cause.is::<std::io::Error>() { error.caused_by(cause) } else { error }
    }

    /// A cause whose text holds a secret is not kept.
    pub(crate) fn caused_by(mut self, cause: Box<Cause>) -> Self {
        let text = format!("{cause} {cause:?}");
        self.0.source = (hide_secrets(&text) == text).then(|| Arc::new(AssertUnwindSafe(cause)));
        self
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the loader was stopped")
    }

    pub(crate) fn with_help(mut self, help: impl fmt::Display) -> Self {
        self.0.help = Some(printable(&help.to_string()));
        self
    }

    /// Says what the error happened in: `column "x": …`.
    pub(crate) fn within(mut self, what: impl fmt::Display) -> Self {
        self.0.message = format!("{}: {}", printable(&what.to_string()), self.0.message);
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Suggests the nearest of `known` to a misspelt `name`, or lists them.
    pub(crate) fn suggest<S: AsRef<str>>(
        self,
        name: &str,
        known: impl IntoIterator<Item = S>,
    ) -> Self {
        const LISTED: usize = 20;
        let known: Vec<S> = known.into_iter().collect();
        let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
        let wanted = name.to_lowercase();
        let likeness = |other: &str| strsim::jaro_winkler(&wanted, &other.to_lowercase());
        let nearest = known.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        match nearest {
            None => self,
            Some(nearest) if likeness(nearest) > 0.75 => {
                self.with_help(format!("did you mean \"{nearest}\"?"))
            }
            Some(_) => {
                let more = if known.len() > LISTED { ", …" } else { "" };
                let listed = known[..known.len().min(LISTED)].join(", ");
                self.with_help(format!("choose from: {listed}{more}"))
            }
        }
    }

    /// Points at `span`, unless the error already points somewhere closer to its cause.
    pub(crate) fn at(mut self, span: impl Into<Option<Span>>) -> Self {
        self.0.span = self.0.span.or(span.into());
        self
    }

    /// Copies in the line of the spec that the error points at.
    pub(crate) fn quoting(mut self, spec_name: &str, spec_text: &str) -> Self {
        let Some(span) = self.0.span.filter(|_| self.0.excerpt.is_none()) else {
            return self;
        };
        let line = spec_text.lines().nth(span.line.saturating_sub(1)).unwrap_or("");
        let line = hide_secrets(line);
        let before = span.column.saturating_sub(1);
        let skipped = before.saturating_sub(EXCERPT_REACH);
        let shown: String = (line.chars().skip(skipped).take(2 * EXCERPT_REACH))
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect();
        let indent = before - skipped;
        let room = shown.chars().count().saturating_sub(indent);
        let gutter = " ".repeat(span.line.to_string().len());
        self.0.excerpt = Some(format!(
            "{gutter} --> {}:{}:{}\n {} | {shown}\n {gutter} | {}{}",
            printable(spec_name),
            span.line,
            span.column,
            span.line,
            " ".repeat(indent),
            "^".repeat(span.width.min(room).max(1)),
        ));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        if let Some(excerpt) = &self.0.excerpt {
            write!(f, "\n{excerpt}")?;
        }
        if let Some(help) = &self.0.help {
            write!(f, "\nhelp: {help}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    /// The error of the system, Arrow or DataFusion that this one words, if there was one.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_ref().map(|cause| &*cause.0 as _)
    }
}

/// Finds an error of ours that travelled through DataFusion or Arrow.
fn ours(error: &(dyn std::error::Error + 'static)) -> Option<Error> {
    std::iter::successors(Some(error), |error| error.source())
        .find_map(|error| error.downcast_ref::<Error>().cloned())
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        ours(&error).unwrap_or_else(|| {
            Self::data(foreign(&error.to_string(), DATA_CHARACTERS)).caused_by(error.into())
        })
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        if let Some(error) = ours(&error) {
            return error;
        }
        let root = error.find_root();
        let about = |characters| foreign(&root.message(), characters);
        let worded = match root {
            DataFusionError::Plan(_)
            | DataFusionError::SQL(..)
            | DataFusionError::SchemaError(..) => Self::spec(about(SPEC_CHARACTERS)),
            // DataFusion also calls it internal when it is given types that it has no code for.
            DataFusionError::NotImplemented(_) | DataFusionError::Internal(_) => {
                Self::spec(format_args!("not supported: {}", about(SPEC_CHARACTERS)))
            }
            DataFusionError::ResourcesExhausted(_) => Self::memory(about(SPEC_CHARACTERS)),
            _ => Self::data(about(DATA_CHARACTERS)),
        };
        worded.caused_by(error.into())
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

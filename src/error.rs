//! The public error.

use std::fmt;

/// The result of anything that Tidegate does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, named for what to do next. [`Error`] has an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A statement or an argument is wrong, or asks for what is not supported. Change it.
    Invalid,
    /// A record is bad, or an expression fails on it. Mend the input or the table's options, and run again.
    Data,
    /// A file, the disk or the state folder is unavailable. Trying again may help.
    Unavailable,
    /// A reader cannot go on from where it is: those changes are no longer kept, or the table was dropped or reset. Discard what
    /// came from it, and start again; a subscription does so with a backfill.
    Gone,
    /// The state is damaged, or was written by a newer release.
    Unreadable,
    /// A bug in Tidegate.
    Internal,
}

/// A line and a column of a script, counted from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) line: u64,
    pub(crate) column: u64,
}

/// An error. Its text names the thing, the place and the way out, and may change between releases.
///
/// ```
/// let engine = tidegate::Engine::builder().open_blocking()?;
/// let error = engine.query("SELECT * FROM nowhere").run().unwrap_err();
/// assert_eq!(error.kind(), tidegate::ErrorKind::Invalid);
/// assert!(error.to_string().contains("no table `nowhere`"));
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    place: Option<Place>,
    cause: Option<Box<tidegate_actors::Error>>,
}

impl Error {
    /// What to do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), place: None, cause: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn internal(cause: impl fmt::Display) -> Self {
        tidegate_actors::Error::Internal(cause.to_string()).into()
    }

    /// Places the error in a script, unless it has a more exact place already.
    pub(crate) fn at(mut self, place: Place) -> Self {
        self.place = self.place.or(Some(place).filter(|place| place.line > 0));
        self
    }

    /// Places the error at its statement, if that is to blame and the error has no more exact place.
    pub(crate) fn at_statement(self, place: Place) -> Self {
        if self.cause.is_none() { self.at(place) } else { self }
    }

    /// Drops a place that is in some other text than the script.
    pub(crate) fn unplaced(self) -> Self {
        Self { place: None, ..self }
    }

    /// Says what the error is about.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// The same failure, for a flow.
    pub(crate) fn into_runtime(self) -> tidegate_actors::Error {
        use tidegate_actors::Error::*;
        match (self.cause, self.kind) {
            (Some(cause), _) if cause.to_string() == self.message => *cause,
            (_, ErrorKind::Unavailable) => Unavailable(self.message),
            (_, ErrorKind::Unreadable) => Corrupt(self.message),
            (_, ErrorKind::Internal) => Internal(self.message),
            _ => Input(self.message),
        }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn place(&self) -> Option<Place> {
        self.place
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Place { line, column }) = self.place {
            write!(f, "line {line}, column {column}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self.cause.as_deref()? {
            tidegate_actors::Error::Io { cause, .. } => Some(&**cause),
            cause => cause.source(),
        }
    }
}

#[doc(hidden)]
impl From<tidegate_actors::Error> for Error {
    fn from(cause: tidegate_actors::Error) -> Self {
        use tidegate_actors::Error::*;
        let kind = match &cause {
            Input(_) | Arrow(_) => ErrorKind::Data,
            Store(_) if !cause.is_transient() => ErrorKind::Unreadable,
            Io { .. } | Unavailable(_) | Store(_) | StoreClosed | Crashed | Stopped => ErrorKind::Unavailable,
            Corrupt(_) => ErrorKind::Unreadable,
            Internal(_) => ErrorKind::Internal,
        };
        Self { kind, message: cause.to_string(), place: None, cause: Some(Box::new(cause)) }
    }
}

/// Returns an [`ErrorKind::Invalid`] error with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::invalid(format!($($message)*)))
    };
}
pub(crate) use refuse;

/// "; did you mean `x`?" for the nearest of `known`, or nothing if none is near.
pub(crate) fn did_you_mean<S: AsRef<str>>(unknown: &str, known: impl IntoIterator<Item = S>) -> String {
    let scored =
        known.into_iter().map(|name| (strsim::normalized_damerau_levenshtein(unknown, name.as_ref()), name));
    match scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, name)) => format!("; did you mean `{}`?", name.as_ref()),
        None => String::new(),
    }
}

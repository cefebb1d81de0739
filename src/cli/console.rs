//! The terminal. Results go to stdout; the progress bar, warnings, errors and the summary go to stderr.

use std::collections::HashSet;
use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;
use tidegate_actors::IoContext;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::Script;
use super::args::{Command, LogFormat};
use crate::connector::secrets::shown_sql;
use crate::engine::Engine;
use crate::error::{Error, Place, Result};

/// The most characters of a script's line that an error shows on each side of its place.
const CONTEXT_CHARS: usize = 70;

#[derive(Clone)]
pub(super) struct Console {
    /// Drawn only on a terminal.
    bar: ProgressBar,
    format: LogFormat,
    level: Level,
    /// Whether a line of text starts with the time.
    is_timed: bool,
    /// What the engine has said, if it is to say nothing twice: tests start one job many times.
    said: Option<Arc<Mutex<HashSet<String>>>>,
}

/// `text` with its control characters escaped, so that data cannot steer the terminal.
pub(super) fn printable(text: &str) -> String {
    text.chars().fold(String::new(), |mut shown, char| {
        if char.is_control() && char != '\n' {
            shown.extend(char.escape_default())
        } else {
            shown.push(char)
        }
        shown
    })
}

impl Console {
    /// The console, to which the engine's warnings go from here on.
    pub(super) fn install(format: LogFormat, level: Level, command: &Command) -> Self {
        let style = ProgressStyle::with_template("{elapsed_precise} {wide_bar} {percent:>3}% of {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let console = Self {
            bar: ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden()).with_style(style),
            format,
            level,
            is_timed: matches!(command, Command::Serve(_)),
            said: matches!(command, Command::Test(_)).then(Arc::default),
        };
        drop(tracing::subscriber::set_global_default(tracing_subscriber::registry().with(console.clone())));
        console
    }

    /// Shows how far an action on an index is or, with none, how much of the input is read.
    pub(super) fn show_progress(&self, engine: &Engine) {
        let (what, (done, total)) = match engine.indexes.progress().pop() {
            Some(running) => (
                format!("{} of index {}", running.action, running.index),
                ((running.done * 1e3) as u64, 1000),
            ),
            None => ("the input".to_owned(), engine.progress()),
        };
        if total > 0 && self.format == LogFormat::Text {
            if self.bar.length().is_none() {
                self.bar.set_draw_target(ProgressDrawTarget::stderr());
            }
            self.bar.set_length(total);
            self.bar.set_position(done);
            self.bar.set_message(printable(&what));
        } else if self.bar.length().is_some() {
            self.bar.set_draw_target(ProgressDrawTarget::hidden());
            self.bar.unset_length();
        }
    }

    pub(super) fn end_progress(&self) {
        self.bar.finish_and_clear();
    }

    /// Writes results.
    pub(super) fn print(&self, text: &[u8]) -> Result<()> {
        let write = || io::stdout().write_all(text).and_then(|()| io::stdout().flush());
        // The bar stays locked while it is suspended, and a pipe may block for long.
        let written =
            if io::IsTerminal::is_terminal(&io::stdout()) { self.bar.suspend(write) } else { write() };
        Ok(written.during("write to", Path::new("standard output"))?)
    }

    /// Writes to stderr. If that is closed, there is nobody to tell.
    fn log(&self, level: Level, label: &str, message: &str) {
        let now = || chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
        let line = match self.format {
            LogFormat::Json => {
                serde_json::json!({ "time": now(), "level": level.as_str().to_lowercase(), "message": message }).to_string()
            }
            // A line break in a name must not look like the start of another entry.
            LogFormat::Text if self.is_timed => format!("{} {label}{}", now(), printable(message).replace('\n', "\n  ")),
            LogFormat::Text => format!("{label}{}", printable(message)),
        };
        drop(self.bar.suspend(|| io::stderr().write_all(format!("{line}\n").as_bytes())));
    }

    /// Writes a line of the summary or of the prompt's, whatever the level.
    pub(super) fn tell(&self, line: &str) {
        self.log(Level::INFO, "", line)
    }

    pub(super) fn tell_error(&self, message: &str) {
        self.log(Level::ERROR, "error: ", message)
    }

    pub(super) fn fail(&self, script: Option<&Script>, errors: &[Error]) -> ExitCode {
        for error in errors {
            match script.zip(error.place()) {
                Some((Script { path, text }, place)) => {
                    let file = path.as_ref().map_or_else(String::new, |path| format!("{}, ", path.display()));
                    self.tell_error(&format!("{file}{error}{}", excerpt(&shown_sql(text), place)))
                }
                None => self.tell_error(&error.to_string()),
            }
        }
        ExitCode::FAILURE
    }
}

/// The line at `place`, with a mark under its column.
fn excerpt(text: &str, Place { line, column }: Place) -> String {
    let Some(line) = text.trim_start_matches('\u{feff}').lines().nth(line as usize - 1) else {
        return String::new();
    };
    let before = (column as usize).saturating_sub(1);
    let skipped = before.saturating_sub(CONTEXT_CHARS);
    let shown: String = line
        .chars()
        .skip(skipped)
        .take(2 * CONTEXT_CHARS)
        .map(|char| if char.is_control() { ' ' } else { char })
        .collect();
    format!("\n  {shown}\n  {}^", " ".repeat(before - skipped))
}

impl<S: Subscriber> Layer<S> for Console {
    fn enabled(&self, metadata: &tracing::Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.target().starts_with("tidegate") && *metadata.level() <= Level::INFO
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (level, mut message) = (*event.metadata().level(), String::new());
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| {
            write!(message, "{value:?}").unwrap_or_default()
        });
        let label = match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "note: ",
        };
        if level == Level::WARN {
            crate::server::notify(&message);
        }
        if level <= self.level && self.said.as_ref().is_none_or(|said| said.lock().insert(message.clone())) {
            self.log(level, label, &message);
        }
    }
}

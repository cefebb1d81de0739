//! The terminal. Results go to stdout; the progress bar, warnings, errors and the summary go to stderr.

use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tidegate_actors::IoContext;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::Script;
use crate::connector::secrets::shown_sql;
use crate::engine::Engine;
use crate::error::{Error, Place, Result};

/// The most characters of a script's line that an error shows on each side of its place.
const CONTEXT_CHARS: usize = 70;

#[derive(Clone)]
pub(super) struct Console {
    /// Drawn only on a terminal.
    bar: ProgressBar,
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
    pub(super) fn install() -> Self {
        let style = ProgressStyle::with_template("{elapsed_precise} {wide_bar} {percent:>3}% of {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let console =
            Self { bar: ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden()).with_style(style) };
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
        if total > 0 {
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

    /// Writes a line to stderr. If that is closed, there is nobody to tell.
    pub(super) fn tell(&self, line: &str) {
        drop(self.bar.suspend(|| io::stderr().write_all(format!("{}\n", printable(line)).as_bytes())));
    }

    pub(super) fn fail(&self, script: Option<&Script>, errors: &[Error]) -> ExitCode {
        for error in errors {
            match script.zip(error.place()) {
                Some((Script { path, text }, place)) => {
                    let file = path.as_ref().map_or_else(String::new, |path| format!("{}, ", path.display()));
                    self.tell(&format!("error: {file}{error}{}", excerpt(&shown_sql(text), place)))
                }
                None => self.tell(&format!("error: {error}")),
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
        let mut line =
            if *event.metadata().level() == Level::INFO { "note: " } else { "warning: " }.to_owned();
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| {
            write!(line, "{value:?}").unwrap_or_default()
        });
        self.tell(&line);
    }
}

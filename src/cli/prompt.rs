//! `tidegate sql`: a prompt, or one script.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tidegate_actors::IoContext;

use super::args::Shared;
use super::console::Console;
use super::run::tick;
use super::{Script, results};
use crate::connector::secrets::shown_sql;
use crate::engine::{Access, Config, Engine, Session};
use crate::error::{Error, ErrorKind, Result};
use crate::server::{Listener, serve_metrics};
use crate::sql::{is_complete, parse_script};

const GREETING: &str =
    "Statements end with `;`. SHOW TABLES; lists what there is. Ctrl-C stops a query, and Ctrl-D leaves.";

/// Whether statements come from a person.
pub(super) fn is_interactive() -> bool {
    std::io::stdin().is_terminal()
}

fn history_file() -> Option<PathBuf> {
    std::env::var_os("TIDEGATE_HISTORY")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".tidegate_history")))
}

/// Reads lines up to a `;`. `None` at the end of the input.
fn read_statements(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut text = String::new();
    while !is_complete(&text) {
        match editor.readline(if text.is_empty() { "tidegate> " } else { "       -> " }) {
            Ok(line)
                if text.is_empty()
                    && ["exit", "quit", "\\q"]
                        .contains(&&*line.trim().trim_end_matches(';').to_lowercase()) =>
            {
                return Ok(None);
            }
            Ok(line) if text.is_empty() && line.trim().is_empty() => {}
            Ok(line) => text.extend([&line, "\n"]),
            Err(ReadlineError::Interrupted) => text.clear(),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(cause) => {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("cannot read from the terminal: {cause}"),
                ));
            }
        }
    }
    Ok(Some(text))
}

async fn run_statements(session: &mut Session, text: &str, flags: &Shared, console: &Console) -> Result<()> {
    for statement in parse_script(text)? {
        results::execute(session, &statement, flags, console).await?;
    }
    session.refit_stale().await
}

/// Runs statements until the input ends. Returns the errors of the flows that have failed by then.
pub(super) async fn prompt(flags: &Shared, config: Config, console: &Console) -> Result<Vec<Error>> {
    let config = Config { is_long_lived: true, ..config };
    let mut engine = Engine::open(config.clone())?;
    if let Some(address) = flags.listen {
        serve_metrics(Listener::bind(address, "--listen").await?, &engine);
    }
    let ticks = tokio::spawn(tick(Arc::downgrade(&engine), None));
    let mut editor =
        DefaultEditor::new().map_err(std::io::Error::other).during("open", Path::new("the terminal"))?;
    // A history that is missing or cannot be written is no reason to stop.
    drop(history_file().map(|file| editor.load_history(&file)));
    let mut session = Session::new(&engine);
    session.changelog = flags.changelog;
    console.tell(GREETING);
    engine.resume().await?;
    while let Some(text) = tokio::task::block_in_place(|| read_statements(&mut editor))? {
        if shown_sql(&text) == text {
            drop(editor.add_history_entry(text.trim()));
            drop(history_file().map(|file| editor.append_history(&file)));
        }
        if config.access == Access::ReadOnly {
            engine = Engine::open(config.clone())?;
            session = session.moved_to(&engine);
        }
        let outcome = tokio::select! {
            outcome = run_statements(&mut session, &text, flags, console) => outcome,
            _ = tokio::signal::ctrl_c() => Err(Error::invalid("stopped by Ctrl-C")),
        };
        session.changes.drain(..).for_each(|change| console.tell(&change));
        if let Err(error) = outcome.and(engine.resume().await) {
            console.fail(Some(&Script { path: None, text }), &[error]);
        }
    }
    ticks.abort();
    drop(ticks.await);
    let errors = engine.checkpoint().await;
    engine.upkeep().map(|()| errors)
}

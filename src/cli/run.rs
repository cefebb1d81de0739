//! `tidegate run`.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tidegate_actors::IoContext;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::args::Flags;
use super::console::Console;
use super::{Script, listen, results, summary};
use crate::engine::{Config, Engine, Session};
use crate::error::{Error, Result};
use crate::sql::Statement;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Runs a script and prints its summary. Returns the errors of its statement and its flows.
pub(super) async fn run(
    script: &Script,
    flags: &Flags,
    config: Config,
    console: &Console,
) -> Result<Vec<Error>> {
    let (started, is_lasting) = (Instant::now(), config.state_dir.is_some());
    let (interrupted, statements) = (watch_signals(console)?, script.statements()?);
    let engine = Engine::open(config)?;
    if let Some(address) = flags.listen {
        listen::serve_metrics(address, &engine).await?;
    }
    let ticks = tokio::spawn(tick(Arc::downgrade(&engine), console.clone()));
    let mut unfinished = &statements[..];
    let outcome = tokio::select! {
        outcome = run_to_its_end(&mut unfinished, flags, &engine, console) => Some(outcome),
        _ = interrupted => None,
    };
    if let (None, [statement, ..]) = (&outcome, unfinished) {
        tracing::warn!("the script was stopped in its statement at line {}", statement.place.line);
    }
    let mut errors = engine.checkpoint().await;
    ticks.abort();
    drop(ticks.await);
    console.end_progress();

    let ending =
        summary::Ending { elapsed: started.elapsed(), is_lasting, was_interrupted: outcome.is_none() };
    // A flow's failure may be what ended the statement.
    if let Some(Err(error)) = outcome
        && errors.iter().all(|known| known.to_string() != error.to_string())
    {
        errors.insert(0, error);
    }
    match engine.reports() {
        Ok(reports) => summary::lines(&reports, &ending).iter().for_each(|line| console.tell(line)),
        Err(error) => errors.push(error),
    }
    Ok(errors)
}

/// Runs the `statements`, taking each off once it is done, and then the flows.
async fn run_to_its_end(
    statements: &mut &[Statement],
    flags: &Flags,
    engine: &Arc<Engine>,
    console: &Console,
) -> Result<()> {
    let mut session = Session::new(engine);
    session.changelog = flags.changelog;
    while let [statement, rest @ ..] = *statements {
        if let Some(answer) = session.execute(statement).await? {
            results::print(answer, flags.format, flags.changelog, console)
                .await
                .map_err(|error| error.at_statement(statement.place))?;
        }
        *statements = rest;
    }
    for flow in session.unmentioned_flows()? {
        tracing::warn!(
            "flow `{flow}` is in the state and not in the script. It runs too; DROP FLOW removes it"
        );
    }
    engine.settle().await?.into_values().next().map_or(Ok(()), Err)?;
    engine.follow().await
}

/// Resolves at the first SIGINT or SIGTERM. A second ends the process at once, which loses nothing that was committed.
fn watch_signals(console: &Console) -> Result<oneshot::Receiver<()>> {
    let listen = |kind| signal(kind).during("listen for", Path::new("signals"));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let ((first, interrupted), console) = (oneshot::channel(), console.clone());
    tokio::spawn(async move {
        let mut next = async || tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () };
        next().await;
        first.send(()).unwrap_or_default();
        next().await;
        console.tell("error: stopped by a second signal, before the last checkpoint");
        std::process::exit(1);
    });
    Ok(interrupted)
}

async fn tick(engine: Weak<Engine>, console: Console) {
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let Some(engine) = engine.upgrade() else { return };
        engine.fold_metrics();
        console.show_progress(engine.progress());
    }
}

//! `tidegate run`, and `tidegate sql` with a script.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tidegate_actors::IoContext;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::args::Shared;
use super::console::Console;
use super::{Script, exit_at_once, results, summary};
use crate::engine::{Config, Engine, Session, UPKEEP_INTERVAL};
use crate::error::{Error, Result};
use crate::server::{Listener, serve_metrics};
use crate::sql::Statement;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Runs a script and prints its summary. Returns the errors of its statement and its flows.
pub(super) async fn run(
    script: &Script,
    flags: &Shared,
    config: Config,
    console: &Console,
) -> Result<Vec<Error>> {
    let (started, is_lasting) = (Instant::now(), config.state_dir.is_some());
    let (interrupted, statements) = (watch_signals(console)?, script.statements()?);
    let engine = Engine::open(config)?;
    if let Some(address) = flags.listen {
        serve_metrics(Listener::bind(address, "--listen").await?, &engine);
    }
    let ticks = tokio::spawn(tick(Arc::downgrade(&engine), Some(console.clone())));
    let mut unfinished = &statements[..];
    let outcome = tokio::select! {
        outcome = run_to_its_end(&mut unfinished, script.path.is_some(), flags, &engine, console) => Some(outcome),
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
        Ok(mut reports) => {
            // Beside a few statements, a flow that had nothing to do is not worth a line.
            reports.retain(|report| script.path.is_some() || report.status.totals.all_rows_in() > 0);
            summary::lines(&reports, &ending).iter().for_each(|line| console.tell(line))
        }
        Err(error) => errors.push(error),
    }
    Ok(errors)
}

/// Runs the `statements`, taking each off once it is done, and then the flows. A job's script should mention them all.
async fn run_to_its_end(
    statements: &mut &[Statement],
    is_job: bool,
    flags: &Shared,
    engine: &Arc<Engine>,
    console: &Console,
) -> Result<()> {
    let mut session = Session::new(engine);
    session.changelog = flags.changelog;
    while let [statement, rest @ ..] = *statements {
        results::execute(&mut session, statement, flags, console).await?;
        *statements = rest;
    }
    session.refit_stale().await?;
    for flow in session.unmentioned_flows()?.into_iter().filter(|_| is_job) {
        tracing::warn!(
            "flow `{flow}` is in the state and not in the script. It runs too; DROP FLOW removes it"
        );
    }
    engine.settle().await?.into_values().next().map_or(Ok(()), Err)?;
    engine.follow().await
}

/// Resolves at the first SIGINT or SIGTERM. A second ends the process at once, which loses nothing that was committed.
pub(super) fn watch_signals(console: &Console) -> Result<oneshot::Receiver<()>> {
    let listen = |kind| signal(kind).during("listen for", Path::new("signals"));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let ((first, interrupted), console) = (oneshot::channel(), console.clone());
    tokio::spawn(async move {
        let mut next = async || tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () };
        next().await;
        first.send(()).unwrap_or_default();
        next().await;
        console.tell_error("stopped by a second signal, before the last checkpoint");
        exit_at_once(1);
    });
    Ok(interrupted)
}

/// Does the engine's upkeep, and shows its progress on a `console`.
pub(super) async fn tick(engine: Weak<Engine>, console: Option<Console>) {
    let mut last_upkeep = Instant::now();
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let Some(engine) = engine.upgrade() else { return };
        console.iter().for_each(|console| console.show_progress(&engine));
        if last_upkeep.elapsed() >= UPKEEP_INTERVAL {
            last_upkeep = Instant::now();
            engine.keep_up().await;
        }
    }
}

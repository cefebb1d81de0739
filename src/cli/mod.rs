//! The `tidegate` command. Its flags are public; this module is not.

mod allocator;
mod args;
mod chaos;
#[cfg(feature = "cluster")]
mod cluster;
mod console;
mod prompt;
mod results;
mod run;
mod serve;
mod summary;
mod test;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidegate_actors::IoContext;

use self::args::{Args, Command};
use self::console::Console;
use crate::engine::{Access, Config, Engine, PLANNING_STACK_BYTES, Session, backup, restore};
use crate::error::{Error, Result, refuse};
use crate::sql::{Action, Statement, parse_script};

/// A job's file, or statements that have none.
struct Script {
    path: Option<PathBuf>,
    text: String,
}

impl Script {
    fn read(path: &Path) -> Result<Self> {
        let Ok(text) = String::from_utf8(fs::read(path).during("read", path)?) else {
            refuse!("{} is not UTF-8 text; save the script as UTF-8", path.display())
        };
        Ok(Self { path: Some(path.to_owned()), text })
    }

    fn statements(&self) -> Result<Vec<Statement>> {
        parse_script(&self.text)
    }

    /// Where relative paths start: its folder, or the working folder if it came through a pipe.
    fn base_dir(&self) -> Result<PathBuf> {
        let file = self.path.as_deref().filter(|path| path.is_file() && !path.starts_with("/dev"));
        let folder = file
            .and_then(Path::parent)
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        Ok(fs::canonicalize(folder).during("find", folder)?)
    }
}

/// Exits as for any wrong flag, unless they make sense.
fn usable<T>(flags: Result<T>) -> T {
    flags.unwrap_or_else(|error| Args::command().error(clap::error::ErrorKind::ValueValidation, error).exit())
}

/// Connections and RocksDB's files together can need more than the usual 1,024. If the limit cannot be raised, it will often do.
fn raise_file_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // macOS reports no maximum, and refuses to set none.
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.or(Some(10_240)), maximum });
}

/// Ends the process while other threads may be in RocksDB. An ordinary exit would wait for its compactions, and destroy
/// its statics under those threads.
fn exit_at_once(code: i32) -> ! {
    #[expect(unsafe_code)]
    unsafe extern "C" {
        safe fn _exit(code: i32) -> !;
    }
    _exit(code)
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Args { command, log_format, log_level } = Args::parse();
    let console = Console::install(log_format, log_level, &command);
    raise_file_limit();
    let is_prompt =
        matches!(&command, Command::Sql(sql) if sql.command.is_none() && prompt::is_interactive());
    let script = match &command {
        Command::Test(flags) => return test::test(flags, &console),
        &Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "tidegate", &mut script);
            return console
                .print(&script)
                .map_or_else(|error| console.fail(None, &[error]), |()| ExitCode::SUCCESS);
        }
        Command::Serve(serve) if serve.path.as_ref().is_some_and(|path| path.is_dir()) => {
            usable(Err(Error::invalid("JOB.sql is a folder; a state folder goes after --state")))
        }
        Command::Serve(serve) if let Some(path) = &serve.path => Script::read(path),
        Command::Backup { .. } | Command::Restore { .. } | Command::Serve(_) => {
            Ok(Script { path: None, text: String::new() })
        }
        Command::Run(job) | Command::Explain(job) => Script::read(&job.path),
        Command::Sql(sql) if sql.command.is_none() && !is_prompt => {
            Script::read(Path::new("/dev/stdin")).map(|script| Script { path: None, ..script })
        }
        Command::Sql(sql) => Ok(Script { path: None, text: sql.command.clone().unwrap_or_default() }),
    };
    let script = match script {
        Ok(script) => script,
        Err(error) => return console.fail(None, &[error]),
    };
    let work = || {
        let checked = |config: Config| {
            allocator::fit_to(config.memory_bytes);
            usable(config.check().map(|()| config))
        };
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("tidegate-io")
            .thread_stack_size(PLANNING_STACK_BYTES)
            .enable_all()
            .build();
        let (runtime, base_dir) =
            (runtime.during("start the thread", Path::new("tidegate-io"))?, script.base_dir()?);
        match &command {
            Command::Run(job) => runtime.block_on(run::run(
                &script,
                &job.shared,
                checked(job.config(base_dir, Access::Owner)),
                &console,
            )),
            Command::Sql(sql) if is_prompt => {
                runtime.block_on(prompt::prompt(&sql.shared, checked(sql.config(base_dir, true)), &console))
            }
            Command::Sql(sql) => runtime.block_on(run::run(
                &script,
                &sql.shared,
                checked(sql.config(base_dir, false)),
                &console,
            )),
            Command::Explain(job) => runtime
                .block_on(explain(&script, checked(job.config(base_dir, Access::DryRun)), &console))
                .map(|()| Vec::new()),
            Command::Backup { state, target } => backup(state, target).map(|()| Vec::new()),
            Command::Restore { backup, state } => restore(backup, state).map(|()| Vec::new()),
            Command::Serve(flags) => {
                let (config, options) = (checked(flags.config(base_dir)), usable(serve::options(flags)));
                runtime.block_on(serve::serve(&script, flags, options, config, &console))
            }
            Command::Test(_) | Command::Completions { .. } => Ok(Vec::new()),
        }
    };
    let errors = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(PLANNING_STACK_BYTES)
            .spawn_scoped(scope, work)
            .during("start the thread", Path::new("main"))?;
        thread.join().unwrap_or_else(|panic| Err(tidegate_actors::Error::from_panic(&*panic).into()))
    });
    let errors = errors.unwrap_or_else(|error: Error| vec![error]);
    let code = if errors.is_empty() { ExitCode::SUCCESS } else { console.fail(Some(&script), &errors) };
    // A query that did not end in time keeps the engine, and so its flows.
    if matches!(command, Command::Serve(_)) {
        exit_at_once(i32::from(code != ExitCode::SUCCESS));
    }
    code
}

/// Prints each plan of a script and, given a state folder, what the script would change in it.
async fn explain(script: &Script, config: Config, console: &Console) -> Result<()> {
    let (statements, has_state) = (script.statements()?, config.state_dir.is_some());
    let mut session = Session::new(&Engine::open(config)?);
    for statement in &statements {
        let plan =
            session.plan_lines(&statement.action).map_err(|error| error.at_statement(statement.place))?;
        if !plan.is_empty() {
            console.print(format!("-- line {}\n{}\n\n", statement.place.line, plan.join("\n")).as_bytes())?;
        }
        if !matches!(statement.action, Action::Query(_) | Action::Change { .. }) {
            session.execute(statement).await?;
        }
    }
    session.refit_stale().await?;
    if has_state {
        let others = session
            .unmentioned_flows()?
            .into_iter()
            .map(|flow| format!("also runs the stored flow `{flow}`"));
        let changes: String =
            session.changes.iter().cloned().chain(others).map(|change| format!("  {change}\n")).collect();
        console.print(
            format!(
                "On this state, the script:\n{}",
                if changes.is_empty() { "  changes nothing\n" } else { &changes }
            )
            .as_bytes(),
        )?;
    }
    Ok(())
}

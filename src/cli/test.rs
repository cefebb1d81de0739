//! `tidegate test`: scripts that drive a [`TestJob`]. `docs/testing.md` gives their format.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::process::ExitCode;

use similar::{Algorithm, ChangeTag, utils::diff_slices};

use super::Script;
use super::args::Test;
use super::chaos::Chaos;
use super::console::{Console, printable};
use crate::connector::options::parse_duration;
use crate::error::{Error, Result, did_you_mean, refuse};
use crate::testing::{CommitStep, TestJob};

const COMMANDS: [&str; 13] = [
    "job",
    "workers",
    "test",
    "sql",
    "push",
    "retract",
    "watermark",
    "end",
    "barrier",
    "crash",
    "restart",
    "advance",
    "expect",
];

/// A line, and the indented lines below it.
struct Step<'a> {
    line: usize,
    command: &'a str,
    argument: &'a str,
    block: Vec<&'a str>,
}

fn first_word(text: &str) -> (&str, &str) {
    text.trim().split_once(char::is_whitespace).map_or((text.trim(), ""), |(word, rest)| (word, rest.trim()))
}

fn parse(text: &str) -> Result<Vec<Step<'_>>, (usize, Error)> {
    let mut steps: Vec<Step<'_>> = Vec::new();
    for (line, text) in (1..)
        .zip(text.trim_start_matches('\u{feff}').lines())
        .filter(|(_, text)| !text.trim().is_empty() && !text.starts_with('#'))
    {
        let (command, argument) = first_word(text);
        match steps.last_mut().filter(|_| text.starts_with(char::is_whitespace)) {
            Some(step) if ["sql", "push", "retract", "expect"].contains(&step.command) => {
                step.block.push(text.trim())
            }
            Some(step) => {
                return Err((
                    line,
                    Error::invalid(format!(
                        "`{}` takes no indented lines; a command starts at the margin",
                        step.command
                    )),
                ));
            }
            None if COMMANDS.contains(&command) => {
                steps.push(Step { line, command, argument, block: Vec::new() })
            }
            None => {
                let near = Some(did_you_mean(command, COMMANDS)).filter(|near| !near.is_empty());
                return Err((
                    line,
                    Error::invalid(format!(
                        "there is no command `{command}`{}",
                        near.unwrap_or_else(|| "; indent rows and SQL".to_owned())
                    )),
                ));
            }
        }
    }
    Ok(steps)
}

fn compare(expected: &[&str], mut found: Vec<String>, in_order: bool) -> Result<()> {
    found.iter_mut().filter(|row| row.is_empty()).for_each(|row| row.push_str("NULL"));
    let mut expected: Vec<String> = expected.iter().map(|&row| row.to_owned()).collect();
    if !in_order {
        expected.sort();
        found.sort();
    }
    if expected == found {
        return Ok(());
    }
    let mark = |tag| match tag {
        ChangeTag::Equal => "          ",
        ChangeTag::Delete => "missing   ",
        ChangeTag::Insert => "unexpected",
    };
    let lines = diff_slices(Algorithm::Myers, &expected, &found)
        .into_iter()
        .flat_map(|(tag, rows)| rows.iter().map(move |row| format!("\n  {} {row}", mark(tag))));
    refuse!("the rows differ:{}", lines.collect::<String>())
}

/// What some changes add up to, which does not depend on where the barriers fell among them.
fn net<'a>(changes: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut counts = BTreeMap::<&str, isize>::new();
    for change in changes {
        let row = change.split_once(',').map_or(change, |(_, row)| row);
        *counts.entry(row).or_default() += if change.starts_with('-') { -1 } else { 1 };
    }
    let copies = |(row, count): (&str, isize)| {
        vec![format!("{},{row}", if count < 0 { "-D" } else { "+I" }); count.unsigned_abs()]
    };
    counts.into_iter().flat_map(copies).collect()
}

struct Run<'a> {
    folder: &'a Path,
    job: TestJob,
    /// How many of each flow's changes have been expected.
    seen: HashMap<String, usize>,
    chaos: Option<Chaos>,
}

impl Run<'_> {
    fn step(&mut self, Step { command, argument, block, .. }: &Step<'_>) -> Result<()> {
        let (job, (word, rest)) = (&mut self.job, first_word(argument));
        let workers = |text: &str| {
            text.parse().map_err(|_| Error::invalid(format!("{text:?} is not a number of workers")))
        };
        match (*command, word) {
            ("job", _) => job
                .execute(&Script::read(&self.folder.join(argument))?.text)
                .map_err(|error| Error::invalid(format!("{argument}, {error}"))),
            ("sql", _) => {
                job.execute(&[&[*argument][..], block].concat().join("\n")).map_err(Error::unplaced)
            }
            ("workers", _) => job.restart_with_workers(workers(argument)?),
            ("push" | "retract", _) if block.is_empty() => {
                refuse!("`{command}` has no rows; put them below it, indented")
            }
            ("push", _) => job.push(argument, &block.join("\n")),
            ("retract", _) => job.retract(argument, &block.join("\n")),
            ("watermark", table) => job.watermark(table, rest),
            ("end", _) => job.end_input(argument),
            ("barrier", "") => job.barrier(),
            ("advance", _) => job.advance_clock(parse_duration(argument).map_err(Error::invalid)?),
            ("crash", "") => {
                job.crash();
                Ok(())
            }
            ("crash", "at") => {
                match CommitStep::ALL.iter().find(|step| format!("{step:?}").eq_ignore_ascii_case(rest)) {
                    Some(&step) => job.crash_at(step),
                    None => refuse!(
                        "the steps of a commit are {}",
                        format!("{:?}", CommitStep::ALL).to_lowercase()
                    ),
                }
            }
            ("restart", "") => job.restart(),
            ("restart", "with") => job.restart_with_workers(workers(first_word(rest).0)?),
            ("expect", "output") => {
                let output = job.output(rest)?;
                let seen = self.seen.insert(rest.to_lowercase(), output.len()).unwrap_or(0);
                let found = Vec::from_iter(output.into_iter().skip(seen));
                if self.chaos.is_none() {
                    return compare(block, found, false);
                }
                let expected = net(block.iter().copied());
                compare(
                    &Vec::from_iter(expected.iter().map(String::as_str)),
                    net(found.iter().map(String::as_str)),
                    false,
                )
            }
            // A restart resets them.
            ("expect", "metric") if self.chaos.is_some() => Ok(()),
            ("expect", "state") => compare(block, job.state(rest)?, false),
            ("expect", "metric") => {
                compare(&[first_word(rest).1], vec![job.metric(first_word(rest).0)?.to_string()], true)
            }
            ("expect", "query") => {
                let in_order =
                    rest.to_lowercase().rsplit(')').next().is_some_and(|end| end.contains("order by"));
                compare(block, job.query(rest).map_err(Error::unplaced)?, in_order)
            }
            ("expect", _) => refuse!(
                "write `expect output FLOW`, `expect query SELECT ...`, `expect state FLOW` or `expect metric NAME VALUE`"
            ),
            _ => refuse!(
                "`{command}` does not take `{argument}`; there are `barrier`, `crash [at STEP]` and `restart [with N workers]`"
            ),
        }
    }
}

/// Whether the first of `steps` is a barrier, or only input leads up to one. Then the test cannot tell an earlier commit from none.
fn leads_to_barrier(steps: &[&Step<'_>]) -> bool {
    let is_input = |command: &&str| ["push", "retract", "watermark", "end"].contains(command);
    steps.iter().map(|step| step.command).find(|command| !is_input(command)) == Some("barrier")
}

/// Runs one test once, with chaos if there is a seed. An error comes with its line.
fn run_once(folder: &Path, steps: &[&Step<'_>], seed: Option<u64>) -> Result<(), (usize, Error)> {
    let started = match seed {
        Some(seed) => Chaos::start(seed).map(|(chaos, job)| (Some(chaos), job)),
        None => TestJob::start("").map(|job| (None, job)),
    };
    let (chaos, job) = started.map_err(|error| (1, error))?;
    let mut run = Run { folder, job, seen: HashMap::new(), chaos };
    for (place, step) in steps.iter().enumerate() {
        let may_commit = leads_to_barrier(&steps[place..]);
        let struck =
            run.chaos.iter_mut().try_for_each(|chaos| chaos.strike(&mut run.job, step.line, may_commit));
        match (struck.and_then(|()| run.step(step)), &mut run.chaos, seed) {
            (Ok(()), Some(chaos), _) => {
                let table =
                    if step.command == "watermark" { first_word(step.argument).0 } else { step.argument };
                chaos.note(&run.job, step.command, table)
            }
            (Ok(()), None, _) => {}
            (Err(error), Some(chaos), Some(seed)) => {
                let faults = chaos.log.join("\n    ");
                let story = format!(
                    "{error}\n  It came after\n    {faults}\n  Replay it with --chaos --seed {seed} --runs 1"
                );
                return Err((step.line, Error::new(error.kind(), story)));
            }
            (Err(error), ..) => return Err((step.line, error)),
        }
    }
    Ok(())
}

fn run(folder: &Path, steps: &[&Step<'_>], flags: &Test) -> Result<(), (usize, Error)> {
    run_once(folder, steps, None)?;
    if !steps.iter().any(|step| step.command == "expect") {
        let last = steps.last().map_or(1, |step| step.line);
        return Err((last, Error::invalid("the test expects nothing; add an `expect`")));
    }
    let runs = if flags.chaos { flags.runs } else { 0 };
    (0..runs).try_for_each(|number| run_once(folder, steps, Some(flags.seed.wrapping_add(number))))
}

/// Each test of a file, with its name and how it went.
fn run_file(path: &Path, flags: &Test, mut report: impl FnMut(&str, Result<(), (usize, Error)>)) {
    let text = match Script::read(path) {
        Ok(script) => script.text,
        Err(error) => return report("", Err((1, error))),
    };
    let steps = match parse(&text) {
        Ok(steps) => steps,
        Err(error) => return report("", Err(error)),
    };
    let (setup, tests) =
        steps.split_at(steps.iter().position(|step| step.command == "test").unwrap_or(steps.len()));
    let folder = path.parent().unwrap_or(Path::new("."));
    if tests.is_empty() {
        report("", run(folder, &setup.iter().collect::<Vec<_>>(), flags));
    }
    for test in tests.chunk_by(|_, next| next.command != "test") {
        report(test[0].argument, run(folder, &setup.iter().chain(&test[1..]).collect::<Vec<_>>(), flags));
    }
}

pub(super) fn test(flags: &Test, console: &Console) -> ExitCode {
    let (mut passed, mut failed) = (0, 0);
    for path in &flags.files {
        run_file(path, flags, |name, outcome| {
            let name = if name.is_empty() { String::new() } else { format!(": {name}") };
            *if outcome.is_ok() { &mut passed } else { &mut failed } += 1;
            let line = match outcome {
                Ok(()) => format!("ok      {}{name}\n", path.display()),
                Err((line, error)) => format!("FAILED  {}{name}\n  line {line}: {error}\n", path.display()),
            };
            // The exit code tells a reader who has gone.
            drop(console.print(printable(&line).as_bytes()));
        });
    }
    console.tell(&format!("{passed} passed, {failed} failed."));
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[test]
fn no_script_makes_the_parser_panic() {
    let seeds =
        [include_str!("../../tests/scripts/clock.test"), include_str!("../../tests/scripts/late.test")];
    crate::fuzz::fuzz(&seeds, |bytes| parse(&String::from_utf8_lossy(bytes)).is_ok());
}

//! Runs the real binary in a temporary folder.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Polls until `found` gives something. A test that makes no progress fails after two minutes.
pub fn wait_for<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        match found() {
            Some(value) => return value,
            None if Instant::now() > deadline => panic!("gave up waiting for {what}"),
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// Runs `check` with `count` seeds. `PROPTEST_CASES` sets another count, and `PROPTEST_RNG_SEED` the first seed.
pub fn for_seeds<T: Send>(count: u64, check: impl Fn(fastrand::Rng) -> T + Sync) -> Vec<T> {
    let setting = |name| std::env::var(name).ok().map(|number| number.parse().unwrap());
    let first = setting("PROPTEST_RNG_SEED").unwrap_or(1);
    let run = |seed| {
        // A panic names its thread, and so its seed.
        let thread = std::thread::Builder::new().name(format!("seed {seed}"));
        std::thread::scope(|scope| {
            thread
                .spawn_scoped(scope, || check(fastrand::Rng::with_seed(seed)))
                .unwrap()
                .join()
                .map_err(|_| seed)
        })
    };
    let outcomes: Vec<_> = (first..first + setting("PROPTEST_CASES").unwrap_or(count)).map(run).collect();
    let failed: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    assert!(failed.is_empty(), "the seeds {failed:?} fail");
    outcomes.into_iter().flatten().collect()
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// Every file under a folder, in order.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = sorted(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect());
    paths.into_iter().flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// Every file of a state folder but its lock, with its bytes.
pub fn contents(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let files = files_under(folder).into_iter().filter(|path| !path.ends_with("OWNER"));
    files.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

/// The lines of the visible files of a sink's folder, sorted.
pub fn written(folder: &Path) -> Vec<String> {
    let files = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|file| !file.file_name().to_string_lossy().starts_with('.'));
    sorted(
        files
            .flat_map(|file| {
                fs::read_to_string(file.path()).unwrap().lines().map(str::to_owned).collect::<Vec<_>>()
            })
            .collect(),
    )
}

/// The rows that Debezium changes add up to, each with how many times it is there.
pub fn net(changes: &[String]) -> BTreeMap<String, i64> {
    let mut rows = BTreeMap::new();
    for change in changes.iter().map(|change| serde_json::from_str::<serde_json::Value>(change).unwrap()) {
        let (side, weight) = if change["op"] == "d" { ("before", -1) } else { ("after", 1) };
        *rows.entry(change[side].to_string()).or_default() += weight;
    }
    rows.retain(|_, weight| *weight != 0);
    rows
}

/// The rows of a `SELECT`, as a Parquet file.
pub fn parquet(select: &str) -> Vec<u8> {
    let rows = tidegate::Engine::builder().open_blocking().unwrap().query(select).run().unwrap();
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(Vec::new(), Arc::clone(rows.schema()), None).unwrap();
    rows.batches().iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

/// A whole HTTP response, or `None` if nothing listens yet.
pub fn http_get(address: &str, path: &str) -> Option<String> {
    let (mut stream, mut response) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").ok()?;
    stream.read_to_string(&mut response).ok()?;
    Some(response)
}

/// How a run ended.
#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ended {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        Self {
            code: status.code(),
            stdout: String::from_utf8(stdout).unwrap(),
            stderr: String::from_utf8(stderr).unwrap(),
        }
    }
}

impl Ended {
    /// The lines of stdout, given an exit of 0.
    #[track_caller]
    pub fn lines(&self) -> Vec<&str> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout.lines().collect()
    }

    #[track_caller]
    pub fn assert_says(&self, code: i32, parts: &[&str]) {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?} in:\n{}", self.stderr);
        }
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
    }
}

/// A job's folder, and the environment variables of its processes.
pub struct Folder(Arc<TempDir>, pub Vec<(&'static str, &'static str)>);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap().into(), Vec::new())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Writes a file in one step, for a job that may look at any time.
    pub fn replace(&self, name: &str, content: impl AsRef<[u8]>) {
        self.write(".next", content);
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::rename(self.path(".next"), self.path(name)).unwrap();
    }

    pub fn append(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::File::options().append(true).open(self.path(name)).unwrap().write_all(content.as_ref()).unwrap();
    }

    /// Copies a folder to `name`. Each file gets a new inode, as on another disk.
    pub fn copy(&self, from: &Path, name: &str) {
        assert!(Command::new("cp").arg("-R").arg(from).arg(self.path(name)).status().unwrap().success());
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path())
            .env("TMPDIR", self.0.path())
            .envs(self.1.clone())
            .stdin(Stdio::null());
        command
    }

    pub fn tidegate(&self, arguments: &str) -> Ended {
        self.piped(arguments, "")
    }

    /// With `input` on its standard input.
    pub fn piped(&self, arguments: &str, input: impl AsRef<[u8]>) -> Ended {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(input.as_ref()).unwrap();
        drop(writer);
        self.command(arguments).stdin(reader).output().unwrap().into()
    }

    /// Runs `script` to its end, with results as CSV.
    pub fn run(&self, script: &str, flags: &str) -> Ended {
        self.write("job.sql", script);
        self.tidegate(&format!("run job.sql --format csv {flags}"))
    }

    /// Starts `script`, with results as CSV and metrics on a free port.
    pub fn spawn(&self, script: &str, flags: &str) -> Running {
        self.write("job.sql", script);
        self.start(&format!("run job.sql --format csv --listen 127.0.0.1:0 {flags}"))
    }

    pub fn start(&self, arguments: &str) -> Running {
        let mut child =
            self.command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, stderr) =
            (Collected::from(child.stdout.take().unwrap()), Collected::from(child.stderr.take().unwrap()));
        Running { child: Killed(child), stdout, stderr, _folder: Arc::clone(&self.0) }
    }
}

/// All that has come through a pipe so far.
pub struct Collected(Arc<Mutex<String>>, JoinHandle<()>);

impl Collected {
    pub fn from(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::<Mutex<String>>::default();
        let shared = Arc::clone(&text);
        let collect = move || {
            BufReader::new(pipe)
                .lines()
                .map_while(Result::ok)
                .for_each(|line| shared.lock().unwrap().extend([&line, "\n"]))
        };
        Self(text, std::thread::spawn(collect))
    }

    pub fn so_far(&self) -> String {
        self.0.lock().unwrap().clone()
    }

    fn whole(self) -> String {
        self.1.join().unwrap();
        self.0.lock().unwrap().clone()
    }
}

/// A process that does not outlive its test.
pub struct Killed(pub Child);

impl Drop for Killed {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

pub struct Running {
    child: Killed,
    pub stdout: Collected,
    pub stderr: Collected,
    _folder: Arc<TempDir>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    /// Where it serves metrics.
    pub fn address(&self) -> String {
        wait_for("the metrics address", || {
            let stderr = self.stderr.so_far();
            let address = stderr.split_once("http://").and_then(|(_, rest)| rest.split_once('/'));
            assert!(address.is_some() || !stderr.contains("error:"), "{stderr}");
            Some(address?.0.to_owned())
        })
    }

    /// The sum of the series that start with `prefix`.
    pub fn metric(&self, prefix: &str) -> f64 {
        let page = http_get(&self.address(), "/metrics")
            .unwrap_or_else(|| panic!("it has ended: {}", self.stderr.so_far()));
        page.lines()
            .filter(|line| line.starts_with(prefix))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub fn wait_for_metric(&self, prefix: &str, least: f64) {
        wait_for(prefix, || (self.metric(prefix) >= least).then_some(()));
    }

    pub fn wait_until_it_says(&self, part: &str) {
        wait_for(part, || self.stderr.so_far().contains(part).then_some(()));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child.0), signal).unwrap();
    }

    pub fn stop_with(self, signal: Signal) -> Ended {
        self.signal(signal);
        self.wait()
    }

    pub fn wait(mut self) -> Ended {
        let status = wait_for("the exit", || self.child.0.try_wait().unwrap());
        Ended { code: status.code(), stdout: self.stdout.whole(), stderr: self.stderr.whole() }
    }
}

//! Runs a server for as long as a test needs it. The library's tests use this file too.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

/// A port that nothing listens on, from below those that the system hands out.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(20_000..30_000).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, SeqCst))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// A server's process. A shell ends it and removes its folder when this one goes, however that happens.
pub struct Daemon {
    shell: Child,
}

impl Daemon {
    pub fn start(folder: &Path, signal: &str, arguments: &[String], user: Option<u32>) -> Self {
        let script = r#"signal=$1; shift
            while :; do "$@" >>"$0/log" 2>&1 & read -r _; again=$?; kill "-$signal" $!; wait; [ $again = 0 ] || break; done 2>/dev/null; rm -r "$0""#;
        let mut command = Command::new("sh");
        command.args(["-c", script]).arg(folder).arg(signal).args(arguments).current_dir(folder);
        // A quick start counts for more than speed.
        command.env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC");
        if let Some(user) = user {
            command.uid(user).gid(user);
        }
        Self {
            shell: command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
        }
    }

    /// Kills it, and starts it again with no wait.
    pub fn restart(&self) {
        self.shell.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // It closes the shell's input first.
        drop(self.shell.wait());
    }
}

pub struct Etcd {
    _daemon: Daemon,
    pub url: String,
}

impl Etcd {
    /// It answers once this returns.
    pub fn start() -> Self {
        let [url, peer] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let command = format!(
            "etcd --data-dir data --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer} --heartbeat-interval 20 --election-timeout 200 --unsafe-no-fsync"
        );
        let arguments = Vec::from_iter(command.split(' ').map(str::to_owned));
        let daemon = Daemon::start(&tempfile::tempdir().unwrap().keep(), "KILL", &arguments, None);
        let mut curl = Command::new("curl");
        curl.args("-sf --noproxy * --retry 60 --retry-delay 1 --retry-all-errors".split(' '))
            .arg(format!("{url}/health"));
        assert!(curl.output().unwrap().status.success(), "etcd did not start; `make test` installs it");
        Self { _daemon: daemon, url }
    }
}

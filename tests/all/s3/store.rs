//! SeaweedFS as an S3 store on loopback, with `curl` as its client.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use crate::daemon::{Daemon, free_port};
use crate::process::{Folder, wait_for};
use crate::servers::PASSWORD;

pub struct Store {
    _daemon: Daemon,
    url: String,
}

/// It has the bucket `tests`, where each test uses a folder of its own.
pub static S3: LazyLock<Store> = LazyLock::new(|| {
    let (folder, port) = (tempfile::tempdir().unwrap().keep(), free_port());
    let user = serde_json::json!({ "name": "ann", "credentials": [{ "accessKey": "ann", "secretKey": PASSWORD }], "actions": ["Admin"] });
    fs::write(folder.join("users.json"), serde_json::json!({ "identities": [user] }).to_string()).unwrap();
    let mut command = format!(
        "weed server -dir . -ip 127.0.0.1 -ip.bind 127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB 256 -volume.max 64 -volume.minFreeSpace 0
         -filer.localSocket filer.sock -s3 -s3.config users.json -s3.localSocket s3.sock -s3.port.iceberg 0 -s3.port {port}"
    );
    for name in [
        "master.port",
        "master.port.grpc",
        "volume.port",
        "volume.port.grpc",
        "filer.port",
        "filer.port.grpc",
        "s3.port.grpc",
    ] {
        command += &format!(" -{name} {}", free_port());
    }
    let arguments = Vec::from_iter(command.split_whitespace().map(str::to_owned));
    let store = Store {
        _daemon: Daemon::start(&folder, "KILL", &arguments, None),
        url: format!("http://127.0.0.1:{port}"),
    };
    wait_for("SeaweedFS, which `make test` installs", || {
        std::net::TcpStream::connect(("127.0.0.1", port)).ok()?;
        store.request("", &["-X", "PUT"]);
        store.request("/ready", &["-X", "PUT", "-d", "1"])
    });
    store
});

impl Store {
    fn request(&self, path: &str, arguments: &[&str]) -> Option<Vec<u8>> {
        let mut curl = Command::new("curl");
        curl.args([
            "-sf",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ]);
        curl.args(["-u", &format!("ann:{PASSWORD}"), &format!("{}/tests{path}", self.url)]);
        Some(curl.args(arguments).output().unwrap())
            .filter(|output| output.status.success())
            .map(|output| output.stdout)
    }

    /// A folder whose processes reach this store, and no other.
    pub fn folder(&'static self) -> Folder {
        let mut folder = Folder::new();
        folder.1.extend([
            ("AWS_ENDPOINT_URL_S3", &self.url[..]),
            ("AWS_ACCESS_KEY_ID", "ann"),
            ("AWS_SECRET_ACCESS_KEY", PASSWORD),
            ("AWS_SESSION_TOKEN", ""),
            ("NO_PROXY", "127.0.0.1"),
        ]);
        folder
    }

    pub fn put(&self, key: &str, content: impl AsRef<[u8]>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        self.request(&format!("/{key}"), &["-T", file.path().to_str().unwrap()]).unwrap();
    }

    pub fn get(&self, key: &str) -> Vec<u8> {
        self.request(&format!("/{key}"), &[]).unwrap()
    }

    pub fn remove(&self, key: &str) {
        self.request(&format!("/{key}"), &["-X", "DELETE"]).unwrap();
    }

    /// The first thousand keys in a folder of the bucket.
    pub fn keys(&self, folder: &str) -> Vec<String> {
        let query = format!("?list-type=2&prefix={}%2F", folder.replace('/', "%2F"));
        let page = String::from_utf8(self.request(&query, &[]).unwrap()).unwrap();
        page.split("<Key>").skip(1).map(|rest| rest.split_once("</Key>").unwrap().0.to_owned()).collect()
    }
}

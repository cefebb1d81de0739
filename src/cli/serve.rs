//! `tidegate serve`: its flags, as a server's options.

use std::fs;
use std::path::{Path, PathBuf};

use tidegate_actors::IoContext;

use super::Script;
use super::args::Serve;
use super::console::Console;
use super::run::watch_signals;
use crate::engine::Config;
use crate::error::{Error, Result};
use crate::server::{self, Options, Password, Tls};
use crate::storage::is_remote;

const PASSWORD_VARIABLE: &str = "TIDEGATE_PASSWORD";

pub(super) fn options(flags: &Serve) -> Result<Options> {
    let password = match (&flags.password_file, std::env::var_os(PASSWORD_VARIABLE)) {
        (Some(file), _) => {
            let text = fs::read(file).during("read", file)?;
            Some(Password::new(&String::from_utf8_lossy(&text), &file.display().to_string())?)
        }
        (None, text) => {
            text.map(|text| Password::new(&text.to_string_lossy(), PASSWORD_VARIABLE)).transpose()?
        }
    };
    let tls = flags
        .tls_cert
        .as_ref()
        .zip(flags.tls_key.as_ref())
        .map(|(chain, key)| Tls::load(chain, key))
        .transpose()?;
    let max_request_bytes = flags.max_request_size as usize;
    let options = Options {
        http: flags.listen,
        postgres: flags.pg_listen,
        password,
        tls,
        max_request_bytes,
        #[cfg(feature = "cluster")]
        cluster: flags.cluster.options(flags.listen)?,
    };
    options.check().map(|()| options)
}

pub(super) async fn serve(
    script: &Script,
    flags: &Serve,
    options: Options,
    mut config: Config,
    console: &Console,
) -> Result<Vec<Error>> {
    let (interrupted, statements) = (watch_signals(console)?, script.statements()?);
    let absolute = |path: &PathBuf| std::path::absolute(path).during("find", path);
    let mut allowed = flags
        .allow_folder
        .iter()
        .map(|folder| {
            if is_remote(folder) {
                Ok(folder.clone())
            } else {
                fs::canonicalize(folder).during("find", folder)
            }
        })
        .collect::<Result<Vec<_>, _>>()?;
    // Where a service starts by default is no folder of its own.
    allowed.extend(
        (allowed.is_empty() && *config.base_dir != *Path::new("/")).then(|| config.base_dir.to_path_buf()),
    );
    let private = [&config.state_dir, &flags.password_file, &flags.tls_key, &flags.path]
        .into_iter()
        .flatten()
        .map(absolute);
    #[cfg(feature = "cluster")]
    let (snapshots, private) = (
        flags.cluster.snapshots.as_ref().map(PathBuf::from),
        private.chain(flags.cluster.files().map(absolute)),
    );
    #[cfg(not(feature = "cluster"))]
    let snapshots = None;
    let private = private.chain(snapshots.clone().map(Ok)).collect::<Result<Vec<_>, _>>()?;
    config.base_dir = config.base_dir.limited_to(&allowed, &private);
    if config.state_dir.is_none() && snapshots.is_none() {
        tracing::warn!("there is no --state, so all is lost when the server stops");
    }
    server::serve(config, options, &statements, interrupted).await
}

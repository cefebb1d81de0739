//! A JDBC URL, and connecting to it. No message shows the URL, which may hold a password.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode};
use postgres_openssl::MakeTlsConnector;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Parameters that only tune the JDBC driver, in lower case.
const IGNORED: [&str; 7] = [
    "binarytransfer",
    "connecttimeout",
    "logintimeout",
    "preparethreshold",
    "rewritebatchedinserts",
    "sockettimeout",
    "stringtype",
];

#[derive(Clone, Default)]
pub(super) struct Address {
    pub(super) config: Config,
    checks_authority: bool,
    checks_name: bool,
    authority_file: Option<String>,
    certificate_file: Option<String>,
    key_file: Option<String>,
    /// Where a table's name is looked up if it names no schema.
    pub(super) schema: Option<String>,
}

/// Its hosts and ports.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = self.config.get_ports().iter().chain(std::iter::repeat(&5432));
        let hosts = self.config.get_hosts().iter().zip(ports).map(|(host, port)| match host {
            Host::Tcp(host) => format!("{host}:{port}"),
            Host::Unix(folder) => folder.display().to_string(),
        });
        write!(f, "PostgreSQL at {}", Vec::from_iter(hosts).join(", "))
    }
}

impl Address {
    pub(super) fn parse(url: &str) -> Result<Self, String> {
        let expected =
            "expected a URL such as 'jdbc:postgresql://localhost:5432/shop'; only PostgreSQL is supported";
        let url = url.strip_prefix("jdbc:").unwrap_or(url);
        let (server, parameters) = url.split_once('?').unwrap_or((url, ""));
        let is_url = ["postgresql://", "postgres://"].iter().any(|scheme| server.starts_with(scheme));
        let config = server.parse::<Config>().ok().filter(|config| is_url && !config.get_hosts().is_empty());
        let mut address = Self { config: config.ok_or(expected)?, ..Self::default() };
        address.config.application_name("tidegate").connect_timeout(CONNECT_TIMEOUT);
        let mut mode = None;
        for (name, value) in form_urlencoded::parse(parameters.as_bytes()) {
            let value = value.into_owned();
            match &name.to_lowercase()[..] {
                "user" => _ = address.config.user(value),
                "password" => _ = address.config.password(value),
                "applicationname" | "application_name" => _ = address.config.application_name(value),
                "options" => _ = address.config.options(value),
                "currentschema" => address.schema = Some(value),
                "ssl" => mode = mode.or(Some(if value == "false" { "disable" } else { "verify-full" }.to_owned())),
                "sslmode" => mode = Some(value),
                "sslrootcert" => address.authority_file = Some(value),
                "sslcert" => address.certificate_file = Some(value),
                "sslkey" => address.key_file = Some(value),
                name if IGNORED.contains(&name) => {}
                _ => return Err("its parameters may be user, password, currentSchema, ApplicationName, options, sslmode, sslrootcert, sslcert and sslkey".to_owned()),
            }
        }
        let mode = mode.as_deref().unwrap_or("prefer");
        address.config.ssl_mode(match mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => return Err("its sslmode is disable, prefer, require, verify-ca or verify-full".to_owned()),
        });
        (address.checks_authority, address.checks_name) = (mode.starts_with("verify"), mode == "verify-full");
        Ok(address)
    }

    pub(super) fn files(&self) -> Vec<&str> {
        [&self.authority_file, &self.certificate_file, &self.key_file]
            .into_iter()
            .filter_map(Option::as_deref)
            .collect()
    }

    pub(super) fn tls(&self, base_dir: &Path) -> Result<MakeTlsConnector, String> {
        let mut builder = SslConnector::builder(SslMethod::tls()).map_err(|cause| cause.to_string())?;
        let unreadable = |file: &str| {
            let path = base_dir.join(file);
            move |_| format!("{} is not a PEM file that can be read", path.display())
        };
        if let Some(file) = &self.authority_file {
            // In place of the system's authorities, and not beside them.
            builder.set_cert_store(
                openssl::x509::store::X509StoreBuilder::new().map_err(|cause| cause.to_string())?.build(),
            );
            builder.set_ca_file(base_dir.join(file)).map_err(unreadable(file))?;
        }
        if let Some(file) = &self.certificate_file {
            builder.set_certificate_chain_file(base_dir.join(file)).map_err(unreadable(file))?;
        }
        if let Some(file) = &self.key_file {
            builder.set_private_key_file(base_dir.join(file), SslFiletype::PEM).map_err(unreadable(file))?;
        }
        builder.set_verify(if self.checks_authority { SslVerifyMode::PEER } else { SslVerifyMode::NONE });
        let (mut connector, checks_name) = (MakeTlsConnector::new(builder.build()), self.checks_name);
        connector.set_callback(move |connection, _| {
            connection.set_verify_hostname(checks_name);
            Ok(())
        });
        Ok(connector)
    }
}

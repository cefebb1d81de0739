//! `properties.*`: librdkafka's settings, and those of the Java client that have a counterpart.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use regex::Regex;

use crate::connector::options::Reader;
use crate::connector::secrets;
use crate::error::{Result, refuse};

const SERVERS: &str = "bootstrap.servers";
/// How long one request may take, retries included. It is Java's name, and librdkafka has none.
const TIMEOUT: &str = "default.api.timeout.ms";
const DEFAULT_TIMEOUT_MS: u32 = 10_000;

/// Java's names, and librdkafka's.
const RENAMED: [(&str, &str); 6] = [
    ("fetch.max.wait.ms", "fetch.wait.max.ms"),
    ("max.request.size", "message.max.bytes"),
    ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
    ("ssl.keystore.key", "ssl.key.pem"),
    ("ssl.truststore.certificates", "ssl.ca.pem"),
    ("ssl.truststore.location", "ssl.ca.location"),
];
/// What only tunes the Java client, or is settled by checkpoints.
const IGNORED: [&str; 10] = [
    "auto.commit.interval.ms",
    "buffer.memory",
    "commit.offsets.on.checkpoint",
    "enable.auto.commit",
    "flink.poll-timeout",
    "max.block.ms",
    "max.poll.records",
    "receive.buffer.bytes",
    "send.buffer.bytes",
    "ssl.protocol",
];
/// These load a library or run a command.
const RUNS_CODE: [&str; 4] = ["plugin.library.paths", "sasl.kerberos.", "ssl.engine.", "ssl.providers"];

static LOGIN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\b(username|password)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))"#)
        .expect("the pattern is valid")
});

#[derive(Clone)]
pub(crate) struct Properties {
    /// By librdkafka's names.
    pub(crate) values: BTreeMap<String, String>,
    pub(crate) timeout: Duration,
}

impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.servers())
    }
}

/// Whether a property's value is a path.
pub(crate) fn is_file(name: &str, value: &str) -> bool {
    (name.ends_with(".location") || name.ends_with(".file")) && value != "probe"
}

/// The user and the password of a PLAIN or SCRAM login module.
fn login(jaas: &str) -> Vec<(String, String)> {
    let pair = |found: regex::Captures<'_>| {
        let value = found.iter().skip(2).flatten().next().map_or("", |value| value.as_str());
        let mut escaped = false;
        let value = value.chars().filter(|&char| {
            escaped = char == '\\' && !escaped && found.get(2).is_some();
            !escaped
        });
        (format!("sasl.{}", &found[1]), value.collect())
    };
    LOGIN.captures_iter(jaas).map(pair).collect()
}

impl Properties {
    /// Reads the options that start with `prefix`. Those that have no effect are added to `ignored`.
    pub(crate) fn read(options: &Reader<'_>, prefix: &str, ignored: &mut Vec<String>) -> Result<Self> {
        let mut values = BTreeMap::new();
        for (option, value) in options.0 {
            let Some(name) = option.strip_prefix(prefix) else { continue };
            let is_pem = || {
                options
                    .text(&format!("{prefix}ssl.truststore.type"))
                    .is_some_and(|kind| kind.eq_ignore_ascii_case("PEM"))
            };
            let own = match name {
                TIMEOUT | "ssl.truststore.type" | "ssl.truststore.password" | "ssl.keystore.type" => continue,
                _ if IGNORED.contains(&name) => {
                    ignored.push(option.clone());
                    continue;
                }
                "transactional.id" => refuse!(
                    "'{option}' must differ for each flow; set 'sink.transactional-id-prefix' in its place"
                ),
                "ssl.truststore.location" if !is_pem() => refuse!(
                    "'{option}' is a Java key store, which cannot be read; export it with `keytool -exportcert -rfc`, and name that file in '{prefix}ssl.ca.location'"
                ),
                "sasl.jaas.config" => match login(value) {
                    login if login.len() == 2 || secrets::has_variable(value) => login,
                    _ => refuse!(
                        "'{option}' has no username and password; only the PLAIN and SCRAM login modules are supported"
                    ),
                },
                "ssl.endpoint.identification.algorithm" if value.is_empty() => {
                    vec![(name.to_owned(), "none".to_owned())]
                }
                _ => {
                    let renamed = RENAMED.iter().find(|(java, _)| *java == name);
                    vec![(renamed.map_or(name, |(_, own)| own).to_owned(), value.clone())]
                }
            };
            // Java has a value 'none' for this one, which is read apart.
            for (name, value) in own
                .iter()
                .filter(|(name, value)| name != "auto.offset.reset" && !secrets::has_variable(value))
            {
                match ClientConfig::new().set(name, value).create_native_config() {
                    Ok(_) => {}
                    Err(KafkaError::ClientConfig(_, why, ..)) => {
                        refuse!("'{option}': {why}; use a setting that librdkafka has, or remove it")
                    }
                    Err(_) => refuse!("'{option}' has a NUL character; remove that"),
                }
            }
            values.extend(own);
        }
        if values.get(SERVERS).is_none_or(|servers| servers.trim().is_empty()) {
            refuse!("it needs '{prefix}{SERVERS}', such as 'localhost:9092'");
        }
        let timeout_ms = options.number(&format!("{prefix}{TIMEOUT}"))?.unwrap_or(DEFAULT_TIMEOUT_MS);
        Ok(Self { values, timeout: Duration::from_millis(timeout_ms.clamp(100, 3_600_000).into()) })
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// The files that they name.
    pub(crate) fn files(&self) -> Result<Vec<&str>, String> {
        if let Some(name) =
            self.values.keys().find(|name| RUNS_CODE.iter().any(|start| name.starts_with(start)))
        {
            return Err(format!(
                "the property '{name}' could run other code, so a server does not take it; remove it"
            ));
        }
        Ok(self.values.iter().filter(|(name, path)| is_file(name, path)).map(|(_, path)| &path[..]).collect())
    }

    pub(crate) fn servers(&self) -> &str {
        self.get(SERVERS).unwrap_or_default()
    }

    /// The most bytes that the key, the value and the headers of one record may have.
    pub(crate) fn max_record_bytes(&self) -> usize {
        const OVERHEAD_BYTES: usize = 128;
        self.get("message.max.bytes")
            .and_then(|bytes| bytes.parse().ok())
            .unwrap_or(1_000_000usize)
            .saturating_sub(OVERHEAD_BYTES)
    }
}

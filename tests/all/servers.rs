//! Real servers on loopback, and clients for them that share no code with the connectors.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::daemon::Daemon;
pub use crate::daemon::free_port;
use crate::process::{sorted, wait_for};

pub const PATIENCE: Duration = Duration::from_secs(60);
/// Of the user `ann`, on both servers.
pub const PASSWORD: &str = "open-sesame";

fn succeed(command: &mut Command) {
    let output = command
        .output()
        .unwrap_or_else(|cause| panic!("{command:?}: {cause}; `make test` installs what tests need"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A new folder with `server.key`, and `server.crt` for 127.0.0.1.
pub fn certified_folder() -> PathBuf {
    let folder = tempfile::tempdir().unwrap().keep();
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout server.key -out server.crt -subj /CN=tests -addext subjectAltName=IP:127.0.0.1";
    succeed(Command::new("openssl").args(arguments.split(' ')).current_dir(&folder));
    folder
}

pub struct Kafka {
    server: Daemon,
    pub address: String,
    /// With TLS and SASL.
    pub secure_address: String,
    pub certificate: PathBuf,
}

/// For the tests that leave it running. Each uses topics of its own.
pub static KAFKA: LazyLock<Kafka> = LazyLock::new(Kafka::start);

impl Kafka {
    pub fn start() -> Self {
        let (folder, [port, controller, secure]) = (certified_folder(), [(); 3].map(|()| free_port()));
        let read = |name| fs::read(folder.join(name)).unwrap();
        fs::write(folder.join("server.pem"), [read("server.key"), read("server.crt")].concat()).unwrap();
        let arguments = [
            concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kafka.sh").to_owned(),
            folder.display().to_string(),
            port.to_string(),
            format!(
                "listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller},SASL_SSL://127.0.0.1:{secure}"
            ),
            format!("controller.quorum.voters=1@127.0.0.1:{controller}"),
            "ssl.keystore.type=PEM".to_owned(),
            format!("ssl.keystore.location={}/server.pem", folder.display()),
            "sasl.enabled.mechanisms=PLAIN".to_owned(),
            format!(
                "listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_ann=\"{PASSWORD}\";"
            ),
            "broker.session.timeout.ms=4000".to_owned(),
            "broker.heartbeat.interval.ms=500".to_owned(),
        ];
        let kafka = Self {
            server: Daemon::start(&folder, "KILL", &arguments, None),
            address: format!("127.0.0.1:{port}"),
            secure_address: format!("127.0.0.1:{secure}"),
            certificate: folder.join("server.crt"),
        };
        kafka.wait_until_up();
        kafka
    }

    pub fn wait_until_up(&self) {
        wait_for("Kafka", || {
            let log = fs::read_to_string(self.certificate.with_file_name("log")).unwrap_or_default();
            assert!(!log.contains("Exception in thread \"main\"") && !log.contains("error: "), "{log}");
            std::net::TcpStream::connect(&self.address).ok()
        });
        let consumer = self.consumer(&[]);
        wait_for("Kafka", || {
            consumer.fetch_metadata(None, PATIENCE).ok().filter(|found| !found.brokers().is_empty())
        });
    }

    /// Kills it, and starts it again with no wait.
    pub fn restart(&self) {
        self.server.restart();
    }

    fn client<C: rdkafka::config::FromClientConfig>(&self, settings: &[(&str, &str)]) -> C {
        let mut config = ClientConfig::new();
        for (name, value) in [("bootstrap.servers", &self.address[..]), ("reconnect.backoff.max.ms", "200")]
            .iter()
            .chain(settings)
        {
            config.set(*name, *value);
        }
        config.create().unwrap()
    }

    pub fn consumer(&self, settings: &[(&str, &str)]) -> BaseConsumer {
        self.client(&[&[("enable.partition.eof", "true"), ("fetch.wait.max.ms", "10")], settings].concat())
    }

    pub fn producer(&self, settings: &[(&str, &str)]) -> BaseProducer {
        self.client(&[&[("enable.idempotence", "true")], settings].concat())
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client(&[])
    }

    /// The options of a table on a topic.
    pub fn table(&self, connector: &str, topic: &str) -> String {
        format!(
            "'connector' = '{connector}', 'topic' = '{topic}', 'properties.bootstrap.servers' = '{}'",
            self.address
        )
    }

    pub fn create(&self, topic: &str, partitions: i32) {
        let new = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
        block_on(self.admin().create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        let consumer = self.consumer(&[]);
        wait_for(topic, || consumer.fetch_watermarks(topic, partitions - 1, PATIENCE).ok());
    }

    /// Records that are a partition, a key and a value.
    pub fn send(&self, topic: &str, records: &[(i32, Option<&str>, Option<&str>)]) {
        send_with(&self.producer(&[]), topic, records);
    }

    /// A record for each line.
    pub fn send_lines(&self, topic: &str, partition: i32, lines: &str) {
        self.send(topic, &Vec::from_iter(lines.lines().map(|line| (partition, None, Some(line)))));
    }

    pub fn topics(&self) -> Vec<String> {
        let found = self.consumer(&[]).fetch_metadata(None, PATIENCE).unwrap();
        sorted(found.topics().iter().map(|topic| topic.name().to_owned()).collect())
    }

    /// The committed records, by partition and offset.
    pub fn records(&self, topic: &str) -> Vec<OwnedMessage> {
        let (consumer, mut list) = (
            self.consumer(&[("group.id", "reader"), ("enable.auto.commit", "false")]),
            TopicPartitionList::new(),
        );
        for partition in consumer.fetch_metadata(Some(topic), PATIENCE).unwrap().topics()[0].partitions() {
            list.add_partition_offset(topic, partition.id(), Offset::Beginning).unwrap();
        }
        consumer.assign(&list).unwrap();
        let (mut records, mut ended) = (Vec::new(), std::collections::BTreeSet::new());
        while ended.len() < list.count() {
            match consumer.poll(PATIENCE).unwrap() {
                Err(KafkaError::PartitionEOF(partition)) => _ = ended.insert(partition),
                record => records.push(record.unwrap().detach()),
            }
        }
        records.sort_by_key(|record| (record.partition(), record.offset()));
        records
    }

    /// Their values, sorted.
    pub fn values(&self, topic: &str) -> Vec<String> {
        sorted(self.records(topic).iter().map(|record| text(record.payload())).collect())
    }
}

pub fn text(bytes: Option<&[u8]>) -> String {
    bytes.map_or("NULL".into(), String::from_utf8_lossy).into_owned()
}

pub fn send_with(producer: &BaseProducer, topic: &str, records: &[(i32, Option<&str>, Option<&str>)]) {
    for &(partition, key, payload) in records {
        producer.send(BaseRecord { key, payload, ..BaseRecord::to(topic).partition(partition) }).unwrap();
    }
    producer.flush(PATIENCE).unwrap();
}

pub struct Postgres {
    _server: Daemon,
    pub port: u16,
    pub certificate: PathBuf,
}

pub static POSTGRES: LazyLock<Postgres> = LazyLock::new(|| {
    let (folder, port) = (certified_folder(), free_port());
    fs::write(folder.join("password"), PASSWORD).unwrap();
    fs::set_permissions(folder.join("server.key"), fs::Permissions::from_mode(0o600)).unwrap();
    // It refuses to run as root.
    let user = rustix::process::geteuid().is_root().then_some(65_534);
    for name in ["", "password", "server.key"] {
        chown(folder.join(name), user, user).unwrap();
    }
    let mut initdb = Command::new("initdb");
    initdb
        .args("-D data -U ann --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync".split(' '))
        .current_dir(&folder);
    if let Some(user) = user {
        initdb.uid(user).gid(user);
    }
    succeed(&mut initdb);
    let command = format!(
        "postgres -D data -h 127.0.0.1 -p {port} -F -l -c unix_socket_directories= -c ssl_cert_file=../server.crt -c ssl_key_file=../server.key"
    );
    let server = Daemon::start(&folder, "QUIT", &Vec::from_iter(command.split(' ').map(str::to_owned)), user);
    let postgres = Postgres { _server: server, port, certificate: folder.join("server.crt") };
    wait_for("PostgreSQL", || {
        postgres.psql().args(["-c", ""]).output().unwrap().status.success().then_some(())
    });
    postgres
});

impl Postgres {
    pub fn psql(&self) -> Command {
        let mut psql = Command::new("psql");
        psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-P", "null=NULL"])
            .env("PGTZ", "UTC")
            .env("PGCLIENTENCODING", "UTF8");
        psql.arg(format!("postgresql://ann:{PASSWORD}@127.0.0.1:{}/postgres", self.port));
        psql
    }

    /// The rows of the last statement, with `|` between their values.
    pub fn run(&self, sql: &str) -> Vec<String> {
        let output = self.psql().args(["-c", sql]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
    }

    /// The options of a sink.
    pub fn table(&self, name: &str) -> String {
        format!(
            "'connector' = 'jdbc', 'url' = 'jdbc:postgresql://127.0.0.1:{}/postgres', 'username' = 'ann', 'password' = '{PASSWORD}', 'table-name' = '{name}'",
            self.port
        )
    }
}

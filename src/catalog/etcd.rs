//! A cluster's catalog, in etcd. Each node reads from a copy of its own.
//!
//! The keys are under `tidegate/{cluster}/`. Every transaction also writes that prefix itself, the **head**. So one request
//! tells whether a copy is current, and a transaction whose expectations hold in the copy needs to compare only the head.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine as _};
use parking_lot::{Mutex, RwLock};
use reqwest::{Client, Url};
use serde_json::{Value, json};

use super::{KeyValue, Transaction};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::{block_on, root_cause};

const TIMEOUT: Duration = Duration::from_secs(5);
/// By default etcd takes 128 operations in a transaction, where a nested one counts as the longest of them.
const NESTED_OPERATIONS: usize = 60;
const MAX_BACK_OFF_MS: u64 = 200;

#[derive(Default)]
struct Copy {
    /// When the head was last written, in etcd's count.
    revision: i64,
    entries: BTreeMap<String, Vec<u8>>,
}

pub(crate) struct EtcdKeyValue {
    client: Client,
    endpoints: Vec<Url>,
    /// The place of the last that answered.
    preferred: AtomicUsize,
    prefix: String,
    copy: RwLock<Copy>,
    /// Held during a request, so that answers reach the copy in their order.
    asking: Mutex<()>,
    generation: AtomicU64,
    is_down: AtomicBool,
}

/// The gateway writes large numbers as text, and leaves out a zero.
fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn bytes(value: &Value) -> Result<Vec<u8>> {
    BASE64.decode(value.as_str().unwrap_or_default()).map_err(Error::internal)
}

impl EtcdKeyValue {
    pub(crate) fn connect(client: Client, endpoints: Vec<Url>, cluster: &str) -> Result<Self> {
        let (preferred, copy, asking, generation, is_down) = Default::default();
        let etcd = Self {
            client,
            endpoints,
            preferred,
            prefix: format!("tidegate/{cluster}/"),
            copy,
            asking,
            generation,
            is_down,
        };
        etcd.refresh().map(|()| etcd)
    }

    fn key(&self, key: &str) -> String {
        BASE64.encode(format!("{}{key}", self.prefix))
    }

    /// A transaction may reach two endpoints, and its comparison lets it apply once.
    fn send(&self, transaction: &Value) -> Result<Value> {
        let (first, mut failure) = (self.preferred.load(SeqCst), String::new());
        for place in (0..self.endpoints.len()).map(|tried| (first + tried) % self.endpoints.len()) {
            let endpoint = &self.endpoints[place];
            let request = self.client.post(endpoint.join("v3/kv/txn").map_err(Error::internal)?);
            let request = request.timeout(TIMEOUT).body(transaction.to_string());
            let answer =
                block_on(async move { request.send().await?.bytes().await }).map_err(Error::internal)?;
            let why = match answer.map(|body| serde_json::from_slice::<Value>(&body).unwrap_or_default()) {
                Ok(answer) if answer["header"].is_object() => {
                    self.preferred.store(place, SeqCst);
                    self.is_down.store(false, SeqCst);
                    return Ok(answer);
                }
                Ok(answer) => match answer["message"].as_str() {
                    Some(why)
                        if ["too many operations", "too large", "larger than max"]
                            .iter()
                            .any(|words| why.contains(words)) =>
                    {
                        return Err(Error::invalid(format!(
                            "etcd refuses the change: {why}. Make it in smaller steps, or raise etcd's --max-txn-ops and --max-request-bytes"
                        )));
                    }
                    why => why.unwrap_or("its answer is not that of etcd 3.4 or later").to_owned(),
                },
                Err(cause) => root_cause(&cause),
            };
            failure = format!("etcd at {} did not answer: {why}", endpoint.origin().ascii_serialization());
        }
        self.is_down.store(true, SeqCst);
        Err(Error::new(ErrorKind::Unavailable, failure))
    }

    /// Runs `operations` if the copy is current, and returns the revision after them. If not, it brings the copy up to date.
    fn if_current(&self, operations: Vec<Value>) -> Result<Option<i64>> {
        let (head, revision) = (self.key(""), self.copy.read().revision);
        // `0` is the character after `/`.
        let end = BASE64.encode(format!("{}0", self.prefix.trim_end_matches('/')));
        let answer = self.send(&json!({
            "compare": [{ "key": head, "target": "MOD", "result": "EQUAL", "mod_revision": revision }],
            "success": operations,
            "failure": [
                { "request_range": { "key": head, "range_end": end, "keys_only": true } },
                { "request_range": { "key": head, "range_end": end, "min_mod_revision": revision + 1 } },
            ],
        }))?;
        if answer["succeeded"] == true {
            return Ok(Some(number(&answer["header"]["revision"])));
        }
        let [all, changed] = [0, 1].map(|place| {
            answer["responses"][place]["response_range"]["kvs"].as_array().map_or(&[][..], Vec::as_slice)
        });
        let Some((head, changed)) = changed.split_first().filter(|(first, _)| first["key"] == head) else {
            self.is_down.store(true, SeqCst);
            let why = "etcd has an older catalog than this node has seen, or none, as if it lost its data; put that back, or start the node again";
            return Err(Error::new(ErrorKind::Unavailable, why));
        };
        let name = |entry: &Value| {
            Ok(String::from_utf8_lossy(&bytes(&entry["key"])?[self.prefix.len()..]).into_owned())
        };
        let kept = all.iter().map(name).collect::<Result<HashSet<_>>>()?;
        let changed = changed
            .iter()
            .map(|entry| Ok((name(entry)?, bytes(&entry["value"])?)))
            .collect::<Result<Vec<_>>>()?;
        let mut copy = self.copy.write();
        copy.entries.retain(|key, _| kept.contains(key));
        copy.entries.extend(changed);
        copy.revision = number(&head["mod_revision"]);
        self.generation.fetch_add(1, SeqCst);
        Ok(None)
    }

    /// The requests that make `changes`, less those that the copy has already, and then the head's.
    fn operations(&self, changes: &BTreeMap<String, Option<Vec<u8>>>) -> Vec<Value> {
        let copy = self.copy.read();
        let operation = |(key, value): (&String, &Option<Vec<u8>>)| match value {
            Some(value) => json!({ "request_put": { "key": self.key(key), "value": BASE64.encode(value) } }),
            None => json!({ "request_delete_range": { "key": self.key(key) } }),
        };
        let needed = Vec::from_iter(
            changes.iter().filter(|(key, value)| copy.entries.get(*key) != value.as_ref()).map(operation),
        );
        let head = (!needed.is_empty()).then(|| json!({ "request_put": { "key": self.key("") } }));
        needed
            .chunks(NESTED_OPERATIONS)
            .map(|some| json!({ "request_txn": { "success": some } }))
            .chain(head)
            .collect()
    }
}

impl KeyValue for EtcdKeyValue {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.copy.read().entries.get(key).cloned())
    }

    fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let copy = self.copy.read();
        let found = copy.entries.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        Ok(found.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    fn transact(&self, Transaction { expected, changes }: &Transaction) -> Result<bool> {
        let mut back_off_ms = 1;
        loop {
            let asking = self.asking.lock();
            let holds =
                expected.iter().all(|(key, value)| self.copy.read().entries.get(key) == value.as_ref());
            let operations = if holds { self.operations(changes) } else { Vec::new() };
            let writes = !operations.is_empty();
            match self.if_current(operations) {
                Ok(Some(revision)) if writes => {
                    let mut copy = self.copy.write();
                    for (key, value) in changes {
                        match value {
                            Some(value) => drop(copy.entries.insert(key.clone(), value.clone())),
                            None => drop(copy.entries.remove(key)),
                        }
                    }
                    copy.revision = revision;
                    self.generation.fetch_add(1, SeqCst);
                    return Ok(true);
                }
                Ok(Some(_)) => return Ok(holds),
                Ok(None) => drop(asking),
                Err(error) if writes && error.kind() == ErrorKind::Unavailable => {
                    return Err(error.about("the change may or may not have been made"));
                }
                Err(error) => return Err(error),
            }
            // All nodes write at once after a rebalance.
            std::thread::sleep(Duration::from_millis(fastrand::u64(..back_off_ms)));
            back_off_ms = MAX_BACK_OFF_MS.min(2 * back_off_ms);
        }
    }

    fn refresh(&self) -> Result<()> {
        let _asking = self.asking.lock();
        self.if_current(Vec::new()).map(drop)
    }

    fn is_down(&self) -> bool {
        self.is_down.load(SeqCst)
    }

    fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }
}

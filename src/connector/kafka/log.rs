//! A stored table's write-ahead log in a topic of one partition. An entry's id is an offset.
//!
//! An entry is one or more records of a transaction. A record's value is the format, whether it is the entry's last, and a part of it.

use std::path::Path;
use std::sync::Arc;

use rdkafka::Offset;
use tidegate_actors::{Error, Result};

use super::cluster::Cluster;
use super::definition::check_topic;
use super::properties::Properties;
use super::queue::Queue;
use super::writer::{NewRecord, Writer};
use crate::connector::options::Reader;
use crate::connector::remote::{LogWriter, RemoteLog};

const FORMAT: u8 = 1;
const PART_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(in crate::connector) struct KafkaLog {
    topic: String,
    properties: Properties,
}

impl KafkaLog {
    pub(in crate::connector) fn read(
        options: &Reader<'_>,
        topic: &str,
        ignored: &mut Vec<String>,
    ) -> crate::Result<Self> {
        options.parsed("wal.topic", check_topic)?;
        Ok(Self {
            topic: topic.to_owned(),
            properties: Properties::read(options, "wal.properties.", ignored)?,
        })
    }
}

impl RemoteLog for KafkaLog {
    fn topic(&self) -> &str {
        &self.topic
    }

    fn open(
        &self,
        base_dir: &Path,
        from: i64,
        take: &mut dyn FnMut(&[u8], i64) -> Result<()>,
    ) -> Result<Box<dyn LogWriter>> {
        let (cluster, topic) = (Cluster::new(&self.properties, base_dir), &self.topic);
        let (consumer, id) =
            (cluster.consumer(&[("isolation.level", "read_committed")])?, [(topic.clone(), 0)]);
        cluster.ensure_topic(&consumer, topic, false)?;
        let settings = [("linger.ms", "0"), ("delivery.report.only.error", "false")];
        let writer = Writer::open(&cluster, topic, Some(&format!("tidegate-wal-{topic}")), &settings)?;
        let offset = |of| cluster.offsets(&consumer, &id, of).map(|offsets| offsets[0].unwrap_or(0));
        let (start, end) = (offset(Offset::Beginning)?, offset(Offset::End)?);
        if from < start {
            return Err(Error::Input(format!(
                "its log in the topic `{topic}` was pruned up to entry {}, and this state needs it from entry {from}. Restore the newest backup",
                start - 1
            )));
        } else if from > end {
            return Err(Error::Input(format!(
                "its log in the topic `{topic}` ends before entry {}, which this state wrote. Name the cluster that has it, or read the rows with --read-only and put them in a new table",
                from - 1
            )));
        }
        let mut entry = Vec::new();
        Queue::open(&consumer, &id[0], from, &Arc::default())?.take_all(&cluster, |record| {
            let Some([FORMAT, is_last @ (0 | 1), part @ ..]) = record.value() else {
                return Err(Error::Input(format!(
                    "offset {} of the topic `{topic}` is not a log entry of format {FORMAT}; give the table a topic of its own, or use the Tidegate that wrote it",
                    record.offset()
                )));
            };
            entry.extend_from_slice(part);
            if *is_last == 1 { take(&std::mem::take(&mut entry), record.offset()) } else { Ok(()) }
        })?;
        Ok(Box::new(Appender {
            writer,
            topic: topic.clone(),
            part_bytes: PART_BYTES.min(self.properties.max_record_bytes() / 2),
        }))
    }

    fn files(&self) -> Result<Vec<&str>, String> {
        self.properties.files()
    }

    fn prune(&self, base_dir: &Path, last: i64) -> Result<()> {
        Cluster::new(&self.properties, base_dir).delete_before(&[((self.topic.clone(), 0), last + 1)].into())
    }
}

struct Appender {
    writer: Writer,
    topic: String,
    part_bytes: usize,
}

impl LogWriter for Appender {
    fn append(&mut self, entries: &[Vec<u8>]) -> Result<i64> {
        self.writer.begin()?;
        for entry in entries {
            let mut parts = entry.chunks(self.part_bytes).peekable();
            while let Some(part) = parts.next() {
                let value = [&[FORMAT, u8::from(parts.peek().is_none())], part].concat();
                self.writer.send(NewRecord::to(&self.topic).partition(0).payload(&value))?;
            }
        }
        self.writer.commit().map(|()| self.writer.last_offset())
    }
}

//! The records that librdkafka has fetched of one partition.
//!
//! It goes through librdkafka's own interface, since the `rdkafka` crate drops the offset from an end-of-partition event.
//! Offsets have gaps, for markers and aborted records, so only that tells how far a reader is.
#![expect(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_void};
use std::ops::ControlFlow;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::Offset;
use rdkafka::bindings::*;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr as Code;
use tidegate_actors::waker::Waker;
use tidegate_actors::{Error, Result};

use super::cluster::{Cluster, Consumer, PartitionId, list_of};

const BATCH_RECORDS: usize = 512;

/// Tells a scan's readers that something has come.
#[derive(Default)]
pub(crate) struct Signal {
    pub(crate) has_news: AtomicBool,
    pub(crate) readers: Mutex<Vec<Waker>>,
}

impl Signal {
    pub(crate) fn raise(&self) {
        self.has_news.store(true, SeqCst);
        self.readers.lock().iter().for_each(Waker::wake);
    }
}

unsafe extern "C" fn on_first_event(_: *mut rd_kafka_t, signal: *mut c_void) {
    // SAFETY: a queue holds its signal until it has taken this callback off, under the lock that a call holds.
    unsafe { &*signal.cast::<Signal>() }.raise();
}

/// A message of librdkafka's, which is valid until this is dropped. It never outlives its queue.
pub(crate) struct Record(NonNull<rd_kafka_message_t>);

impl Drop for Record {
    fn drop(&mut self) {
        // SAFETY: it is the message's only owner.
        unsafe { rd_kafka_message_destroy(self.0.as_ptr()) }
    }
}

impl Record {
    fn raw(&self) -> &rd_kafka_message_t {
        // SAFETY: the message is valid.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// `start` is null, or the start of `length` bytes that the message owns.
    unsafe fn bytes(&self, start: *const c_void, length: usize) -> Option<&[u8]> {
        // SAFETY: as above.
        (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start.cast(), length) })
    }

    pub(crate) fn offset(&self) -> i64 {
        self.raw().offset
    }

    pub(crate) fn key(&self) -> Option<&[u8]> {
        // SAFETY: they are the message's own fields.
        unsafe { self.bytes(self.raw().key, self.raw().key_len) }
    }

    pub(crate) fn value(&self) -> Option<&[u8]> {
        // SAFETY: they are the message's own fields.
        unsafe { self.bytes(self.raw().payload, self.raw().len) }
    }

    /// In milliseconds, and Kafka's name for its kind.
    pub(crate) fn timestamp(&self) -> (Option<i64>, &'static str) {
        use rd_kafka_timestamp_type_t::*;
        let mut kind = RD_KAFKA_TIMESTAMP_NOT_AVAILABLE;
        // SAFETY: the message is valid.
        let millis =
            Some(unsafe { rd_kafka_message_timestamp(self.raw(), &mut kind) }).filter(|&millis| millis >= 0);
        match kind {
            RD_KAFKA_TIMESTAMP_CREATE_TIME => (millis, "CreateTime"),
            RD_KAFKA_TIMESTAMP_LOG_APPEND_TIME => (millis, "LogAppendTime"),
            RD_KAFKA_TIMESTAMP_NOT_AVAILABLE => (None, "NoTimestampType"),
        }
    }

    pub(crate) fn leader_epoch(&self) -> Option<i32> {
        // SAFETY: the message is valid.
        Some(unsafe { rd_kafka_message_leader_epoch(self.raw()) }).filter(|&epoch| epoch >= 0)
    }

    pub(crate) fn headers(&self) -> Vec<(String, Option<&[u8]>)> {
        let (mut headers, mut all) = (ptr::null_mut(), Vec::new());
        let (mut name, mut value, mut length) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the message owns its headers, and each call that succeeds fills in a C string and a slice of them.
        unsafe {
            if rd_kafka_message_headers(self.raw(), &mut headers) == Code::RD_KAFKA_RESP_ERR_NO_ERROR {
                while rd_kafka_header_get_all(headers, all.len(), &mut name, &mut value, &mut length)
                    == Code::RD_KAFKA_RESP_ERR_NO_ERROR
                {
                    all.push((
                        CStr::from_ptr(name).to_string_lossy().into_owned(),
                        self.bytes(value, length),
                    ));
                }
            }
        }
        all
    }
}

pub(crate) enum Event<'a> {
    Record(&'a Record),
    /// There was nothing to read from this offset on.
    End(i64),
}

pub(crate) struct Queue {
    /// Taken from the queue, and not yet used.
    held: VecDeque<Record>,
    raw: NonNull<rd_kafka_queue_t>,
    id: PartitionId,
    signal: Arc<Signal>,
    /// It goes last.
    consumer: Arc<Consumer>,
}

// SAFETY: librdkafka's queues and messages may be used from any thread.
unsafe impl Send for Queue {}

impl Drop for Queue {
    fn drop(&mut self) {
        self.held.clear();
        // SAFETY: the queue is valid until here, and its consumer a little longer.
        unsafe {
            rd_kafka_queue_cb_event_enable(self.raw.as_ptr(), None, ptr::null_mut());
            rd_kafka_queue_destroy(self.raw.as_ptr());
        }
    }
}

impl Queue {
    /// Starts to fetch a partition at `offset`. The `signal` is raised whenever the queue stops being empty.
    pub(crate) fn open(
        consumer: &Arc<Consumer>,
        id: &PartitionId,
        offset: i64,
        signal: &Arc<Signal>,
    ) -> Result<Self> {
        let failed =
            || Error::Unavailable(format!("partition {} of the topic `{}` could not be opened", id.1, id.0));
        let topic = CString::new(&id.0[..]).map_err(|_| failed())?;
        // SAFETY: the consumer is valid.
        let raw =
            unsafe { rd_kafka_queue_get_partition(consumer.client().native_ptr(), topic.as_ptr(), id.1) };
        let raw = NonNull::new(raw).ok_or_else(failed)?;
        let queue = Self {
            held: VecDeque::new(),
            raw,
            id: id.clone(),
            signal: Arc::clone(signal),
            consumer: Arc::clone(consumer),
        };
        // SAFETY: the queue is valid, and holds the signal. With no forwarding, its records go to no other.
        unsafe {
            rd_kafka_queue_forward(raw.as_ptr(), ptr::null_mut());
            rd_kafka_queue_cb_event_enable(
                raw.as_ptr(),
                Some(on_first_event),
                Arc::as_ptr(&queue.signal).cast_mut().cast(),
            );
        }
        list_of([(id, Offset::Offset(offset))])
            .and_then(|list| consumer.incremental_assign(&list))
            .map_err(|_| failed())?;
        Ok(queue)
    }

    pub(crate) fn is_empty(&self) -> bool {
        // SAFETY: the queue is valid.
        self.held.is_empty() && unsafe { rd_kafka_queue_length(self.raw.as_ptr()) } == 0
    }

    /// The offset after the partition's last record, committed or not, as of the last fetch.
    pub(crate) fn high_watermark(&self) -> i64 {
        let (topic, mut low, mut high) = (CString::new(&self.id.0[..]).unwrap_or_default(), -1, -1);
        // SAFETY: the consumer is valid.
        unsafe {
            rd_kafka_get_watermark_offsets(
                self.consumer.client().native_ptr(),
                topic.as_ptr(),
                self.id.1,
                &mut low,
                &mut high,
            )
        };
        high
    }

    fn refill(&mut self, wait: Duration) {
        let mut messages = [ptr::null_mut(); BATCH_RECORDS];
        // It would wait for a whole batch.
        let most = if wait.is_zero() { BATCH_RECORDS } else { 1 };
        // SAFETY: the queue is valid, and there is room for `most` messages, which become ours.
        let count = unsafe {
            rd_kafka_consume_batch_queue(
                self.raw.as_ptr(),
                wait.as_millis() as i32,
                messages.as_mut_ptr(),
                most,
            )
        };
        self.held.extend(
            messages[..count.max(0) as usize].iter().filter_map(|&message| NonNull::new(message)).map(Record),
        );
    }

    /// Hands what has come to `take`, with no wait. An event at which that breaks is kept for the next call.
    pub(crate) fn take(
        &mut self,
        cluster: &Cluster,
        mut take: impl FnMut(Event<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        loop {
            if self.held.is_empty() {
                self.refill(Duration::ZERO);
            }
            let Some(record) = self.held.front() else { return Ok(()) };
            let (topic, partition) = &self.id;
            let event = match record.raw().err {
                Code::RD_KAFKA_RESP_ERR_NO_ERROR => Event::Record(record),
                Code::RD_KAFKA_RESP_ERR__PARTITION_EOF => Event::End(record.offset()),
                Code::RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET => {
                    return Err(Error::Unavailable(format!(
                        "partition {partition} of the topic `{topic}` no longer has the offset that was next"
                    )));
                }
                code => {
                    let (what, error) = (
                        format!("give partition {partition} of the topic `{topic}`"),
                        RDKafkaErrorCode::from(code),
                    );
                    return Err(cluster.failure(
                        &*self.consumer,
                        &what,
                        &KafkaError::MessageConsumption(error),
                    ));
                }
            };
            if take(event)?.is_break() {
                return Ok(());
            }
            self.held.pop_front();
        }
    }

    /// Hands `take` each committed record up to the partition's present end. It waits for the transactions that are open there.
    pub(crate) fn take_all(
        &mut self,
        cluster: &Cluster,
        mut take: impl FnMut(&Record) -> Result<()>,
    ) -> Result<()> {
        let (mut end, mut position, mut moved) = (None, -1, Instant::now());
        while end.is_none_or(|end| position < end) {
            if moved.elapsed() > cluster.timeout {
                let (topic, partition) = &self.id;
                let what = format!(
                    "give partition {partition} of the topic `{topic}` up to its end, so a transaction may be open \
                     there (if that lasts, try `kafka-transactions.sh find-hanging`)"
                );
                return Err(cluster.failure(
                    &*self.consumer,
                    &what,
                    &KafkaError::MessageConsumption(RDKafkaErrorCode::OperationTimedOut),
                ));
            }
            self.refill(Duration::from_millis(100));
            if !self.held.is_empty() {
                (end, moved) = (end.or(Some(self.high_watermark())), Instant::now());
            }
            self.take(cluster, |event| {
                position = match event {
                    Event::Record(record) => take(record).map(|()| record.offset() + 1)?,
                    Event::End(offset) => offset,
                };
                Ok(ControlFlow::Continue(()))
            })?;
        }
        Ok(())
    }
}

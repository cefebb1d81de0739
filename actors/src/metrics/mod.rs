//! Every metric's name and help text, and the handle that registers them with one engine's recorder.

mod registry;

use std::sync::Arc;

use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
pub use registry::Registry;

/// A metric's name and help text.
#[derive(Debug, Clone, Copy)]
pub struct Metric {
    /// The name that Prometheus sees.
    pub name: &'static str,
    help: &'static str,
}

macro_rules! metrics {
    ($($constant:ident $name:literal $help:literal)*) => {
        $(#[doc = $help] pub const $constant: Metric = Metric { name: $name, help: $help };)*
        /// Every metric.
        pub const ALL: &[Metric] = &[$($constant),*];
    };
}

metrics! {
    ROWS_IN "tidegate_rows_in_total" "Rows that a flow read from a source."
    ROWS_OUT "tidegate_rows_out_total" "Changes that a flow handed to its sink."
    REJECTED_ROWS "tidegate_rejected_rows_total" "Rejected rows that were committed."
    SINK_TRANSACTIONS "tidegate_sink_transactions_total" "Times that a flow delivered committed changes to Kafka or PostgreSQL."
    WATERMARK "tidegate_watermark_seconds" "A source's watermark, in seconds since 1970."
    SOURCE_BEHIND "tidegate_source_behind_seconds" "How long ago a source last had nothing left to read."
    SOURCE_BACKLOG_BYTES "tidegate_source_backlog_bytes" "Bytes of text files that a source has found and not read."
    SOURCE_BACKLOG_RECORDS "tidegate_source_backlog_records" "Records that a source has found and not read."
    OPERATOR_ROWS_IN "tidegate_operator_rows_in_total" "Rows that an operator took."
    OPERATOR_ROWS_OUT "tidegate_operator_rows_out_total" "Rows that an operator gave."
    OPERATOR_BUSY "tidegate_operator_busy_seconds_total" "Time that an operator worked, summed over the workers."
    OPERATOR_BACKPRESSURED "tidegate_operator_backpressured_seconds_total" "Time that an operator waited for what comes after it, summed over the workers."
    FLOW_UP "tidegate_flow_up" "1 while a flow runs, and 0 from a failure until its next checkpoint."
    LAST_CHECKPOINT "tidegate_last_checkpoint_timestamp_seconds" "When a flow last finished a checkpoint, or else started, in seconds since 1970."
    BARRIER_ALIGNMENT "tidegate_barrier_alignment_seconds" "Time from a barrier's arrival on an actor's first input until its arrival on the last."
    BARRIER_LATENCY "tidegate_barrier_latency_seconds" "Time from injecting a barrier until every actor has passed it."
    COMMIT_LATENCY "tidegate_commit_latency_seconds" "Time from then until the epoch is committed and published."
    BARRIERS "tidegate_barriers_total" "Barriers injected."
    BACKPRESSURE_WAITS "tidegate_backpressure_waits_total" "Times that an actor yielded at a full edge or a busy sink."
    RESTARTS "tidegate_flow_restarts_total" "Restarts of a flow after a failure."
    STATE_MEMORY "tidegate_state_memory_bytes" "A flow's state in memory: cached, dirty and sealed."
    STATE_STORE "tidegate_state_store_bytes" "The size of RocksDB's table files and memtables."
    STATE_DISK "tidegate_state_disk_bytes" "An estimate of a flow's part of RocksDB's table files."
    STORE_STALLS "tidegate_store_stall_seconds_total" "Time that writes waited for RocksDB's flushes and compactions."
    STORE_PENDING_COMPACTION "tidegate_store_pending_compaction_bytes" "What RocksDB's compaction has yet to rewrite."
    DISK_FREE "tidegate_disk_free_bytes" "The space left on the state folder's file system."
    DISK_SIZE "tidegate_disk_size_bytes" "The size of the state folder's file system."
    MEMORY_BUDGET "tidegate_memory_budget_bytes" "The memory budget."
    MEMORY_USED "tidegate_memory_used_bytes" "What counts against the memory budget, by pool."
    STATE_READS "tidegate_state_reads_total" "Keys that missed in memory and were looked up in RocksDB."
    STATE_EVICTIONS "tidegate_state_evictions_total" "Clean entries evicted to keep the memory budget."
    STATE_EXPIRATIONS "tidegate_state_expirations_total" "Keys, or rows of a join, that the state's time to live removed."
    UNMATCHED_RETRACTIONS "tidegate_unmatched_retractions_total" "Retractions of rows that were not in the state, which are ignored."
    JOIN_DEFERRED_ROWS "tidegate_join_deferred_rows_total" "Times that a join stored a row for later, so that a barrier could pass."
    RANGE_DELETES "tidegate_state_range_deletes_total" "Commits of a state table that deleted the range below its watermark."
    RANGE_DELETES_SKIPPED "tidegate_state_range_deletes_skipped_total" "Commits of a state table at which the watermark cache proved that range empty."
    RANGE_TOMBSTONES "tidegate_state_range_tombstones_total" "RocksDB range tombstones that range deletes wrote."
    POINT_TOMBSTONES "tidegate_state_point_tombstones_total" "Single keys that small range deletes removed in place of a range tombstone."
    CACHE_REFRESHES "tidegate_state_cache_refreshes_total" "Refreshes of a watermark cache."
    SIDE_INPUT_HITS "tidegate_side_input_cache_hits_total" "Keys that were found in the side-input cache."
    SIDE_INPUT_MISSES "tidegate_side_input_cache_misses_total" "Keys that were not found in the side-input cache."
    SIDE_INPUT_EVICTIONS "tidegate_side_input_cache_evictions_total" "Entries evicted from the side-input cache whose version no actor reads."
    SIDE_INPUT_IN_USE_EVICTIONS "tidegate_side_input_cache_in_use_evictions_total" "Entries evicted from the side-input cache whose version is in use."
    SIDE_INPUT_RESTREAM_ERRORS "tidegate_side_input_cache_restream_errors_total" "Reads of a side input that failed."
    SIDE_INPUT_MEMORY "tidegate_side_input_memory_bytes" "The side-input cache, and side inputs that are loaded."
    SIDE_INPUT_READS "tidegate_side_input_reads_total" "Keys that a flow read from a side input rather than the cache."
    SIDE_INPUT_VERSIONS "tidegate_side_input_versions_total" "Versions of a side input that a flow began to read."
    INDEX_ACTIONS "tidegate_index_actions_total" "Actions on an index that started, succeeded or failed."
    INDEX_SOURCE_BYTES "tidegate_index_source_bytes_total" "Bytes of source files that actions on an index read."
    INDEX_FILES_WRITTEN "tidegate_index_files_written_total" "Files that actions on an index wrote."
    INDEX_FILES_REMOVED "tidegate_index_files_removed_total" "Files that actions on an index removed."
    INDEX_PAGES_READ "tidegate_index_pages_read_total" "Pages of an index that lookups and queries read."
    INDEX_ROWS_MASKED "tidegate_index_rows_masked_total" "Rows of an index that a row-id mask left out."
    CLUSTER_NODE "tidegate_cluster_node" "This node's number in its cluster."
    CLUSTER_NODES "tidegate_cluster_nodes" "The nodes that the catalog lists."
    CLUSTER_ASSIGNMENT "tidegate_cluster_assignment" "The number of the node that has a partition of a flow, or 0."
    CLUSTER_PARTITIONS "tidegate_cluster_partitions" "This node's partitions of a flow, by state."
    CLUSTER_RESTORES "tidegate_cluster_restores_total" "Starts of a partition, by where its state came from."
    CLUSTER_REPLAYED "tidegate_cluster_replayed_bytes_total" "Bytes of snapshots and logs that starts read."
    CLUSTER_WRITTEN "tidegate_cluster_written_bytes_total" "Bytes for a flow's log, shuffles and snapshots, before compression."
    CLUSTER_FENCINGS "tidegate_cluster_fencings_total" "Times that Kafka refused a partition's writes, since another node had taken it."
    WORKERS "tidegate_workers" "Worker threads."
    BUILD_INFO "tidegate_build_info" "Always 1; its label has the release."
    SERVER_CONNECTIONS "tidegate_server_connections" "Open connections to the server."
    SERVER_STATEMENTS "tidegate_server_statements_total" "Statements that clients ran."
    SERVER_REFUSALS "tidegate_server_refusals_total" "Connections and requests that the server refused."
}

const METADATA: Metadata<'static> = Metadata::new("tidegate", Level::INFO, None);

/// A recorder, and the labels that every metric registered through this handle gets.
#[derive(Clone)]
pub struct Metrics {
    recorder: Arc<dyn Recorder + Send + Sync>,
    labels: Vec<Label>,
}

impl Metrics {
    /// A handle with no labels.
    pub fn new(recorder: Arc<dyn Recorder + Send + Sync>) -> Self {
        Self { recorder, labels: Vec::new() }
    }

    /// This handle with one more label.
    pub fn labelled(&self, name: &'static str, value: &str) -> Self {
        let mut labelled = self.clone();
        labelled.labels.push(Label::new(name, value.to_owned()));
        labelled
    }

    fn key(&self, metric: Metric) -> Key {
        Key::from_parts(metric.name, self.labels.clone())
    }

    /// Registers a counter.
    pub fn counter(&self, metric: Metric) -> Counter {
        self.recorder.describe_counter(metric.name.into(), None, metric.help.into());
        self.recorder.register_counter(&self.key(metric), &METADATA)
    }

    /// Registers a gauge.
    pub fn gauge(&self, metric: Metric) -> Gauge {
        self.recorder.describe_gauge(metric.name.into(), None, metric.help.into());
        self.recorder.register_gauge(&self.key(metric), &METADATA)
    }

    /// Registers a histogram.
    pub fn histogram(&self, metric: Metric) -> Histogram {
        self.recorder.describe_histogram(metric.name.into(), None, metric.help.into());
        self.recorder.register_histogram(&self.key(metric), &METADATA)
    }
}

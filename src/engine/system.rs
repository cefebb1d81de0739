//! The system tables.

use std::sync::Arc;

use arrow::array::new_empty_array;
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use tidegate_actors::message::{Chunk, EventTime};
use tidegate_actors::rejects::RejectedRow;
use tidegate_actors::runtime::Ledger;
use tidegate_actors::state::{StateTableId, scan_committed};

use super::Engine;
use super::indexes::{INDEX_LOG, INDEXES};
use super::observe::Standing;
use super::query::QUERY_FLOW;
use crate::catalog::{FlowInfo, LOCAL_NODE, NodeInfo, SqlType};
use crate::connector::scan::stored_watermarks;
use crate::connector::secrets::shown_json;
use crate::error::{Error, Result};
use crate::sql::from_datafusion;

pub(super) type Row = Vec<ScalarValue>;
pub(super) type Columns = &'static [(&'static str, SqlType)];

pub(super) const TEXT: SqlType = SqlType::String;
pub(super) const COUNT: SqlType = SqlType::BigInt;
pub(super) const TIME: SqlType = SqlType::Timestamp(3);

struct SystemTable {
    name: &'static str,
    columns: Columns,
    rows: fn(&Engine) -> Result<Vec<Row>>,
}

const TABLES: &[SystemTable] = &[
    SystemTable {
        name: "state_tables",
        columns: &[
            ("flow", TEXT),
            ("number", COUNT),
            ("operator", TEXT),
            ("bound", TEXT),
            ("entries", COUNT),
            ("bytes", COUNT),
        ],
        rows: Engine::state_rows,
    },
    SystemTable {
        name: "flows",
        columns: &[
            ("name", TEXT),
            ("state", TEXT),
            ("sink", TEXT),
            ("rows_in", COUNT),
            ("rows_out", COUNT),
            ("rejected_rows", COUNT),
            ("epoch", COUNT),
            ("restarts", COUNT),
            ("error", TEXT),
        ],
        rows: |engine| engine.catalog.flows.all()?.iter().map(|flow| engine.flow_row(flow)).collect(),
    },
    SystemTable {
        name: "operators",
        columns: &[
            ("flow", TEXT),
            ("number", COUNT),
            ("operator", TEXT),
            ("inputs", TEXT),
            ("state_table", COUNT),
            ("rows_in", COUNT),
            ("rows_out", COUNT),
            ("busy_seconds", SqlType::Double),
            ("backpressured_seconds", SqlType::Double),
            ("rows_per_second", SqlType::Double),
            ("busy", SqlType::Double),
            ("backpressured", SqlType::Double),
            ("next_due", TIME),
        ],
        rows: |engine| Ok(engine.operator_rows()),
    },
    SystemTable {
        name: "watermarks",
        columns: &[
            ("flow", TEXT),
            ("source", TEXT),
            ("partition", TEXT),
            ("watermark", TIME),
            ("unread", SqlType::Boolean),
            ("source_watermark", TIME),
            ("ended", SqlType::Boolean),
        ],
        rows: Engine::watermark_rows,
    },
    SystemTable {
        name: "rejected_rows",
        columns: &[
            ("flow", TEXT),
            ("source", TEXT),
            ("position", TEXT),
            ("reason", TEXT),
            ("detail", TEXT),
            ("raw", TEXT),
        ],
        rows: Engine::rejected_rows,
    },
    SystemTable {
        name: "nodes",
        columns: &[
            ("node", COUNT),
            ("address", TEXT),
            ("workers", COUNT),
            ("release", TEXT),
            ("partitions", COUNT),
            ("is_self", SqlType::Boolean),
        ],
        rows: Engine::node_rows,
    },
    SystemTable {
        name: "partitions",
        columns: &[
            ("flow", TEXT),
            ("partition", COUNT),
            ("node", COUNT),
            ("state", TEXT),
            ("pruned_entry_id", COUNT),
        ],
        rows: Engine::partition_rows,
    },
    SystemTable { name: "indexes", columns: INDEXES, rows: |engine| engine.index_rows(|_| true) },
    SystemTable { name: "index_log", columns: INDEX_LOG, rows: Engine::index_log_rows },
    SystemTable {
        name: "metadata",
        columns: &[("key", TEXT), ("value", TEXT)],
        rows: |engine| {
            Ok(engine
                .catalog
                .dump()?
                .into_iter()
                .map(|(key, value)| vec![key.into(), shown_json(&String::from_utf8_lossy(&value)).into()])
                .collect())
        },
    },
];

pub(super) fn schemas() -> Vec<(&'static str, SchemaRef)> {
    let schema = |columns: Columns| {
        Schema::new(
            columns
                .iter()
                .map(|(name, sql_type)| Field::new(*name, sql_type.arrow(), true))
                .collect::<Vec<_>>(),
        )
    };
    TABLES.iter().map(|table| (table.name, Arc::new(schema(table.columns)))).collect()
}

/// The columns of the system table `name`.
pub(super) fn columns(name: &str) -> Option<Columns> {
    TABLES.iter().find(|table| table.name == name).map(|table| table.columns)
}

pub(super) fn chunk_of(columns: Columns, rows: &[Row]) -> Result<Chunk> {
    let arrays = columns.iter().enumerate().map(|(index, (_, sql_type))| {
        if rows.is_empty() {
            return Ok(new_empty_array(&sql_type.arrow()));
        }
        let values =
            ScalarValue::iter_to_array(rows.iter().map(|row| row[index].clone())).map_err(from_datafusion)?;
        cast(&values, &sql_type.arrow()).map_err(Error::internal)
    });
    Ok(Chunk::new(arrays.collect::<Result<_>>()?, rows.len())?)
}

/// NULL before the first row and after the end of input.
fn time(time: EventTime) -> ScalarValue {
    ScalarValue::Int64((time != EventTime::START && time != EventTime::END).then_some(time.0))
}

impl Engine {
    pub(super) fn system_table(&self, name: &str) -> Result<Chunk> {
        let table = TABLES
            .iter()
            .find(|table| table.name == name)
            .ok_or_else(|| Error::internal(format!("no system table {name}")))?;
        chunk_of(table.columns, &(table.rows)(self)?)
    }

    fn flow_row(&self, flow: &FlowInfo) -> Result<Row> {
        let Ledger { epoch, totals, .. } = self.ledger(flow)?;
        let Standing { state, restarts, error, .. } = self.standing(flow);
        let mut row: Row =
            vec![flow.label().into(), state.into(), self.catalog.tables.get(flow.sink)?.label().into()];
        row.extend(
            [totals.all_rows_in(), totals.rows_out, totals.rejects.total(), epoch.0, restarts]
                .map(ScalarValue::from),
        );
        row.push(error.as_deref().into());
        Ok(row)
    }

    fn node_rows(&self) -> Result<Vec<Row>> {
        let row = |(id, NodeInfo { address, workers, release }): (u32, NodeInfo)| {
            let partitions = self.catalog.flows.partitions_on(id)?.len() as u64;
            Ok(vec![
                id.into(),
                address.into(),
                (workers as u64).into(),
                release.into(),
                partitions.into(),
                (id == self.node).into(),
            ])
        };
        self.catalog.nodes.all()?.into_iter().map(row).collect()
    }

    fn partition_rows(&self) -> Result<Vec<Row>> {
        let (Some(cluster), mut rows) = (self.cluster(), Vec::new()) else { return Ok(Vec::new()) };
        for flow in self.catalog.flows.all()? {
            for (partition, &node) in (0u32..).zip(&flow.partitions) {
                let snapshot =
                    self.catalog.topics.snapshot(&cluster.info.log_topic(flow.id), flow.id, partition)?;
                rows.push(vec![
                    flow.label().into(),
                    partition.into(),
                    Some(node).filter(|&node| node != LOCAL_NODE).into(),
                    self.stage_of(flow.id, partition).into(),
                    snapshot.map(|snapshot| snapshot.pruned_entry_id).into(),
                ]);
            }
        }
        Ok(rows)
    }

    fn operator_rows(&self) -> Vec<Row> {
        let mut rows = Vec::new();
        for flow in self.running_by_flow().iter().filter_map(|parts| parts.first()) {
            let observed = &flow.observed;
            for ((number, operator), (meter, load)) in
                (1u64..).zip(&observed.operators).zip(observed.meters.iter().zip(observed.loads()))
            {
                let (reading, inputs) =
                    (meter.read(), Vec::from_iter(operator.inputs.iter().map(usize::to_string)));
                let mut row: Row = vec![
                    flow.name.as_str().into(),
                    number.into(),
                    operator.label.as_str().into(),
                    inputs.join(", ").into(),
                ];
                row.extend([
                    operator.state.as_ref().map(|state| state.0).into(),
                    reading.rows_in.into(),
                    reading.rows_out.into(),
                ]);
                let numbers = [
                    reading.busy_seconds,
                    reading.backpressured_seconds,
                    load.rows_per_second,
                    load.busy,
                    load.backpressured,
                ];
                row.extend(numbers.map(|number| ScalarValue::from((number * 1e3).round() / 1e3)));
                row.push(time(meter.next_due().unwrap_or(EventTime::END)));
                rows.push(row);
            }
        }
        rows
    }

    fn watermark_rows(&self) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for flow in self.running() {
            for (scan, number) in flow.plan.scans().filter(|(scan, _)| scan.time.is_some()) {
                let (source, partitions) =
                    stored_watermarks(&self.store, StateTableId { owner: flow.id, number })?;
                let row = |partition: Option<&str>, watermark, unread: bool| -> Row {
                    vec![
                        flow.name.as_str().into(),
                        scan.table.label().into(),
                        partition.into(),
                        time(watermark),
                        unread.into(),
                        time(source),
                        (source == EventTime::END).into(),
                    ]
                };
                rows.extend(partitions.is_empty().then(|| row(None, EventTime::START, false)));
                rows.extend(
                    partitions.iter().map(|(name, watermark, unread)| row(Some(name), *watermark, *unread)),
                );
            }
        }
        Ok(rows)
    }

    /// It counts by reading, so it takes as long as the state is large.
    fn state_rows(&self) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for flow in self.catalog.flows.all()? {
            let Ok(plan) = self.replan(&flow) else { continue };
            for (node, state) in plan.states() {
                let (mut entries, mut bytes) = (0, 0);
                let owners = self.owners(&flow).into_iter();
                for (owner, part) in
                    owners.flat_map(|owner| (0..StateTableId::PARTS).map(move |part| (owner, part)))
                {
                    scan_committed(
                        &self.store,
                        StateTableId { owner, number: state.number }.part(part),
                        |key, value| {
                            (entries, bytes) = (entries + 1u64, bytes + (key.len() + value.len()) as u64);
                            Ok(true)
                        },
                    )?;
                }
                rows.push(vec![
                    flow.label().into(),
                    state.number.into(),
                    node.label.as_str().into(),
                    plan.describe_bound(&state.bound).into(),
                    entries.into(),
                    bytes.into(),
                ]);
            }
        }
        Ok(rows)
    }

    fn rejected_rows(&self) -> Result<Vec<Row>> {
        let row = |flow: &str, row: &RejectedRow| {
            [flow, &row.source, &row.position, row.reason.name(), &row.detail, &row.raw]
                .map(ScalarValue::from)
                .to_vec()
        };
        let mut rows = Vec::new();
        for flow in self.catalog.flows.all()? {
            for owner in self.owners(&flow) {
                rows.extend(
                    Ledger::rejected_rows(&self.store, owner)?
                        .iter()
                        .map(|rejected| row(&flow.label(), rejected)),
                );
            }
        }
        for mirror in self.running_mirrors() {
            rows.extend(
                Ledger::rejected_rows(&self.scratch, mirror.id)?
                    .iter()
                    .map(|rejected| row(&mirror.name, rejected)),
            );
        }
        rows.extend(
            self.rejected_by_indexes()?
                .iter()
                .map(|(index, rejected)| row(&format!("(index {index})"), rejected)),
        );
        rows.extend(self.past.lock().rejected.iter().map(|rejected| row(QUERY_FLOW, rejected)));
        Ok(rows)
    }
}

//! All that the live page shows, as JSON. Its shape belongs to the page, and is no promise.

use serde_json::{Value, json};
use tidegate_actors::runtime::Ledger;

use super::why::Severity;
use crate::catalog::FlowInfo;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::format::{RowWriter, Style};

const REJECTED_ROWS: usize = 20;
const INDEX_LOG_ROWS: usize = 200;

impl Engine {
    /// With all about the flow that has the id `chosen`, or else the first.
    pub(crate) fn status(&self, chosen: Option<u32>) -> Result<Value> {
        let mut flows = self.catalog.flows.all()?;
        flows.sort_by_key(FlowInfo::label);
        let chosen = flows.iter().find(|flow| Some(flow.id) == chosen).or(flows.first());
        let health = self.scratch.health()?;
        let mut log = self.system_rows("index_log")?;
        log.sort_by(|a, b| {
            b["written_at"]
                .as_str()
                .cmp(&a["written_at"].as_str())
                .then(b["id"].as_u64().cmp(&a["id"].as_u64()))
        });
        log.truncate(INDEX_LOG_ROWS);
        // One that is dropped meanwhile is left out.
        Ok(json!({
            "version": env!("CARGO_PKG_VERSION"),
            "workers": self.config.workers,
            "node": self.cluster().map(|cluster| format!("{} of {}", self.node, cluster.info.name)),
            "nodes": self.system_rows("nodes")?,
            "memory_budget": self.config.memory_bytes,
            "memory_used": self.memory_pools(health.memory_bytes).iter().map(|pool| pool.1).sum::<u64>(),
            "store_bytes": health.size_bytes,
            "flows": Vec::from_iter(flows.iter().filter_map(|flow| self.flow_summary(flow).ok())),
            "chosen": chosen.and_then(|flow| self.flow_detail(flow).ok()),
            "indexes": self.system_rows("indexes")?,
            "index_log": log,
        }))
    }

    fn system_rows(&self, table: &str) -> Result<Vec<Value>> {
        let columns = crate::engine::system::columns(table).unwrap_or_default();
        let writer =
            RowWriter::new(Style::Json, columns.iter().map(|(name, _)| (*name).to_owned()).collect());
        let lines = writer.lines(&self.system_table(table)?)?;
        lines.iter().map(|line| serde_json::from_str(line).map_err(Error::internal)).collect()
    }

    fn flow_summary(&self, flow: &FlowInfo) -> Result<Value> {
        let standing = self.standing(flow);
        let rate = standing.running.first().map(|running| {
            let loads = running.observed.operators.iter().zip(running.observed.loads());
            loads
                .filter(|(operator, _)| operator.is_source)
                .map(|(_, load)| load.rows_per_second)
                .sum::<f64>()
        });
        Ok(json!({
            "id": flow.id,
            "name": flow.label(),
            "state": standing.state,
            "rows_per_second": rate,
            "has_warning": self.diagnose(flow)?.iter().any(|finding| finding.severity > Severity::Note),
        }))
    }

    fn flow_detail(&self, flow: &FlowInfo) -> Result<Value> {
        let (standing, ledger) = (self.standing(flow), self.ledger(flow)?);
        let mut rejected_rows = Vec::new();
        for owner in self.owners(flow) {
            let room = REJECTED_ROWS - rejected_rows.len();
            rejected_rows.extend(Ledger::read(&self.store, owner)?.last_rejected_rows(
                &self.store,
                owner,
                room,
            )?);
        }
        let observed = standing.running.first().map(|running| &running.observed);
        let operators =
            observed.into_iter().flat_map(|observed| observed.operators.iter().zip(observed.loads()));
        let operators = operators.map(|(operator, load)| {
            let bound = operator.state.as_ref().map(|(_, bound)| bound);
            json!({ "label": operator.label, "inputs": operator.inputs, "bound": bound, "load": load })
        });
        Ok(json!({
            "id": flow.id,
            "name": flow.label(),
            "state": standing.state,
            "restarts": standing.restarts,
            "assignment": self.cluster().map(|_| &flow.partitions),
            "rows_in": ledger.totals.all_rows_in(),
            "rows_out": ledger.totals.rows_out,
            "rejected": ledger.totals.rejects.total(),
            "operators": Vec::from_iter(operators),
            "samples": observed.map(|observed| observed.samples.lock().clone()).unwrap_or_default(),
            "findings": self.diagnose(flow)?,
            "rejected_rows": rejected_rows,
        }))
    }
}

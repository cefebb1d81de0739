//! A keyed changelog as a side input. A **mirror** is a flow that keeps its rows, by key, for all lookups in it.
//!
//! It is in no catalog entry: its state is under its table's id, and so goes with that. It starts with the first flow that
//! needs it, and is made afresh if what it would hold has changed.

use std::sync::Arc;

use tidegate_actors::message::{Epoch, EventTime};
use tidegate_actors::state::shared::{Keep, Keeping, SharedTable};
use tidegate_actors::state::{Family, StateTableId, record};

use super::flows::{Launch, Running};
use super::{Engine, settings};
use crate::catalog::{Options, StoredQuery, TableInfo, quoted};
use crate::connector::options::may_change;
use crate::error::{Error, Result};
use crate::plan::{SINK_STATE, Sink};
use crate::sql::{Lowering, SinkNeeds, Target};

const DEFINITION: &[u8] = b"definition";

impl Engine {
    fn mirrored_rows(&self, table: u32) -> SharedTable {
        let id = StateTableId { owner: table, number: SINK_STATE };
        SharedTable { store: Arc::clone(&self.scratch), id, keeping: Keeping::Keyed }
    }

    /// Empties the logs of the mirrors, which nothing reads.
    pub(super) fn trim_mirrors(&self) -> Result<()> {
        for mirror in self.running_mirrors() {
            let nothing = Keep { after: Epoch(u64::MAX), since: EventTime::END, bytes: 0 };
            self.tables.channel(mirror.id).trimmer.lock().trim(&self.mirrored_rows(mirror.id), nothing)?;
        }
        Ok(())
    }

    /// The rows of a table's mirror, and its flow, which is started if need be.
    pub(super) fn mirror(&self, table: &TableInfo) -> Result<(SharedTable, Running)> {
        let rows = self.mirrored_rows(table.id);
        let id = rows.id;
        let mut mirrors = self.mirrors.lock();
        if let Some(running) = mirrors.get(&table.id) {
            return Ok((rows, running.clone()));
        }
        let (columns, settings) = (table.physical_columns(), Options::new());
        let names = Vec::from_iter(columns.iter().map(|column| quoted(&column.name)));
        let query = StoredQuery {
            sql: format!("SELECT {} FROM t", names.join(", ")),
            tables: [("t".to_owned(), table.id)].into(),
        };
        let semantics = settings::semantics(&settings)?;
        let bound = self.planner.bind_stored(&self.catalog, &query, &semantics)?;
        let plan = Lowering::flow(
            &self.planner,
            &semantics,
            &[Target::in_order(&bound.plan)],
            SinkNeeds::any(columns),
        )?;
        if plan.key != Some(table.physical_key()) {
            return Err(Error::internal("a mirror is not keyed as its table is"));
        }

        let options = Vec::from_iter(table.options.iter().filter(|(name, _)| !may_change(name)));
        let layouts = Vec::from_iter(plan.slots().into_iter().map(|slot| slot.layout));
        let definition = serde_json::json!([plan.columns, options, layouts]);
        if record::get::<serde_json::Value>(&rows.store, id, DEFINITION)?.as_ref() != Some(&definition) {
            rows.store.remove_owner(table.id)?;
            rows.store.write(Family::State, &[record::put(id, DEFINITION, &definition)?])?;
        }
        let name = format!("(side input {})", table.label());
        let running = self.launch(Launch {
            id: table.id,
            observed: self.observe(&name, &plan, Some(table)),
            name,
            plan: Arc::new(plan),
            side_inputs: Vec::new(),
            sink: Sink::Table(rows.clone(), Some(self.tables.channel(table.id))),
            max_rejected_rows: settings::max_rejected_rows(&settings)?,
            partition: None,
        });
        mirrors.insert(table.id, running.clone());
        Ok((rows, running))
    }

    pub(super) fn running_mirrors(&self) -> Vec<Running> {
        self.mirrors.lock().values().cloned().collect()
    }

    /// In a cluster, each node does that once it sees the table's change in the catalog.
    pub(super) async fn stop_mirror(&self, table: u32) {
        if self.cluster().is_none() {
            self.end_mirror(table).await;
        }
    }

    pub(super) async fn end_mirror(&self, table: u32) {
        let running = self.mirrors.lock().remove(&table);
        if let Some(running) = running {
            running.handle.stop().await;
            self.registry.remove("flow", &running.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Config, Session};
    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn the_log_of_a_mirror_is_emptied() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("items"), "{\"op\":\"c\",\"after\":{\"id\":1}}\n").unwrap();
        let script = "CREATE TABLE items (id INT PRIMARY KEY) WITH ('connector' = 'filesystem', 'path' = 'items', 'format' = 'debezium-json');
            CREATE TABLE orders (item INT, p AS PROCTIME());
            CREATE MATERIALIZED VIEW v AS SELECT id FROM orders JOIN items FOR SYSTEM_TIME AS OF p ON item = id";
        let engine = Engine::open(Config::new(folder.path().to_owned()))?;
        Session::new(&engine).execute_all(&crate::sql::parse_script(script)?).await?;
        assert!(engine.settle().await?.is_empty());
        let rows = engine.mirrored_rows(engine.running_mirrors()[0].id);
        assert!(rows.floor()? > Epoch::default());
        Ok(())
    }
}

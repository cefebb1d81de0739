//! What is done now and then: flows are sampled, logs are trimmed, rows past their retention go, and unsynced writes are synced.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tidegate_actors::message::{Epoch, EventTime};
use tidegate_actors::state::StateTableId;
use tidegate_actors::state::shared::Keep;

use super::{Access, Engine};
use crate::catalog::LOCAL_NODE;
use crate::connector::{Connector, Kind, epoch_read};
use crate::error::{Error, Result};

/// How often an engine that runs on calls [`Engine::upkeep`].
pub(crate) const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

impl Engine {
    /// [`Self::upkeep`], off the runtime's workers, since it syncs. A failure is only logged.
    pub(crate) async fn keep_up(self: Arc<Self>) {
        let outcome = tokio::task::spawn_blocking(move || self.upkeep()).await;
        if let Err(error) = outcome.unwrap_or_else(|panic| Err(Error::internal(panic))) {
            tracing::warn!("upkeep failed, and is tried again: {error}");
        }
    }

    pub(crate) fn upkeep(&self) -> Result<()> {
        self.sample()?;
        // A definition that is being changed may be about to need what would go.
        let (Ok(_definitions), Access::Owner) = (self.definitions.try_read(), self.config.access) else {
            return Ok(());
        };
        self.trim_mirrors()?;
        if self.cluster().is_some() {
            return Ok(self.store.sync()?);
        }
        let (flows, now) = (self.catalog.flows.all()?, self.config.clock.now());
        let ago = |duration: Duration| EventTime(now.0 - duration.as_millis() as i64);
        for table in
            self.catalog.tables.on_node(LOCAL_NODE)?.into_iter().filter(|table| !table.regions.is_empty())
        {
            let table = self.catalog.tables.get(table.table_id)?;
            let (Some(shared), Kind::Table(options)) =
                (table.shared(&self.store), Connector::of(&table)?.kind)
            else {
                continue;
            };
            let mut read = Epoch(u64::MAX);
            for flow in &flows {
                for slot in flow.state.iter().filter(|slot| slot.table == Some(table.id)) {
                    read = read.min(
                        epoch_read(&self.store, StateTableId { owner: flow.id, number: slot.number })?
                            .unwrap_or_default(),
                    );
                }
            }
            let channel = self.tables.channel(table.id);
            channel.trimmer.lock().trim(
                &shared,
                Keep { after: read, since: ago(options.log_retention), bytes: options.log_bytes },
            )?;
            while let Some(retention) = options.retention
                && let Ok(_no_statement) = channel.statements.try_read()
                && self.tables.between_writes(|| shared.forget(ago(retention), read))?
            {
                channel.changes.fetch_add(1, SeqCst);
            }
        }
        Ok(self.store.sync()?)
    }
}

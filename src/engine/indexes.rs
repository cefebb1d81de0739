//! The statements on indexes, and what the system tables say of them.

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::ScalarValue;
use tidegate_actors::catch_panic;
use tidegate_actors::rejects::RejectedRow;

use super::session::MAX_ATTEMPTS;
use super::system::{COUNT, Columns, Row, TEXT, TIME};
use super::{Engine, Session};
use crate::catalog::{IndexDefinition, IndexEntry, IndexHead, IndexState, SqlType, TableName};
use crate::error::{Error, Result, refuse};
use crate::index::{Action, Control, Refresh};
use crate::sql::{Conflict, IndexStatement, Name};

pub(super) const INDEXES: Columns = &[
    ("name", TEXT),
    ("table_name", TEXT),
    ("state", TEXT),
    ("indexed", TEXT),
    ("included", TEXT),
    ("buckets", COUNT),
    ("row_count", COUNT),
    ("files", COUNT),
    ("bytes", COUNT),
    ("source_files", COUNT),
    ("appended_files", COUNT),
    ("deleted_files", COUNT),
    ("progress", SqlType::Double),
];

pub(super) const INDEX_LOG: Columns = &[
    ("name", TEXT),
    ("id", COUNT),
    ("state", TEXT),
    ("action", TEXT),
    ("scheduled", SqlType::Boolean),
    ("written_at", TIME),
    ("files", COUNT),
    ("source_files", COUNT),
];

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Stops an action whose statement is given up.
struct StopOnDrop(Arc<Control>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Session {
    /// Runs an action off the caller's thread. Flows have its version once it returns.
    async fn act(&mut self, name: &TableName, table_id: Option<u32>, action: Action) -> Result<()> {
        let (engine, stopper) = (Arc::clone(&self.engine), StopOnDrop(Arc::default()));
        if action == Action::Vacuum {
            engine.release_old_versions(table_id).await;
        }
        let (change, name, control) =
            (format!("runs {action} on index `{name}`"), name.clone(), Arc::clone(&stopper.0));
        let run = move || {
            let outcome = engine.indexes.run(&name, &action, &control);
            engine.side_inputs.refresh(|table| Some(table) == table_id);
            Ok(outcome)
        };
        let is_changed =
            tokio::task::spawn_blocking(|| catch_panic(run)).await.map_err(Error::internal)???;
        self.changes.extend(is_changed.then_some(change));
        self.engine.watch()
    }

    /// The nodes of a cluster may all run one script at once. Then one builds the index, and the others wait for that.
    pub(super) async fn create_index(
        &mut self,
        statement: &IndexStatement,
        conflict: Conflict,
    ) -> Result<()> {
        let (engine, name, mut attempts) =
            (Arc::clone(&self.engine), self.new_table_name(&statement.name)?, 1..MAX_ATTEMPTS);
        let head = || engine.catalog.indexes.find(&name);
        loop {
            while let Some(head) = head()?
                && engine.indexes.running_elsewhere(&head)?.is_some()
            {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            let (before, outcome) = (head()?, self.create_index_here(statement, conflict).await);
            let changed = head()?.filter(|head| before.is_none_or(|before| before.newest != head.newest));
            let other = changed.map(|head| engine.indexes.other_writer(&head)).transpose()?.flatten();
            if outcome.is_ok() || other.is_none() || attempts.next().is_none() {
                return outcome;
            }
        }
    }

    async fn create_index_here(&mut self, statement: &IndexStatement, conflict: Conflict) -> Result<()> {
        let IndexStatement { name: written, table, indexed, included, options } = statement;
        let (engine, name, table) =
            (Arc::clone(&self.engine), self.new_table_name(written)?, self.existing_table(table)?);
        let (catalog, definition) =
            (&engine.catalog, IndexDefinition::new(&table, indexed, included, options)?);
        options
            .get("path")
            .map_or(Ok(()), |path| engine.config.base_dir.check(path.as_ref()))
            .map_err(|why| Error::invalid(why.to_string()))?;
        if !catalog.tables.schemas(&name.catalog)?.contains(&name.schema) {
            refuse!("there is no schema `{}`; make it with CREATE SCHEMA", name.schema);
        }
        if let Some(head) = catalog.indexes.find(&name)?.filter(IndexHead::exists) {
            let is_same = head.readable().is_some()
                && engine.last_entry(&head)?.definition == definition
                && head.options.get("path") == options.get("path");
            if is_same && engine.indexes.is_for_other_files(&head, &table)? {
                self.act(&name, Some(table.id), Action::Refresh(Refresh::Full)).await?;
            }
            match conflict {
                Conflict::Ignore if head.readable().is_some() => return Ok(()),
                _ if is_same && head.options == *options => return engine.watch(),
                _ if is_same => {
                    catalog.change(|transaction| catalog.indexes.set_options(transaction, &name, options))?;
                    self.changes.push(format!("changes the options of index `{name}`"));
                    return engine.watch();
                }
                Conflict::Replace => {
                    if head.newest.1 != IndexState::Deleted {
                        self.act(&name, Some(head.table_id), Action::Delete).await?;
                    }
                    self.act(&name, Some(head.table_id), Action::Vacuum).await?;
                }
                _ => {}
            }
        }
        if self.waits_for_flows {
            engine.settle_upstream(&[table.id].into()).await?;
        }
        let action =
            Action::Create { spelling: written.last().to_owned(), definition, options: options.clone() };
        let outcome = self.act(&name, Some(table.id), action).await;
        // Its table may have been dropped before it had a log.
        if catalog.tables.get(table.id).is_err()
            && catalog.indexes.find(&name)?.is_some_and(|head| head.table_id == table.id)
        {
            catalog.change(|transaction| catalog.indexes.drop(transaction, &name))?;
            engine.indexes.remove_orphans()?;
        }
        outcome
    }

    pub(super) async fn index_action(
        &mut self,
        name: &Name,
        action: &Action,
        conditional: bool,
    ) -> Result<()> {
        let name = self.table_name(name);
        let head = self.engine.catalog.indexes.find(&name)?;
        if conditional
            && head
                .as_ref()
                .is_none_or(|head| matches!(head.newest.1, IndexState::Deleted | IndexState::DoesNotExist))
        {
            return Ok(());
        }
        // The input that is there now comes before the statement, and meets the version that it replaces.
        if self.waits_for_flows && *action != Action::Cancel {
            self.engine.settle().await?;
        }
        self.act(&name, head.map(|head| head.table_id), action.clone()).await
    }

    pub(super) fn existing_index(&self, name: &Name) -> Result<IndexHead> {
        let name = self.table_name(name);
        let head = self.engine.catalog.indexes.find(&name)?.filter(IndexHead::exists);
        head.ok_or_else(|| Error::invalid(format!("there is no index `{name}`; SHOW INDEXES lists them")))
    }
}

impl Engine {
    /// The entry that says what an index is: the last stable one, unless it is being made.
    pub(super) fn last_entry(&self, head: &IndexHead) -> Result<IndexEntry> {
        let stable = head.stable.filter(|&(_, state)| state != IndexState::DoesNotExist);
        self.catalog.indexes.entry(head.id, stable.unwrap_or(head.newest).0)
    }

    pub(super) fn index_rows(&self, is_wanted: impl Fn(&IndexHead) -> bool) -> Result<Vec<Row>> {
        let running = self.indexes.progress();
        let row = |head: IndexHead| {
            let IndexEntry { definition, content, .. } = self.last_entry(&head)?;
            let table = self.catalog.tables.get(head.table_id)?.label();
            let texts = [
                head.label(),
                table,
                head.newest.1.to_string(),
                definition.indexed.join(", "),
                definition.included.join(", "),
            ];
            let counts = [
                definition.buckets.into(),
                content.files.iter().map(|file| file.rows).sum(),
                content.files.len() as u64,
                content.files.iter().map(|file| file.bytes).sum(),
                content.sources.len() as u64,
                content.appended.len() as u64,
                content.deleted.len() as u64,
            ];
            let done = running.iter().find(|action| action.index == head.name).map(|action| action.done);
            Ok(texts
                .map(ScalarValue::from)
                .into_iter()
                .chain(counts.map(ScalarValue::from))
                .chain([done.into()])
                .collect())
        };
        self.catalog
            .indexes
            .all()?
            .into_iter()
            .filter(|head| head.exists() && is_wanted(head))
            .map(row)
            .collect()
    }

    pub(super) fn index_log_rows(&self) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for head in self.catalog.indexes.all()? {
            for id in 0..=head.newest.0 {
                let IndexEntry { state, action, is_scheduled, time_ms, content, .. } =
                    self.catalog.indexes.entry(head.id, id)?;
                let count = |count: usize| ScalarValue::from(state.is_stable().then_some(count as u64));
                rows.push(vec![
                    head.label().into(),
                    id.into(),
                    state.to_string().into(),
                    action.into(),
                    is_scheduled.into(),
                    time_ms.into(),
                    count(content.files.len()),
                    count(content.sources.len()),
                ]);
            }
        }
        Ok(rows)
    }

    /// The records that active indexes have set aside, each with its index's name.
    pub(super) fn rejected_by_indexes(&self) -> Result<Vec<(String, RejectedRow)>> {
        let mut rows = Vec::new();
        for head in self.catalog.indexes.all()?.iter().filter(|head| head.readable().is_some()) {
            rows.extend(
                self.last_entry(head)?.content.rejected.into_iter().map(|(_, row)| (head.label(), row)),
            );
        }
        Ok(rows)
    }
}

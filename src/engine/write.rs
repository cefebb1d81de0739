//! The statements that change a stored table's rows at once: an `INSERT` that reads no table, `UPDATE` and `DELETE`.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array, new_null_array};
use arrow::compute::concat;
use tidegate_actors::message::Chunk;

use super::draft::target;
use super::{Answer, Session, StoredTable};
use crate::catalog::{Column, SqlType, TableInfo, TableKind};
use crate::error::{Error, ErrorKind, Result, did_you_mean, refuse};
use crate::format::reshape;
use crate::sql::{Action, InsertStatement, Name, Query};

/// `values`, or NULLs, as a table's column. A string becomes whatever it spells.
pub(crate) fn fit(values: Option<&ArrayRef>, rows: usize, column: &Column) -> Result<ArrayRef> {
    let Column { name, sql_type, nullable, .. } = column;
    let misfit = |why: String| {
        Error::new(
            ErrorKind::Data,
            format!("column `{name}` {sql_type} cannot take the value: {why}. Nothing was written"),
        )
    };
    let values = match values {
        Some(values)
            if !sql_type.takes(values.data_type())
                && !values.data_type().is_string()
                && !matches!(values.data_type(), arrow::datatypes::DataType::Dictionary(..)) =>
        {
            refuse!(
                "column `{name}` is a {sql_type}, and is given a {}; CAST it",
                SqlType::name_of(values.data_type())
            )
        }
        Some(values) => reshape(values, &sql_type.arrow()).map_err(|cause| misfit(cause.to_string()))?,
        None => new_null_array(&sql_type.arrow(), rows),
    };
    if !nullable && values.null_count() > 0 {
        Err(misfit("it is NULL, and the column is NOT NULL or in the key".to_owned()))
    } else {
        Ok(values)
    }
}

/// All the rows of an answer, whose column `sources[i]` fills `columns[i]`.
async fn gather(mut answer: Answer, sources: &[Option<usize>], columns: &[Column]) -> Result<Chunk> {
    let (mut parts, mut rows): (Vec<_>, _) =
        (columns.iter().map(|column| vec![new_empty_array(&column.sql_type.arrow())]).collect(), 0);
    while let Some(chunk) = answer.next().await? {
        for ((part, source), column) in parts.iter_mut().zip(sources).zip(columns) {
            part.push(fit(source.map(|source| &chunk.columns()[source]), chunk.len(), column)?);
        }
        rows += chunk.len();
    }
    let whole = parts.iter().map(|part| concat(&part.iter().map(|values| &**values).collect::<Vec<_>>()));
    Ok(Chunk::new(whole.collect::<Result<_, _>>().map_err(tidegate_actors::Error::from)?, rows)?)
}

/// It may wait for a server.
async fn sync(table: StoredTable) -> Result<()> {
    Ok(tokio::task::spawn_blocking(move || table.sync()).await.map_err(Error::internal)??)
}

impl Session {
    /// The `INSERT` that a statement is, if it adds rows to a stored table once, and not as a flow.
    pub(super) fn direct_insert<'a>(&self, action: &'a Action) -> Result<Option<&'a InsertStatement>> {
        let Action::Insert(inserts) = action else { return Ok(None) };
        let [insert] = &inserts[..] else { return Ok(None) };
        Ok((self.existing_table(&insert.table)?.kind == TableKind::Stored && !insert.query.reads_tables())
            .then_some(insert))
    }

    pub(crate) fn is_direct_insert(&self, action: &Action) -> bool {
        self.direct_insert(action).is_ok_and(|insert| insert.is_some())
    }

    pub(super) async fn insert(&mut self, insert: &InsertStatement) -> Result<()> {
        let (table, part) = (
            self.existing_table(&insert.table)?,
            (insert.columns.clone(), self.bind_with_parameters(&insert.query)?),
        );
        let sources = target(&table, &part)?.sources;
        let rows = gather(self.run_query(part.1, false).await?, &sources, &table.physical_columns()).await?;
        let stored = self.engine.tables.stored(&table)?;
        (self.last_write, self.changed_rows) = (stored.append(&rows, None, true).await?.0, rows.len());
        sync(stored).await
    }

    /// Refuses to change the rows of a table that a flow takes as one that only gains rows.
    fn check_may_change(&self, table: &TableInfo) -> Result<()> {
        if table.kind != TableKind::Stored {
            refuse!(
                "`{}` is not a stored table, so its rows cannot be changed; a table with no 'connector' is",
                table.label()
            );
        }
        for flow in self.engine.catalog.flows.reading(table.id)? {
            let running = self.engine.running().into_iter().find(|running| running.id == flow.id);
            let plan = running
                .map_or_else(|| self.engine.replan(&flow).map(Arc::new), |running| Ok(running.plan))?;
            if plan.scans().any(|(scan, _)| scan.table.id == table.id && !scan.updating) {
                refuse!(
                    "flow `{}` reads `{}` as a table that only gains rows, and could not take one back; drop that flow, or use a table with a PRIMARY KEY",
                    flow.label(),
                    table.label()
                );
            }
        }
        Ok(())
    }

    /// An `UPDATE` of the `assigned` columns or, with none, a `DELETE`.
    pub(super) async fn change(&mut self, name: &Name, assigned: &[String], query: &Query) -> Result<()> {
        let (engine, table, bound) =
            (Arc::clone(&self.engine), self.existing_table(name)?, self.bind_with_parameters(query)?);
        let (columns, assigned): (_, Vec<_>) =
            (table.physical_columns(), assigned.iter().map(|name| name.to_lowercase()).collect());
        for (place, name) in assigned.iter().enumerate() {
            if !columns.iter().any(|column| column.folded_name() == *name) {
                refuse!(
                    "`{}` has no column `{name}` that can be written{}",
                    table.label(),
                    did_you_mean(name, columns.iter().map(Column::folded_name))
                );
            } else if assigned[..place].contains(name) {
                refuse!("the column `{name}` is set twice");
            }
        }
        self.check_may_change(&table)?;
        if self.waits_for_flows {
            engine.settle_upstream(&bound.sources).await?;
        } else if let Some(epoch) = self.after {
            engine.catch_up_with(epoch, &bound.sources).await?;
        }
        let stored = engine.tables.stored(&table)?;
        let (definitions, alone) = (engine.definitions.read().await, stored.channel.statements.write().await);
        self.check_may_change(&table)?;
        let old: Vec<_> = (0..table.columns.len())
            .filter(|&column| table.columns[column].computed.is_none())
            .map(Some)
            .collect();
        let new = columns.iter().zip(&old).map(|(column, old)| {
            assigned
                .iter()
                .position(|name| *name == column.folded_name())
                .map(|place| table.columns.len() + place)
                .or(*old)
        });
        let sources: Vec<_> = old.iter().copied().chain(new).collect();
        let rows =
            gather(self.run_query(bound, false).await?, &sources, &[&columns[..], &columns].concat()).await?;
        let [before, after] = [0, 1].map(|half| {
            Chunk::new(rows.columns()[half * columns.len()..][..columns.len()].to_vec(), rows.len())
        });
        self.last_write = stored.replace(&before?, Some(&after?).filter(|_| !assigned.is_empty()))?;
        self.changed_rows = rows.len();
        drop((definitions, alone));
        sync(stored).await
    }
}

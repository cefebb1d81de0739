//! The starts of a flow: tables and `VALUES`.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::concat;
use arrow::datatypes::Field;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, TableScan};
use tidegate_actors::message::Chunk;
use tidegate_actors::operator::{Map, Normalize};
use tidegate_actors::state::shared::Keeping;

use super::Lowering;
use super::stream::{Op, Role, Stream, key_of, layout_of, names, output, stored_types};
use crate::catalog::{Column, TableInfo, TableKind};
use crate::connector::scan::TimeColumn;
use crate::connector::{Connector, Kind};
use crate::error::{Result, refuse};
use crate::format::reshape;
use crate::plan::{Bound, ScanNode, Step, Timing};
use crate::sql::Relation;
use crate::sql::errors::from_datafusion;

impl Lowering<'_> {
    /// Whether a table is read with its retractions.
    fn is_updating(&self, table: &TableInfo, connector: &Connector) -> bool {
        match (table.keeping, &connector.kind) {
            (Some(Keeping::Direct), Kind::Table(options)) if table.primary_key.is_empty() => {
                !self.prefers_appends && table.watermark.is_none() && options.retention.is_none()
            }
            (Some(keeping), _) => keeping != Keeping::Appended,
            (None, _) => connector.is_changelog(),
        }
    }

    /// Some of a table's columns as expressions, and the physical columns that those read, with their schema.
    pub(super) fn decoded(
        &self,
        table: &TableInfo,
        columns: &[usize],
    ) -> Result<(Vec<Expr>, Vec<usize>, DFSchema)> {
        let exprs = columns
            .iter()
            .map(|&index| self.planner.column_expr(table, &table.columns[index], self.semantics))
            .collect::<Result<Vec<_>>>()?;
        let is_used = |column: &Column| {
            exprs.iter().flat_map(Expr::column_refs).any(|used| used.name == column.folded_name())
        };
        let physical = table.physical_columns().into_iter().enumerate().filter(|(_, column)| is_used(column));
        let (wanted, fields): (Vec<_>, Vec<_>) = physical
            .map(|(index, column)| (index, Field::new(column.folded_name(), column.sql_type.arrow(), true)))
            .unzip();
        let schema = DFSchema::from_unqualified_fields(fields.into(), Default::default());
        Ok((exprs, wanted, schema.map_err(from_datafusion)?))
    }

    pub(super) fn scan(
        &mut self,
        relation: Option<&Relation>,
        scan: &TableScan,
        versions: bool,
    ) -> Result<Stream> {
        let Some(Relation::Table(table)) = relation else {
            refuse!(
                "a flow or a window cannot read the system table `{}`; read it with a plain SELECT",
                scan.table_name
            )
        };
        let mut connector = Connector::of(table)?;
        if let Some(why) = connector.unreadable() {
            refuse!("table `{}` cannot be read: {why}", table.label());
        }
        connector.source.idle_timeout = connector.source.idle_timeout.or(self.semantics.idle_timeout);
        let updating = self.is_updating(table, &connector);
        let normalizes = connector.is_changelog() && !table.primary_key.is_empty();
        let mut projection = scan.projection.clone().unwrap_or_else(|| (0..table.columns.len()).collect());
        let width = projection.len();
        if normalizes || versions {
            projection
                .extend(table.primary_key.iter().filter(|key| !projection.contains(key)).collect::<Vec<_>>());
        }
        let (exprs, wanted, decoded) = self.decoded(table, &projection)?;
        if updating && exprs.iter().any(Expr::is_volatile) {
            refuse!(
                "a column of `{}` reads the clock or a random number, and its rows update, so a retraction could not repeat its row; leave that column out",
                table.label()
            );
        }
        let mut values =
            exprs.iter().map(|expr| self.computed(expr, &decoded)).collect::<Result<Vec<_>>>()?;

        let place = |column: &usize| projection.iter().position(|index| index == column);
        let time = table.watermark.filter(|_| !updating || versions).and_then(|watermark| {
            let delay_ms = (table.kind != TableKind::MaterializedView).then_some(watermark.delay_ms);
            Some(TimeColumn { index: place(&watermark.column)?, delay_ms })
        });
        time.into_iter().for_each(|time| values[time.index].role = Role::EventTime);
        let forgets = matches!(connector.kind, Kind::Table(options) if options.retention.is_some());
        let has_key = table.keeping == Some(Keeping::Keyed)
            || (!table.primary_key.is_empty() && (versions || (updating && !forgets)));
        let key: Option<Vec<_>> = has_key.then(|| table.primary_key.iter().map(place).collect()).flatten();

        let layout = format!(
            "positions in table {} {}",
            table.id,
            table.options.get("connector").map_or("", String::as_str)
        );
        let columns = values.iter().map(|value| value.scalar.clone()).collect();
        let node = ScanNode {
            table: Arc::clone(table),
            connector,
            wanted,
            columns,
            time,
            level_by: None,
            signals_end: false,
            in_order: versions,
            predicate: None,
            updating,
        };
        // What an updating scan has emitted, it must be able to take back.
        let meaning = if updating { names(&values) } else { String::new() };
        let mut node = Op::of(Step::Scan(Box::new(node)), format!("Scan {}", table.label()))
            .state(layout, Bound::Fixed("one position for each partition"))
            .node(Vec::new(), updating);
        node.meaning = meaning;
        let mut stream = Stream { key: key.clone(), ordered: true, ..Stream::new(node, values) };

        if let Some(key) = key.filter(|_| updating && (normalizes || versions)) {
            let parts: Vec<_> = key.iter().map(|&column| stream.columns[column].clone()).collect();
            let (encoded, columns) = (key_of(&parts)?, stream.columns.clone());
            let expression = encoded.expression();
            stream = stream
                .then(Op::new("", Timing::Passes, move |_| Ok(Map::to_versions(Arc::clone(&expression)))));
            if !versions {
                let types = stored_types(&columns)?;
                let op = Op::new(
                    format!("Keep the last row of each {}", names(&parts)),
                    Timing::Drops,
                    move |space| Normalize::new(space, &types),
                )
                .state(
                    format!("last rows keys{} values{}", layout_of(&parts), layout_of(&columns)),
                    Bound::Grows(format!("a row for each {}", names(&parts))),
                );
                stream = Stream {
                    key: Some(key),
                    ordered: true,
                    ..stream.with_head([encoded], &columns).shuffle().becomes(op, columns, true)
                };
            }
        }
        let asked = stream.columns[..width].to_vec();
        Ok(stream.project(asked))
    }

    pub(super) fn values(&self, rows: &[Vec<Expr>], schema: &DFSchema) -> Result<Stream> {
        let one_row = Chunk::new(Vec::new(), 1)?;
        let column = |(place, field): (usize, &Arc<Field>)| -> Result<ArrayRef> {
            let cell = |row: &Vec<Expr>| {
                let value =
                    self.computed(&row[place], &DFSchema::empty())?.expression().evaluate(one_row.batch())?;
                Ok(reshape(&value, field.data_type()).map_err(tidegate_actors::Error::from)?)
            };
            let cells = rows
                .iter()
                .map(cell)
                .chain([Ok(new_empty_array(field.data_type()))])
                .collect::<Result<Vec<_>>>()?;
            Ok(concat(&cells.iter().map(|cell| &**cell).collect::<Vec<_>>())
                .map_err(tidegate_actors::Error::from)?)
        };
        let chunk =
            Chunk::new(schema.fields().iter().enumerate().map(column).collect::<Result<_>>()?, rows.len())?;
        let text: Vec<_> = rows.iter().flatten().map(crate::sql::expression::show).collect();
        let op = Op::of(Step::Values(chunk), format!("Values, {} rows", rows.len()))
            .meaning(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.join(",").as_bytes())))
            .state("values".to_owned(), Bound::Fixed("whether they were given"));
        Ok(Stream::new(
            op.node(Vec::new(), false),
            schema.fields().iter().map(|field| output(field.name(), field.data_type().clone(), Role::Plain)),
        ))
    }
}

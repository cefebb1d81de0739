//! `SHOW`, `DESCRIBE` and `EXPLAIN`.

use super::draft::Draft;
use super::indexes::INDEXES;
use super::system::{self, Columns, Row, TEXT};
use super::{Answer, Session};
use crate::catalog::{FlowInfo, IndexHead, Options, SqlType, TableInfo, TableKind, quoted};
use crate::connector::secrets;
use crate::error::{Error, Result, refuse};
use crate::plan::IndexView;
use crate::sql::{Action, Name, ObjectKind, SYSTEM_SCHEMA};

fn answer(columns: Columns, rows: &[Row]) -> Result<Answer> {
    Ok(Answer::ready(
        columns.iter().map(|(name, _)| (*name).to_owned()).collect(),
        system::chunk_of(columns, rows)?,
    ))
}

fn lines(column: Columns, lines: impl IntoIterator<Item = String>) -> Result<Answer> {
    answer(column, &lines.into_iter().map(|line| vec![line.into()]).collect::<Vec<_>>())
}

fn column_list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| quoted(name)).collect();
    if names.is_empty() { String::new() } else { format!(" ({})", names.join(", ")) }
}

fn create_table(table: &TableInfo) -> String {
    let mut parts: Vec<_> = table.columns.iter().map(ToString::to_string).collect();
    parts.extend(table.watermark_sql());
    if !table.primary_key.is_empty() {
        parts.push(format!(
            "PRIMARY KEY{} NOT ENFORCED",
            column_list(table.primary_key.iter().map(|&index| &table.columns[index].name))
        ));
    }
    let folders = column_list(table.partitioned_by.iter().map(|&index| &table.columns[index].name));
    let folders = if folders.is_empty() { folders } else { format!(" PARTITIONED BY{folders}") };
    format!(
        "CREATE TABLE {} (\n  {}\n){folders}{}",
        table.sql_name(),
        parts.join(",\n  "),
        with_options(&table.options)
    )
}

fn with_options(options: &Options) -> String {
    let text = |text: &str| format!("'{}'", text.replace('\'', "''"));
    let options: Vec<_> = options
        .iter()
        .map(|(name, value)| format!("{} = {}", text(name), text(&secrets::shown(name, value))))
        .collect();
    if options.is_empty() { String::new() } else { format!(" WITH (\n  {}\n)", options.join(",\n  ")) }
}

impl Session {
    pub(super) fn show(&self, kind: ObjectKind) -> Result<Answer> {
        let catalog = &self.engine.catalog;
        let names = match kind {
            ObjectKind::Index => {
                let is_here = |head: &IndexHead| {
                    (&head.name.catalog, &head.name.schema) == (&self.catalog, &self.schema)
                };
                let rows = self.engine.index_rows(is_here)?;
                // Up to its columns.
                return answer(&INDEXES[..5], &rows);
            }
            ObjectKind::Catalog => catalog.tables.catalogs()?,
            ObjectKind::Schema => catalog.tables.schemas(&self.catalog)?,
            ObjectKind::Flow => catalog
                .flows
                .all()?
                .into_iter()
                .filter(|flow| flow.catalog == self.catalog)
                .map(|flow| flow.name)
                .collect(),
            ObjectKind::Table | ObjectKind::View | ObjectKind::MaterializedView => {
                // As in Flink, views are among the tables.
                let is_listed = |table: &TableInfo| {
                    let own = ObjectKind::of_table(table.kind);
                    kind == ObjectKind::Table
                        || kind == own
                        || (kind, own) == (ObjectKind::View, ObjectKind::MaterializedView)
                };
                catalog
                    .tables
                    .list(&self.catalog, &self.schema)?
                    .into_iter()
                    .filter(is_listed)
                    .map(|table| table.spelling)
                    .collect()
            }
        };
        lines(const { &[("name", TEXT)] }, names)
    }

    pub(super) fn show_create(&self, kind: ObjectKind, name: &Name) -> Result<Answer> {
        let sql = match kind {
            ObjectKind::Catalog => format!("CREATE CATALOG {}", quoted(&self.existing_catalog(name)?)),
            ObjectKind::Schema => self
                .existing_schema(name)
                .map(|(catalog, schema)| format!("CREATE SCHEMA {}.{}", quoted(&catalog), quoted(&schema)))?,
            ObjectKind::Index => self.index_sql(&self.existing_index(name)?)?,
            ObjectKind::Flow => self.flow_sql(&self.existing_flow(name)?)?,
            ObjectKind::Table | ObjectKind::View | ObjectKind::MaterializedView => {
                self.table_sql(&self.existing_table(name)?)?
            }
        };
        lines(const { &[("statement", TEXT)] }, [sql])
    }

    fn index_sql(&self, head: &IndexHead) -> Result<String> {
        let (definition, table) =
            (self.engine.last_entry(head)?.definition, self.engine.catalog.tables.get(head.table_id)?);
        let name = TableInfo { name: head.name.clone(), spelling: head.spelling.clone(), ..table.clone() }
            .sql_name();
        let include = if definition.included.is_empty() { "" } else { " INCLUDE" };
        let (indexed, included) = (column_list(&definition.indexed), column_list(&definition.included));
        Ok(format!(
            "CREATE INDEX {name} ON {}{indexed}{include}{included}{}",
            table.sql_name(),
            with_options(&head.options)
        ))
    }

    fn table_sql(&self, table: &TableInfo) -> Result<String> {
        let catalog = &self.engine.catalog;
        let query = match table.kind {
            TableKind::Connector | TableKind::Stored => return Ok(create_table(table)),
            TableKind::View => Some(catalog.tables.view(table.id)?.query),
            TableKind::MaterializedView => catalog
                .flows
                .writing(table.id)?
                .into_iter()
                .flat_map(|flow| flow.inserts)
                .next()
                .map(|insert| insert.query),
        };
        let query = query.ok_or_else(|| Error::internal("a materialized view has no flow"))?;
        let columns = column_list(table.columns.iter().map(|column| &column.name));
        Ok(format!(
            "CREATE {} {}{columns}{} AS\n{}",
            table.kind.name().to_uppercase(),
            table.sql_name(),
            with_options(&table.options),
            query.sql
        ))
    }

    fn flow_sql(&self, flow: &FlowInfo) -> Result<String> {
        let sink = self.engine.catalog.tables.get(flow.sink)?;
        Ok(match &flow.inserts[..] {
            _ if sink.kind == TableKind::MaterializedView => self.table_sql(&sink)?,
            [insert] => format!(
                "CREATE FLOW {} SINK TO {}{} AS\n{}",
                quoted(&flow.name),
                sink.sql_name(),
                column_list(&insert.columns),
                insert.query.sql
            ),
            inserts => {
                let inserts = inserts.iter().map(|insert| {
                    format!(
                        "INSERT INTO {}{} {};\n",
                        sink.sql_name(),
                        column_list(&insert.columns),
                        insert.query.sql
                    )
                });
                format!("EXECUTE STATEMENT SET BEGIN\n{}END", inserts.collect::<String>())
            }
        })
    }

    pub(super) fn describe(&self, name: &Name) -> Result<Answer> {
        const COLUMNS: Columns = &[
            ("name", TEXT),
            ("type", TEXT),
            ("nullable", SqlType::Boolean),
            ("key", SqlType::Boolean),
            ("computed", TEXT),
            ("watermark", TEXT),
        ];
        let row = |name: &str,
                   sql_type: &SqlType,
                   nullable: bool,
                   key: bool,
                   computed: Option<&str>,
                   watermark: Option<&str>|
         -> Row {
            vec![
                name.into(),
                sql_type.to_string().into(),
                nullable.into(),
                key.into(),
                computed.into(),
                watermark.into(),
            ]
        };
        let named = self.table_name(name);
        if let Some(columns) = system::columns(&named.table).filter(|_| named.schema == SYSTEM_SCHEMA) {
            return answer(
                COLUMNS,
                &columns
                    .iter()
                    .map(|(name, sql_type)| row(name, sql_type, true, false, None, None))
                    .collect::<Vec<_>>(),
            );
        }
        let table = self.existing_table(name)?;
        let rows = table.columns.iter().enumerate().map(|(index, column)| {
            let watermark = table
                .watermark_sql()
                .filter(|_| table.watermark.is_some_and(|watermark| watermark.column == index));
            row(
                &column.name,
                &column.sql_type,
                column.nullable,
                table.primary_key.contains(&index),
                column.computed.as_deref(),
                watermark.as_deref(),
            )
        });
        answer(COLUMNS, &rows.collect::<Vec<_>>())
    }

    pub(super) fn explain(&self, action: &Action) -> Result<Answer> {
        match self.plan_lines(action)? {
            plan if plan.is_empty() => refuse!("EXPLAIN takes a SELECT, or a statement that makes a flow"),
            plan => lines(const { &[("plan", TEXT)] }, plan),
        }
    }

    pub(super) async fn explain_why(&self, name: &Name) -> Result<Answer> {
        let flow = self.existing_flow(name)?;
        if self.waits_for_flows {
            self.engine.settle().await?;
        }
        let mut rows = Vec::new();
        for finding in self.engine.diagnose(&flow)? {
            rows.push(vec![finding.topic.into(), finding.text.into()]);
            rows.extend(finding.advice.map(|advice| vec!["advice".into(), advice.into()]));
        }
        answer(const { &[("topic", TEXT), ("finding", TEXT)] }, &rows)
    }

    /// The plans of a statement's query or flows. Other statements have none.
    pub(crate) fn plan_lines(&self, action: &Action) -> Result<Vec<String>> {
        let view = IndexView { indexes: &self.engine.indexes, query_follows: None };
        let describe = |Draft { flow, sink, plan, .. }: &Draft| {
            plan.explain(
                &format!("Flow {}, into the {} {}", flow.label(), sink.kind.name(), sink.label()),
                &view,
            )
        };
        match action {
            Action::Query(query) => self.explain_query(query),
            Action::Explain(action) => self.plan_lines(action),
            _ => Ok(self.drafts(action)?.iter().map(describe).collect::<Result<Vec<_>>>()?.concat()),
        }
    }
}

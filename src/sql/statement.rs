//! Parsed statements.

use datafusion::sql::sqlparser::ast::Expr;

use tidegate_actors::message::Epoch;

use super::Query;
use crate::catalog::{Metadata, Options, SqlType, TableKind, WatermarkSpec};
use crate::error::Place;

/// A name of one to three parts, as it was written.
#[derive(Debug, Clone)]
pub(crate) struct Name(pub(crate) Vec<String>);

impl Name {
    pub(crate) fn last(&self) -> &str {
        self.0.last().map_or("", String::as_str)
    }

    pub(crate) fn folded(&self) -> Vec<String> {
        self.0.iter().map(|part| part.to_lowercase()).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ObjectKind {
    Catalog,
    Schema,
    Table,
    View,
    MaterializedView,
    Flow,
    Index,
}

impl ObjectKind {
    pub(crate) fn of_table(kind: TableKind) -> Self {
        match kind {
            TableKind::Connector | TableKind::Stored => Self::Table,
            TableKind::View => Self::View,
            TableKind::MaterializedView => Self::MaterializedView,
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) enum ColumnValue {
    Physical { sql_type: SqlType, nullable: bool, metadata: Option<Metadata> },
    Computed { expr: Box<Expr>, sql: String },
}

/// What is in the parentheses of `CREATE TABLE`. Keys and the watermark name columns by position. With no columns, they are inferred.
#[derive(Debug, Clone, Default)]
pub(crate) struct TableDefinition {
    pub(crate) columns: Vec<(String, ColumnValue)>,
    pub(crate) primary_key: Vec<usize>,
    pub(crate) partitioned_by: Vec<usize>,
    pub(crate) watermark: Option<WatermarkSpec>,
}

#[derive(Debug, Clone)]
pub(crate) struct InsertStatement {
    pub(crate) table: Name,
    pub(crate) columns: Vec<String>,
    pub(crate) query: Query,
}

#[derive(Debug, Clone)]
pub(crate) struct IndexStatement {
    pub(crate) name: Name,
    pub(crate) table: Name,
    pub(crate) indexed: Vec<String>,
    pub(crate) included: Vec<String>,
    pub(crate) options: Options,
}

/// Where a subscription starts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Start {
    Now,
    After(Epoch),
    Backfill,
    Uncommitted,
}

#[derive(Debug, Clone)]
pub(crate) enum Action {
    CreateCatalog(Name),
    CreateSchema(Name),
    CreateTable {
        name: Name,
        definition: TableDefinition,
        options: Options,
    },
    CreateTableAs {
        name: Name,
        options: Options,
        query: Query,
    },
    CreateView {
        name: Name,
        columns: Vec<String>,
        options: Options,
        query: Query,
        materialized: bool,
    },
    CreateFlow {
        name: Name,
        insert: InsertStatement,
    },
    /// One `INSERT`, or a statement set.
    Insert(Vec<InsertStatement>),
    /// An `UPDATE` of these columns or, with none, a `DELETE`. The query gives each row's new values for them after its old ones.
    Change {
        table: Name,
        columns: Vec<String>,
        query: Query,
    },
    Drop {
        kind: ObjectKind,
        name: Name,
        cascade: bool,
    },
    CreateIndex(IndexStatement),
    /// Any other action on an index.
    Index(Name, crate::index::Action),
    Rename {
        name: Name,
        to: Name,
    },
    UseCatalog(Name),
    UseSchema(Name),
    /// With no value, back to the default.
    Set(String, Option<String>),
    Query(Query),
    /// With no start, it is `AFTER $1`.
    Subscribe(Name, Option<Start>),
    RestartFlow(Name),
    Explain(Box<Action>),
    ExplainWhy(Name),
    Show(ObjectKind),
    ShowCreate(ObjectKind, Name),
    Describe(Name),
}

impl Action {
    /// Whether it gives rows, and changes nothing.
    pub(crate) fn has_rows(&self) -> bool {
        matches!(
            self,
            Self::Query(_)
                | Self::Subscribe(..)
                | Self::Explain(_)
                | Self::ExplainWhy(_)
                | Self::Show(_)
                | Self::ShowCreate(..)
                | Self::Describe(_)
        )
    }
}

/// What a statement does about an object that exists with another definition, or is missing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Conflict {
    #[default]
    Refuse,
    /// `IF EXISTS` or `IF NOT EXISTS`.
    Ignore,
    /// `OR REPLACE`.
    Replace,
}

#[derive(Debug, Clone)]
pub(crate) struct Statement {
    pub(crate) action: Action,
    pub(crate) conflict: Conflict,
    pub(crate) place: Place,
}

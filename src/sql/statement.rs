//! Parsed statements.

use datafusion::sql::sqlparser::ast::Expr;

use super::Query;
use crate::catalog::{Options, SqlType, TableKind, WatermarkSpec};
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
}

impl ObjectKind {
    pub(crate) fn of_table(self) -> Option<TableKind> {
        match self {
            Self::Table => Some(TableKind::Connector),
            Self::View => Some(TableKind::View),
            Self::MaterializedView => Some(TableKind::MaterializedView),
            Self::Catalog | Self::Schema | Self::Flow => None,
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) enum ColumnValue {
    Physical { sql_type: SqlType, nullable: bool },
    Computed { expr: Box<Expr>, sql: String },
}

/// What is in the parentheses of `CREATE TABLE`. Keys and the watermark name columns by position.
#[derive(Debug, Clone, Default)]
pub(crate) struct TableDefinition {
    pub(crate) columns: Vec<(String, ColumnValue)>,
    pub(crate) primary_key: Vec<usize>,
    pub(crate) watermark: Option<WatermarkSpec>,
}

#[derive(Debug, Clone)]
pub(crate) struct InsertStatement {
    pub(crate) table: Name,
    pub(crate) columns: Vec<String>,
    pub(crate) query: Query,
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
        query: Query,
        materialized: bool,
    },
    CreateFlow {
        name: Name,
        insert: InsertStatement,
    },
    /// One `INSERT`, or a statement set.
    Insert(Vec<InsertStatement>),
    Drop {
        kind: ObjectKind,
        name: Name,
        cascade: bool,
    },
    Rename {
        name: Name,
        to: Name,
    },
    UseCatalog(Name),
    UseSchema(Name),
    /// With no value, back to the default.
    Set(String, Option<String>),
    Query(Query),
    Explain(Box<Action>),
    Show(ObjectKind),
    ShowCreate(ObjectKind, Name),
    Describe(Name),
}

#[derive(Debug, Clone)]
pub(crate) struct Statement {
    pub(crate) action: Action,
    /// Whether it has `IF EXISTS` or `IF NOT EXISTS`.
    pub(crate) conditional: bool,
    pub(crate) place: Place,
}

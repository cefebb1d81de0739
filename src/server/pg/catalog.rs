//! `pg_catalog` and `information_schema`, for `psql` and drivers.
//!
//! `datafusion-pg-catalog` answers these queries, in PostgreSQL's dialect, in a DataFusion session of its own. That has the
//! names and columns of our tables and none of their rows, and runs nothing but queries.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider, Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::datasource::TableType;
use datafusion::error::Result as Planned;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ScalarUDF, Signature, SimpleScalarUDF, TypeSignature, Volatility,
    create_udf,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use datafusion::sql::sqlparser::ast::{self, Statement};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use datafusion_pg_catalog::pg_catalog::PG_CATALOG_TABLES;
use datafusion_pg_catalog::pg_catalog::context::EmptyContextProvider;
use datafusion_pg_catalog::setup_pg_catalog;
use datafusion_pg_catalog::sql::PostgresCompatibilityParser;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tidegate_actors::message::Chunk;

use super::settings::{self, Settings};
use crate::catalog::{DEFAULT_SCHEMA, SqlType, TableInfo, TableKind};
use crate::engine::{Answer, Engine};
use crate::error::{Error, Result};
use crate::sql::{
    Name, Parameter, bind_parameters, from_datafusion, into_datafusion, is_shallow, parameter_count,
    parameter_types,
};

const MEMORY_BYTES: usize = 64 << 20;
const FUNCTIONS: [&str; 7] = [
    "current_database",
    "current_schema",
    "current_schemas",
    "current_setting",
    "current_user",
    "session_user",
    "version",
];
/// What these are about is not kept here, so they give NULL.
const UNKNOWN: [&str; 9] = [
    "pg_advisory_unlock_all",
    "col_description",
    "obj_description",
    "pg_get_function_arguments",
    "pg_get_function_result",
    "pg_get_viewdef",
    "pg_size_pretty",
    "pg_table_size",
    "shobj_description",
];

static PARSER: LazyLock<PostgresCompatibilityParser> = LazyLock::new(PostgresCompatibilityParser::new);

pub(super) fn is_named_in(words: &[&str]) -> bool {
    words
        .iter()
        .any(|word| word.starts_with("pg_") || *word == "information_schema" || FUNCTIONS.contains(word))
}

pub(super) fn has_table(Name(parts): &Name) -> bool {
    match &parts[..] {
        [table] => PG_CATALOG_TABLES.contains(&&table[..]) || table == "pg_get_keywords",
        [.., schema, _] => schema == "pg_catalog" || schema == "information_schema",
        [] => false,
    }
}

/// Whether it has few enough parentheses within each other. Each level can double the time that [`PARSER`] takes to fail.
fn is_flat(sql: &str) -> bool {
    const MAX_LEVELS: usize = 14;
    let mut levels = 0usize;
    Tokenizer::new(&PostgreSqlDialect {}, sql).tokenize().into_iter().flatten().all(|token| {
        levels += usize::from(token == Token::LParen);
        levels = levels.saturating_sub(usize::from(token == Token::RParen));
        levels <= MAX_LEVELS
    })
}

/// The query that `sql` is, if it is one.
pub(super) fn parse(sql: &str) -> Option<Box<Statement>> {
    if !is_flat(sql) {
        return None;
    }
    let [mut query] = <[_; 1]>::try_from(PARSER.parse(sql).ok()?).ok()?;
    if !matches!(query, Statement::Query(_)) || !is_shallow(&query) {
        return None;
    }
    // DataFusion has no `ARRAY(SELECT ...)`. `psql` lists options and roles with it, of which there are none.
    let mut parser = Parser::new(&PostgreSqlDialect {}).try_with_sql("CAST(make_array() AS TEXT[])").ok()?;
    let empty = parser.parse_expr().ok()?;
    _ = ast::visit_expressions_mut(&mut query, |expr| {
        let is_empty = match expr {
            ast::Expr::Function(call) => matches!(call.args, ast::FunctionArguments::Subquery(_)),
            // It appends that to `pg_class.reloptions`, which is missing here.
            ast::Expr::BinaryOp { op: ast::BinaryOperator::StringConcat, right, .. } => **right == empty,
            _ => false,
        };
        if is_empty {
            *expr = empty.clone();
        }
        ControlFlow::<()>::Continue(())
    });
    Some(Box::new(query))
}

/// One of our tables, without its rows.
#[derive(Debug)]
struct Outline(SchemaRef, TableType);

impl Outline {
    fn of(table: &TableInfo) -> Self {
        let fields = table
            .columns
            .iter()
            .map(|column| Field::new(column.folded_name(), column.sql_type.arrow(), column.nullable));
        let is_view = matches!(table.kind, TableKind::View | TableKind::MaterializedView);
        Self(
            Arc::new(Schema::new(Vec::from_iter(fields))),
            if is_view { TableType::View } else { TableType::Base },
        )
    }
}

#[async_trait::async_trait]
impl TableProvider for Outline {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.0)
    }

    fn table_type(&self) -> TableType {
        self.1
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        Err(into_datafusion(Error::invalid(
            "one query cannot read both pg_catalog and a table; ask each apart",
        )))
    }
}

/// A function that gives one value, whatever its arguments.
fn constant(name: &str, value: ScalarValue) -> ScalarUDF {
    let signature =
        Signature::one_of(vec![TypeSignature::Nullary, TypeSignature::VariadicAny], Volatility::Stable);
    let data_type = value.data_type();
    let give = Arc::new(move |_: &[ColumnarValue]| Ok(ColumnarValue::Scalar(value.clone())));
    SimpleScalarUDF::new_with_signature(name, signature, data_type, give).into()
}

/// The session that a query comes from.
pub(super) struct Asker<'a> {
    pub(super) engine: &'a Engine,
    pub(super) session: &'a crate::engine::Session,
    pub(super) settings: &'a Settings,
}

impl Asker<'_> {
    fn functions(&self) -> [ScalarUDF; 2] {
        let (settings, schema) = (self.settings.clone(), self.session.schema.clone());
        let setting = move |arguments: &[ColumnarValue]| {
            let names = ColumnarValue::values_to_arrays(arguments)?;
            let value = |name: Option<&str>| settings.get(&name?.to_lowercase(), &schema);
            Ok(ColumnarValue::Array(Arc::new(
                names[0].as_string::<i32>().iter().map(value).collect::<StringArray>(),
            )))
        };
        [
            constant("current_schema", self.session.schema.as_str().into()),
            create_udf(
                "current_setting",
                vec![DataType::Utf8],
                DataType::Utf8,
                Volatility::Stable,
                Arc::new(setting),
            ),
        ]
    }
}

fn new_context(catalog: &str) -> Planned<SessionContext> {
    let config = SessionConfig::new().with_default_catalog_and_schema(catalog, DEFAULT_SCHEMA);
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(MEMORY_BYTES, 1.0).build_arc()?;
    let context = SessionContext::new_with_config_rt(
        config.with_information_schema(true).with_target_partitions(1),
        runtime,
    );
    setup_pg_catalog(&context, catalog, EmptyContextProvider).map_err(|cause| *cause)?;
    let constant = |name, value| context.register_udf(constant(name, value));
    constant("version", format!("PostgreSQL {}", settings::VERSION).into());
    ["pg_get_userbyid", "session_user"].into_iter().for_each(|name| constant(name, "tidegate".into()));
    ["pg_function_is_visible", "pg_type_is_visible"].into_iter().for_each(|name| constant(name, true.into()));
    UNKNOWN.into_iter().for_each(|name| constant(name, ScalarValue::Utf8(None)));
    Ok(context)
}

/// For each of our catalogs that was asked about, a session and the version of the catalog that it shows. It is kept,
/// since `psql` asks for an object's id in one query and uses that in the next.
#[derive(Default)]
pub(super) struct Catalogs(Mutex<HashMap<String, (SessionContext, Option<u64>)>>);

impl Catalogs {
    fn context(&self, engine: &Engine, name: &str) -> Planned<SessionContext> {
        let (mut contexts, version) = (self.0.lock(), engine.catalog_version());
        let (context, shown) = match contexts.entry(name.to_owned()) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::hash_map::Entry::Vacant(new) => new.insert((new_context(name)?, None)),
        };
        if let Some(catalog) = context.catalog(name).filter(|_| *shown != Some(version)) {
            let schemas = engine.schemas(name).map_err(into_datafusion)?;
            for gone in catalog
                .schema_names()
                .iter()
                .filter(|old| *old != "pg_catalog" && schemas.iter().all(|(name, _)| name != *old))
            {
                catalog.deregister_schema(gone, true)?;
            }
            for (name, tables) in schemas.iter().filter(|(name, _)| name != "pg_catalog") {
                let schema = MemorySchemaProvider::new();
                for table in tables {
                    schema.register_table(table.name.table.clone(), Arc::new(Outline::of(table)))?;
                }
                catalog.register_schema(name, Arc::new(schema))?;
            }
            *shown = Some(version);
        }
        Ok(context.clone())
    }

    async fn plan(&self, asker: &Asker<'_>, query: Statement) -> Planned<(SessionContext, LogicalPlan)> {
        let context =
            SessionContext::new_with_state(self.context(asker.engine, &asker.session.catalog)?.state());
        asker.functions().into_iter().for_each(|function| context.register_udf(function));
        let plan = context
            .state()
            .statement_to_plan(datafusion::sql::parser::Statement::Statement(Box::new(query)))
            .await?;
        SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false)
            .verify_plan(&plan)?;
        Ok((context, plan))
    }

    pub(super) async fn parameter_types(&self, asker: &Asker<'_>, query: &Statement) -> Vec<Option<SqlType>> {
        let count = parameter_count(query);
        let planned = if count > 0 { self.plan(asker, query.clone()).await.ok() } else { None };
        let mut types = planned.map(|(_, plan)| parameter_types(&plan)).unwrap_or_default();
        (0..count).map(|place| types.remove(&place)).collect()
    }

    pub(super) async fn query(
        &self,
        asker: &Asker<'_>,
        query: &Statement,
        parameters: &[Parameter],
    ) -> Result<Answer> {
        let mut query = query.clone();
        bind_parameters(&mut query, parameters)?;
        let run = async {
            let (context, plan) = self.plan(asker, query).await?;
            context.execute_logical_plan(plan).await?.execute_stream().await
        };
        let batches = run.await.map_err(from_datafusion)?;
        let (names, types) = batches
            .schema()
            .fields()
            .iter()
            .map(|field| (field.name().clone(), field.data_type().clone()))
            .unzip();
        let chunks = batches
            .map_err(from_datafusion)
            .and_then(async |batch| Ok(Chunk::new(batch.columns().to_vec(), batch.num_rows())?));
        Ok(Answer::of(names, types, false, chunks.boxed()))
    }
}

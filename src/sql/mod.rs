//! Flink's SQL on DataFusion.
//!
//! [`parse_script`] makes statements of text. A [`Planner`] binds a query to the catalog and optimizes it,
//! and [`Lowering`] turns that logical plan into a stream plan, or refuses it.

mod bind;
mod dialect;
mod errors;
mod expression;
mod functions;
mod group_window;
mod lower;
mod parse;
mod rules;
mod statement;
mod syntax;
mod text;
mod types;
mod window;

pub(crate) use bind::{Bound, Names, Planner, Relation, SYSTEM_SCHEMA};
pub(crate) use errors::{from_datafusion, into_datafusion};
pub(crate) use lower::{Lowering, Target, needs_flow};
pub(crate) use parse::{parse_name, parse_script};
pub(crate) use statement::{Action, InsertStatement, Name, ObjectKind, Statement, TableDefinition};
pub(crate) use text::{Query, same_sql};

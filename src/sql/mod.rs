//! Flink's SQL on DataFusion.
//!
//! [`parse_script`] makes statements of text. A [`Planner`] binds a query to the catalog and optimizes it,
//! and [`Lowering`] turns that logical plan into a stream plan, or refuses it.

mod bind;
mod binder;
mod columns;
mod dialect;
mod errors;
mod expansion;
mod expression;
mod functions;
mod group_window;
mod lookup;
mod lower;
mod naming;
mod node;
mod parameter;
mod parse;
mod pattern;
mod planners;
mod prepare;
mod relation;
mod rules;
mod statement;
mod subquery;
mod syntax;
mod text;
mod tokens;
mod types;
mod window;
mod zone;

pub(crate) use bind::{Bound, Extensions, Names, Planner, Relation, SYSTEM_SCHEMA, Semantics};
pub(crate) use errors::{from_datafusion, into_datafusion};
pub(crate) use functions::{Native, custom_function, reshape_to};
pub(crate) use lower::{Lowering, SinkNeeds, Target, has_stream, needs_flow};
pub(crate) use node::{CustomOperator, SideColumns};
pub(crate) use parameter::{Parameter, bind_parameters, parameter_count, parameter_types};
pub(crate) use parse::{parse_name, parse_script, parse_signature, parse_type};
pub(crate) use prepare::is_shallow;
pub(crate) use statement::{
    Action, Conflict, IndexStatement, InsertStatement, Name, ObjectKind, Start, Statement, TableDefinition,
};
pub(crate) use text::{Piece, Query, is_complete, same_sql, split_script};

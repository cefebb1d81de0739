//! Lowers side inputs, and the lookup join.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator};
use tidegate_actors::operator::Calc;
use tidegate_actors::operator::join::{Join, JoinKind, LookupJoin};
use tidegate_actors::state::RowCodec;

use super::join::{all_present, is_over};
use super::predicate::is_widening;
use super::stream::{
    Op, Role, Stream, Value, key_of, layout_of, list, meaning_of, names, output, stored_types,
};
use super::{Lowering, column_index};
use crate::catalog::{TableInfo, TableKind};
use crate::connector::Connector;
use crate::error::{Result, refuse};
use crate::plan::{Bound, Timing};
use crate::side_input::Shape;
use crate::sql::Relation;
use crate::sql::errors::from_datafusion;
use crate::sql::expression::{show, unaliased};
use crate::sql::node::FlowNode;

/// A table, and the filters and projections above it.
struct Steps {
    table: Arc<TableInfo>,
    wanted: Vec<usize>,
    steps: Vec<Calc>,
    /// For each column, the physical one that it is or is a wider form of.
    origins: Vec<Option<usize>>,
    meaning: String,
}

/// A side input, with its keys and its columns.
pub(super) struct Side {
    pub(super) shape: Arc<Shape>,
    pub(super) keys: Vec<Value>,
    pub(super) columns: Vec<Value>,
    pub(super) meaning: String,
}

/// The column that `expr` is, or is a wider form of.
fn widened(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    match unaliased(expr) {
        Expr::Cast(cast) if is_widening(&cast.expr.get_type(schema).ok()?, cast.field.data_type()) => {
            widened(&cast.expr, schema)
        }
        expr => column_index(expr, schema),
    }
}

impl Lowering<'_> {
    fn side_values(&self, exprs: &[Expr], schema: &DFSchema) -> Result<Vec<Value>> {
        if exprs.iter().any(Expr::is_volatile) {
            refuse!(
                "a side input cannot read the clock or a random number, since its rows are cached; leave that column out"
            );
        }
        exprs.iter().map(|expr| self.computed(expr, schema)).collect()
    }

    fn project_side(&self, mut side: Steps, exprs: &[Expr], schema: &DFSchema) -> Result<Steps> {
        let values = self.side_values(exprs, schema)?;
        side.origins = exprs.iter().map(|expr| side.origins[widened(expr, schema)?]).collect();
        side.steps.push(Calc::project(values.iter().map(Value::expression).collect()));
        side.meaning += &format!(" {}", meaning_of(&values));
        Ok(side)
    }

    fn side_steps(&self, plan: &LogicalPlan) -> Result<Steps> {
        match plan {
            LogicalPlan::TableScan(scan) if let Some(Relation::Table(table)) = Relation::of(plan) => {
                let projection =
                    scan.projection.clone().unwrap_or_else(|| (0..table.columns.len()).collect());
                let (exprs, wanted, decoded) = self.decoded(table, &projection)?;
                let origins = wanted.iter().copied().map(Some).collect();
                let side = Steps {
                    table: Arc::clone(table),
                    wanted,
                    steps: Vec::new(),
                    origins,
                    meaning: table.id.to_string(),
                };
                self.project_side(side, &exprs, &decoded)
            }
            LogicalPlan::SubqueryAlias(alias) => self.side_steps(&alias.input),
            LogicalPlan::Projection(projection) => self.project_side(
                self.side_steps(&projection.input)?,
                &projection.expr,
                projection.input.schema(),
            ),
            LogicalPlan::Filter(filter) => {
                let mut side = self.side_steps(&filter.input)?;
                let predicate =
                    self.side_values(std::slice::from_ref(&filter.predicate), filter.input.schema())?;
                side.steps.push(Calc::filter(predicate[0].expression()));
                side.meaning += &format!(" {}", meaning_of(&predicate));
                Ok(side)
            }
            _ => refuse!(
                "a side input is a file table, a keyed changelog, a stored table, a materialized view, or a view that only filters and computes columns of one; \
                 make this a materialized view"
            ),
        }
    }

    /// The rows of `plan`, by `keys`.
    pub(super) fn side_input(&self, plan: &LogicalPlan, keys: &[Expr]) -> Result<Side> {
        let (Steps { table, wanted, mut steps, origins, meaning }, schema) =
            (self.side_steps(plan)?, plan.schema());
        let connector = Connector::of(&table)?;
        if table.kind == TableKind::Connector && !connector.is_file_table() && !connector.is_mirrored(&table)
        {
            refuse!(
                "`{0}` cannot be a side input, as it is neither a table of files nor a changelog with a PRIMARY KEY of plain columns; \
                 look rows up in CREATE MATERIALIZED VIEW ... AS SELECT * FROM {0}",
                table.label()
            );
        }
        let key_names: Vec<_> = keys.iter().map(|key| key.qualified_name().1).collect();
        let key_columns = keys.iter().map(|key| origins[widened(key, schema)?]).collect();
        let (keys, columns): (_, Vec<_>) =
            (self.side_values(keys, schema)?, schema.columns().into_iter().map(Expr::Column).collect());
        let columns = self.side_values(&columns, schema)?;
        let head = [key_of(&keys)?, all_present(&keys)];
        steps.push(Calc::project(head.iter().chain(&columns).map(Value::expression).collect()));
        let (key_codec, values) =
            (RowCodec::for_keys(&stored_types(&keys)?)?, RowCodec::for_values(&stored_types(&columns)?)?);
        let columns = columns
            .into_iter()
            .zip(schema.fields())
            .map(|(value, field)| output(field.name(), value.data_type, Role::Plain));
        Ok(Side {
            shape: Arc::new(Shape { table, connector, wanted, steps, keys: key_codec, values, key_columns }),
            meaning: format!("{meaning} {}", meaning_of(&keys)),
            keys: keys
                .into_iter()
                .zip(key_names)
                .map(|(key, name)| output(&name, key.data_type, Role::Plain))
                .collect(),
            columns: columns.collect(),
        })
    }

    /// Its first expression is the condition. The others only keep the columns that tell left rows apart.
    pub(super) fn lookup_join(&mut self, node: &FlowNode, kind: JoinKind) -> Result<Stream> {
        let (left, schemas) =
            (self.input(&node.inputs[0])?, [0, 1].map(|side| &**node.inputs[side].schema()));
        let (mut on, mut rest) = ([Vec::new(), Vec::new()], Vec::new());
        for part in split_conjunction(&node.exprs[0]) {
            let is_key = |[left, right]: &[&Expr; 2]| {
                is_over(left, schemas[0]) && is_over(right, schemas[1]) && right.any_column_refs()
            };
            let pair = match part {
                Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
                    [[&**left, right], [right, left]].into_iter().find(is_key)
                }
                _ => None,
            };
            match pair {
                Some(pair) => on.iter_mut().zip(pair).for_each(|(keys, key)| keys.push(key.clone())),
                None => rest.push(part.clone()),
            }
        }
        if on[0].is_empty() {
            refuse!(
                "a lookup join's condition must set a column of the side input equal to a value of the other side"
            );
        } else if left.updating() && node.exprs[0].is_volatile() {
            refuse!(
                "a join's condition cannot read the clock or a random number; put that in a column before the join"
            );
        }
        let (right, keys) =
            (self.side_input(&node.inputs[1], &on[1])?, self.values_of(&on[0], schemas[0], &left)?);
        let both = schemas[0].join(schemas[1]).map_err(from_datafusion)?;
        let equalities =
            on[0].iter().zip(&on[1]).map(|(left, right)| format!("{} = {}", show(left), show(right)));
        let label = format!("{kind:?} lookup join on {}", list(equalities.chain(rest.iter().map(show))));
        let condition = conjunction(rest).map(|condition| self.computed(&condition, &both)).transpose()?;
        let join = Join {
            kind,
            types: [
                left.columns.iter().map(|column| column.data_type.clone()).collect(),
                stored_types(&right.columns)?,
            ],
            condition: condition.as_ref().map(Value::expression),
        };

        let (updating, values) = (left.updating(), left.columns.clone());
        let meaning = format!(
            "{} {} {} {}",
            names(&values),
            meaning_of(&keys),
            meaning_of(condition.as_slice()),
            right.meaning
        );
        let timing = if updating { Timing::PassesEnd } else { Timing::Passes };
        let mut op = Op::new(label, timing, move |space| LookupJoin::new(space, join.clone(), updating))
            .meaning(meaning)
            .side_inputs(vec![Arc::clone(&right.shape)]);
        let mut head = vec![key_of(&keys)?, all_present(&keys)];
        let key = left.key.clone().filter(|_| right.shape.has_primary_key());
        let (ordered, is_padded) = (left.ordered && !updating, kind == JoinKind::Left);
        let input = if updating {
            let layout =
                format!("lookup {is_padded} rows{} found{}", layout_of(&values), layout_of(&right.columns));
            op =
                op.state(layout, Bound::Grows("what each row of a lookup join's left side found".to_owned()));
            head.insert(0, key_of(&values)?);
            left.with_head(head, &values).shuffle()
        } else {
            left.with_head(head, &values)
        };
        Ok(Stream { key, ordered, ..input.becomes(op, values.into_iter().chain(right.columns), updating) })
    }
}

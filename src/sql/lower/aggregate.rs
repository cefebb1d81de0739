//! Lowers `GROUP BY`. One that has a window's start and end among its keys is a window aggregate.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, when};
use tidegate_actors::operator::aggregate::{Aggregation, Call, Function};
use tidegate_actors::operator::window::{PaneAssigner, WindowInput};
use tidegate_actors::state::RowCodec;

use super::{END, Lowering, Role, START, Stream, TIME, column_index};
use crate::catalog::SqlType;
use crate::error::{Error, Result, refuse};
use crate::plan::{AggregateNode, Step};
use crate::sql::errors::from_datafusion;
use crate::sql::expression::{pick, show, unaliased};
use crate::sql::window::WindowNode;

/// For each column, the window bound that it is.
type Bounds = Vec<Option<usize>>;

fn uses_bound(expr: &Expr, schema: &DFSchema, bounds: &Bounds) -> bool {
    expr.column_refs()
        .into_iter()
        .any(|column| schema.maybe_index_of_column(column).is_none_or(|index| bounds[index].is_some()))
}

/// The bounds among `exprs`, if those pass each bound on and compute nothing from one.
fn passed_on(exprs: &[Expr], input: &LogicalPlan) -> Option<Bounds> {
    let (bounds, schema) = (untouched_bounds(input)?, input.schema());
    exprs
        .iter()
        .map(|expr| {
            column_index(expr, schema)
                .map(|index| bounds[index])
                .or_else(|| (!uses_bound(expr, schema, &bounds)).then_some(None))
        })
        .collect()
}

/// The bounds of `plan`, if they come straight from a window function and nothing has looked at them.
fn untouched_bounds(plan: &LogicalPlan) -> Option<Bounds> {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => untouched_bounds(&alias.input),
        LogicalPlan::Projection(projection) => passed_on(&projection.expr, &projection.input),
        LogicalPlan::Filter(filter) => untouched_bounds(&filter.input)
            .filter(|bounds| !uses_bound(&filter.predicate, filter.input.schema(), bounds)),
        _ => Some(
            WindowNode::of(plan)?
                .input
                .schema()
                .iter()
                .map(|_| None)
                .chain([START, END, TIME].map(Some))
                .collect(),
        ),
    }
}

/// Whether the aggregate only groups by its window, so that a row can count once for all its windows.
fn shares_panes(Aggregate { input, group_expr, aggr_expr, .. }: &Aggregate) -> bool {
    let groups_by_window = passed_on(group_expr, input)
        .is_some_and(|keys| keys.contains(&Some(START)) && keys.contains(&Some(END)));
    groups_by_window && passed_on(aggr_expr, input).is_some()
}

/// The columns that are computed for an aggregate: its keys first, and each other one once.
struct Inputs<'a> {
    exprs: Vec<Expr>,
    schema: &'a DFSchema,
}

impl Inputs<'_> {
    fn place(&mut self, expr: &Expr) -> usize {
        self.exprs.iter().position(|known| known == expr).unwrap_or_else(|| {
            self.exprs.push(expr.clone());
            self.exprs.len() - 1
        })
    }

    fn call(&mut self, expr: &Expr) -> Result<Call> {
        let Expr::AggregateFunction(call) = unaliased(expr) else {
            return Err(Error::internal(format!("{expr} is not an aggregate")));
        };
        let (name, parameters) = (call.func.name().to_uppercase(), &call.params);
        let function = match &*name {
            _ if parameters.distinct => refuse!(
                "a flow cannot compute {name}(DISTINCT ...) yet; GROUP BY that column too, and count in the SELECT that reads the result"
            ),
            "COUNT" if parameters.args.len() <= 1 => Function::Count,
            "SUM" => Function::Sum,
            "MIN" => Function::Min,
            "MAX" => Function::Max,
            "AVG" => Function::Avg,
            _ => refuse!(
                "a flow cannot compute this {name} yet; it has COUNT, SUM, MIN, MAX and AVG, of one argument"
            ),
        };
        let filter = parameters.filter.as_deref();
        let counts_rows = |value: &&Expr| {
            function == Function::Count && matches!(value, Expr::Literal(value, _) if !value.is_null())
        };
        let value = parameters.args.first().filter(|value| !counts_rows(value));
        let name = format!(
            "{name}({}){}",
            value.map_or_else(|| "*".to_owned(), show),
            filter.map_or_else(String::new, |filter| format!(" FILTER (WHERE {})", show(filter)))
        );
        let argument = value.map(|value| {
            // The argument must not fail on a row that the filter leaves out.
            let guarded = match filter {
                Some(filter) if column_index(value, self.schema).is_none() => {
                    when(filter.clone(), value.clone()).end()?
                }
                _ => value.clone(),
            };
            Ok((self.place(&guarded), value.get_type(self.schema)?))
        });
        let call = Call {
            function,
            argument: argument.transpose().map_err(from_datafusion)?,
            filter: filter.map(|filter| self.place(filter)),
            output: expr.get_type(self.schema).map_err(from_datafusion)?,
            name,
        };
        call.state_types().map_err(|cause| Error::invalid(cause.to_string()))?;
        Ok(call)
    }
}

impl Lowering<'_> {
    pub(super) fn aggregate(&mut self, aggregate: &Aggregate) -> Result<Stream> {
        if aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
            refuse!("a flow cannot run GROUPING SETS, ROLLUP or CUBE yet; make a flow for each grouping");
        }
        let shares_panes = shares_panes(aggregate);
        let (input, schema) = (self.lower(&aggregate.input, shares_panes)?, aggregate.input.schema());
        if input.updating {
            refuse!(
                "a flow cannot aggregate a result that updates yet; aggregate it in the SELECT that reads it"
            );
        }
        let key_roles: Vec<_> = aggregate.group_expr.iter().map(|key| input.role_of(key, schema)).collect();
        let window = key_roles.iter().zip(&aggregate.group_expr).find_map(|(role, end)| match *role {
            Role::Bound(windows, END) if key_roles.contains(&Role::Bound(windows, START)) => {
                Some((windows, end))
            }
            _ => None,
        });
        let bound_of = |role: &Role| {
            if let (Role::Bound(_, bound), Some(_)) = (role, window) { Some(*bound) } else { None }
        };

        let keys = aggregate.group_expr.iter().zip(&key_roles).filter(|(_, role)| bound_of(role).is_none());
        let mut inputs = Inputs { exprs: keys.map(|(key, _)| key.clone()).collect(), schema };
        let key_names: Vec<_> = inputs.exprs.iter().map(show).collect();
        let key_types = inputs
            .exprs
            .iter()
            .map(|key| key.get_type(schema))
            .collect::<Result<Vec<_>, _>>()
            .map_err(from_datafusion)?;
        if let Some(key_type) = key_types.iter().find(|key_type| !RowCodec::supports(key_type)) {
            refuse!("a flow cannot group by a {}; CAST it", SqlType::name_of(key_type));
        }
        let calls = aggregate.aggr_expr.iter().map(|call| inputs.call(call)).collect::<Result<Vec<_>>>()?;
        let panes = window.map(|(windows, end)| PaneAssigner {
            windows,
            input: if shares_panes { WindowInput::Time } else { WindowInput::End }(inputs.place(end)),
        });
        let columns =
            inputs.exprs.iter().map(|expr| self.scalar(expr, schema, &input)).collect::<Result<_>>()?;

        // The operator gives keys, results and then bounds; the query wants the bounds among the keys.
        let (key_count, width) = (key_names.len(), key_names.len() + calls.len());
        let mut next_key = 0..;
        let key_places = key_roles.iter().map(|role| {
            bound_of(role).map_or_else(
                || (next_key.next().unwrap_or_default(), Role::Plain),
                |bound| (width + bound, *role),
            )
        });
        let places: Vec<_> = key_places.chain((key_count..width).map(|place| (place, Role::Plain))).collect();
        let node = AggregateNode {
            aggregation: Aggregation { key_types, calls },
            key_names,
            panes,
            state: self.state(),
        };
        let stream = Stream {
            updating: panes.is_none(),
            roles: vec![Role::Plain; width],
            ..input.project(columns, Vec::new()).then(Step::Aggregate(node))
        };
        if panes.is_none() {
            return Ok(stream);
        }
        let ordered = places
            .iter()
            .zip(aggregate.schema.fields())
            .map(|(&(place, _), field)| pick(place, field.name()));
        Ok(stream.project(ordered.collect(), places.iter().map(|&(_, role)| role).collect()))
    }
}

//! Lowers the functions of a partitioned table: `MATCH_RECOGNIZE`, and a program's own operators.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, ExprSchemable, ident};
use tidegate_actors::operator::pattern::{Condition, Lookup, MatchRecognize, Pattern, Read, Variable};
use tidegate_actors::operator::process::Process;
use tidegate_actors::operator::window::BOUND_TYPE;

use super::Lowering;
use super::call::Inputs;
use super::stream::{
    Op, Role, Stream, Value, key_of, layout_of, list, names, output, sort_key_of, stored_types,
};
use super::window::retime;
use crate::catalog::{Column, SqlType};
use crate::error::{Result, refuse};
use crate::plan::{Bound, Timing};
use crate::sql::errors::{from_datafusion, into_datafusion};
use crate::sql::expression::{show, unaliased};
use crate::sql::node::{CustomOperator, FlowNode};
use crate::sql::pattern::{Navigation, PatternSpec, Step, is_match_time};

/// The lookups of some expressions, and the columns that stand for them.
#[derive(Default)]
struct Lookups {
    lookups: Vec<Lookup>,
    fields: Vec<Field>,
}

impl Lookups {
    /// `expr` over those columns, and over one called `match time`.
    fn take_from(&mut self, expr: &Expr, inputs: &mut Inputs<'_>) -> Result<Expr> {
        let replace = |part: Expr| {
            if is_match_time(&part) {
                return Ok(Transformed::new(
                    datafusion::logical_expr::cast(ident("match time"), part.get_type(inputs.schema)?),
                    true,
                    TreeNodeRecursion::Jump,
                ));
            }
            let Some(Navigation { value, variable, step }) = Navigation::of(&part) else {
                return Ok(Transformed::no(part));
            };
            let data_type = value.get_type(inputs.schema)?;
            let read = match (step, unaliased(value)) {
                (Step::First(offset), _) => inputs.place(value).map(|column| Read::First(column, offset)),
                (_, Expr::AggregateFunction(call)) => {
                    inputs.call(call, data_type.clone()).map(|call| Read::Aggregate(Box::new(call)))
                }
                (Step::Last(offset), _) => inputs.place(value).map(|column| Read::Last(column, offset)),
            };
            let name = format!("{} #{}", show(value), self.fields.len() + 1);
            self.lookups.push(Lookup { variable, read: read.map_err(into_datafusion)? });
            self.fields.push(Field::new(&name, data_type, true));
            Ok(Transformed::new(ident(name), true, TreeNodeRecursion::Jump))
        };
        Ok(unaliased(expr).clone().transform_down(replace).map_err(from_datafusion)?.data)
    }
}

fn schema_of(fields: impl IntoIterator<Item = Field>) -> Result<DFSchema> {
    DFSchema::from_unqualified_fields(fields.into_iter().collect(), Default::default())
        .map_err(from_datafusion)
}

/// A variable's condition as an expression of the current row, if it reads no other.
fn of_current_row(condition: &Expr, own: usize) -> Option<Expr> {
    let mut reads_others = false;
    let replaced = condition.clone().transform_up(|part| {
        let Some(Navigation { value, variable, step }) = Navigation::of(&part) else {
            return Ok(Transformed::no(part));
        };
        reads_others |= step != Step::Last(0)
            || variable.is_some_and(|variable| variable != own)
            || matches!(unaliased(value), Expr::AggregateFunction(_));
        Ok(Transformed::yes(value.clone()))
    });
    replaced.ok().filter(|_| !reads_others).map(|replaced| replaced.data)
}

impl Lowering<'_> {
    pub(super) fn pattern(&mut self, node: &FlowNode, spec: &PatternSpec) -> Result<Stream> {
        let (input, schema) = (self.timed_input(&node.inputs[0])?, node.inputs[0].schema());
        let [keys, order, measures, conditions] = spec.split(&node.exprs);
        let time = self.value(&order[0], schema, &input)?;
        let (input, _) = self.timed(input, time.source, &time.scalar.sql, "MATCH_RECOGNIZE")?;
        let keys = self.values_of(keys, schema, &input)?;
        let order: Vec<_> =
            self.values_of(order, schema, &input)?.into_iter().zip(spec.order.iter().copied()).collect();

        let mut inputs = Inputs::new(self, &input, schema, vec![time]);
        let mut variables = Vec::new();
        for (place, (variable, condition)) in spec.variables.iter().zip(conditions).enumerate() {
            if condition.get_type(schema).map_err(from_datafusion)? != DataType::Boolean {
                refuse!(
                    "the definition of `{}` is not a condition; compare its value with another",
                    variable.name
                );
            }
            let condition = match of_current_row(condition, place) {
                Some(condition) => Condition::Column(inputs.place(&condition)?),
                None => {
                    let mut own = Lookups::default();
                    let condition = own.take_from(condition, &mut inputs)?;
                    Condition::Expression(
                        own.lookups,
                        self.computed(&condition, &schema_of(own.fields)?)?.expression(),
                    )
                }
            };
            variables.push(Variable { condition, ..variable.clone() });
        }
        let mut found = Lookups::default();
        let results = measures
            .iter()
            .map(|measure| found.take_from(measure, &mut inputs))
            .collect::<Result<Vec<_>>>()?;
        let values = inputs.values;
        let pattern = Pattern {
            key_types: stored_types(&keys)?,
            types: stored_types(&values)?,
            time: 0,
            variables,
            within_ms: spec.within_ms,
            skip: spec.skip,
            measures: found.lookups,
        };

        let key_fields = keys
            .iter()
            .enumerate()
            .map(|(place, key)| Field::new(format!("key {place}"), key.data_type.clone(), true));
        let own =
            schema_of(key_fields.chain(found.fields).chain([Field::new("match time", BOUND_TYPE, true)]))?;
        let bound = match spec.within_ms {
            Some(_) => Bound::Watermark("a partial match is removed once WITHIN rules it out"),
            None => Bound::Grows(format!("the partial matches of each {}", names(&keys))),
        };
        let op = Op::new(
            format!("Match {} in each {}", spec.describe(), names(&keys)),
            Timing::Needs,
            move |space| MatchRecognize::new(space, pattern.clone()),
        )
        .meaning(format!("{} {} {:?}", names(&values), list(conditions.iter().map(show)), spec.skip))
        .state(
            format!("pattern keys{} values{} {}", layout_of(&keys), layout_of(&values), spec.variables.len()),
            bound,
        );
        let columns =
            own.fields().iter().map(|field| output(field.name(), field.data_type().clone(), Role::Plain));
        let stream = self.sorted(input, &keys, &order, &values, 0, false)?.becomes(op, columns, false);
        let measure = |(result, written): (&Expr, &Expr)| {
            Ok(self.value(result, &own, &stream)?.with_role(if is_match_time(unaliased(written)) {
                Role::EventTime
            } else {
                Role::Plain
            }))
        };
        let columns = [
            stream.columns[..keys.len()].to_vec(),
            results.iter().zip(measures).map(measure).collect::<Result<_>>()?,
        ]
        .concat();
        Ok(stream.project(columns))
    }

    /// Its expressions are its keys, and then its time if it has one.
    pub(super) fn custom(
        &mut self,
        node: &FlowNode,
        operator: &Arc<CustomOperator>,
        has_time: bool,
        side_keys: &[Vec<usize>],
    ) -> Result<Stream> {
        let (mut input, schema) = (self.timed_input(&node.inputs[0])?, node.inputs[0].schema());
        let user = format!("the operator `{}`", operator.name);
        if input.updating() {
            refuse!(
                "{user} needs rows that are only added, and its input updates; give it a table that only gains rows, or the result of a window"
            );
        }
        let mut keys = self.values_of(&node.exprs, schema, &input)?;
        let time = keys.pop_if(|_| has_time);
        let values = input.columns.clone();
        let (key_types, time_column) = (stored_types(&keys)?, time.as_ref().and_then(|time| time.source));
        let fields: Vec<_> = schema
            .fields()
            .iter()
            .zip(&values)
            .map(|(field, value)| Arc::new(Field::new(field.name(), value.data_type.clone(), true)))
            .collect();
        let (mut shapes, mut side_columns) = (Vec::new(), Vec::new());
        for (side, keys) in node.inputs[1..].iter().zip(side_keys) {
            let keys: Vec<_> =
                keys.iter().map(|&key| Expr::from(side.schema().qualified_field(key))).collect();
            let side = self.side_input(side, &keys)?;
            side_columns.push([as_columns(&side.keys)?, as_columns(&side.columns)?]);
            shapes.push(side.shape);
        }
        let side_columns: Arc<[_]> = side_columns.into();
        let (logic, timing) =
            (Arc::clone(operator), if has_time { Timing::Needs } else { Timing::PassesEnd });
        let op = Op::new(format!("Run {} on each {}", operator.name, names(&keys)), timing, move |space| {
            Process::new(
                space,
                &key_types,
                time_column,
                (logic.logic)(fields.clone(), Arc::clone(&side_columns)),
            )
        })
        .side_inputs(shapes)
        .state(
            format!("custom keys{} {has_time}", layout_of(&keys)),
            Bound::Grows(format!(
                "what `{}` keeps for each {}, until it clears that",
                operator.name,
                names(&keys)
            )),
        );
        input = match &time {
            Some(time) => {
                let (input, column) = self.timed(input, time.source, &time.scalar.sql, &user)?;
                self.sorted(input, &keys, &[(time.clone(), SortOptions::default())], &values, column, false)?
            }
            None => input.in_order().with_head([key_of(&keys)?, sort_key_of(&[])?], &values).shuffle(),
        };
        let own =
            operator.columns.iter().map(|column| output(&column.name, column.sql_type.arrow(), Role::Plain));
        let columns = keys
            .iter()
            .map(|key| key.clone().with_role(Role::Plain))
            .chain(own)
            .chain(time.map(|_| output("rowtime", BOUND_TYPE, Role::EventTime)));
        let stream = input.becomes(op, columns, false);
        let typed = |(column, field): (&Value, &Arc<Field>)| match column.data_type == *field.data_type() {
            true => column.clone(),
            false => retime(column, field.data_type().clone(), |time| time).with_role(column.role),
        };
        let columns = stream.columns.iter().zip(node.schema.fields()).map(typed).collect();
        Ok(stream.project(columns))
    }
}

/// The columns of a side input, as an operator names them.
fn as_columns(values: &[Value]) -> Result<Vec<Column>> {
    let column = |Value { scalar, data_type, .. }: &Value| match SqlType::holding(data_type) {
        Some(sql_type) if sql_type.arrow() == *data_type => Ok(Column::new(&scalar.sql, sql_type)),
        _ => refuse!("an operator cannot read `{}`, which has the type {data_type}; CAST it", scalar.sql),
    };
    values.iter().map(column).collect()
}

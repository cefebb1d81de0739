//! Lowers the call of an aggregate function, wherever it stands.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::{Expr, ExprSchemable, cast, when};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::{Column, Literal};
use tidegate_actors::message::Chunk;
use tidegate_actors::operator::aggregate::{Call, Function, Reduce};

use super::stream::{Stream, Value, list, sort_key_of, spell, stored_types};
use super::{Lowering, column_index};
use crate::error::{Error, Result};
use crate::format::reshape;
use crate::sql::errors::from_datafusion;
use crate::sql::expression::{show, unaliased};
use crate::sql::functions::Native;

/// One of DataFusion's aggregates, worked out from kept values. So its state, which DataFusion may change, is never stored.
#[derive(Debug)]
struct Replayed(AggregateFunctionExpr);

impl Reduce for Replayed {
    fn reduce(&self, arguments: &[ArrayRef], groups: &[Range<usize>]) -> tidegate_actors::Result<ArrayRef> {
        let (chunk, output) =
            (Chunk::new(arguments.to_vec(), arguments[0].len())?, self.0.field().data_type().clone());
        let reduce = || -> datafusion::error::Result<_> {
            let columns = self
                .0
                .expressions()
                .into_iter()
                .map(|argument| argument.evaluate(chunk.batch())?.into_array(chunk.len()));
            let (columns, mut results) =
                (columns.collect::<Result<Vec<_>, _>>()?, vec![new_empty_array(&output)]);
            for rows in groups {
                let mut accumulator = self.0.create_accumulator()?;
                accumulator.update_batch(
                    &columns.iter().map(|column| column.slice(rows.start, rows.len())).collect::<Vec<_>>(),
                )?;
                results.push(reshape(&accumulator.evaluate()?.to_array()?, &output)?);
            }
            Ok(arrow::compute::concat(&results.iter().map(|result| &**result).collect::<Vec<_>>())?)
        };
        reduce().map_err(|cause| {
            tidegate_actors::Error::Input(format!("{} fails: {}", self.0.name(), from_datafusion(cause)))
        })
    }

    fn is_ordered(&self) -> bool {
        ["array_agg", "string_agg", "nth_value"].contains(&self.0.fun().name())
    }
}

/// How a call's state is spelled in a layout.
pub(super) fn call_layout(call: &Call) -> Result<String> {
    let name = match &call.function {
        Function::Reduce(_) => "Values".to_owned(),
        Function::Variance { .. } => "Variance".to_owned(),
        Function::ApproxPercentile(_) => "Histogram".to_owned(),
        Function::Fold(_) => "Custom".to_owned(),
        plain => format!("{plain:?}"),
    };
    let arguments = spell(call.arguments.iter().map(|(_, data_type)| data_type));
    Ok(format!(
        "{name}{}{arguments}{}",
        if call.distinct { " distinct" } else { "" },
        spell(&call.state_types()?)
    ))
}

pub(super) fn calls_layout<'a>(calls: impl IntoIterator<Item = &'a Call>) -> Result<String> {
    Ok(calls.into_iter().map(call_layout).collect::<Result<Vec<_>>>()?.join(" "))
}

/// The columns that are computed for an operator's calls, each once.
pub(super) struct Inputs<'a> {
    pub(super) lowering: &'a Lowering<'a>,
    pub(super) stream: &'a Stream,
    pub(super) schema: &'a DFSchema,
    pub(super) values: Vec<Value>,
    /// The expressions among those that a call may share.
    known: Vec<(Expr, usize)>,
}

impl<'a> Inputs<'a> {
    /// Starts with `values`, which calls do not share.
    pub(super) fn new(
        lowering: &'a Lowering<'a>,
        stream: &'a Stream,
        schema: &'a DFSchema,
        values: Vec<Value>,
    ) -> Self {
        Self { lowering, stream, schema, values, known: Vec::new() }
    }

    /// Starts with the stream's columns.
    pub(super) fn after_columns(
        lowering: &'a Lowering<'a>,
        stream: &'a Stream,
        schema: &'a DFSchema,
    ) -> Self {
        let known = schema.columns().into_iter().map(Expr::Column).zip(0..).collect();
        Self { known, ..Self::new(lowering, stream, schema, stream.columns.clone()) }
    }

    pub(super) fn add(&mut self, value: Value) -> usize {
        self.values.push(value);
        self.values.len() - 1
    }

    pub(super) fn place(&mut self, expr: &Expr) -> Result<usize> {
        let expr = unaliased(expr);
        if let Some(&(_, place)) = self.known.iter().find(|(known, _)| known == expr) {
            return Ok(place);
        }
        let place = self.add(self.lowering.value(expr, self.schema, self.stream)?);
        self.known.push((expr.clone(), place));
        Ok(place)
    }

    /// An argument, which must not fail on a row that the filter leaves out.
    pub(super) fn argument(&mut self, value: &Expr, filter: Option<&Expr>) -> Result<(usize, DataType)> {
        let place = match filter.filter(|_| column_index(value, self.schema).is_none()) {
            Some(filter) => {
                self.place(&when(filter.clone(), value.clone()).end().map_err(from_datafusion)?)?
            }
            None => self.place(value)?,
        };
        Ok((place, stored_types(&self.values[place..=place])?.remove(0)))
    }

    /// `output` is the type of the call's result.
    pub(super) fn call(
        &mut self,
        AggregateFunction { func, params }: &AggregateFunction,
        output: DataType,
    ) -> Result<Call> {
        let (filter, ignores_nulls) =
            (params.filter.as_deref(), params.null_treatment == Some(NullTreatment::IgnoreNulls));
        let is_constant = |argument: &Expr| matches!(argument, Expr::Literal(value, _) if !value.is_null());
        let mut arguments = params.args.clone();
        if func.name() == "count" && !params.distinct {
            arguments.retain(|argument| !is_constant(argument));
        }
        let order = self.lowering.order(&params.order_by, self.schema, self.stream)?;
        let order = (!order.is_empty()).then(|| sort_key_of(&order)).transpose()?;
        let name = format!(
            "{}({}{}{}){}",
            func.name().to_uppercase(),
            if params.distinct { "DISTINCT " } else { "" },
            if arguments.is_empty() { "*".to_owned() } else { list(arguments.iter().map(show)) },
            order.as_ref().map_or_else(String::new, |order| format!(" ORDER BY {}", order.scalar.sql)),
            filter.map_or_else(String::new, |filter| format!(" FILTER (WHERE {})", show(filter)))
        );
        let mut variance = |sample, root| {
            arguments = vec![cast(arguments.remove(0), DataType::Float64)];
            Function::Variance { sample, root }
        };
        let function = match func.name() {
            _ if let Some(native) = func.inner().downcast_ref::<Native>() => {
                let constant = |argument: &Expr| {
                    if let Expr::Literal(value, _) = argument { Some(value.clone()) } else { None }
                };
                let (function, width) =
                    native.function(&arguments.iter().map(constant).collect::<Vec<_>>())?;
                arguments.truncate(width);
                function
            }
            "count" => Function::Count,
            "sum" => Function::Sum,
            "avg" => Function::Avg,
            "min" | "bool_and" => Function::Min,
            "max" | "bool_or" => Function::Max,
            "first_value" => Function::First,
            "last_value" => Function::Last,
            "var" => variance(true, false),
            "var_pop" => variance(false, false),
            "stddev" => variance(true, true),
            "stddev_pop" => variance(false, true),
            _ => self.replayed(func, &mut arguments, &name)?,
        };
        let is_extreme = matches!(function, Function::Min | Function::Max);
        let is_ordered = matches!(function, Function::First | Function::Last | Function::Reduce(_));
        let call = Call {
            arguments: arguments
                .iter()
                .map(|argument| self.argument(argument, filter))
                .collect::<Result<_>>()?,
            filter: filter.map(|filter| self.place(filter)).transpose()?,
            order: order.filter(|_| is_ordered).map(|order| self.add(order)),
            distinct: params.distinct && !is_extreme,
            keeps_nulls: !ignores_nulls
                && ["array_agg", "first_value", "last_value", "nth_value"].contains(&func.name()),
            retracts: false,
            function,
            output,
            name,
        };
        call.state_types().map_err(|cause| Error::invalid(cause.to_string()))?;
        Ok(call)
    }

    /// Leaves in `arguments` those that are to be kept: the first, and the others that are not constant.
    fn replayed(
        &self,
        function: &Arc<datafusion::logical_expr::AggregateUDF>,
        arguments: &mut Vec<Expr>,
        name: &str,
    ) -> Result<Function> {
        let (mut fields, mut physical) = (Vec::new(), Vec::<Arc<dyn PhysicalExpr>>::new());
        for argument in std::mem::take(arguments) {
            match unaliased(&argument) {
                Expr::Literal(value, _) if !fields.is_empty() => {
                    physical.push(Arc::new(Literal::new(ScalarValue::clone(value))))
                }
                _ => {
                    physical.push(Arc::new(Column::new("", fields.len())));
                    fields.push(Field::new(
                        "",
                        argument.get_type(self.schema).map_err(from_datafusion)?,
                        true,
                    ));
                    arguments.push(argument);
                }
            }
        }
        let built = AggregateExprBuilder::new(Arc::clone(function), physical)
            .schema(Arc::new(Schema::new(fields)))
            .alias(name)
            .build();
        let built =
            built.and_then(|built| built.create_accumulator().map(|_| built)).map_err(from_datafusion)?;
        Ok(Function::Reduce(Arc::new(Replayed(built))))
    }
}

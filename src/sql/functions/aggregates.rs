//! Aggregates that flows have and DataFusion lacks. A batch query runs them on the flows' own accumulators, so both agree.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};
use datafusion::physical_expr::expressions::Literal;
use tidegate_actors::operator::aggregate::{Accumulators, Call, Folder, Function};

use super::identified_by_name;
use crate::catalog::SqlType;
use crate::error::refuse;
use crate::sql::errors::into_datafusion;

#[derive(Debug, Clone)]
enum Kind {
    Distinct,
    Percentile,
    /// A program's, with its parameters.
    Custom(Folder, Vec<SqlType>),
}

/// The state of each is one column of bytes.
#[derive(Debug)]
pub(crate) struct Native {
    name: String,
    kind: Kind,
    returns: DataType,
    signature: Signature,
}

pub(in crate::sql) fn native_aggregates() -> impl Iterator<Item = AggregateUDF> {
    let distinct = ["approx_count_distinct", "approx_distinct"]
        .map(|name| Native::new(name, Kind::Distinct, DataType::Int64));
    distinct
        .into_iter()
        .chain([Native::new("approx_percentile", Kind::Percentile, DataType::Float64)])
        .map(Into::into)
}

/// The types that arguments are cast to for the declared `parameters` of the function `name`.
pub(super) fn coerce(name: &str, parameters: &[SqlType], given: &[DataType]) -> Result<Vec<DataType>> {
    if parameters.len() != given.len()
        || !parameters.iter().zip(given).all(|(parameter, given)| parameter.takes(given))
    {
        let list = |types: Vec<String>| types.join(", ");
        return plan_err!(
            "{name} takes ({}), and is given ({})",
            list(parameters.iter().map(SqlType::to_string).collect()),
            list(given.iter().map(SqlType::name_of).collect())
        );
    }
    Ok(parameters.iter().map(SqlType::arrow).collect())
}

impl Native {
    fn new(name: &str, kind: Kind, returns: DataType) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            returns,
            signature: Signature::user_defined(Volatility::Immutable),
        }
    }

    pub(crate) fn custom(
        name: &str,
        folder: Folder,
        parameters: Vec<SqlType>,
        returns: &SqlType,
    ) -> AggregateUDF {
        Self::new(name, Kind::Custom(folder, parameters), returns.arrow()).into()
    }

    /// The function for a call whose arguments have these constant values, and how many of the arguments it takes from rows.
    pub(in crate::sql) fn function(
        &self,
        constants: &[Option<ScalarValue>],
    ) -> crate::Result<(Function, usize)> {
        Ok(match (&self.kind, constants) {
            (Kind::Distinct, _) => (Function::ApproxDistinct, constants.len()),
            (Kind::Custom(folder, _), _) => (Function::Fold(folder.clone()), constants.len()),
            (Kind::Percentile, &[_, Some(ScalarValue::Float64(Some(share @ 0.0..=1.0)))]) => {
                (Function::ApproxPercentile(share), 1)
            }
            (Kind::Percentile, _) => refuse!("APPROX_PERCENTILE takes a number, and a constant from 0 to 1"),
        })
    }
}

identified_by_name!(Native);

impl AggregateUDFImpl for Native {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        match &self.kind {
            Kind::Distinct if given.is_empty() => plan_err!("{} takes a value", self.name),
            Kind::Distinct => Ok(given.to_vec()),
            Kind::Percentile => coerce(&self.name, &[SqlType::Double, SqlType::Double], given),
            Kind::Custom(_, parameters) => coerce(&self.name, parameters, given),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue> {
        let Kind::Custom(folder, _) = &self.kind else {
            return if self.returns == DataType::Int64 {
                Ok(0i64.into())
            } else {
                ScalarValue::try_from(data_type)
            };
        };
        OneGroup::new(Call::new(Function::Fold(folder.clone()), Vec::new(), self.returns.clone()))?.evaluate()
    }

    fn state_fields(&self, state: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(format!("{}[state]", state.name), DataType::Binary, true))])
    }

    fn accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        let constants: Vec<_> = call
            .exprs
            .iter()
            .map(|argument| argument.downcast_ref::<Literal>().map(|literal| literal.value().clone()))
            .collect();
        let (function, width) = self.function(&constants).map_err(into_datafusion)?;
        let arguments =
            call.expr_fields.iter().take(width).map(|field| field.data_type().clone()).enumerate().collect();
        Ok(Box::new(OneGroup::new(Call {
            distinct: call.is_distinct,
            ..Call::new(function, arguments, self.returns.clone())
        })?))
    }
}

struct OneGroup(parking_lot::Mutex<Accumulators>);

impl OneGroup {
    fn new(call: Call) -> Result<Self> {
        Ok(Self(Accumulators::new([call], 1).map_err(into_datafusion)?.into()))
    }
}

impl std::fmt::Debug for OneGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("OneGroup")
    }
}

impl Accumulator for OneGroup {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.get_mut().update(&vec![0; values[0].len()], values).map_err(into_datafusion)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.get_mut().merge(&vec![0; states[0].len()], states).map_err(into_datafusion)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0
            .get_mut()
            .state(&[0])
            .map_err(into_datafusion)?
            .iter()
            .map(|state| ScalarValue::try_from_array(state, 0))
            .collect()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.0.get_mut().finish(&[0]).map_err(into_datafusion)?[0], 0)
    }

    fn size(&self) -> usize {
        self.0.lock().size_bytes()
    }
}

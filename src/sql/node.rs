//! The parts of a query that DataFusion lacks, as one node of its logical plan. Only a flow can run them.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ExprSchemable, Extension, LogicalPlan, UserDefinedLogicalNodeCore};
use tidegate_actors::operator::join::JoinKind;
use tidegate_actors::operator::process::Logic;
use tidegate_actors::operator::window::BOUND_TYPE;

use super::pattern::PatternSpec;
use super::window::{BOUND_COLUMNS, WindowSpec};
use crate::catalog::Column;
use crate::error::Place;

/// The columns of a side input's key, and of its rows.
pub(crate) type SideColumns = [Vec<Column>; 2];

type MakeLogic = Box<dyn Fn(Vec<FieldRef>, Arc<[SideColumns]>) -> Box<dyn Logic> + Send + Sync>;

/// A keyed operator that a program has added.
pub(crate) struct CustomOperator {
    pub(crate) name: String,
    /// What it emits.
    pub(crate) columns: Vec<Column>,
    /// Makes one actor's copy, for an input and side inputs with these columns.
    pub(crate) logic: MakeLogic,
}

pub(super) enum Kind {
    /// Its expressions are the time, and then a session's partition keys. It adds the [`BOUND_COLUMNS`].
    Window(WindowSpec),
    /// Its expressions are the time and the condition.
    Temporal(JoinKind),
    /// Its expressions are the condition, and then the columns that tell left rows apart.
    Lookup(JoinKind),
    Pattern(PatternSpec),
    /// Its expressions are its keys, and then its time if it has one. Its further inputs are side inputs,
    /// each with the places of its key among its columns.
    Operator(Arc<CustomOperator>, bool, Vec<Vec<usize>>),
}

#[derive(Clone)]
pub(super) struct FlowNode {
    pub(super) kind: Arc<Kind>,
    pub(super) inputs: Vec<LogicalPlan>,
    pub(super) exprs: Vec<Expr>,
    pub(super) schema: DFSchemaRef,
    /// The line and column where it is written.
    place: (u64, u64),
}

/// The type of a time that an operator derives from `time`.
pub(super) fn derived_time(time: &DataType) -> DataType {
    DataType::Timestamp(
        TimeUnit::Millisecond,
        if let DataType::Timestamp(_, zone) = time { zone.clone() } else { None },
    )
}

impl FlowNode {
    pub(super) fn plan(
        kind: Kind,
        inputs: Vec<LogicalPlan>,
        exprs: Vec<Expr>,
        place: Place,
    ) -> Result<LogicalPlan> {
        Ok(LogicalPlan::Extension(Extension {
            node: Arc::new(Self::new(Arc::new(kind), inputs, exprs, (place.line, place.column))?),
        }))
    }

    fn new(kind: Arc<Kind>, inputs: Vec<LogicalPlan>, exprs: Vec<Expr>, place: (u64, u64)) -> Result<Self> {
        let schema = inputs[0].schema();
        let field = |name: &str, data_type| (None, Arc::new(Field::new(name, data_type, true)));
        let named = |expr: &Expr| Ok(field(&expr.qualified_name().1, expr.get_type(schema)?));
        let passed: Vec<_> = inputs
            .iter()
            .flat_map(|input| input.schema().iter())
            .map(|(table, field)| (table.cloned(), Arc::new(Field::clone(field).with_nullable(true))))
            .collect();
        let passed = passed.into_iter();
        let fields: Vec<_> = match &*kind {
            Kind::Window(_) => {
                let types = [BOUND_TYPE, BOUND_TYPE, derived_time(&exprs[0].get_type(schema)?)];
                passed
                    .chain(
                        BOUND_COLUMNS.into_iter().zip(types).map(|(name, data_type)| field(name, data_type)),
                    )
                    .collect()
            }
            Kind::Temporal(_) | Kind::Lookup(_) => passed.collect(),
            Kind::Pattern(spec) => {
                let [keys, _, measures, _] = spec.split(&exprs);
                keys.iter().chain(measures).map(named).collect::<Result<_>>()?
            }
            Kind::Operator(operator, has_time, _) => {
                let (keys, time) = exprs.split_at(exprs.len() - usize::from(*has_time));
                let own = operator
                    .columns
                    .iter()
                    .map(|column| Ok(field(&column.folded_name(), column.sql_type.arrow())));
                let time =
                    time.iter().map(|time| Ok(field("rowtime", derived_time(&time.get_type(schema)?))));
                keys.iter().map(named).chain(own).chain(time).collect::<Result<_>>()?
            }
        };
        Ok(Self {
            schema: Arc::new(DFSchema::new_with_metadata(fields, Default::default())?),
            kind,
            inputs,
            exprs,
            place,
        })
    }

    pub(super) fn of(plan: &LogicalPlan) -> Option<&Self> {
        if let LogicalPlan::Extension(extension) = plan {
            extension.node.as_any().downcast_ref()
        } else {
            None
        }
    }

    pub(super) fn place(&self) -> Place {
        Place { line: self.place.0, column: self.place.1 }
    }

    pub(super) fn is_session(&self) -> bool {
        matches!(&*self.kind, Kind::Window(spec) if spec.gap_ms.is_some())
    }

    fn identity(&self) -> (*const Kind, &[LogicalPlan], &[Expr]) {
        (Arc::as_ptr(&self.kind), &self.inputs, &self.exprs)
    }
}

impl fmt::Debug for FlowNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_for_explain(f)
    }
}

impl PartialEq for FlowNode {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for FlowNode {}

impl PartialOrd for FlowNode {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.identity().partial_cmp(&other.identity())
    }
}

impl Hash for FlowNode {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl UserDefinedLogicalNodeCore for FlowNode {
    fn name(&self) -> &str {
        match &*self.kind {
            Kind::Window(_) => "Windows",
            Kind::Temporal(_) => "TemporalJoin",
            Kind::Pattern(_) => "MatchRecognize",
            Kind::Lookup(_) => "LookupJoin",
            Kind::Operator(operator, ..) => &operator.name,
        }
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.exprs.clone()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}",
            self.name(),
            self.exprs.iter().map(super::expression::show).collect::<Vec<_>>().join(", ")
        )
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        Self::new(Arc::clone(&self.kind), inputs, exprs, self.place)
    }

    /// The columns of its expressions are needed too, and DataFusion adds those.
    fn necessary_children_exprs(&self, output_columns: &[usize]) -> Option<Vec<Vec<usize>>> {
        let all = |input: &LogicalPlan| (0..input.schema().fields().len()).collect::<Vec<_>>();
        let passed = output_columns
            .iter()
            .copied()
            .filter(|&column| column < self.inputs[0].schema().fields().len())
            .collect();
        Some(match *self.kind {
            Kind::Window(_) => vec![passed],
            // The versions' key and time need not be named.
            Kind::Temporal(_) => vec![passed, all(&self.inputs[1])],
            Kind::Pattern(_) => vec![Vec::new()],
            Kind::Lookup(_) => {
                let width = self.inputs[0].schema().fields().len();
                vec![passed, output_columns.iter().filter_map(|column| column.checked_sub(width)).collect()]
            }
            Kind::Operator(..) => self.inputs.iter().map(all).collect(),
        })
    }
}

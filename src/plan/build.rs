//! Turns a plan into one run's actors. Operators fuse into one fragment until a shuffle or a union.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_actors::operator::aggregate::{GroupAggregate, PartialAggregate};
use tidegate_actors::operator::window::{Expand, Pane, WindowAggregate};
use tidegate_actors::operator::{Calc, Materialize, MaterializeAppends, Operator};
use tidegate_actors::runtime::{ActorSetup, Exchange, FragmentId, Graph};
use tidegate_actors::state::{AppendTable, Cleaning, StateTableId};
use tidegate_actors::{Error, Result};

use super::{AggregateNode, Node, SINK_STATE, Scalar, ScanNode, Step, StreamPlan};
use crate::connector::manual::{Instruments, Tapped};
use crate::connector::scan::{Pace, Progress, ScanSetup};
use crate::connector::{
    Blackhole, ChannelSink, Connector, FileSinkFolder, Kind, PrintSink, Reading, ResultChannel,
};

/// How far a run goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Until {
    /// The end of bounded input closes every window. Unbounded input is followed.
    End,
    /// All input is read as it is now, and windows stay open.
    CaughtUp,
    /// Bounded input is read as it is now, and unbounded input is followed.
    Stopped,
}

/// Where a plan's rows go.
pub(crate) enum Sink {
    /// To the state table that queries read.
    Materialized(StateTableId),
    /// To a connector. The token is in the names of the flow's files.
    Connector { connector: Box<Connector>, token: String },
    /// To a running query.
    Channel(ResultChannel),
}

/// What a plan needs to know of its flow and its engine.
pub(crate) struct Surroundings {
    /// The owner id of the flow's state.
    pub(crate) flow: u32,
    pub(crate) sink: Sink,
    pub(crate) until: Until,
    /// Whether the flow is one query's, which no later run carries on.
    pub(crate) is_temporary: bool,
    pub(crate) base_dir: PathBuf,
    pub(crate) progress: Arc<Progress>,
    pub(crate) instruments: Option<Arc<Instruments>>,
}

impl Surroundings {
    fn table(&self, number: u32) -> StateTableId {
        StateTableId { owner: self.flow, number }
    }

    fn reading(&self, connector: &Connector) -> Reading {
        let is_unbounded = connector.is_unbounded();
        let follows = is_unbounded && self.until != Until::CaughtUp;
        let is_final = !is_unbounded && (self.is_temporary || self.until == Until::End);
        Reading { follows, closes_windows: is_final || (self.is_temporary && !follows), is_final }
    }
}

fn project(scalars: &[Scalar]) -> Calc {
    Calc::project(scalars.iter().map(|scalar| Arc::clone(&scalar.expression)).collect())
}

struct Builder<'a> {
    graph: &'a mut Graph,
    surroundings: &'a Surroundings,
    pace: Arc<Pace>,
}

impl StreamPlan {
    /// Adds the plan's actors to an empty graph, and recovers its sink.
    pub(crate) fn build(&self, graph: &mut Graph, surroundings: &Surroundings) -> Result<()> {
        surroundings.progress.done.store(0, Relaxed);
        surroundings.progress.total.store(0, Relaxed);
        let mut builder = Builder { graph, surroundings, pace: Arc::default() };
        let fragment = builder.node(&self.root)?;
        builder.sink(fragment, self)
    }
}

impl Builder<'_> {
    fn add<O: Operator + 'static>(
        &mut self,
        fragment: FragmentId,
        make: impl Fn(&ActorSetup<'_>) -> Result<O>,
    ) -> Result<FragmentId> {
        self.graph.operator(fragment, |actor| Ok(Box::new(make(actor)?)))?;
        Ok(fragment)
    }

    fn node(&mut self, node: &Node) -> Result<FragmentId> {
        let inputs = node.inputs.iter().map(|input| self.node(input)).collect::<Result<Vec<_>>>()?;
        match &node.step {
            Step::Scan(scan) => self.scan(scan),
            Step::Filter(predicate) => {
                self.add(inputs[0], |_| Ok(Calc::filter(Arc::clone(&predicate.expression))))
            }
            Step::Project(scalars) => self.add(inputs[0], |_| Ok(project(scalars))),
            Step::Expand(windows, column) => {
                self.add(inputs[0], |actor| Ok(Expand::new(actor.environment, *windows, *column)))
            }
            Step::Aggregate(aggregate) => self.aggregate(inputs[0], aggregate),
            Step::UnionAll => Ok(self.graph.exchange(&inputs, Exchange::Forward)),
        }
    }

    fn scan(&mut self, scan: &ScanNode) -> Result<FragmentId> {
        let Surroundings { base_dir, progress, instruments, is_temporary, .. } = self.surroundings;
        let setup = ScanSetup {
            state: self.surroundings.table(scan.state),
            options: scan.connector.source.clone(),
            reading: self.surroundings.reading(&scan.connector),
            shape: project(&scan.columns),
            time: scan.time,
            pace: Arc::clone(&self.pace),
            progress: Arc::clone(progress),
        };
        let feed = instruments.as_ref().and_then(|instruments| {
            if *is_temporary {
                instruments.existing_feed(scan.table.id)
            } else {
                Some(instruments.feed(scan.table.id))
            }
        });
        scan.connector.add_source(self.graph, &scan.table, &scan.wanted, base_dir, feed, setup)
    }

    fn aggregate(
        &mut self,
        input: FragmentId,
        AggregateNode { aggregation, panes, state, .. }: &AggregateNode,
    ) -> Result<FragmentId> {
        let table = self.surroundings.table(*state);
        self.add(input, |actor| PartialAggregate::new(actor.environment, aggregation, *panes))?;
        let shuffled = self
            .graph
            .exchange(&[input], Exchange::Hash { unhashed_bytes: panes.map_or(0, |_| Pane::KEY_BYTES) });
        match panes {
            Some(panes) => self.add(shuffled, |actor| {
                WindowAggregate::new(
                    actor.environment,
                    aggregation,
                    panes.windows,
                    actor.open_table(table, Some(Cleaning::default()))?,
                )
            }),
            None => self.add(shuffled, |actor| {
                GroupAggregate::new(actor.environment, aggregation, actor.open_table(table, None)?)
            }),
        }
    }

    fn sink(&mut self, fragment: FragmentId, plan: &StreamPlan) -> Result<()> {
        let Surroundings { flow, sink, base_dir, instruments, is_temporary, .. } = self.surroundings;
        let start = self.graph.resumed_from;
        let names: Vec<_> = plan.columns.iter().map(|column| column.name.clone()).collect();
        let types: Vec<_> = plan.columns.iter().map(|column| column.sql_type.arrow()).collect();
        type Make<'a> = Box<dyn Fn(&ActorSetup<'_>) -> Result<Box<dyn Operator>> + 'a>;
        let make: Make<'_> = match sink {
            Sink::Materialized(table) if plan.updating => {
                Box::new(|actor| Ok(Box::new(Materialize::new(actor.open_table(*table, None)?, &types)?)))
            }
            Sink::Materialized(table) => Box::new(|actor| {
                let table = AppendTable::open(actor.environment, *table, &actor.vnodes, start)?;
                Ok(Box::new(MaterializeAppends::new(table, &types)?))
            }),
            Sink::Channel(channel) => Box::new(|actor| Ok(Box::new(ChannelSink::new(channel, actor.waker)))),
            Sink::Connector { connector, token } => match &connector.kind {
                Kind::Filesystem(options) => {
                    let folder = Arc::new(FileSinkFolder::new(
                        base_dir,
                        options,
                        token,
                        &self.graph.environment.store,
                        self.surroundings.table(SINK_STATE),
                    ));
                    folder.create().and_then(|()| folder.recover())?;
                    Box::new(move |actor| Ok(folder.writer(names.clone(), start, actor.worker)))
                }
                Kind::Print(identifier) => {
                    Box::new(|_| Ok(Box::new(PrintSink::new(names.clone(), identifier.clone()))))
                }
                Kind::Blackhole => Box::new(|_| Ok(Box::new(Blackhole))),
                Kind::Datagen(_) => return Err(Error::Internal("a source was planned as a sink".to_owned())),
            },
        };
        let Some(tap) =
            instruments.as_ref().filter(|_| !is_temporary).map(|instruments| instruments.tap(*flow))
        else {
            return self.graph.operator(fragment, make);
        };
        tap.epochs.lock().retain(|&epoch, _| epoch <= start);
        self.graph.operator(fragment, |actor| {
            Ok(Box::new(Tapped {
                sink: make(actor)?,
                tap: Arc::clone(&tap),
                waker: actor.waker.clone(),
                seen: Vec::new(),
            }))
        })
    }
}

//! Turns a plan into one run's actors. Operators fuse into one fragment until a shuffle or a union.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_actors::operator::{Audience, Calc, Materialize, Operator, Setup};
use tidegate_actors::runtime::{ActorSetup, Exchange, FragmentId, Graph, Meter, Source};
use tidegate_actors::side_input::Reader;
use tidegate_actors::state::shared::SharedTable;
use tidegate_actors::state::{StateSpace, StateTableId, Store, VirtualNodes};
use tidegate_actors::{Error, Result};

use super::{Node, SINK_STATE, ScanNode, Step, StreamPlan};
use crate::connector::manual::{Instruments, Tapped};
use crate::connector::remote::{Encode, Remote};
use crate::connector::scan::{Pace, Progress, Scan, ScanSetup};
use crate::connector::{
    BaseDir, Blackhole, ChannelSink, Connector, CustomConnectors, FileSinkFolder, Kind, PrintSink, Reading,
    ResultChannel, SourceRequest, ValuesSource,
};
use crate::index::{IndexScan, Indexes};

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
    /// To a table that others read, and who hears of its changes.
    Table(SharedTable, Option<Arc<dyn Audience>>),
    /// To a log of records for a server, and who delivers those.
    Remote(Arc<dyn Remote>, SharedTable, Arc<dyn Audience>),
    /// To a connector. The token is in the names of the flow's files.
    Connector { connector: Box<Connector>, token: String },
    /// To a running query.
    Channel(ResultChannel),
    /// Into the transactions of a partition, as records for a topic.
    Journal(Arc<dyn Remote>),
}

/// How a partition of a flow reaches the others. Its shuffles are numbered from 0, inputs first.
pub(crate) trait Links: Send + Sync {
    /// Takes the rows of a shuffle away. With a `pace`, it tells the other partitions of that.
    fn outlet(
        &self,
        shuffle: usize,
        unhashed_bytes: usize,
        actor: &ActorSetup<'_>,
        pace: Option<&Arc<Pace>>,
    ) -> Box<dyn Operator>;

    /// Brings this partition's rows of a shuffle. With a `pace`, it tells that of the other partitions.
    fn inlet(
        &self,
        shuffle: usize,
        actor: &ActorSetup<'_>,
        pace: Option<&Arc<Pace>>,
    ) -> Result<Box<dyn Source>>;

    fn sink(&self, remote: &Arc<dyn Remote>, actor: &ActorSetup<'_>) -> Box<dyn Operator>;
}

/// What a plan needs to know of its flow and its engine.
pub(crate) struct Surroundings {
    /// The owner id of the flow's state.
    pub(crate) flow: u32,
    pub(crate) sink: Sink,
    /// Present in a partition.
    pub(crate) links: Option<Arc<dyn Links>>,
    pub(crate) until: Until,
    /// Whether the flow is one query's, which no later run carries on.
    pub(crate) is_temporary: bool,
    pub(crate) base_dir: BaseDir,
    pub(crate) progress: Arc<Progress>,
    /// One for each operator of the plan's outline, or none.
    pub(crate) meters: Vec<Arc<Meter>>,
    pub(crate) instruments: Option<Arc<Instruments>>,
    pub(crate) custom: CustomConnectors,
    /// Where stored tables and materialized views are.
    pub(crate) store: Arc<Store>,
    pub(crate) indexes: Arc<Indexes>,
    /// Where a restore has put the files that a sink had yet to show.
    pub(crate) saved_files: PathBuf,
}

impl Surroundings {
    fn table(&self, number: u32) -> StateTableId {
        StateTableId { owner: self.flow, number }
    }

    fn reading(&self, connector: &Connector) -> Reading {
        let is_unbounded = connector.is_unbounded();
        let follows = is_unbounded && self.until != Until::CaughtUp;
        let ends = self.until == Until::End && !matches!(connector.kind, Kind::Table(_));
        let is_final = !is_unbounded && (self.is_temporary || ends);
        Reading {
            follows,
            closes_windows: is_final || (self.is_temporary && !follows),
            is_final,
            is_lasting: !self.is_temporary,
        }
    }
}

struct Builder<'a> {
    graph: &'a mut Graph,
    surroundings: &'a Surroundings,
    pace: Arc<Pace>,
    ttl_ms: Option<i64>,
    /// How many side inputs the nodes so far have.
    side_inputs: usize,
    shuffles: usize,
    meters: std::slice::Iter<'a, Arc<Meter>>,
}

impl StreamPlan {
    /// Adds the plan's actors to an empty graph, and recovers its sink.
    pub(crate) fn build(&self, graph: &mut Graph, surroundings: &Surroundings) -> Result<()> {
        surroundings.progress.done.store(0, Relaxed);
        surroundings.progress.total.store(0, Relaxed);
        let mut builder = Builder {
            graph,
            surroundings,
            pace: Arc::default(),
            ttl_ms: self.ttl_ms,
            side_inputs: 0,
            shuffles: 0,
            meters: surroundings.meters.iter(),
        };
        let fragment = builder.node(&self.root)?;
        builder.graph.meter = builder.meters.next().cloned();
        builder.sink(fragment, self)
    }
}

impl Builder<'_> {
    fn node(&mut self, node: &Node) -> Result<FragmentId> {
        let inputs = node.inputs.iter().map(|input| self.node(input)).collect::<Result<Vec<_>>>()?;
        let id = self.surroundings.table(node.state.as_ref().map_or(0, |state| state.number));
        self.graph.meter = if node.label.is_empty() { None } else { self.meters.next().cloned() };
        match &node.step {
            Step::Scan(scan) => self.scan(scan, id),
            Step::Values(rows) => {
                self.graph.source("VALUES", None, |actor| Ok(Box::new(ValuesSource::new(actor, id, rows)?)))
            }
            &Step::Shuffle(unhashed_bytes) if let Some(links) = &self.surroundings.links => {
                let (shuffle, pace) = (self.shuffles, Some(&self.pace).filter(|_| self.shuffles == 0));
                self.shuffles += 1;
                let outlet = |actor: &ActorSetup<'_>| Ok(links.outlet(shuffle, unhashed_bytes, actor, pace));
                self.graph.repartition(&inputs, outlet, |actor| links.inlet(shuffle, actor, pace))
            }
            &Step::Shuffle(unhashed_bytes) => {
                Ok(self.graph.exchange(&inputs, Exchange::Hash { unhashed_bytes }))
            }
            Step::Union => Ok(self.graph.exchange(&inputs, Exchange::Forward)),
            Step::Operator(make, _) => {
                let ttl_ms = self.ttl_ms.filter(|_| {
                    node.state.as_ref().is_some_and(|state| matches!(state.bound, super::Bound::Grows(_)))
                });
                let places = self.side_inputs..self.side_inputs + node.side_inputs.len();
                self.side_inputs = places.end;
                let make = |actor: &ActorSetup<'_>| {
                    let readers = places.clone().map(|place| Reader::new(actor.versions, place, actor.waker));
                    make(&Setup {
                        side_inputs: &readers.collect::<Result<Vec<_>>>()?,
                        space: StateSpace {
                            environment: actor.environment,
                            id,
                            vnodes: actor.vnodes.clone(),
                            ttl_ms,
                        },
                    })
                };
                self.graph.operator(inputs[0], make).map(|()| inputs[0])
            }
        }
    }

    fn scan(&mut self, scan: &ScanNode, state: StateTableId) -> Result<FragmentId> {
        let Surroundings { base_dir, progress, instruments, is_temporary, custom, store, indexes, .. } =
            self.surroundings;
        let setup = ScanSetup {
            state,
            options: scan.connector.source.clone(),
            reading: self.surroundings.reading(&scan.connector),
            shape: Calc::project(scan.columns.iter().map(|scalar| Arc::clone(&scalar.expression)).collect()),
            time: scan.time,
            level_by: scan.level_by,
            signals_end: scan.signals_end,
            in_order: scan.in_order,
            is_changelog: scan.updating,
            // In a test, only a barrier brings a new version.
            freshness: if instruments.is_some() { Default::default() } else { self.graph.freshness.clone() },
            pace: Arc::clone(&self.pace),
            progress: Arc::clone(progress),
        };
        let feed = instruments.as_ref().filter(|_| scan.table.keeping.is_none()).and_then(|instruments| {
            if *is_temporary {
                instruments.existing_feed(scan.table.id)
            } else {
                Some(instruments.feed(scan.table.id))
            }
        });
        let query =
            (*is_temporary && feed.is_none()).then(|| scan.index_query(indexes, setup.reading.follows));
        let indexed = query.transpose().map_err(crate::Error::into_runtime)?.flatten().map(IndexScan::new);
        let skips = indexed.as_ref().map(IndexScan::skips);
        let request =
            SourceRequest { table: &scan.table, wanted: &scan.wanted, base_dir, feed, custom, store, skips };
        let files = scan.connector.add_source(self.graph, request, setup.clone())?;
        let Some(indexed) = indexed else { return Ok(files) };
        let rows = Scan::add_to(self.graph, indexed, ScanSetup { state: state.part(1), ..setup }, None)?;
        Ok(self.graph.exchange(&[files, rows], Exchange::Forward))
    }

    fn sink(&mut self, fragment: FragmentId, plan: &StreamPlan) -> Result<()> {
        let Surroundings { flow, sink, links, base_dir, instruments, is_temporary, .. } = self.surroundings;
        let start = self.graph.environment.resumed_from;
        let names: Vec<_> = plan.columns.iter().map(|column| column.name.clone()).collect();
        let types: Vec<_> = plan.columns.iter().map(|column| column.sql_type.arrow()).collect();
        type Make<'a> = Box<dyn Fn(&ActorSetup<'_>) -> Result<Box<dyn Operator>> + 'a>;
        let make: Make<'_> = match sink {
            Sink::Table(table, audience) => {
                table.recover(start)?;
                Box::new(|actor| {
                    // A partition has a table of its own, whose keys need not be those that came to it.
                    let vnodes = if links.is_some() { VirtualNodes::ALL } else { actor.vnodes.clone() };
                    let key = plan.encoded_key.clone();
                    Ok(Box::new(Materialize::new(
                        actor.environment,
                        vnodes,
                        table.clone(),
                        &types,
                        key,
                        audience.clone(),
                        plan.ttl_ms.is_some(),
                    )?))
                })
            }
            Sink::Remote(remote, log, outbox) => {
                log.recover(start)?;
                Box::new(|actor| {
                    let (vnodes, types, outbox) =
                        (actor.vnodes.clone(), remote.record_types(), Some(Arc::clone(outbox)));
                    let log = Materialize::new(
                        actor.environment,
                        vnodes,
                        log.clone(),
                        &types,
                        None,
                        outbox,
                        false,
                    )?;
                    Ok(Box::new(Encode { remote: Arc::clone(remote), log }))
                })
            }
            Sink::Journal(remote) => {
                let links =
                    links.as_ref().ok_or_else(|| Error::Internal("the flow has no journal".to_owned()))?;
                Box::new(|actor| Ok(links.sink(remote, actor)))
            }
            Sink::Channel(channel) => Box::new(|actor| Ok(Box::new(ChannelSink::new(channel, actor.waker)))),
            Sink::Connector { connector, token } => match &connector.kind {
                Kind::Filesystem(options) => {
                    let folder = Arc::new(FileSinkFolder::new(
                        base_dir,
                        options,
                        token,
                        &self.graph.environment.store,
                        self.surroundings.table(SINK_STATE),
                        self.surroundings.saved_files.clone(),
                    ));
                    folder.create().and_then(|()| folder.recover())?;
                    Box::new(move |actor| Ok(folder.writer(names.clone(), start, actor.worker)))
                }
                Kind::Print(identifier) => {
                    Box::new(|_| Ok(Box::new(PrintSink::new(names.clone(), identifier.clone()))))
                }
                // In a test, no server is written.
                Kind::Blackhole | Kind::Remote(_) => Box::new(|_| Ok(Box::new(Blackhole))),
                Kind::Datagen(_) | Kind::Table(_) | Kind::Custom(_) => {
                    return Err(Error::Internal("the sink has no writer of its own".to_owned()));
                }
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

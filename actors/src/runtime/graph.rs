//! The shape of a running flow: fragments of fused operators, each with one actor per worker.

use std::sync::Arc;

use super::chain::Metered;
use super::dispatch::Dispatcher;
use super::edge::{EdgeReceiver, edge};
use super::{Exchange, Meter, Source};
use crate::Result;
use crate::operator::Operator;
use crate::side_input::{Freshness, Versions};
use crate::state::{Environment, Share, VirtualNodes};
use crate::waker::{Gate, Waker};

/// The most bytes that wait on all the input edges of one actor.
pub(super) const MAX_INPUT_BYTES: usize = 4 << 20;

/// Names a fragment of a [`Graph`].
#[derive(Debug, Clone, Copy)]
pub struct FragmentId(usize);

/// What a source or an operator is told about its actor.
pub struct ActorSetup<'a> {
    /// What the flow's operators share.
    pub environment: &'a Environment,
    /// The actor's worker.
    pub worker: usize,
    /// The virtual nodes that it owns.
    pub vnodes: VirtualNodes,
    /// Wakes it.
    pub waker: &'a Waker,
    /// The first versions of the flow's side inputs.
    pub versions: &'a Versions,
}

pub(super) struct SourceParts {
    /// Absent for rows that another partition of the flow has sent.
    pub(super) name: Option<String>,
    pub(super) source: Box<dyn Source>,
    pub(super) barrier_gate: Option<Arc<Gate>>,
    pub(super) meter: Option<Arc<Meter>>,
}

/// An actor before it is started. It has a source or input edges.
pub(super) struct ActorParts {
    pub(super) worker: usize,
    pub(super) waker: Waker,
    pub(super) source: Option<SourceParts>,
    pub(super) inputs: Vec<EdgeReceiver>,
    pub(super) operators: Vec<Metered>,
    pub(super) output: Dispatcher,
    /// Whether its rows go on to other partitions of the flow.
    pub(super) is_outlet: bool,
}

/// Builds one run of a flow from its last commit.
pub struct Graph {
    /// What the flow's operators share.
    pub environment: Environment,
    /// The number of actors in each fragment.
    pub workers: usize,
    /// The most rejected rows whose text is worth keeping.
    pub max_rejected_rows: usize,
    /// The first versions of the flow's side inputs.
    pub versions: Versions,
    /// Counts their changes.
    pub freshness: Freshness,
    /// Measures the sources, operators and exchanges that are added next.
    pub meter: Option<Arc<Meter>>,
    pub(super) input_bytes: usize,
    pub(super) fragments: Vec<Vec<ActorParts>>,
}

impl Graph {
    fn add_fragment(&mut self) -> FragmentId {
        let actor = |worker| ActorParts {
            worker,
            waker: Waker::default(),
            source: None,
            inputs: Vec::new(),
            operators: Vec::new(),
            output: Dispatcher { exchange: Exchange::Forward, edges: Vec::new(), meter: None },
            is_outlet: false,
        };
        self.fragments.push((0..self.workers).map(actor).collect());
        FragmentId(self.fragments.len() - 1)
    }

    fn for_each_actor<T>(
        &mut self,
        fragment: FragmentId,
        mut make: impl FnMut(&ActorSetup<'_>) -> Result<T>,
        mut add: impl FnMut(&mut ActorParts, T),
    ) -> Result<()> {
        for (worker, actor) in self.fragments[fragment.0].iter_mut().enumerate() {
            let vnodes =
                self.environment.share.map_or(VirtualNodes::of_worker(worker, self.workers), Share::vnodes);
            let made = make(&ActorSetup {
                environment: &self.environment,
                worker,
                vnodes,
                waker: &actor.waker,
                versions: &self.versions,
            })?;
            add(actor, made);
        }
        Ok(())
    }

    /// Adds a fragment that reads the table `name`. While `barrier_gate` is closed, it reads on
    /// and keeps its barriers waiting.
    pub fn source(
        &mut self,
        name: &str,
        barrier_gate: Option<Arc<Gate>>,
        make: impl FnMut(&ActorSetup<'_>) -> Result<Box<dyn Source>>,
    ) -> Result<FragmentId> {
        self.add_source(Some(name), barrier_gate, make)
    }

    fn add_source(
        &mut self,
        name: Option<&str>,
        barrier_gate: Option<Arc<Gate>>,
        make: impl FnMut(&ActorSetup<'_>) -> Result<Box<dyn Source>>,
    ) -> Result<FragmentId> {
        let (fragment, meter) = (self.add_fragment(), self.meter.clone());
        self.for_each_actor(fragment, make, |actor, source| {
            actor.source = Some(SourceParts {
                name: name.map(str::to_owned),
                source,
                barrier_gate: barrier_gate.clone(),
                meter: meter.clone(),
            })
        })?;
        Ok(fragment)
    }

    /// Adds an operator to the end of a fragment.
    pub fn operator(
        &mut self,
        fragment: FragmentId,
        make: impl FnMut(&ActorSetup<'_>) -> Result<Box<dyn Operator>>,
    ) -> Result<()> {
        let meter = self.meter.clone();
        self.for_each_actor(fragment, make, |actor, operator| actor.operators.push((operator, meter.clone())))
    }

    /// As [`Self::exchange`], among all the partitions of a flow: an `outlet` takes the rows away, and an `inlet` brings this one's.
    pub fn repartition(
        &mut self,
        inputs: &[FragmentId],
        outlet: impl FnMut(&ActorSetup<'_>) -> Result<Box<dyn Operator>>,
        inlet: impl FnMut(&ActorSetup<'_>) -> Result<Box<dyn Source>>,
    ) -> Result<FragmentId> {
        let meter = self.meter.take();
        let last = if let &[only] = inputs { only } else { self.exchange(inputs, Exchange::Forward) };
        self.meter = meter;
        self.operator(last, outlet)?;
        self.fragments[last.0].iter_mut().for_each(|actor| actor.is_outlet = true);
        self.add_source(None, None, inlet)
    }

    /// Ends the fragments `inputs`, and adds one that receives all their output.
    pub fn exchange(&mut self, inputs: &[FragmentId], exchange: Exchange) -> FragmentId {
        let target = self.add_fragment();
        let (workers, forward) = (self.workers, exchange == Exchange::Forward);
        let edge_bytes = (self.input_bytes / (inputs.len() * if forward { 1 } else { workers })).max(1);
        let (earlier, added) = self.fragments.split_at_mut(target.0);
        for input in inputs {
            for (worker, sender) in earlier[input.0].iter_mut().enumerate() {
                (sender.output.exchange, sender.output.meter) = (exchange, self.meter.clone());
                for receiver in &mut added[0][if forward { worker..worker + 1 } else { 0..workers }] {
                    let (send, receive) = edge(edge_bytes, sender.waker.clone(), receiver.waker.clone());
                    sender.output.edges.push(send);
                    receiver.inputs.push(receive);
                }
            }
        }
        target
    }
}

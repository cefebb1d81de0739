use std::sync::Arc;

use arrow::datatypes::DataType;

use super::align::Aligner;
use super::edge::{EdgeSender, edge};
use super::{CommitStep, FlowSpec, Runtime, RuntimeConfig, Source, SourceStep};
use crate::barrier::{Barrier, Message};
use crate::message::{ChangeKind, EventTime};
use crate::rejects::Rejects;
use crate::state::Checkpoint;
use crate::test_support::{barrier, chunk, environment, rows};
use crate::waker::Waker;
use crate::{Error, Result};

fn row(value: i64) -> Message {
    Message::Chunk(chunk(&[vec![Some(value)]], &[DataType::Int64]))
}

fn send(edge: &mut EdgeSender, messages: impl IntoIterator<Item = Message>) -> bool {
    messages.into_iter().for_each(|message| edge.push(message));
    edge.flush()
}

fn drain(aligner: &mut Aligner) -> Vec<String> {
    let describe = |message| match message {
        Message::Chunk(chunk) => format!("row {}", rows(&chunk, 1)[0][0].unwrap()),
        Message::Watermark(watermark) => format!("watermark {}", watermark.0),
        Message::Barrier(_) => "barrier".to_owned(),
    };
    std::iter::from_fn(|| aligner.next()).map(describe).collect()
}

fn two_inputs() -> (EdgeSender, EdgeSender, Aligner) {
    let [(a, from_a), (b, from_b)] = [(); 2].map(|()| edge(1 << 20, Waker::default(), Waker::default()));
    (a, b, Aligner::new(vec![from_a, from_b], metrics::Histogram::noop()))
}

#[test]
fn rows_behind_a_barrier_wait_for_the_other_input() {
    let (mut a, mut b, mut aligner) = two_inputs();
    send(&mut a, [row(1), barrier(), row(2)]);
    send(&mut b, [row(3)]);
    assert_eq!(drain(&mut aligner), ["row 3", "row 1"]);
    send(&mut b, [row(4), barrier()]);
    assert_eq!(drain(&mut aligner), ["row 4", "barrier", "row 2"]);
}

#[test]
fn the_watermark_is_the_least_of_the_inputs() {
    let (mut a, mut b, mut aligner) = two_inputs();
    let watermark = |time| Message::Watermark(EventTime(time));
    send(&mut a, [watermark(5), watermark(9)]);
    assert_eq!(drain(&mut aligner), [""; 0]);
    send(&mut b, [watermark(7), watermark(20)]);
    assert_eq!(drain(&mut aligner), ["watermark 7", "watermark 9"]);
}

#[test]
fn a_full_edge_keeps_the_order_and_loses_nothing() {
    let (mut sender, receiver) = edge(1, Waker::default(), Waker::default());
    let mut aligner = Aligner::new(vec![receiver], metrics::Histogram::noop());
    assert!(!send(&mut sender, [row(1), barrier(), row(2)]));
    assert_eq!(drain(&mut aligner), ["row 1"]);
    assert!(sender.flush());
    assert_eq!(drain(&mut aligner), ["barrier", "row 2"]);
}

#[test]
fn an_update_that_a_filter_halves_becomes_an_insert_or_a_delete() {
    use ChangeKind::*;
    let updates =
        chunk(&vec![vec![Some(0)]; 6], &[DataType::Int64]).with_kinds([UpdateBefore, UpdateAfter].repeat(3));
    let kept = updates
        .filter(&vec![Some(true), None, Some(false), Some(true), Some(true), Some(true)].into())
        .unwrap();
    assert_eq!(
        (0..kept.len()).map(|row| kept.kind(row)).collect::<Vec<_>>(),
        [Delete, Insert, UpdateBefore, UpdateAfter]
    );
}

struct Silent;

impl Source for Silent {
    fn poll(&mut self, _: &mut Rejects) -> Result<SourceStep> {
        Ok(SourceStep::Idle(None))
    }

    fn is_at_boundary(&self) -> bool {
        true
    }

    fn commit(&mut self, _: Barrier, _: &mut Checkpoint) -> Result<()> {
        Ok(())
    }

    fn request_catch_up(&mut self, _: u64) {}

    fn caught_up(&self) -> u64 {
        u64::MAX
    }
}

#[test]
fn a_commit_that_follows_a_failed_publish_is_answered_only_after_the_restart() {
    let (environment, _folder) = environment(1 << 20, 8);
    // The first publish waits here to be told to fail. Each epoch says when it is sure to be written.
    let ((fail, told), (prepared, on_prepared)) =
        (crossbeam_channel::bounded(0), crossbeam_channel::unbounded());
    let hook = move |step| match step {
        CommitStep::Prepared => prepared.send(()).map_err(|_| Error::Stopped),
        CommitStep::Written if told.recv().is_ok() => Err(Error::Unavailable("no rename".to_owned())),
        _ => Ok(()),
    };
    let runtime = Runtime::start(RuntimeConfig {
        store: environment.store,
        memory: environment.memory,
        metrics: environment.metrics,
        workers: 1,
        batch_rows: 8,
        checkpoint_interval: None,
        clock: environment.clock,
        epochs: Default::default(),
        commit_hook: Some(Arc::new(hook)),
        seed: None,
    })
    .unwrap();
    let flow = runtime.start_flow(FlowSpec {
        id: 1,
        name: "flow".to_owned(),
        max_restarts: None,
        persists: false,
        is_query: false,
        max_rejected_rows: 0,
        side_inputs: Vec::new(),
        journal: None,
        build: Box::new(|graph| graph.source("silent", None, |_| Ok(Box::new(Silent))).map(drop)),
    });
    let [_, second] = [(); 2].map(|()| (flow.commit(true), on_prepared.recv().unwrap()).0);
    fail.send(()).unwrap();
    drop(fail);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(second).unwrap();
    assert!(on_prepared.try_recv().is_ok(), "no epoch of the next run was committed");
}

//! Runs the runtime on threads: an actix arbiter for each worker, and one thread each to coordinate, commit and publish.

use std::path::Path;
use std::pin::{Pin, pin};
use std::task::{self, Poll};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use actix::{
    Actor, ActorContext, ActorFuture, Addr, Arbiter, ArbiterHandle, AsyncContext, Context, Handler, System,
};
use crossbeam_channel::Sender;

use super::RuntimeConfig;
use super::actor::{Control, FlowActor, MEMORY_PAUSE, Pause};
use super::commit::{Commit, Committer};
use super::coordinator::{Command, Coordinator, Services};
use super::scheduler::{Controls, Mailbox, Scheduler};
use super::turn::Turn;
use crate::waker::Errand;
use crate::{Error, IoContext, Result};

/// How often an actor that is held up adds that time to its meters.
const HELD_UP_REPORT: Duration = Duration::from_millis(250);

/// Dropping it stops the threads with no further commit, and joins them.
pub(super) struct Threads {
    pub(super) coordinator: Addr<Coordinator>,
    /// In the order in which they end.
    threads: Vec<JoinHandle<()>>,
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name.to_owned()).spawn(work).during("start the thread", Path::new(name))
}

impl Threads {
    pub(super) fn start(services: Services) -> Result<Self> {
        // Both queues are bounded by the epochs that flows may have under way.
        let (commits, to_commit) = crossbeam_channel::unbounded();
        let (committed, to_publish) = crossbeam_channel::unbounded();
        let (committer, publisher) = (Committer::new(&services.config), Committer::new(&services.config));
        let (started, on_start) = crossbeam_channel::bounded(1);
        let threads = vec![
            spawn("tidegate-coord", move || run_system(services, commits, &started))?,
            spawn("tidegate-commit", move || committer.commit_all(&to_commit, &committed))?,
            spawn("tidegate-publish", move || publisher.publish_all(&to_publish))?,
        ];
        let coordinator =
            on_start.recv().map_err(|_| Error::Internal("the coordinator did not start".to_owned()))??;
        Ok(Self { coordinator, threads })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.coordinator.do_send(Shutdown);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Runs the actix system, which needs a thread that has no other runtime.
fn run_system(services: Services, commits: Sender<Commit>, started: &Sender<Result<Addr<Coordinator>>>) {
    let (system, RuntimeConfig { workers, checkpoint_interval, .. }) = (System::new(), &services.config);
    let (workers, interval) = (0..*workers, *checkpoint_interval);
    let workers =
        workers.map(|worker| Arbiter::builder().name(move |_, _| format!("tidegate-w{worker}")).try_build());
    let workers =
        match workers.collect::<Result<Vec<_>, _>>().during("start the thread", Path::new("tidegate-w")) {
            Ok(workers) => workers,
            Err(error) => return drop(started.send(Err(error))),
        };
    let arbiters = workers.iter().map(Arbiter::handle).collect();
    let create = |context: &mut Context<Coordinator>| {
        if let Some(interval) = interval {
            context.run_interval(interval, |coordinator, _| coordinator.request_barriers(|_| true));
        }
        let scheduler = Arbiters { arbiters, commits, coordinator: context.address() };
        Coordinator::new(services, Mailbox::Threads(context.address()), Box::new(scheduler))
    };
    drop(started.send(Ok(system.block_on(async { Coordinator::create(create) }))));
    drop(system.run());
    for worker in workers {
        worker.stop();
        drop(worker.join());
    }
}

struct Arbiters {
    arbiters: Vec<ArbiterHandle>,
    commits: Sender<Commit>,
    coordinator: Addr<Coordinator>,
}

impl Scheduler for Arbiters {
    fn start_actor(&self, worker: usize, actor: FlowActor) -> Controls {
        let address = Hosted::start_in_arbiter(&self.arbiters[worker], |_| Hosted { actor, timer: None });
        Box::new(move |control| address.do_send(control))
    }

    fn commit(&self, commit: Commit) -> Result<()> {
        self.commits.send(commit).map_err(|_| Error::Stopped)
    }

    fn run_errand(&self, errand: Errand) {
        tokio::task::spawn_blocking(errand);
    }

    fn remind(&self, delay: Duration, command: Command) {
        let coordinator = self.coordinator.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            coordinator.do_send(command);
        });
    }
}

struct Shutdown;

impl actix::Message for Shutdown {
    type Result = ();
}

impl actix::Message for Command {
    type Result = ();
}

impl actix::Message for Control {
    type Result = ();
}

impl Actor for Coordinator {
    type Context = Context<Self>;
}

impl Handler<Command> for Coordinator {
    type Result = ();

    fn handle(&mut self, command: Command, _: &mut Context<Self>) {
        self.obey(command);
    }
}

impl Handler<Shutdown> for Coordinator {
    type Result = ();

    fn handle(&mut self, _: Shutdown, _: &mut Context<Self>) {
        self.cancel_all();
        System::current().stop();
    }
}

/// An actor on its arbiter.
struct Hosted {
    actor: FlowActor,
    /// When the earliest timer fires.
    timer: Option<Instant>,
}

impl Hosted {
    fn wake_after(&mut self, timeout: Duration, context: &mut Context<Self>) {
        let due = Instant::now() + timeout;
        // A timer that is nearly as early will do: asking again for the same moment must not pile them up.
        if self.timer.is_none_or(|set| due + MEMORY_PAUSE < set) {
            self.timer = Some(due);
            context.run_later(timeout, |hosted, _| {
                hosted.timer = None;
                hosted.actor.waker.wake();
            });
        }
    }
}

impl Actor for Hosted {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Pump);
    }
}

impl Handler<Control> for Hosted {
    type Result = ();

    fn handle(&mut self, control: Control, context: &mut Context<Self>) {
        if self.actor.obey(control).is_break() {
            context.stop();
        }
    }
}

/// Runs a slice each time the actor is woken.
struct Pump;

impl ActorFuture<Hosted> for Pump {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        hosted: &mut Hosted,
        context: &mut Context<Hosted>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        let turn = Turn::begin(hosted.actor.is_query);
        match hosted.actor.run_slice(task.waker(), turn.started, || turn.is_over()) {
            // Unlike waking ourselves, this lets timers and actors that other threads woke go first.
            Pause::Yield => drop(pin!(tokio::task::yield_now()).poll(task)),
            Pause::HeldUp => hosted.wake_after(HELD_UP_REPORT, context),
            Pause::Wait(Some(timeout)) => hosted.wake_after(timeout, context),
            Pause::Wait(None) => {}
            Pause::Failed => {
                context.stop();
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }
}

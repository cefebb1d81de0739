//! Runs the real coordinator, actors and commits on the caller's thread, one step at a time, in an order that a seed decides.
//!
//! The seed also decides how fast each part is, how long each slice, which epochs share a write, whether barriers pass joins, and how little room edges and caches have.
//! Timers go by a clock that only steps move. Nothing runs unless someone waits for it, so the same calls with the same seed take the same steps.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Context, Poll, Wake};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use fastrand::Rng;
use parking_lot::Mutex;

use super::actor::{Control, FlowActor, Pause};
use super::commit::{Commit, Committer};
use super::coordinator::{Command, Coordinator, Services, side_input_cache};
use super::scheduler::{Controls, Mailbox, Scheduler};
use crate::Result;
use crate::pace::Patience;
use crate::waker::Errand;

/// A wait lets its caller's timeout have a look after this many steps.
const STEPS_PER_POLL: usize = 10_000;
const STEP_TIME: Duration = Duration::from_micros(100);

enum Request {
    Command(Command),
    Reminder(Duration, Command),
    Actor(Box<FlowActor>, Receiver<Control>),
    Commit(Commit),
    Errand(Errand),
}

/// The waits that found nothing to run.
#[derive(Default)]
struct Sleepers(Mutex<Vec<task::Waker>>);

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        let sleepers = std::mem::take(&mut *self.0.lock());
        sleepers.into_iter().for_each(task::Waker::wake);
    }
}

/// Takes requests also during a step, while the world is locked.
#[derive(Clone)]
struct Inbox {
    requests: Sender<Request>,
    sleepers: Arc<Sleepers>,
}

impl Inbox {
    fn send(&self, request: Request) {
        drop(self.requests.send(request));
        self.sleepers.wake_by_ref();
    }
}

impl Scheduler for Inbox {
    fn start_actor(&self, _: usize, actor: FlowActor) -> Controls {
        let (inbox, sleepers) = (self.clone(), Arc::clone(&self.sleepers));
        let (controls, received) = crossbeam_channel::unbounded();
        actor.waker.send_errands_to(Box::new(move |errand| inbox.run_errand(errand)));
        actor.waker.wake();
        self.send(Request::Actor(Box::new(actor), received));
        Box::new(move |control| {
            drop(controls.send(control));
            sleepers.wake_by_ref();
        })
    }

    fn commit(&self, commit: Commit) -> Result<()> {
        self.send(Request::Commit(commit));
        Ok(())
    }

    fn run_errand(&self, errand: Errand) {
        self.send(Request::Errand(errand));
    }

    fn remind(&self, delay: Duration, command: Command) {
        self.send(Request::Reminder(delay, command));
    }
}

pub(super) struct Simulation {
    inbox: Inbox,
    /// Absent once it has stopped.
    world: Mutex<Option<World>>,
}

/// A power of two below `2^bits`, so that small and large are both common.
fn magnitude(rng: &mut Rng, bits: u32) -> usize {
    1 << rng.u32(..bits)
}

fn speed(rng: &mut Rng) -> usize {
    magnitude(rng, 7)
}

impl Simulation {
    pub(super) fn start(mut services: Services, seed: u64) -> Result<Arc<Self>> {
        let mut rng = Rng::with_seed(seed);
        if rng.bool() {
            services.input_bytes = magnitude(&mut rng, 14);
        }
        if rng.bool() {
            services.config.memory = services.config.memory.with_cache_bytes(magnitude(&mut rng, 16));
            services.cache = side_input_cache(&services.config, magnitude(&mut rng, 14))?;
        }
        services.patience =
            Patience { time: if rng.bool() { Duration::ZERO } else { Duration::MAX }, pairs_per_row: 0 };
        services.audits = true;
        let (requests, received) = crossbeam_channel::unbounded();
        let inbox = Inbox { requests, sleepers: Arc::default() };
        let simulation = Arc::new(Self { inbox: inbox.clone(), world: Mutex::default() });
        *simulation.world.lock() = Some(World {
            speeds: [(); 4].map(|()| speed(&mut rng)),
            rng,
            now: Duration::ZERO,
            task: Arc::clone(&inbox.sleepers).into(),
            committer: Committer::new(&services.config),
            coordinator: Coordinator::new(
                services,
                Mailbox::Simulated(Arc::clone(&simulation)),
                Box::new(inbox),
            ),
            commands: VecDeque::new(),
            reminders: Vec::new(),
            actors: Vec::new(),
            to_commit: Vec::new(),
            to_publish: Vec::new(),
            errands: Vec::new(),
            received,
        });
        Ok(simulation)
    }

    pub(super) fn send(&self, command: Command) {
        self.inbox.send(Request::Command(command));
    }

    /// False if nothing can run.
    fn step(&self) -> bool {
        let stepped = self.world.try_lock().and_then(|mut world| world.as_mut()?.step());
        // An errand may itself wait for a flow, so it runs with the world unlocked.
        stepped.map(|errand| errand.into_iter().for_each(|errand| errand())).is_some()
    }

    pub(super) fn run_until<F: Future>(
        &self,
        mut event: Pin<&mut F>,
        context: &mut Context<'_>,
    ) -> Poll<F::Output> {
        for _ in 0..STEPS_PER_POLL {
            let polled = event.as_mut().poll(context);
            if polled.is_ready() {
                return polled;
            } else if !self.step() {
                self.inbox.sleepers.0.lock().push(context.waker().clone());
                return Poll::Pending;
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Takes some steps, as threads would while nobody waits.
    pub(super) fn linger(&self) {
        let steps = self.world.lock().as_mut().map_or(0, |world| {
            let most = magnitude(&mut world.rng, 10);
            world.rng.usize(..most)
        });
        (0..steps).all(|_| self.step());
    }

    /// Drops all that is under way, as a crash would.
    pub(super) fn stop(&self) {
        let world = self.world.lock().take();
        world.into_iter().for_each(|mut world| world.coordinator.cancel_all());
    }
}

struct Resident {
    actor: Box<FlowActor>,
    controls: Receiver<Control>,
    speed: usize,
    timer: Option<Duration>,
}

#[derive(Clone, Copy)]
enum Part {
    Coordinator,
    Committer,
    Publisher,
    Errands,
    Actor(usize),
    Controls(usize),
}

struct World {
    rng: Rng,
    now: Duration,
    /// Of the first four [`Part`]s.
    speeds: [usize; 4],
    task: task::Waker,
    coordinator: Coordinator,
    committer: Committer,
    commands: VecDeque<Command>,
    reminders: Vec<(Duration, Command)>,
    actors: Vec<Resident>,
    to_commit: Vec<Commit>,
    to_publish: Vec<Commit>,
    errands: Vec<Errand>,
    received: Receiver<Request>,
}

impl World {
    fn take_requests(&mut self) {
        while let Ok(request) = self.received.try_recv() {
            match request {
                Request::Command(command) => self.commands.push_back(command),
                Request::Reminder(delay, command) => self.reminders.push((self.now + delay, command)),
                Request::Actor(actor, controls) => {
                    self.actors.push(Resident { actor, controls, speed: speed(&mut self.rng), timer: None })
                }
                Request::Commit(commit) => self.to_commit.push(commit),
                Request::Errand(errand) => self.errands.push(errand),
            }
        }
    }

    /// Fires the timers that are due, and returns each part that has work, with its speed.
    fn runnable(&mut self) -> Vec<(Part, usize)> {
        let now = self.now;
        self.commands
            .extend(self.reminders.extract_if(.., |(due, _)| *due <= now).map(|(_, command)| command));
        let queues = [
            (Part::Coordinator, self.commands.len()),
            (Part::Committer, self.to_commit.len()),
            (Part::Publisher, self.to_publish.len()),
            (Part::Errands, self.errands.len()),
        ];
        let waiting = queues.into_iter().zip(self.speeds).filter(|((_, queued), _)| *queued > 0);
        let mut parts = Vec::from_iter(waiting.map(|((part, _), speed)| (part, speed)));
        for (place, Resident { actor, controls, speed, timer }) in self.actors.iter_mut().enumerate() {
            if timer.take_if(|due| *due <= now).is_some() {
                actor.waker.wake();
            }
            parts.extend(actor.waker.is_scheduled().then_some((Part::Actor(place), *speed)));
            parts.extend((!controls.is_empty()).then_some((Part::Controls(place), *speed)));
        }
        parts
    }

    fn choose(&mut self) -> Option<Part> {
        self.take_requests();
        self.now += STEP_TIME;
        let mut parts = self.runnable();
        if parts.is_empty() {
            let timers = self.actors.iter().filter_map(|resident| resident.timer);
            self.now = timers.chain(self.reminders.iter().map(|(due, _)| *due)).min()?;
            parts = self.runnable();
        }
        let mut lot = self.rng.usize(..parts.iter().map(|(_, speed)| speed).sum::<usize>());
        let (part, _) =
            parts.into_iter().find(|(_, speed)| lot.checked_sub(*speed).map(|left| lot = left).is_none())?;
        Some(part)
    }

    /// Nothing if no part can run. An errand is left to the caller.
    fn step(&mut self) -> Option<Option<Errand>> {
        match self.choose()? {
            Part::Coordinator => self.coordinator.obey(self.commands.pop_front()?),
            Part::Committer => {
                let batch = self.to_commit.drain(..self.rng.usize(1..=self.to_commit.len())).collect();
                self.to_publish.extend(self.committer.commit_batch(batch));
            }
            // Flows may overtake each other, but each one's epochs are shown in order.
            Part::Publisher => {
                let flow = self.rng.choice(&self.to_publish)?.link.flow;
                let first = self.to_publish.iter().position(|commit| commit.link.flow == flow)?;
                self.committer.publish_one(self.to_publish.remove(first));
            }
            Part::Errands => return Some(Some(self.errands.remove(self.rng.usize(..self.errands.len())))),
            Part::Controls(place) => {
                let Resident { actor, controls, .. } = &mut self.actors[place];
                if actor.obey(controls.try_recv().ok()?).is_break() {
                    self.actors.remove(place);
                }
            }
            Part::Actor(place) => self.run_slice(place),
        }
        Some(None)
    }

    fn run_slice(&mut self, place: usize) {
        let (Resident { actor, timer, .. }, mut left) =
            (&mut self.actors[place], magnitude(&mut self.rng, 6));
        let is_over = || {
            left -= 1;
            left == 0
        };
        match actor.run_slice(&self.task, Instant::now(), is_over) {
            Pause::Yield => actor.waker.wake(),
            Pause::Wait(Some(timeout)) => *timer = Some(self.now + timeout),
            // With no timer for its meters, a wake-up that is lost shows as a deadlock.
            Pause::HeldUp | Pause::Wait(None) => {}
            Pause::Failed => drop(self.actors.remove(place)),
        }
    }
}

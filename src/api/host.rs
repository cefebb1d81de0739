//! The threads behind an embedded engine. Statements run there, on stacks that are deep enough to plan them.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tidegate_actors::{IoContext, catch_panic};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::engine::{Config, Engine, PLANNING_STACK_BYTES, Session, UPKEEP_INTERVAL, guarded};
use crate::error::{Error, ErrorKind, Result, refuse};

const THREAD_NAME: &str = "tidegate-api";

pub(super) struct Shared {
    pub(super) engine: Arc<Engine>,
    /// As the last script left it. Each call works on a copy.
    pub(super) session: Mutex<Session>,
    /// Scripts run one at a time, if they define or set anything.
    pub(super) scripts: tokio::sync::Mutex<()>,
}

/// The way to an engine, which does not keep it open.
#[derive(Debug, Clone)]
pub(super) struct Link {
    shared: Weak<Shared>,
    pub(super) runtime: Handle,
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the engine is closed")
}

pub(super) fn cut_off() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        "the engine closed during the call, which may or may not have taken effect; append_once() makes a retry safe",
    )
}

impl Link {
    pub(super) fn shared(&self) -> Result<Arc<Shared>> {
        self.shared.upgrade().ok_or_else(closed)
    }

    /// Runs `work` on the engine's threads. It goes on if the caller stops waiting, so nothing is left half done.
    pub(super) async fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self,
        work: impl FnOnce(Arc<Shared>) -> F,
    ) -> Result<T> {
        let task = self.runtime.spawn(guarded(work(self.shared()?)));
        task.await.unwrap_or_else(|_| Err(cut_off()))
    }

    /// As [`run`](Self::run), for work that changes nothing. It ends if the caller stops waiting.
    pub(super) async fn run_while_awaited<
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    >(
        self,
        work: impl FnOnce(Arc<Shared>) -> F,
    ) -> Result<T> {
        let mut tasks = JoinSet::new();
        tasks.spawn_on(guarded(work(self.shared()?)), &self.runtime);
        tasks.join_next().await.and_then(|joined| joined.ok()).unwrap_or_else(|| Err(cut_off()))
    }

    /// Refuses what would wait for the flows, if a sink asks for it.
    pub(super) fn check_may_wait(&self) -> Result<()> {
        if self.shared.upgrade().is_some_and(|shared| shared.engine.is_called_by_sink()) {
            refuse!(
                "a sink can append and query, but cannot define, flush, close or use after(), since it would wait for itself"
            );
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct Host {
    link: Link,
    /// Dropping it stops the engine.
    stop: Mutex<Option<oneshot::Sender<()>>>,
    /// Its sender goes once the engine has.
    stopped: watch::Receiver<()>,
    thread: Option<JoinHandle<()>>,
}

/// The engine's main thread. It owns the engine, and outlives every task that holds it.
fn serve(config: Config, opened: oneshot::Sender<Result<Link>>, stop: oneshot::Receiver<()>) {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).thread_name(THREAD_NAME).thread_stack_size(PLANNING_STACK_BYTES).enable_time();
    let runtime = match builder.build().during("start the thread", Path::new(THREAD_NAME)) {
        Ok(runtime) => runtime,
        Err(error) => return drop(opened.send(Err(error.into()))),
    };
    let open = async {
        let engine = Engine::open(config)?;
        engine.resume().await?;
        let mut session = Session::new(&engine);
        (session.waits_for_flows, session.streams) = (false, false);
        Ok(Arc::new(Shared { engine, session: Mutex::new(session), scripts: Default::default() }))
    };
    let shared = match runtime.block_on(guarded(open)) {
        Ok(shared) => shared,
        Err(error) => return drop(opened.send(Err(error))),
    };
    drop(opened.send(Ok(Link { shared: Arc::downgrade(&shared), runtime: runtime.handle().clone() })));
    let upkeep = async {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            Arc::clone(&shared.engine).keep_up().await;
        }
    };
    runtime.block_on(async {
        tokio::select! { _ = stop => (), _ = upkeep => () }
    });
    drop(runtime);
    drop(catch_panic(|| shared.engine.store.sync()));
    // A caller may hold it for a moment more, and must not be the one that waits for its threads.
    while Arc::strong_count(&shared) > 1 {
        thread::yield_now();
    }
}

impl Host {
    pub(super) async fn open(config: Config) -> Result<Self> {
        let ((opened, on_open), (stop, on_stop), (alive, stopped)) =
            (oneshot::channel(), oneshot::channel(), watch::channel(()));
        let work = move || {
            serve(config, opened, on_stop);
            drop(alive);
        };
        let thread = thread::Builder::new()
            .name(THREAD_NAME.to_owned())
            .stack_size(PLANNING_STACK_BYTES)
            .spawn(work)
            .during("start the thread", Path::new(THREAD_NAME))?;
        Ok(Self {
            link: on_open.await.map_err(Error::internal)??,
            stop: Mutex::new(Some(stop)),
            stopped,
            thread: Some(thread),
        })
    }

    pub(super) fn link(&self) -> Link {
        self.link.clone()
    }

    pub(super) async fn close(&self) -> Result<()> {
        self.link.check_may_wait()?;
        let stop = self.stop.lock().take();
        let commit = |shared: Arc<Shared>| async move {
            let failure = shared.engine.checkpoint().await.into_iter().next();
            shared.engine.warn_of_rejects();
            shared.engine.upkeep().and(failure.map_or(Ok(()), Err))
        };
        let outcome = if stop.is_some() { self.link().run(commit).await } else { Ok(()) };
        drop(stop);
        drop(self.stopped.clone().changed().await);
        outcome
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // A `close` that was given up on is not waited for. A sink or a function may hold the last clone, and cannot wait for itself.
        if self.stop.get_mut().take().is_some()
            && !thread::current().name().is_some_and(|name| name.starts_with("tidegate-"))
        {
            drop(self.thread.take().map(JoinHandle::join));
        }
    }
}

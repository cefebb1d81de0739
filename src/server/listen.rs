//! Accepts connections, up to a limit, and ends those whose peer is gone or has stopped reading.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use metrics::Gauge;
use socket2::{SockRef, TcpKeepalive};
use tidegate_actors::metrics::{Metrics, SERVER_CONNECTIONS, SERVER_REFUSALS};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, ErrorKind, Result};

/// How long a client may take to say who it is or what it wants.
pub(super) const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a peer may take no data, or answer no probe.
const SILENCE: Duration = Duration::from_secs(120);
/// The wait after a failure to accept, as when no file can be opened.
const PAUSE: Duration = Duration::from_millis(100);

/// Why a client was turned away, as its metric's label has it.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    Password,
    Origin,
    Size,
    Busy,
}

impl Refusal {
    pub(super) const ALL: [Self; 4] = [Self::Password, Self::Origin, Self::Size, Self::Busy];

    /// `metrics` has the protocol's label.
    pub(super) fn counter(self, metrics: &Metrics) -> metrics::Counter {
        metrics
            .labelled("reason", ["password", "origin", "size", "busy"][self as usize])
            .counter(SERVER_REFUSALS)
    }
}

pub(crate) struct Listener {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
}

/// Counts as an open connection until it is dropped.
pub(super) struct Seat(Gauge, #[expect(dead_code)] OwnedSemaphorePermit);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.decrement(1.0);
    }
}

impl Listener {
    pub(crate) async fn bind(address: SocketAddr, flag: &str) -> Result<Self> {
        let bound = TcpListener::bind(address)
            .await
            .and_then(|socket| Ok(Self { address: socket.local_addr()?, socket }));
        bound.map_err(|cause| {
            Error::new(
                ErrorKind::Unavailable,
                format!("cannot listen on {address}: {cause}; give {flag} another address"),
            )
        })
    }

    /// Hands each connection to `serve`, and closes those past the `most` at once. It never ends.
    pub(super) async fn run(self, most: usize, metrics: &Metrics, serve: impl Fn(TcpStream, Seat)) {
        let (seats, open) = (Arc::new(Semaphore::new(most)), metrics.gauge(SERVER_CONNECTIONS));
        Refusal::ALL.iter().for_each(|refusal| refusal.counter(metrics).increment(0));
        loop {
            let stream = match self.socket.accept().await {
                Ok((stream, _)) => stream,
                Err(cause) => {
                    tracing::warn!("cannot accept a connection on {}: {cause}", self.address);
                    tokio::time::sleep(PAUSE).await;
                    continue;
                }
            };
            let Ok(permit) = Arc::clone(&seats).try_acquire_owned() else {
                Refusal::Busy.counter(metrics).increment(1);
                continue;
            };
            let socket = SockRef::from(&stream);
            _ = socket.set_tcp_nodelay(true);
            _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(SILENCE / 2));
            #[cfg(target_os = "linux")]
            drop(socket.set_tcp_user_timeout(Some(SILENCE)));
            open.increment(1.0);
            serve(stream, Seat(open.clone(), permit));
        }
    }
}

//! The start of a connection: TLS, the password, and the catalog to use. Or it only cancels another's statement.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{SinkExt, StreamExt};
use pgwire::api::auth::sasl::SASLAuthStartupHandler;
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramAuth, gen_salted_password, random_nonce};
use pgwire::api::auth::{self, AuthSource, LoginInfo, ServerParameterProvider, StartupHandler};
use pgwire::api::{ClientInfo, PgWireConnectionState, PidSecretKeyGenerator};
use pgwire::error::{PgWireError, PgWireResult};
use pgwire::messages::startup::PasswordMessageFamily;
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec, negotiate_tls};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::codec::Framed;

use super::connection::Connection;
use super::wire::{Bounded, Fault, Fields, PROTOCOL_VIOLATION, Reply, Wire};
use super::{MAX_SESSIONS, Postgres, settings};
use crate::catalog::DEFAULT_CATALOG;
use crate::server::Password;
use crate::server::listen::{GREETING_TIMEOUT, Refusal};

type Socket = Framed<MaybeTls, PgWireMessageServerCodec<()>>;

/// What SCRAM checks a client's proof against. Every user has the one password.
#[derive(Debug)]
pub(super) struct Verifier(auth::Password);

impl Verifier {
    pub(super) fn of(password: &Password) -> Self {
        let salt = random_nonce().into_bytes();
        let salted = gen_salted_password(&password.0, &salt, SCRAM_ITERATIONS);
        Self(auth::Password::new(Some(salt), salted))
    }
}

#[async_trait::async_trait]
impl AuthSource for Verifier {
    async fn get_password(&self, _: &LoginInfo) -> PgWireResult<auth::Password> {
        Ok(self.0.clone())
    }
}

struct Announced;

impl ServerParameterProvider for Announced {
    fn server_parameters<C: ClientInfo>(&self, _: &C) -> Option<HashMap<String, String>> {
        Some(settings::announced().map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }
}

/// The catalog that a client's database names. Clients that are given none name their user, or `postgres`.
fn catalog_of(postgres: &Postgres, socket: &Socket) -> Reply<String> {
    let [database, user] = ["database", "user"].map(|name| socket.metadata().get(name));
    match database {
        Some(name) if postgres.server.engine.has_catalog(&name.to_lowercase())? => Ok(name.to_lowercase()),
        Some(name) if name != "postgres" && database != user => Err(Fault::fatal(
            "3D000",
            format!("there is no catalog `{name}`; connect to the database {DEFAULT_CATALOG}"),
        )),
        _ => Ok(DEFAULT_CATALOG.to_owned()),
    }
}

async fn next(socket: &mut Socket) -> Reply<Frontend> {
    socket.next().await.and_then(Result::ok).ok_or(Fault::Gone)
}

/// Everything up to the first query. It returns the session's place.
async fn greet<'a>(postgres: &'a Postgres, socket: &mut Socket) -> Reply<tokio::sync::SemaphorePermit<'a>> {
    let (first, peer) = (next(socket).await?, socket.socket_addr());
    let failed = |cause: PgWireError| match cause {
        PgWireError::InvalidPassword(_) => {
            Refusal::Password.counter(&postgres.metrics).increment(1);
            tracing::warn!("{peer} gave a wrong password");
            Fault::fatal("28P01", "the password is wrong")
        }
        other => Fault::fatal(PROTOCOL_VIOLATION, other.to_string()),
    };
    let startup = match &first {
        Frontend::Startup(startup) => startup,
        // Clients send it without TLS, and its secret is all that it needs.
        Frontend::CancelRequest(request) => {
            let cancels = postgres.cancels.lock();
            let session = cancels
                .get(&request.pid)
                .filter(|(secret, _)| secret.to_bytes() == request.secret_key.to_bytes());
            session.iter().for_each(|(_, cancel)| cancel.send_replace(()));
            return Err(Fault::Gone);
        }
        _ => return Err(Fault::Gone),
    };
    if postgres.tls.is_some() && !socket.is_secure() {
        return Err(Fault::fatal("28000", "the server takes only TLS; connect with sslmode=verify-full"));
    }
    let Ok(place) = postgres.sessions.try_acquire() else {
        Refusal::Busy.counter(&postgres.metrics).increment(1);
        return Err(Fault::fatal(
            "53300",
            format!("the server has {MAX_SESSIONS} sessions, which is its limit; close some"),
        ));
    };
    let Some(verifier) = &postgres.verifier else {
        auth::protocol_negotiation(socket, startup).await.map_err(failed)?;
        auth::save_startup_parameters_to_metadata(socket, startup);
        catalog_of(postgres, socket)?;
        let (pid, secret) = postgres.keys.generate(socket);
        socket.set_pid_and_secret_key(pid, secret);
        return auth::finish_authentication(socket, &Announced).await.map(|()| place).map_err(failed);
    };
    let scram = SASLAuthStartupHandler::new(Arc::new(Announced))
        .with_scram(ScramAuth::new(Arc::clone(verifier) as _))
        .with_pid_secret_key_generator(Arc::clone(&postgres.keys) as _);
    scram.on_startup(socket, first).await.map_err(failed)?;
    for is_first in [true, false] {
        let proof = next_proof(socket).await?;
        // `pgwire` trusts the length within the first.
        let Frontend::PasswordMessageFamily(PasswordMessageFamily::Raw(body)) = &proof else {
            return Err(Fault::Gone);
        };
        if is_first && Fields(body).text().and_then(Fields::value).is_none() {
            return Err(Fault::fatal(
                PROTOCOL_VIOLATION,
                "the server takes a password only by SCRAM-SHA-256",
            ));
        }
        scram.on_startup(socket, proof).await.map_err(failed)?;
    }
    if !matches!(socket.state(), PgWireConnectionState::ReadyForQuery) {
        return Err(Fault::Gone);
    }
    Ok(place)
}

/// The next message of SCRAM. Its head is checked first, since another kind could be large.
async fn next_proof(socket: &mut Socket) -> Reply<Frontend> {
    while socket.read_buffer().len() < 5 {
        let byte = tokio::io::AsyncReadExt::read_u8(socket.get_mut()).await?;
        socket.read_buffer_mut().extend_from_slice(&[byte]);
    }
    match socket.read_buffer()[..5] {
        [b'p', 0, 0, high, low] if u16::from_be_bytes([high, low]) > 4 => next(socket).await,
        _ => Err(Fault::fatal("28P01", "the server needs a password")),
    }
}

pub(super) async fn converse(postgres: &Postgres, stream: TcpStream) {
    let deadline = tokio::time::Instant::now() + GREETING_TIMEOUT;
    let Ok(Ok(Some(mut socket))) =
        tokio::time::timeout_at(deadline, negotiate_tls(stream, postgres.tls.clone())).await
    else {
        return;
    };
    let greeted =
        tokio::time::timeout_at(deadline, greet(postgres, &mut socket)).await.unwrap_or(Err(Fault::Gone));
    let (_place, catalog) = match greeted.and_then(|place| Ok((place, catalog_of(postgres, &socket)?))) {
        Ok(admitted) => admitted,
        Err(Fault::Error(report) | Fault::Fatal(report)) => {
            return drop(socket.send(Backend::ErrorResponse((*report).into())).await);
        }
        Err(Fault::Gone) => return,
    };
    let ((pid, secret), (cancel, cancels)) = (socket.pid_and_secret_key(), watch::channel(()));
    postgres.cancels.lock().insert(pid, (secret, cancel));
    let max_bytes = postgres.server.options.max_request_bytes;
    let wire = Wire::new(&postgres.server, socket.map_codec(|inner| Bounded { inner, max_bytes }), cancels);
    Connection::new(postgres, wire, catalog).run().await;
    postgres.cancels.lock().remove(&pid);
}

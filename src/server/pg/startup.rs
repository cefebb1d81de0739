//! The start of a connection: TLS, the password, and the catalog to use. Or it only cancels another's statement.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{SinkExt, StreamExt};
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramAuth, gen_salted_password, random_nonce};
use pgwire::api::auth::sasl::{SASLState, SCRAM_SHA_256_METHOD};
use pgwire::api::auth::{self, AuthSource, LoginInfo, ServerParameterProvider};
use pgwire::api::{ClientInfo, PgWireConnectionState, PidSecretKeyGenerator};
use pgwire::error::{PgWireError, PgWireResult};
use pgwire::messages::startup::{Authentication, PasswordMessageFamily};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec, negotiate_tls};
use tokio::net::TcpStream;
use tokio::sync::{SemaphorePermit, watch};
use tokio_util::codec::Framed;

use super::connection::Connection;
use super::settings::Opening;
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

fn violation(cause: PgWireError) -> Fault {
    Fault::fatal(PROTOCOL_VIOLATION, cause.to_string())
}

async fn check_password(postgres: &Postgres, verifier: &Arc<Verifier>, socket: &mut Socket) -> Reply {
    let (scram, mut state) = (ScramAuth::new(Arc::clone(verifier) as _), SASLState::ScramClientFirstReceived);
    socket.set_state(PgWireConnectionState::AuthenticationInProgress);
    socket.send(Backend::Authentication(Authentication::SASL(vec![SCRAM_SHA_256_METHOD.to_owned()]))).await?;
    while !matches!(state, SASLState::Finished) {
        let Frontend::PasswordMessageFamily(proof) = next_proof(socket).await? else {
            return Err(Fault::Gone);
        };
        // `pgwire` trusts the length within the first.
        if let (SASLState::ScramClientFirstReceived, PasswordMessageFamily::Raw(body)) = (&state, &proof)
            && Fields(body).text().and_then(Fields::value).is_none()
        {
            return Err(Fault::fatal(
                PROTOCOL_VIOLATION,
                "the server takes a password only by SCRAM-SHA-256",
            ));
        }
        let reply;
        (reply, state) = match scram.process_scram_message(socket, proof, &state).await {
            Err(PgWireError::InvalidPassword(_)) => {
                Refusal::Password.counter(&postgres.metrics).increment(1);
                tracing::warn!("{} gave a wrong password", socket.socket_addr());
                return Err(Fault::fatal("28P01", "the password is wrong"));
            }
            step => step.map_err(violation)?,
        };
        socket.send(Backend::Authentication(reply)).await?;
    }
    Ok(())
}

/// Everything up to the first query. It returns the session's place, and how it starts.
async fn greet<'a>(postgres: &'a Postgres, socket: &mut Socket) -> Reply<(SemaphorePermit<'a>, Opening)> {
    let startup = match next(socket).await? {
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
    auth::protocol_negotiation(socket, &startup).await.map_err(violation)?;
    auth::save_startup_parameters_to_metadata(socket, &startup);
    if let Some(verifier) = &postgres.verifier {
        check_password(postgres, verifier, socket).await?;
    }
    let Ok(place) = postgres.sessions.try_acquire() else {
        Refusal::Busy.counter(&postgres.metrics).increment(1);
        return Err(Fault::fatal(
            "53300",
            format!("the server has {MAX_SESSIONS} sessions, which is its limit; close some"),
        ));
    };
    let opening = Opening::new(postgres, catalog_of(postgres, socket)?, &startup.parameters)?;
    let (pid, secret) = postgres.keys.generate(socket);
    socket.set_pid_and_secret_key(pid, secret);
    auth::finish_authentication(socket, &Announced).await.map(|()| (place, opening)).map_err(violation)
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
    let (_place, opening) = match greeted {
        Ok(admitted) => admitted,
        Err(Fault::Error(report) | Fault::Fatal(report)) => {
            let fatal = super::wire::report("FATAL", &report.code, report.message);
            return drop(socket.send(Backend::ErrorResponse(fatal.into())).await);
        }
        Err(Fault::Gone) => return,
    };
    let ((pid, secret), (cancel, cancels)) = (socket.pid_and_secret_key(), watch::channel(()));
    postgres.cancels.lock().insert(pid, (secret, cancel));
    let max_bytes = postgres.server.options.max_request_bytes;
    let wire = Wire::new(&postgres.server, socket.map_codec(|inner| Bounded { inner, max_bytes }), cancels);
    Connection::new(postgres, wire, opening).run().await;
    postgres.cancels.lock().remove(&pid);
}

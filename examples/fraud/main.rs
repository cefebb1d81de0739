//! A payment service with fraud alerts, on axum.
//!
//! ```sh
//! cargo run --example fraud -- state 127.0.0.1:8080
//! curl 127.0.0.1:8080/payments --json '[{"card": "visa", "cents": 100, "paid": "2026-01-01T09:00:00"}]'
//! curl 127.0.0.1:8080/cards/visa
//! curl 127.0.0.1:8080/alerts
//! ```

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use tidegate::extend::BoxError;
use tidegate::{Engine, ErrorKind};

#[derive(Deserialize, Serialize)]
struct Payment {
    card: String,
    cents: i64,
    paid: String,
}

#[derive(Debug, Deserialize, Serialize)]
struct Alert {
    card: String,
    probes: i64,
    cents: i64,
}

type Reply<T> = Result<Json<T>, (StatusCode, String)>;

fn refusal(error: tidegate::Error) -> (StatusCode, String) {
    let is_theirs = matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Data);
    (if is_theirs { StatusCode::BAD_REQUEST } else { StatusCode::SERVICE_UNAVAILABLE }, error.to_string())
}

/// Answers once the payments are on disk, with the alerts of the first one's card so far.
async fn pay(State(engine): State<Engine>, Json(payments): Json<Vec<Payment>>) -> Reply<Vec<Alert>> {
    let work = async {
        let epoch = engine.table("payments")?.append(&payments).await?;
        let card = payments.first().map(|payment| &payment.card);
        engine.query("SELECT * FROM alerts WHERE card = $1").bind(card).after(epoch).await?.deserialize()
    };
    work.await.map(Json).map_err(refusal)
}

async fn spent(State(engine): State<Engine>, Path(card): Path<String>) -> Reply<i64> {
    let rows = engine.query("SELECT cents FROM per_card WHERE card = $1").bind(card).await;
    let totals = rows.and_then(|rows| rows.deserialize::<(i64,)>()).map_err(refusal)?;
    Ok(Json(totals.first().map_or(0, |&(cents,)| cents)))
}

async fn alerts(State(engine): State<Engine>) -> Reply<Vec<Alert>> {
    engine.query("SELECT * FROM alerts").await.and_then(|rows| rows.deserialize()).map(Json).map_err(refusal)
}

async fn open(state: &std::path::Path) -> tidegate::Result<Engine> {
    let engine = Engine::builder().state_dir(state).open().await?;
    engine.execute(include_str!("fraud.sql")).await?;
    Ok(engine)
}

fn routes(engine: Engine) -> Router {
    Router::new()
        .route("/payments", post(pay))
        .route("/cards/{card}", get(spent))
        .route("/alerts", get(alerts))
        .route("/metrics", get(async |State(engine): State<Engine>| engine.render_metrics()))
        .with_state(engine)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, state, address] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: fraud STATE_DIR ADDRESS".into());
    };
    let engine = open(state.as_ref()).await?;
    let (listener, mut subscription) =
        (tokio::net::TcpListener::bind(address).await?, engine.subscribe("alerts").await?);
    println!("Listening on {}", listener.local_addr()?);
    let page = async {
        while let Some(changes) = subscription.next().await? {
            changes.rows().deserialize::<Alert>()?.iter().for_each(|alert| println!("{alert:?}"));
        }
        Ok::<_, tidegate::Error>(())
    };
    tokio::select! {
        served = axum::serve(listener, routes(engine.clone())) => served?,
        paged = page => paged?,
        stopped = tokio::signal::ctrl_c() => stopped?,
    }
    Ok(engine.close().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_service_raises_an_alert_and_refuses_a_bad_time() -> Result<(), BoxError> {
    use std::io::{Read, Write};

    let (state, listener) = (tempfile::tempdir()?, tokio::net::TcpListener::bind("127.0.0.1:0").await?);
    let (address, engine) = (listener.local_addr()?, open(state.path()).await?);
    tokio::spawn(axum::serve(listener, routes(engine.clone())).into_future());
    let request = |line: &str, body: String| {
        let (mut stream, mut response) = (std::net::TcpStream::connect(address)?, String::new());
        write!(
            stream,
            "{line} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )?;
        stream.read_to_string(&mut response).map(|_| response)
    };
    let pay = |cents: i64, paid: &str| {
        request("POST /payments", format!(r#"[{{"card": "visa", "cents": {cents}, "paid": "{paid}"}}]"#))
    };
    for (minute, cents) in [100, 150, 100, 90_000].into_iter().enumerate() {
        assert!(pay(cents, &format!("2026-01-01T09:0{minute}:00"))?.ends_with("\r\n[]"));
    }
    assert!(pay(5, "2026-01-01T09:05:00")?.ends_with(r#"[{"card":"visa","probes":3,"cents":90000}]"#));
    assert!(pay(5, "yesterday")?.contains("400 Bad Request"));
    engine.flush().await?;
    assert!(request("GET /cards/visa", String::new())?.ends_with("\r\n90355"));
    Ok(engine.close().await?)
}

//! `/metrics` and `/healthz`.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};

use super::{Status, metrics};

/// Idle or slow connections must not use up the descriptors that a save or a key file needs.
const MAX_CONNECTIONS: usize = 64;
const BACKLOG: i32 = 1024;
const PATIENCE: Duration = Duration::from_secs(5);

type Scrape = oneshot::Sender<Status>;
pub type Scrapes = mpsc::UnboundedReceiver<Scrape>;
type Scraper = mpsc::UnboundedSender<Scrape>;

pub fn channel() -> (Scraper, Scrapes) {
    mpsc::unbounded_channel()
}

/// Serves in the background, and returns the address that was bound.
pub fn start(address: SocketAddr, scraper: Scraper) -> io::Result<SocketAddr> {
    let listener = listen(address)?;
    let bound = listener.local_addr();
    tokio::spawn(accept(listener, scraper));
    bound
}

/// `[::]` reaches IPv4 too, as it does for the decisions.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

async fn accept(listener: TcpListener, scraper: Scraper) {
    let mut open: VecDeque<JoinHandle<_>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        // A request is answered within moments, so the oldest connection is an idle one.
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let scraper = scraper.clone();
        let service = service_fn(move |request| respond(request, scraper.clone()));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(timeout(PATIENCE, connection)));
        // Otherwise a queue of new connections would push this one out before it is read.
        yield_now().await;
    }
}

async fn respond(request: Request<Incoming>, scraper: Scraper) -> anyhow::Result<Response<String>> {
    // The status takes the deciding thread's locks, so it also shows that this is not stuck.
    let scrape = async || {
        let (scrape, status) = oneshot::channel();
        scraper.send(scrape)?;
        anyhow::Ok(status.await?)
    };
    let (status, body) = match request.uri().path() {
        "/metrics" => (StatusCode::OK, metrics::text(scrape().await?)),
        "/healthz" => match scrape().await?.description.fault {
            Some(_) => (StatusCode::SERVICE_UNAVAILABLE, "the store is away\n".into()),
            None => (StatusCode::OK, "ok\n".into()),
        },
        _ => (StatusCode::NOT_FOUND, "there are /metrics and /healthz\n".into()),
    };
    let text = "text/plain; version=0.0.4; charset=utf-8";
    Ok(Response::builder().status(status).header(CONTENT_TYPE, text).body(body)?)
}

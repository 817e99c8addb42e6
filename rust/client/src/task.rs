//! A connection's work on our thread: receiving, deadlines, ports and DNS.

use std::cell::RefCell;
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ratelimitly_common::{Cause, Servers, redact};
use ratelimitly_udp::{Inbox, RecvMeta};
use tokio::time::{sleep, timeout};

use crate::backoff::Backoff;
use crate::connection::Shared;
use crate::discovery::Discovery;
use crate::exchange::{Now, Output, Supply};
use crate::mailbox::Mailbox;
use crate::notice::Notice;
use crate::ports::{Port, Ports};

/// Reads of one port in one turn. Past this, a flood must let deadlines and other connections have theirs.
const READS_PER_TURN: usize = 256;
const SILENCE_CHECK: Duration = Duration::from_secs(2);

thread_local! {
    /// One for all connections.
    static INBOX: RefCell<Inbox> = RefCell::default();
}

/// However the task ends (closed, panicked, or never run), dropping it fails the connection's
/// requests and lets the host start another.
pub(crate) struct Task {
    connection: Arc<Shared>,
    mailbox: Arc<Mailbox>,
    started: Instant,
    /// The connection was closed and had nothing left to do.
    retired: bool,
}

/// The ports, and when one may next be opened after a failure.
#[derive(Default)]
struct Binding {
    ports: Ports,
    retry: Option<Instant>,
    backoff: Backoff,
}

impl Task {
    pub fn new(connection: Arc<Shared>, mailbox: Arc<Mailbox>) -> Self {
        Self { connection, mailbox, started: Instant::now(), retired: false }
    }

    pub async fn run(mut self) {
        tokio::select! {
            biased;
            () = self.serve() => {}
            never = self.discover() => match never {},
        }
        self.retired = true;
    }

    async fn serve(&self) {
        let (mut binding, mut output) = (Binding::default(), Output::default());
        let mut timer = pin!(sleep(Duration::ZERO));
        let mut woken = pin!(self.connection.wake.notified());
        loop {
            // A deadline is judged only once all that arrived before it has been read: after a
            // stall, wherever in this loop, a reply that came in time must not lose to the timer.
            let began = Instant::now();
            let backlog = self.receive(&binding.ports, &mut output);
            let read_until = backlog.map_or(began, |arrived| arrived.min(began));
            let turn = self.turn(&mut binding, read_until, &mut output);
            self.emit(&mut output);
            let ControlFlow::Continue(alarm) = turn else { return };

            binding.ports.close_unused();
            if backlog.is_some() {
                tokio::task::yield_now().await;
                continue;
            }
            if let Some(alarm) = alarm.filter(|&alarm| alarm != timer.deadline().into_std()) {
                timer.as_mut().reset(alarm.into());
            }
            tokio::select! {
                biased;
                () = binding.ports.readable() => {}
                () = &mut woken => woken.set(self.connection.wake.notified()),
                () = &mut timer, if alarm.is_some() => {}
            }
        }
    }

    /// Does what is due. Continues with the time to wake unasked, or breaks if the connection is done.
    fn turn(
        &self,
        binding: &mut Binding,
        read_until: Instant,
        output: &mut Output<Port>,
    ) -> ControlFlow<(), Option<Instant>> {
        let now = Now::read();
        let mut state = self.connection.lock();
        self.connection
            .neighbours
            .as_ref()
            .inspect(|others| others.compare_notes(&mut state.exchange));
        state.exchange.handle_timeout(Now { instant: read_until, ..now }, output);
        state.exchange.send_queued(now, output);
        if state.exchange.wants_new_port() || binding.ports.is_empty() {
            drop(state);
            self.rebind(binding, now, output);
            state = self.connection.lock();
        }
        if state.closed && state.exchange.is_idle() {
            state.exchange.abandon(now, output);
            state.startable = Some(now.instant);
            output.notices.push(Notice::Closed);
            return ControlFlow::Break(());
        }
        // An alarm that is no longer needed is left to go off. Under steady load it is then always
        // earlier than a new request's deadline, and the host never has to wake us.
        let standing = state.alarm.filter(|&alarm| alarm > now.instant);
        state.alarm =
            [standing, state.exchange.next_deadline(), binding.retry].into_iter().flatten().min();
        ControlFlow::Continue(state.alarm)
    }

    /// If it leaves datagrams unread, returns the earliest time at which one may have arrived.
    fn receive(&self, ports: &Ports, output: &mut Output<Port>) -> Option<Instant> {
        INBOX.with_borrow_mut(|inbox| {
            let mut read = |port| {
                let more = inbox.fill(port);
                let now = Now::read();
                let exchange = &mut self.connection.lock().exchange;
                let mut arrived = now.instant;
                for (meta, datagram) in inbox.datagrams() {
                    arrived = arrival(meta, now);
                    exchange.handle_datagram(datagram, arrived, now, output);
                }
                more.then_some(arrived)
            };
            let backlog = |port| (1..READS_PER_TURN).try_fold(read(port)?, |_, _| read(port));
            ports.iter().filter_map(backlog).min()
        })
    }

    /// Opens the first port, or the next one when the exchange wants it.
    fn rebind(&self, binding: &mut Binding, now: Now, output: &mut Output<Port>) {
        binding.ports.close_unused();
        binding.retry = binding.retry.filter(|&retry| retry > now.instant);
        if binding.retry.is_some() || binding.ports.is_full() {
            return;
        }
        let had_none = binding.ports.is_empty();
        match binding.ports.open(&self.connection.config) {
            Ok(port) => {
                let exchange = &mut self.connection.lock().exchange;
                exchange.debug(output, || format!("sending from {}", port.local_addr()));
                exchange.set_port(Supply::Ready(port), now, output);
                // An earlier task of this connection may have been the one that failed.
                if binding.backoff.reset() || had_none {
                    output.notices.push(Notice::Recovered { cause: Cause::Bind });
                }
            }
            Err(error) => {
                // With an old port still open, requests go on using it.
                if binding.ports.is_empty() {
                    self.connection.lock().exchange.set_port(Supply::Missing, now, output);
                }
                let on = self
                    .connection
                    .config
                    .bind
                    .map_or_else(String::new, |ip| format!(" to bind {ip}"));
                let text = format!("cannot open a socket{on}: {error}");
                output.notices.push(Notice::Problem { cause: Cause::Bind, text });
                binding.retry = Some(now.instant + binding.backoff.next());
            }
        }
    }

    async fn discover(&self) -> Infallible {
        if self.connection.config.servers.dns_name().is_none() {
            return std::future::pending().await;
        }
        let discovery = Discovery::new(&self.connection.config.servers);
        let (mut backoff, mut output) = (Backoff::default(), Output::default());
        loop {
            let known = self.connection.lock().exchange.servers();
            let found = match &discovery {
                Ok(discovery) => discovery.look_up(&known).await,
                Err(error) => Err(error.clone()),
            };
            let (servers, refresh) = match found {
                Ok(found) if found.unresolved.is_empty() => (found.servers, Ok(found.refresh)),
                Ok(found) => {
                    (found.servers, Err(format!("no address for {}", found.unresolved.join(", "))))
                }
                Err(error) => (known.clone(), Err(error)),
            };
            {
                let exchange = &mut self.connection.lock().exchange;
                if servers.is_empty() {
                    exchange.set_servers(Supply::Missing, Now::read(), &mut output);
                } else if servers != known {
                    exchange.debug(&mut output, || format!("DNS gave the servers {servers}"));
                    exchange.set_servers(Supply::Ready(servers.clone()), Now::read(), &mut output);
                }
            }
            let pause = match refresh {
                Ok(refresh) => {
                    backoff.reset();
                    output.notices.push(Notice::Recovered { cause: Cause::Dns });
                    refresh
                }
                Err(error) => {
                    let text = redact(&format!("{error}; {} servers are known", servers.len()));
                    output.notices.push(Notice::Problem { cause: Cause::Dns, text });
                    backoff.next()
                }
            };
            self.emit(&mut output);
            // Queued requests may be in flight now, and the host has new servers to publish.
            self.connection.wake.notify_one();
            self.mailbox.beat();
            self.rest(pause).await;
        }
    }

    /// A host that has gone silent may have moved, as a container does, long before its TTL ends.
    async fn rest(&self, pause: Duration) {
        if let Servers::Discovered { .. } = self.connection.config.servers {
            return sleep(pause).await;
        }
        let began = Instant::now();
        let silence = async {
            sleep(SILENCE_CHECK).await;
            while !self.connection.lock().exchange.is_unanswered(began, Instant::now()) {
                sleep(SILENCE_CHECK).await;
            }
        };
        let _ = timeout(pause, silence).await;
    }

    fn emit(&self, output: &mut Output<Port>) {
        self.connection.transmit(output);
        self.mailbox.deliver(&self.connection.name, output);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.retired {
            return;
        }
        let (now, mut output) = (Now::read(), Output::default());
        let mut state = self.connection.lock();
        state.exchange.abandon(now, &mut output);
        if now.instant - self.started > Backoff::LONGEST {
            state.restarts.reset();
        }
        state.startable = Some(now.instant + state.restarts.next());
        drop(state);
        self.mailbox.deliver(&self.connection.name, &mut output);
    }
}

/// When the kernel received a datagram. Its stamp is on the wall clock, so only the age is used:
/// a step of that clock can misjudge the few datagrams then in the buffer, and no deadline.
fn arrival(meta: &RecvMeta, now: Now) -> Instant {
    let age = meta.timestamp.map(|stamp| Duration::from_millis(now.unix_ms).saturating_sub(stamp));
    age.and_then(|age| now.instant.checked_sub(age)).unwrap_or(now.instant)
}

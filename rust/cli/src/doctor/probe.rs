//! Exchanges with one address, outside the client's policy: a late reply is what we came to see.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_client::Now;
use ratelimitly_common::ConnectionConfig;
use ratelimitly_proto::{
    Action, Description, Envelope, Guard, Header, Id, MAX_DATAGRAM, Operation, Pdu, Protocol, Rate,
    Request, RequestId, Resource, Response, Tracker, TrackerSettings,
};

/// The bucket and the service that probes name, so that no real one is touched.
const NAME: &[u8] = b"ratelimitly-doctor";

pub struct Prober<'a> {
    connection: &'a ConnectionConfig,
    envelope: Envelope,
    socket: UdpSocket,
    rng: StdRng,
    unanswered: HashMap<RequestId, (Probe, Instant)>,
    /// Datagrams that came back but did not authenticate.
    pub strangers: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Probe {
    /// Adds a guard in this version. Without one, both versions have the same bytes.
    pub guard: Option<Protocol>,
    /// Asks for the server's description, which only our own servers give.
    pub asks_description: bool,
    /// Seconds added to this host's clock.
    pub shift_s: i64,
}

pub struct Reply {
    pub probe: Probe,
    pub server_id: u64,
    pub round_trip: Duration,
    /// The reply's timestamp less this host's clock.
    pub clock_ahead_s: i64,
    /// It had the probe's counts and IDs.
    pub matches: bool,
    pub description: Option<Description>,
}

impl<'a> Prober<'a> {
    /// The socket is connected, so that an ICMP error comes back as one.
    pub fn new(connection: &'a ConnectionConfig, address: SocketAddr) -> io::Result<Self> {
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let local = connection.bind.unwrap_or(any);
        let socket = UdpSocket::bind((local, 0)).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot bind {local}: {error}"))
        })?;
        socket.connect(address)?;
        Ok(Self {
            connection,
            envelope: Envelope::new(&connection.key),
            socket,
            rng: rand::make_rng(),
            unanswered: HashMap::new(),
            strangers: 0,
        })
    }

    /// Sends all the probes, and waits for the first reply to them or to earlier ones that got none.
    pub fn ask(&mut self, probes: &[Probe], patience: Duration) -> io::Result<Option<Reply>> {
        probes.iter().try_for_each(|&probe| self.send(probe))?;
        let give_up = Instant::now() + patience;
        let mut datagram = [0; MAX_DATAGRAM + 1];
        while let Some(left) =
            give_up.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())
        {
            self.socket.set_read_timeout(Some(left))?;
            let size = match self.socket.recv(&mut datagram) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    continue;
                }
                other => other?,
            };
            let now = Now::read();
            let Ok((header, pdu)) = self.envelope.open(&mut datagram[..size]) else {
                self.strangers += 1;
                continue;
            };
            let Some(&(probe, at)) = self.unanswered.get(&header.request_id) else { continue };
            self.unanswered.clear();
            let mut response = Response::default();
            let asked = self.request(probe);
            let matches = pdu.read_response(probe.guard.unwrap_or_default(), &mut response).is_ok()
                && response.judge(&asked).is_ok();
            return Ok(Some(Reply {
                probe,
                server_id: header.sender,
                round_trip: now.instant - at,
                clock_ahead_s: header.unix_ms.wrapping_sub(now.unix_ms) as i64 / 1000,
                matches,
                description: response.description,
            }));
        }
        Ok(None)
    }

    fn send(&mut self, probe: Probe) -> io::Result<()> {
        let (now, request_id) = (Now::read(), RequestId::from_random(self.rng.random()));
        let unix_ms = now.unix_ms.saturating_add_signed(probe.shift_s * 1000);
        let header =
            Header { sender: self.connection.key.id, request_id, unix_ms, keep_port: false };
        let (request, ttl, mut datagram) =
            (self.request(probe), self.connection.policy.horizon_ms(), Vec::new());
        self.envelope.seal(&header, &self.rng.random(), &mut datagram, |out| {
            Pdu::write_request(&request, ttl, out)
        });
        self.unanswered.insert(request_id, (probe, now.instant));
        self.socket.send(&datagram).map(drop)
    }

    /// The resource follows the guard, so a server that reads the other version garbles its ID.
    fn request(&self, probe: Probe) -> Request {
        if probe.asks_description {
            let operation = Some(Operation { id: Id([0; 16]), action: Action::Describe });
            return Request { operation, ..Request::default() };
        }
        let guard = probe.guard.map(|protocol| {
            let buffer_size = (protocol == Protocol::V1).then_some(1);
            let settings =
                TrackerSettings { ttl_ms: 1000, max_samples: 1, buffer_size, min_samples: 1 };
            Guard::new(Tracker::new(NAME, settings), 1000)
        });
        let window_ms = self.connection.key.quotas.window_ms.unwrap_or(u64::MAX).min(1000) as u32;
        let resources = vec![Resource::new(NAME, Rate { limit: 1000, window_ms }, 1)];
        Request::new(guard.into_iter().collect(), resources)
    }
}

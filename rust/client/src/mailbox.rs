//! What our thread has for the host, and the doorbell that says so.
//!
//! The doorbell is a loopback datagram with no meaning: the host looks in the mailbox whatever
//! woke it, so a stray or lost ring can delay an outcome but never make one.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Arc, Mutex, OnceLock};

use rand::RngExt;

use crate::call::Call;
use crate::exchange::Output;
use crate::notice::{ConnectionName, ConnectionNotice, MAX_NOTICES};
use crate::{fresh_rng, lock};

#[derive(Default)]
pub(crate) struct Mailbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    #[allow(clippy::vec_box, reason = "a call changes hands several times")]
    finished: Vec<Box<Call>>,
    notices: Vec<ConnectionNotice>,
    /// A heartbeat or a notice awaits the host.
    maintenance: bool,
    /// The bell has rung since the host last collected, so one ring serves many outcomes.
    rung: bool,
    bell: Option<Arc<Bell>>,
}

struct Bell {
    socket: UdpSocket,
    password: String,
    connected: OnceLock<()>,
}

impl Mailbox {
    /// Makes a new doorbell. The host sends the password to the port, from the socket it will listen on.
    pub fn install_bell(&self) -> io::Result<(u16, String)> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.set_nonblocking(true)?;
        let port = socket.local_addr()?.port();
        let password = format!("{:032x}", fresh_rng().random::<u128>());
        let bell = Bell { socket, password: password.clone(), connected: OnceLock::new() };
        lock(&self.0).bell = Some(Arc::new(bell));
        Ok((port, password))
    }

    /// Moves in the finished calls and notices of `output`, and rings if the host does not know yet.
    pub fn deliver<P>(&self, connection: &ConnectionName, output: &mut Output<P>) {
        if output.finished.is_empty() && output.notices.is_empty() {
            return;
        }
        self.update(|contents| {
            contents.finished.append(&mut output.finished);
            contents.maintenance |= !output.notices.is_empty();
            let room = MAX_NOTICES - contents.notices.len();
            let notices = output.notices.drain(..).take(room);
            contents.notices.extend(
                notices.map(|notice| ConnectionNotice { connection: connection.clone(), notice }),
            );
            !contents.rung
        });
    }

    /// Asks the host to do its maintenance. It always rings, which makes up for a lost ring.
    pub fn beat(&self) {
        self.update(|contents| {
            contents.maintenance = true;
            true
        });
    }

    /// Moves the finished calls out. Returns whether maintenance is due, as it stays until
    /// [`Self::take_notices`].
    #[allow(clippy::vec_box, reason = "a call changes hands several times")]
    pub fn collect(&self, finished: &mut Vec<Box<Call>>) -> bool {
        let mut contents = lock(&self.0);
        finished.append(&mut contents.finished);
        contents.rung = false;
        contents.maintenance
    }

    pub fn take_notices(&self) -> Vec<ConnectionNotice> {
        let mut contents = lock(&self.0);
        contents.maintenance = false;
        std::mem::take(&mut contents.notices)
    }

    /// Rings, outside the lock, if `change` returns `true`.
    fn update(&self, change: impl FnOnce(&mut Contents) -> bool) {
        let mut contents = lock(&self.0);
        if change(&mut contents) {
            contents.rung = true;
            let bell = contents.bell.clone();
            drop(contents);
            bell.inspect(|bell| bell.ring());
        }
    }
}

impl Bell {
    fn ring(&self) {
        if self.connected.get().is_some() || self.find_listener() {
            // The next heartbeat makes up for a failure.
            let _ = self.socket.send(b"!");
        }
    }

    /// Connects to whoever sent the password. From then on the kernel drops everyone else.
    fn find_listener(&self) -> bool {
        const MAX_STRANGERS: usize = 1024;
        let mut greeting = [0; 64];
        for _ in 0..MAX_STRANGERS {
            let Ok((size, sender)) = self.socket.recv_from(&mut greeting) else { break };
            if greeting[..size] == *self.password.as_bytes() && self.socket.connect(sender).is_ok()
            {
                self.connected.get_or_init(|| ());
                return true;
            }
        }
        false
    }
}

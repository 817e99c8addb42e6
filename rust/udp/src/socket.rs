use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use quinn_udp::{Transmit, UdpSocketState};
use socket2::{Domain, Type};

use crate::outbox::Batch;

/// Asked for in each direction, to absorb a burst; the kernel grants at most `net.core.rmem_max`.
const BUFFER_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub struct Socket {
    pub(crate) inner: UdpSocket,
    pub(crate) state: UdpSocketState,
    local: SocketAddr,
}

impl Socket {
    /// `[::]` reaches IPv4 too, whatever `net.ipv6.bindv6only` says.
    pub fn bind_dual_stack(address: SocketAddr) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // Smaller buffers still work.
        let _ = socket.set_recv_buffer_size(BUFFER_BYTES);
        let _ = socket.set_send_buffer_size(BUFFER_BYTES);
        socket.bind(&address.into())?;
        let inner = UdpSocket::from(socket);
        Ok(Self { state: UdpSocketState::new((&inner).into())?, local: inner.local_addr()?, inner })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Sends a batch in one call, or datagram by datagram where the kernel or the route refuses that.
    pub fn send(&self, batch: Batch, to: SocketAddr, from: Option<IpAddr>) -> io::Result<()> {
        let destination = match to {
            SocketAddr::V4(to) if self.local.is_ipv6() => {
                (to.ip().to_ipv6_mapped(), to.port()).into()
            }
            to => to,
        };
        let send = |contents, segment_size| {
            let transmit =
                Transmit { destination, ecn: None, contents, segment_size, src_ip: from };
            self.state.try_send((&self.inner).into(), &transmit)
        };
        let count = batch.datagrams().len();
        if (2..=self.state.max_gso_segments()).contains(&count)
            && send(batch.bytes, Some(batch.size)).is_ok()
        {
            return Ok(());
        }
        batch.datagrams().try_for_each(|datagram| send(datagram, None))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.inner.as_raw_fd()
    }
}

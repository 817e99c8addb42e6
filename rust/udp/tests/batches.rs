//! Batches over real loopback sockets.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use ratelimitly_udp::{Inbox, Outbox, Socket};

fn loopback() -> Socket {
    Socket::bind_dual_stack("127.0.0.1:0".parse().unwrap()).unwrap()
}

/// Sends runs of three sizes, one longer than a batch. Returns the datagrams and the batch count.
fn send_mixed(from: &Socket, to: std::net::SocketAddr) -> (Vec<Vec<u8>>, usize) {
    let sizes = [[112; 70].as_slice(), &[140], &[112; 3]].concat();
    let datagrams: Vec<_> =
        sizes.iter().enumerate().map(|(i, &size)| vec![i as u8; size]).collect();
    let mut outbox = Outbox::default();
    for datagram in &datagrams {
        outbox.push(to, |out| out.extend_from_slice(datagram));
    }
    let mut batches = 0;
    outbox.drain(|to, batch| {
        from.send(batch, to, None).unwrap();
        batches += 1;
    });
    (datagrams, batches)
}

fn a_plain_socket_receives_each_datagram(from: &Socket) {
    let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
    peer.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    let (datagrams, batches) = send_mixed(from, peer.local_addr().unwrap());
    assert_eq!(batches, 4);
    for datagram in datagrams {
        let mut buffer = [0; 2000];
        let size = peer.recv(&mut buffer).unwrap();
        assert_eq!(buffer[..size], datagram);
    }
}

#[test]
fn a_batch_is_ordinary_datagrams_on_the_wire() {
    a_plain_socket_receives_each_datagram(&loopback());
}

#[test]
#[allow(unsafe_code)]
fn nothing_is_lost_when_the_kernel_refuses_to_segment() {
    let socket = loopback();
    // Linux answers EINVAL to a segmented send on a socket that has checksums off.
    let on: libc::c_int = 1;
    // SAFETY: the descriptor is open, and the pointer and length describe `on`.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_NO_CHECK,
            (&raw const on).cast(),
            4,
        )
    };
    assert_eq!(result, 0);
    a_plain_socket_receives_each_datagram(&socket);
}

#[test]
fn the_inbox_splits_what_the_kernel_merged() {
    let receiver = loopback();
    let (datagrams, _) = send_mixed(&loopback(), receiver.local_addr());
    let (mut inbox, mut received) = (Inbox::default(), Vec::new());
    let give_up = Instant::now() + Duration::from_secs(10);
    while received.len() < datagrams.len() && Instant::now() < give_up {
        inbox.fill(&receiver);
        received.extend(inbox.datagrams().map(|(_, datagram)| datagram.to_vec()));
    }
    assert_eq!(received, datagrams);
}

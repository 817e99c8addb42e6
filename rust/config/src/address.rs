//! `$ratelimitly_client`: an address, spelled so that it stands for one subscriber.
//!
//! The spelling names buckets on the servers.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::grammar;

/// Rewrites the address at `out[start..]`, if it is one of IPv6.
pub(crate) fn generalize(out: &mut Vec<u8>, start: usize) {
    let text = &out[start..];
    let Some(Ok(IpAddr::V6(address))) = text.contains(&b':').then(|| grammar::ip(text)) else {
        return;
    };
    out.truncate(start);
    let last_bits = Ipv4Addr::from_bits(address.to_bits() as u32);
    // Writing to a Vec cannot fail.
    let _ = match address.segments() {
        // An IPv4 client: mapped, translated by SIIT, or behind NAT64's well-known prefix.
        [0, 0, 0, 0, 0, 0xffff, ..]
        | [0, 0, 0, 0, 0xffff, 0, ..]
        | [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
            write!(out, "{last_bits}")
        }
        // Teredo's /64 names the tunnel's server, and its last bits are the client's, inverted.
        [0x2001, 0, ..] => write!(out, "{}", !last_bits),
        // NAT64's prefix for local use gives each client one address, in a layout that the site chooses.
        [0x64, 0xff9b, 1, ..] => write!(out, "{address}"),
        // One subscriber holds a whole /64, and could otherwise take a fresh bucket for every request.
        _ => write!(out, "{}/64", Ipv6Addr::from_bits(address.to_bits() >> 64 << 64)),
    };
}

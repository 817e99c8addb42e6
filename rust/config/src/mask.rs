//! A bucket as people are shown it. Any value in it may be a credential, unless it is an address.

use std::io::Write;
use std::net::IpAddr;

use crate::grammar;
use crate::model::{Config, Zone};
use crate::template::{Variable, Variables};

const MASK: &[u8] = b"***";
const LONGEST_ADDRESS: usize = 48;

impl Zone {
    /// Appends the bucket and its key, with each value masked unless the zone has `show=on`.
    pub fn spell(&self, config: &Config, mut variables: impl Variables, out: &mut Vec<u8>) {
        for template in [Some(&self.bucket), self.key.as_ref()].into_iter().flatten() {
            template.append(&mut variables, out, |slot, out, start| {
                if matches!(&config.variables[slot], Variable::Named(name) if name == "binary_remote_addr")
                {
                    spell_binary_address(out, start);
                }
                if !self.show {
                    mask(out, start);
                }
            });
        }
    }
}

/// Masks the value at `out[start..]`, but for an address that it ends with.
pub fn mask(out: &mut Vec<u8>, start: usize) {
    let value = &out[start..];
    let is_number = |byte: &u8| byte.is_ascii_hexdigit() || *byte == b'.';
    let tail = value.iter().rev().take_while(|byte| is_number(byte) || b":/".contains(byte));
    let mut starts = value.len() - tail.take(LONGEST_ADDRESS).count()..value.len();
    let address = starts.find(|&at| {
        let rest = value[at..].strip_suffix(b"/64").unwrap_or(&value[at..]);
        !value[..at].last().is_some_and(is_number) && grammar::ip(rest).is_ok()
    });
    let masked = match address {
        Some(at) if value[..at].last().is_some_and(|byte| b" :=|".contains(byte)) => at - 1,
        _ => address.unwrap_or(value.len()),
    };
    if masked > 0 {
        out.splice(start..start + masked, MASK.iter().copied());
    }
}

fn spell_binary_address(out: &mut Vec<u8>, start: usize) {
    let bytes = &out[start..];
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    if let Ok(address) = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)) {
        out.truncate(start);
        write!(out, "{address}").expect("a Vec takes any bytes");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_at_the_end_of_a_value_is_left() {
        for (value, shown) in [
            ("", ""),
            ("192.0.2.1", "192.0.2.1"),
            ("2001:db8::/64", "2001:db8::/64"),
            ("ip:2001:db8::1", "***:2001:db8::1"),
            ("token|192.0.2.1", "***|192.0.2.1"),
            ("$remote_addr192.0.2.1", "***192.0.2.1"),
            ("192.0.2.1|token", "***"),
            ("deadbeef", "***"),
            ("1234", "***"),
            ("secret9.1.2.3.4", "***"),
        ] {
            let mut out = format!("k={value}").into_bytes();
            mask(&mut out, 2);
            assert_eq!(str::from_utf8(&out), Ok(&*format!("k={shown}")));
        }
    }
}

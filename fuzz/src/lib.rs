//! What the targets share. Run one from the repository's root:
//!
//! ```text
//! cargo +nightly fuzz run --sanitizer none client -- -max_total_time=180
//! mkdir -p fuzz/corpus/directives
//! cargo +nightly fuzz run --sanitizer none directives fuzz/corpus/directives fuzz/samples
//! ```

use ratelimitly_proto::{ApiKey, Auth, Envelope, Header, Protocol};

/// The key and the protocol that the low bits of `choice` stand for.
pub fn peer(choice: u8) -> (ApiKey, Protocol) {
    let auth = [Auth::Aes, Auth::Cookie][usize::from(choice & 1)];
    let key = ApiKey::parse(key_text(auth).as_bytes()).unwrap();
    (key, [Protocol::V1, Protocol::V2][usize::from(choice >> 1 & 1)])
}

pub fn key_text(auth: Auth) -> String {
    ApiKey::spell_local(auth, 7, &std::array::from_fn(|i| (i as u8).wrapping_mul(73))).to_string()
}

/// Wraps the fuzzer's bytes as a peer with the key would, so that they reach the PDU's parser.
pub fn seal(envelope: &Envelope, header: &Header, pdu: &[u8]) -> Vec<u8> {
    let mut datagram = Vec::new();
    envelope.seal(header, &[0; 12], &mut datagram, |out| out.extend_from_slice(pdu));
    datagram
}

/// Makes a PDU's size field true, which the fuzzer would otherwise undo with every insertion.
pub fn with_true_size(pdu: &[u8]) -> Vec<u8> {
    let (mut pdu, size) = (pdu.to_vec(), pdu.len() as u16);
    if let Some(field) = pdu.get_mut(2..4) {
        field.copy_from_slice(&size.to_le_bytes());
    }
    pdu
}

//! Keys: any text, and any payload under a valid checksum.

#![no_main]

use bech32::{Bech32, Hrp};
use libfuzzer_sys::fuzz_target;
use ratelimitly_common::redact;
use ratelimitly_proto::ApiKey;

fuzz_target!(|bytes: &[u8]| {
    let _ = ApiKey::parse(bytes);

    for prefix in ["rl-aes", "rl-cookie"] {
        let Ok(text) = bech32::encode::<Bech32>(Hrp::parse_unchecked(prefix), bytes) else {
            return;
        };
        let (lower, upper) =
            (ApiKey::parse(text.as_bytes()), ApiKey::parse(text.to_uppercase().as_bytes()));
        assert_eq!(lower.as_ref().err(), upper.as_ref().err());
        let Ok(key) = lower else { continue };
        assert_eq!(bytes.len(), if key.format == 0 { 60 } else { 45 });
        let fields = &bytes[usize::from(key.format > 0)..];
        assert_eq!((&key.id.to_le_bytes()[..], &key.secret()[..]), (&fields[..8], &fields[8..40]));
        assert_eq!(redact(&text), "rl-<hidden>");
    }
});

//! Directive files. `KEY` in the input stands for a real key, which no message may show.

#![no_main]

use std::path::Path;

use bstr::ByteSlice;
use libfuzzer_sys::fuzz_target;
use ratelimitly_config::syntax::Document;
use ratelimitly_config::{Config, Renderer, Variables};
use ratelimitly_engine::{Ask, Plan};
use ratelimitly_fuzz::key_text;
use ratelimitly_proto::Auth;

/// Gives every variable the same value.
struct Same<'a>(&'a [u8]);

impl Variables for Same<'_> {
    fn append(&mut self, _: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0);
    }
}

fuzz_target!(|input: &[u8]| {
    // `parse` follows no include, which leaves these ways for the input to read anything.
    if input.contains_str("auth_key_") {
        return;
    }
    let key = key_text(Auth::Aes);
    let document = Document::parse(Path::new("fuzz.conf"), input.replace("KEY", &key).into());
    let mut messages = Vec::new();
    match document.and_then(|document| Config::from_document(&document)) {
        Err(problem) => messages.push(problem.to_string()),
        Ok(config) => {
            messages.extend(config.warnings.iter().map(ToString::to_string));
            let value = input.lines().next_back().unwrap_or_default().trim_start_with(|c| c == '#');
            let mut renderer = Renderer {
                config: &config,
                variables: Same(value),
                scratch: &mut Default::default(),
            };
            for scope in &config.scopes {
                let mut plan = Plan::default();
                renderer.plan(scope, &mut plan);
                for item in plan.items() {
                    if let Ask::Unusable { why, .. } = &item.ask {
                        messages.push(why.clone());
                    }
                }
            }
        }
    }
    for piece in key.as_bytes()[20..].windows(12) {
        let shown = messages.iter().find(|message| message.as_bytes().contains_str(piece));
        assert!(shown.is_none() || input.contains_str(piece), "{shown:?}");
    }
});

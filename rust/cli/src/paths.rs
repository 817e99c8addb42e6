//! Sets of request paths, to tell whether a pattern matches all that a location takes.

use std::collections::HashSet;

use bstr::ByteSlice;
use regex_automata::hybrid::dfa::DFA;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

/// The pairs of states after which a comparison gives up.
const MAX_STATES: usize = 2000;

pub struct Paths(DFA);

impl Paths {
    /// Those that a pattern matches. `None` if PCRE's syntax is more than this engine knows.
    pub fn matching(pattern: &[u8]) -> Option<Self> {
        // Clearing the cache would void the states that `includes` holds.
        let config = DFA::config().match_kind(MatchKind::All).minimum_cache_clear_count(Some(0));
        let syntax = syntax::Config::new().unicode(false).utf8(false);
        let whole = format!(r"(?s:.*)(?:{})(?s:.*)\z", pattern.to_str().ok()?);
        DFA::builder().configure(config).syntax(syntax).build(&whole).ok().map(Self)
    }

    /// Those that a location can take.
    pub fn of_location(modifier: &[u8], name: &[u8]) -> Option<Self> {
        match modifier {
            b"~" => Self::matching(name),
            b"~*" => Self::matching(&[b"(?i)", name].concat()),
            b"=" => Self::literal(name, "$"),
            _ if name.starts_with(b"@") => Self::matching(b""),
            _ => Self::literal(name, ""),
        }
    }

    /// Those inside a folder, without the folder's own.
    pub fn below(folder: &[u8]) -> Option<Self> {
        Self::literal(folder.strip_suffix(b"/").unwrap_or(folder), "/.")
    }

    /// Whether it is certain to have each of `others` that is made of `bytes`.
    pub fn includes(&self, others: &Self, bytes: impl Iterator<Item = u8> + Clone) -> bool {
        let search = || {
            let (ours, theirs) = (&self.0, &others.0);
            let (our_cache, their_cache) = (&mut ours.create_cache(), &mut theirs.create_cache());
            let start = start::Config::new().anchored(Anchored::Yes);
            let our_start = ours.start_state(our_cache, &start).ok()?;
            let their_start = theirs.start_state(their_cache, &start).ok()?;
            let (mut pending, mut seen) = (vec![(our_start, their_start, b'/')], HashSet::new());
            while let Some((our, their, byte)) = pending.pop() {
                let our = ours.next_state(our_cache, our, byte).ok()?;
                let their = theirs.next_state(their_cache, their, byte).ok()?;
                if !seen.insert((our, their)) {
                    continue;
                }
                let is_missed = theirs.next_eoi_state(their_cache, their).ok()?.is_match()
                    && !ours.next_eoi_state(our_cache, our).ok()?.is_match();
                if is_missed || seen.len() > MAX_STATES {
                    return None;
                }
                pending.extend(bytes.clone().map(|byte| (our, their, byte)));
            }
            Some(())
        };
        search().is_some()
    }

    fn literal(start: &[u8], rest: &str) -> Option<Self> {
        Self::matching(format!("^{}{rest}", regex::escape(start.to_str().ok()?)).as_bytes())
    }
}

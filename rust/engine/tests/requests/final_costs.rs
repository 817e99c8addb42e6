//! Who gets a final cost.

use ratelimitly_common::Cause;
use ratelimitly_engine::*;
use ratelimitly_host::Moment;
use ratelimitly_proto::Resource;

use crate::fallback::left;
use crate::support::{Request, *};

const OUTAGE: Servers = Servers::Fail(Cause::Timeout);
const MODE: Mode =
    Mode { cache_ms: 0, lease_ms: 0, credit: 0, has_final_cost: true, refunds: false };

fn admit(engine: &mut Engine, request: &mut Request, name: Name, servers: Servers) {
    let options = ScopeOptions { fail: Fail::Local, ..access(0) };
    let decision =
        request.meet_in(engine, options, vec![Rule { mode: MODE, ..item(name) }], servers);
    assert_eq!(decision.refusal, None);
}

#[test]
fn a_final_cost_goes_to_whoever_admitted_its_request_whatever_has_happened_since() {
    for (first, later, to_host) in [(GRANT, OUTAGE, false), (OUTAGE, GRANT, true)] {
        let (mut engine, mut request) = (engine(), Request::default());
        admit(&mut engine, &mut request, C, first);
        admit(&mut engine, &mut Request::default(), C, later);
        engine.complete(&mut request.state, 200, |_| Some(3), Moment::BOOT);
        assert_eq!(left(&mut engine, C), if to_host { 0 } else { 2 });
    }
}

#[test]
fn with_no_word_of_its_request_it_goes_to_the_host_only_if_that_is_counting_its_bucket() {
    let (mut engine, mut request) = (engine(), Request::default());
    admit(&mut engine, &mut request, B, OUTAGE);
    for (name, tokens) in [(B, 2), (C, 3)] {
        let resource = Resource { tokens, ..item(name).resource().unwrap() };
        engine.charge(resource, MODE, None, Moment::BOOT);
    }
    assert_eq!([B, C].map(|name| left(&mut engine, name)), [0, 3]);
}

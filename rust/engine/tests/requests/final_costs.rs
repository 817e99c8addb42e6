//! Who gets a final cost.

use std::time::Instant;

use ratelimitly_common::Cause;
use ratelimitly_engine::*;
use ratelimitly_proto::Resource;

use crate::support::{Request, *};

const OUTAGE: Servers = Servers::Fail(Cause::Timeout);
const MODE: Mode = Mode { cache_ms: 0, lease_ms: 0, credit: 0, has_final_cost: true };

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
        engine.complete(&mut request.state, 200, |_| 3, &mut request.host, Instant::now());
        assert_eq!(request.host.owed, vec![2; to_host.into()]);
        engine.close(Instant::now());
        assert_eq!(engine.has_calls(), !to_host);
    }
}

#[test]
fn with_no_word_of_its_request_it_goes_to_the_host_only_if_that_is_counting_its_bucket() {
    let (mut engine, mut request) = (engine(), Request::default());
    admit(&mut engine, &mut request, B, OUTAGE);
    for (name, tokens) in [(B, 2), (C, 3)] {
        let resource = Resource { tokens, ..item(name).resource().unwrap() };
        engine.charge(resource, MODE, None, &mut request.host, Instant::now());
    }
    assert_eq!((request.host.owed, engine.account_count()), (vec![2], 1));
}

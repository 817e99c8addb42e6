use std::convert::Infallible;

use ratelimitly_engine::*;

use crate::support::{Request, *};

fn headers(request: &Request) -> Vec<String> {
    let (names, mut values) = (["a", "b\"", "c"].map(String::from), Vec::new());
    let Ok(()) = request.state.headers::<Infallible>(&names, &mut String::new(), |_, value| {
        values.extend(value.map(String::from));
        Ok(())
    });
    values
}

#[test]
fn ietf_headers_list_the_zones_of_every_scope_once() {
    let mut request = Request::default();
    let ietf = |options| ScopeOptions { headers: Headers::Ietf, ..options };
    request.meet(ietf(check(0)), items(&[C, C, G]), GRANT);
    assert!(request.meet(ietf(access(1)), items(&[C, B]), GRANT).headers_changed);
    assert_eq!(headers(&request), [r#""c";q=3;w=30, "b\"";q=2;w=20"#, r#""c";r=2, "b\"";r=1"#]);
}

#[test]
fn legacy_headers_show_a_zone_that_denied_before_one_with_as_little_left() {
    for (denied, shown) in [(&[][..], ["1", "0", "10"]), (&[B], ["2", "0", "20"])] {
        let mut request = Request::default();
        let options = ScopeOptions { headers: Headers::Legacy, ..access(0) };
        request.meet(options, items(&[A, B, C]), Servers::Deny(denied));
        assert_eq!(headers(&request), shown);
    }
}

#[test]
fn a_scope_without_headers_and_a_zone_in_a_dry_run_show_nothing() {
    let mut request = Request::default();
    assert!(!request.meet(check(0), items(&[A]), GRANT).headers_changed);
    request.meet(ScopeOptions { headers: Headers::Ietf, ..access(1) }, vec![dry_zone(B)], GRANT);
    assert_eq!(headers(&request), [""; 0]);
}

#[test]
fn a_dry_run_shows_its_quota_only_until_a_rule_is_enforced() {
    for (style, alone, beside) in
        [(Headers::Legacy, "3", "1"), (Headers::Ietf, r#""c";q=3;w=30"#, r#""a";q=1;w=10"#)]
    {
        let mut request = Request::default();
        request.meet(
            ScopeOptions { headers: style, ..dry_run(0) },
            items(&[C]),
            Servers::Deny(&[C]),
        );
        assert_eq!(headers(&request)[0], alone);
        request.meet(ScopeOptions { headers: style, ..access(1) }, items(&[A]), GRANT);
        assert_eq!(headers(&request)[0], beside);
    }
}

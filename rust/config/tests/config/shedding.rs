//! `shed` and `fair`.

use ratelimitly_config::Shed;

use crate::support::*;

const STORE: &str = "ratelimitly_server embedded; ratelimitly_tracker t service=s;";

fn shed(directives: &str) -> (Option<Shed>, bool) {
    let config = file(&format!("{STORE} {directives}")).unwrap();
    (config.guards[0].shed, config.trackers.iter().any(|tracker| tracker.is_counted))
}

#[test]
fn a_guard_is_gradual_by_default_where_the_configuration_reports_to_its_tracker() {
    let guard = |more| format!("ratelimitly_guard g tracker=t threshold=1s {more};");
    let reported = |tracker| format!("{tracker} scope s {{ ratelimitly_report u; }}");
    let same = reported("ratelimitly_tracker u service=s source=upstream;");
    let other = reported("ratelimitly_tracker u service=s ttl=1s;");
    assert_eq!(shed(&guard("")), (Some(Shed::All), false));
    assert_eq!(shed(&(guard("") + &other)), (Some(Shed::All), false));
    assert_eq!(shed(&(guard("") + &same)), (Some(Shed::Gradual), true));
    assert_eq!(shed(&(guard("shed=all") + &same)), (Some(Shed::All), false));
    assert_eq!(shed(&guard("shed=gradual")), (Some(Shed::Gradual), false));
}

#[test]
fn both_spellings_take_them() {
    let config = both((
        &format!(
            "{STORE} ratelimitly_guard g tracker=t threshold=1s shed=gradual fair=$tenant; \
             scope s {{ ratelimitly guard=g; ratelimitly_report t; }}"
        ),
        r#""server": "embedded", "trackers": {"t": {"service": "s"}},
           "guards": {"g": {"tracker": "t", "threshold": "1s", "shed": "gradual", "fair": "$tenant"}},
           "scopes": {"s": {"rules": [{"guards": ["g"]}], "report": "t"}}"#,
    ));
    assert_eq!(config.slots(&config.scopes[0]).len(), 1);
}

#[test]
fn what_could_not_work_is_refused() {
    for (settings, cause) in [
        ("shed=some", "gradual"),
        ("fair=", "empty"),
        ("shed=all fair=$tenant", "needs gradual shedding"),
        ("fair=$tenant", "needs a scope that reports to the guard's tracker"),
        ("fair=tenant; scope s { ratelimitly_report t; } ratelimitly_fail open", "has no variable"),
    ] {
        file_refused(
            &format!("{STORE} ratelimitly_guard g tracker=t threshold=1s {settings};"),
            cause,
        );
    }
}

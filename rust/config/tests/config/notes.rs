//! What works as it is written, but seldom as it was meant.

use crate::support::*;

const FORMAT_1: &str =
    "rl-aes1qxfpqqqqqqqqqqqqqypqxpq9qcrsszg2pvxq6rs0zqg3yyc5z5tpwxqergd3c8g7ragtzsh79fgqa4";

/// The directives, on their second line, load with no warning and with this one note or none.
#[track_caller]
fn notes(directives: &str, expected: Option<&str>) {
    let base = format!("ratelimitly_auth_key {FORMAT_1}; ratelimitly_server 127.0.0.1:1;");
    let config = file(&format!("{base} ratelimitly_protocol 1;\n{directives}")).unwrap();
    assert_eq!(config.warnings, []);
    assert_eq!(config.notes.len(), expected.iter().count(), "{directives}: {:?}", config.notes);
    if let Some(cause) = expected {
        says(&config.notes[0].to_string(), "f.conf:2: ", cause);
    }
}

#[test]
fn of_zones_that_share_a_count() {
    for (search, note) in [
        (
            "bucket=${REMOTE_ADDR} rate=4r/60m cache=1s",
            Some("zone \"login\", so they share one count"),
        ),
        ("bucket=s$remote_addr rate=4r/h", None),
        ("bucket=$remote_addr rate=5r/h", None),
        ("bucket=$remote_addr rate=4r/h burst=1", None),
        ("bucket=$remote_addr rate=4r/h cost=2", None),
    ] {
        let login = "ratelimitly_zone login bucket=$remote_addr rate=4r/h;";
        notes(&format!("{login} ratelimitly_zone search {search};"), note);
    }
}

#[test]
fn of_a_zone_that_never_passes_or_whose_rate_is_rounded() {
    for (arguments, note) in [
        ("rate=2r/s cost=5", Some("costs 5 and the bucket holds 2, so none can ever pass")),
        ("rate=2r/s cost=2", None),
        ("rate=2r/s cost=5 burst=4", None),
        ("rate=$rate cost=5 burst=3", Some("holds 4")),
        ("rate=300r/s burst=0", Some("refills at 333.3 a second, not 300.0")),
        ("rate=5000r/s burst=0", Some("refills at 1000.0 a second, not 5000.0")),
        ("rate=300r/s burst=9", Some("refills at 303.0")),
        ("rate=300r/s burst=19", None),
    ] {
        notes(&format!("ratelimitly_zone z bucket=b {arguments};"), note);
    }
}

#[test]
fn of_a_tracker_whose_guards_never_trip() {
    for (arguments, note) in [
        ("buffer_size=4", Some("needs 8 samples and only 4 are kept")),
        ("buffer_size=8", None),
        ("min_sample_threshold=33", Some("only 32 are kept")),
    ] {
        notes(&format!("ratelimitly_tracker t service=s {arguments};"), note);
    }
}

#[test]
fn once_of_a_zone_that_a_client_can_escape() {
    for (top, zone, scope, variable) in [
        ("", "bucket=$http_x_key", "", Some("$http_x_key")),
        ("", "bucket=$arg_a", "", Some("$arg_a")),
        ("", "bucket=b cost=$cookie_c", "", None),
        ("", "bucket=$1", "", Some("$1")),
        ("", "bucket=b invalid=deny", "ratelimitly_label $uri;", None),
        ("", "bucket=$ratelimitly_client", "", None),
        ("", "bucket=b key=$http_x_key", "", None),
        ("", "bucket=$http_x_key invalid=deny", "", None),
        ("", "bucket=$http_x_key", "ratelimitly_invalid deny;", None),
        ("", "bucket=$http_x_key", "ratelimitly_dry_run on;", None),
        ("ratelimitly_fail close;", "bucket=$http_x_key", "", None),
    ] {
        let directives = format!(
            "{top} ratelimitly_zone z {zone} rate=9r/s; scope s {{ ratelimitly zone=z; {scope} scope child {{}} }}"
        );
        let note =
            variable.map(|variable| format!("escape the zone or guard that uses {variable} "));
        notes(&directives, note.as_deref());
    }
}

#[test]
fn of_a_key_of_format_2() {
    let notes = file("ratelimitly_server 127.0.0.1:1;\nratelimitly_auth_key KEY;").unwrap().notes;
    assert_eq!(notes.len(), 1);
    says(&notes[0].to_string(), "f.conf:2: ratelimitly_auth_key: ", "format 2");
}

//! Loads either spelling from text, in which `KEY` stands for [`KEY`].

use std::fmt::Debug;
use std::path::Path;

use ratelimitly_config::syntax::Document;
use ratelimitly_config::{Config, Problem};
use serde_json::Value as Json;
use tempfile::TempDir;

/// ID 4242, a buffer of 32, a horizon of 2 s and windows of up to a minute.
pub const KEY: &str =
    "rl-aes1q2fpqqqqqqqqqqqqqypqxpq9qcrsszg2pvxq6rs0zqg3yyc5z5tpwxqergd3c8g7ragtzs3ksucg8n";

pub type Loaded = Result<Config, Problem>;

/// The same settings in both spellings. The table is JSON without its outer braces.
pub type Both<'a> = (&'a str, &'a str);

/// A key, a server, zones `a` and `b`, group `ab`, tracker `t` and guards `g` and `h`. It is one
/// line with no newline, so that what follows it keeps its line numbers.
pub const BASE: Both = (
    "ratelimitly_auth_key KEY; ratelimitly_server 127.0.0.1:1; ratelimitly_protocol 2; \
     ratelimitly_zone a bucket=a rate=1r/s; ratelimitly_zone b bucket=b rate=2r/s; \
     ratelimitly_group ab zone=b zone=a zone=b; ratelimitly_tracker t service=s; \
     ratelimitly_guard g tracker=t threshold=1s; ratelimitly_guard h tracker=t threshold=2s; ",
    r#""auth_key": "KEY", "server": "127.0.0.1:1", "protocol": 2,
       "zones": {"a": {"bucket": "a", "rate": "1r/s"}, "b": {"bucket": "b", "rate": "2r/s"}},
       "groups": {"ab": ["b", "a", "b"]}, "trackers": {"t": {"service": "s"}},
       "guards": {"g": {"tracker": "t", "threshold": "1s"}, "h": {"tracker": "t", "threshold": "2s"}},"#,
);

pub fn parse(text: impl AsRef<[u8]>) -> Result<Document, Problem> {
    Document::parse(Path::new("f.conf"), text.as_ref().to_vec().into())
}

pub fn file(text: &str) -> Loaded {
    Config::from_document(&parse(text.replace("KEY", KEY))?)
}

pub fn value(members: &str) -> ratelimitly_config::Value {
    let json = format!("{{{}}}", members.trim_end_matches(',').replace("KEY", KEY));
    let json: Json = serde_json::from_str(&json).unwrap_or_else(|error| panic!("{json}: {error}"));
    serde_json::from_value(json).unwrap()
}

pub fn table(members: &str) -> Loaded {
    Config::from_table(&value(members), Path::new(""))
}

/// Loads both spellings, which must mean the same.
#[track_caller]
pub fn both((directives, members): Both) -> Config {
    let (from_file, from_table) = (file(directives).unwrap(), table(members).unwrap());
    assert_eq!(meaning(&from_file), meaning(&from_table));
    from_file
}

#[track_caller]
pub fn on_base((directives, members): Both) -> Config {
    both((&format!("{}{directives}", BASE.0), &format!("{}{members}", BASE.1)))
}

/// Everything but the warnings, which name places.
pub fn meaning(config: &Config) -> String {
    let Config { store, memory, fail, zones, trackers, guards, scopes, variables, .. } = config;
    format!("{:#?}", (store, memory, fail, zones, trackers, guards, scopes, variables))
}

#[track_caller]
pub fn says(message: &str, place: &str, cause: &str) {
    let rest = message.strip_prefix(place);
    assert!(
        rest.is_some_and(|rest| rest.contains(cause)),
        "wanted {place}...{cause}, got {message}"
    );
}

#[track_caller]
pub fn refused<T: Debug>(loaded: Result<T, Problem>, place: &str, cause: &str) {
    says(&loaded.expect_err(cause).to_string(), place, cause);
}

/// The directives are refused for `cause`, at their last line.
#[track_caller]
pub fn file_refused(directives: &str, cause: &str) {
    refused(file(directives), &format!("f.conf:{}: ", directives.lines().count()), cause);
}

/// Each case is directives, a table, the table's faulty path and the cause; `base` goes before both.
#[track_caller]
pub fn both_refused(base: Both, cases: &[(&str, &str, &str, &str)]) {
    for (directives, members, path, cause) in cases {
        file_refused(&format!("{}\n{directives}", base.0), cause);
        refused(table(&format!("{}{members}", base.1)), &format!("{path}: "), cause);
    }
}

pub fn folder(files: &[(&str, impl AsRef<[u8]>)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    folder
}

/// Loads `main.conf` among `files`. An error's paths are made relative to it.
pub fn load(files: &[(&str, impl AsRef<[u8]>)]) -> Result<Config, String> {
    let folder = folder(files);
    Document::read(&folder.path().join("main.conf"))
        .and_then(|document| Config::from_document(&document))
        .map_err(|problem| {
            problem.to_string().replace(&format!("{}/", folder.path().display()), "")
        })
}

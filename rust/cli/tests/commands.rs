//! `check`, `keygen`, `key` and `serve`, run as a user would.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, UdpSocket};
use std::process::{Command, Stdio};

use ratelimitly_proto::{ApiKey, Auth};
use tempfile::TempDir;

const KEY: &str =
    "rl-aes1q2fpqqqqqqqqqqqqqypqxpq9qcrsszg2pvxq6rs0zqg3yyc5z5tpwxqergd3c8g7ragtzs3ksucg8n";
const VARIABLE: &str = "RATELIMITLY_AUTH_KEY";

fn ratelimitly(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ratelimitly"));
    command.args(arguments.split_whitespace()).env_remove(VARIABLE);
    command
}

/// Runs among `files` and `api.key`. Returns the exit code, the output and the errors.
fn run(command: &mut Command, files: &[(&str, &str)]) -> (i32, String, String) {
    let folder = TempDir::new().unwrap();
    for (name, text) in [("api.key", &format!("{KEY}\r\n")[..])].iter().chain(files) {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let output = command.current_dir(&folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let (out, errors) = (text(output.stdout), text(output.stderr));
    assert!(!out.contains(&KEY[40..50]) && !errors.contains(&KEY[40..50]), "{out}{errors}");
    (output.status.code().unwrap(), out, errors)
}

#[track_caller]
fn fails(command: &mut Command, files: &[(&str, &str)], code: i32, cause: &str) {
    let result = run(command, files);
    assert!(
        result.0 == code && result.1.is_empty() && result.2.contains(cause),
        "{command:?}: {result:?}"
    );
}

const TOP: &str =
    "ratelimitly_auth_key_file api.key; ratelimitly_server 127.0.0.1:1; include *.zones;";

#[test]
fn check_passes_both_kinds_of_file() {
    let directives = format!("{TOP} scope s {{ ratelimitly zone=z; }}");
    let nginx = format!(
        "user nobody; events {{}} http {{ {TOP} server {{ listen 80; ratelimitly zone=z; }} }}"
    );
    for text in [directives, nginx] {
        let files = [("f.conf", &text[..]), ("a.zones", "ratelimitly_zone z bucket=b rate=1r/s;")];
        let ok = "f.conf: ok (zones: 1, guards: 0, scopes: 1)\n";
        let (code, out, notes) = run(&mut ratelimitly("check --strict f.conf"), &files);
        assert_eq!((code, &out[..], notes.lines().count()), (0, ok, 1));
        assert!(notes.starts_with("note: f.conf:1: "), "{notes}");
        fails(&mut ratelimitly("check --pedantic f.conf"), &files, 1, "the key is of format 2");
    }
}

#[test]
fn check_fails_on_an_error_and_when_strict_on_a_warning() {
    let files = |zones| [("f.conf", TOP), ("a.zones", zones)];
    let faulty = files("\nratelimitly_zone z bucket=b rate=1r/d;");
    fails(
        &mut ratelimitly("check f.conf"),
        &faulty,
        1,
        "error: a.zones:2: ratelimitly_zone \"z\": rate: \"1r/d\" is not a rate",
    );
    fails(&mut ratelimitly("check absent.conf"), &[], 1, "absent.conf: cannot be read");
    fails(&mut ratelimitly("check api.key"), &[], 1, "api.key:1: ");

    let doubtful = files("ratelimitly_zone z bucket=b rate=1r/h;");
    let (code, out, warnings) = run(&mut ratelimitly("check f.conf"), &doubtful);
    assert!(
        code == 0 && out.contains(": ok") && warnings.contains("\nwarning: a.zones:1: "),
        "{warnings}"
    );
    fails(&mut ratelimitly("check --strict f.conf"), &doubtful, 1, &warnings);
    fails(&mut ratelimitly("check --strict f"), &[("f", "")], 1, "warning: f: holds no directives");
}

#[test]
fn control_characters_in_a_path_are_escaped() {
    let (name, shown) = ("a\x1b]0;b\x07\nc", r"a\x1b]0;b\x07\nc");
    let doubtful = format!("{TOP} ratelimitly_zone z bucket=b rate=1r/h;");
    let (code, out, errors) = run(ratelimitly("check").arg(name), &[(name, &doubtful)]);
    assert!(code == 0 && out.starts_with(&format!("{shown}: ok")), "{out:?}");
    assert!(errors.contains(&format!("warning: {shown}:1: ")), "{errors:?}");
    for command in [
        "check",
        "doctor",
        "peek --bucket b --rate 1r/s",
        "key --key-file",
        "translate --out out",
        "serve --listen 127.0.0.1:0 --key-file",
    ] {
        fails(ratelimitly(command).arg(name), &[], 1, &format!("{shown}: cannot be read"));
    }
    let (code, _, errors) = run(ratelimitly("key").arg("a\x07\u{9b}b"), &[]);
    assert!(code == 2 && !errors.contains(['\x07', '\u{9b}']), "{errors:?}");
}

#[test]
fn keygen_makes_a_fresh_key_for_the_local_server() {
    let keys = [("", Auth::Aes), ("--auth aes", Auth::Aes), ("--auth cookie", Auth::Cookie)].map(
        |(option, auth)| {
            let (code, out, errors) = run(&mut ratelimitly(&format!("keygen {option}")), &[]);
            let key = ApiKey::parse(out.strip_suffix('\n').unwrap().as_bytes()).unwrap();
            assert_eq!((code, &errors[..], key.auth, key.format), (0, "", auth, 1));
            let quotas = key.quotas;
            assert_eq!(
                (quotas.buckets, quotas.buffer_size, quotas.horizon_ms, quotas.window_ms),
                (1 << 20, 128, Some(2000), None)
            );
            key
        },
    );
    assert!(keys[0].id != keys[1].id && keys[0].secret() != keys[1].secret());
}

#[test]
fn key_describes_the_file_or_else_the_variable() {
    let description = "\
auth                     aes
format                   2
key_id                   4242
dns_srv                  c-4242.p0.ratelimitly.com
rate_buckets_max         65536
latency_services_max     1024
metrics_labels_max       4096
latency_buffer_size_max  32
dedup_ttl_ms_max         2000
rate_window_size_ms_max  60000
";
    for (arguments, variable) in
        [("key --key-file api.key", "unused"), ("key", &format!(" {KEY}\n"))]
    {
        assert_eq!(
            run(ratelimitly(arguments).env(VARIABLE, variable), &[]),
            (0, description.into(), "".into())
        );
    }
}

#[test]
fn a_wrong_key_is_a_failure() {
    let mistyped = KEY.replace("8n", "8m");
    for command in ["key", "serve --listen 127.0.0.1:0"] {
        fails(
            ratelimitly(command).env(VARIABLE, &mistyped),
            &[],
            1,
            "RATELIMITLY_AUTH_KEY: the key's checksum is wrong",
        );
        let from_file = |name: &str| ratelimitly(&format!("{command} --key-file {name}"));
        fails(&mut from_file("k"), &[("k", &mistyped)], 1, "k: the key's checksum is wrong");
        fails(&mut from_file(KEY), &[], 1, "rl-<hidden>: cannot be read");
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    for (arguments, cause) in [
        ("", "Usage"),
        ("chek", "'check'"),
        ("check", "<FILE>"),
        ("keygen --auth none", "aes, cookie"),
        ("key", "give --key-file or set RATELIMITLY_AUTH_KEY"),
        (&format!("key {KEY}"), "unexpected argument 'rl-<hidden>'"),
        (&format!("key --key={KEY}"), "--key-file"),
        ("serve", "--listen"),
        ("serve --listen 127.0.0.1:0", "give --key-file"),
        ("serve --listen 127.0.0.1", "--listen <IP:PORT>"),
        ("serve --listen localhost:1", "--listen <IP:PORT>"),
        ("serve --listen 127.0.0.1:0 --protocol 3", "must be 1 or 2"),
        ("serve --listen 127.0.0.1:0 --server-id s-1", "--server-id"),
    ] {
        fails(&mut ratelimitly(arguments), &[], 2, cause);
    }
    fails(ratelimitly("key").env(VARIABLE, ""), &[], 2, "give --key-file");
}

#[test]
fn serve_says_when_it_is_ready_or_why_it_is_not() {
    for (options, ending) in [
        ("", "(protocols 1 and 2, server ID 1)\n"),
        ("--protocol 2 --server-id 9", "(protocol 2, server ID 9)\n"),
    ] {
        let mut command = ratelimitly(&format!("serve --listen 127.0.0.1:0 {options}"));
        let mut server = command.env(VARIABLE, KEY).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        let read = BufReader::new(server.stdout.take().unwrap()).read_line(&mut line);
        server.kill().and(server.wait()).and(read).unwrap();
        let (address, rest) = line.strip_prefix("listening on ").unwrap().split_once(' ').unwrap();
        assert_ne!(address.parse::<SocketAddr>().unwrap().port(), 0);
        assert_eq!(rest, ending);
    }
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let mut command = ratelimitly(&format!("serve --key-file api.key --listen {address}"));
    fails(&mut command, &[], 1, &format!("cannot listen on {address}: "));
}

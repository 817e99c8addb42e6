//! The `ratelimitly` command. It exits with 0 when all is fine, 1 when the thing examined is
//! wrong, and 2 on wrong usage.

mod backup;
mod check;
mod control;
mod dns;
mod doctor;
mod handler;
mod input;
mod keys;
mod nginx;
mod paths;
mod replay;
mod rewrites;
mod serve;
mod store;
mod terminal;
mod top;
mod translate;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use ratelimitly_proto::Protocol;

/// Keys, checks, controls and a local server for lua-resty-ratelimitly.
///
/// Keys come from --key-file or RATELIMITLY_AUTH_KEY, never from an argument.
#[derive(Parser)]
#[command(name = "ratelimitly", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a new key for the local server
    Keygen(keys::Keygen),
    /// Describe a key, without its secret
    Key(keys::KeySource),
    /// Run the decision server, on a state file or on Valkey or Redis
    Serve(serve::Serve),
    /// Check a directive file, or an nginx.conf and what it loads
    Check(check::Check),
    /// Try the key, DNS and each server with real exchanges, and say what is wrong
    Doctor(doctor::Doctor),
    /// Show each zone's busiest buckets, on this host or on several
    Top(top::Top),
    /// Run access logs through a scope's limits, and tell who would have been refused
    Replay(replay::Replay),
    /// Show a bucket's used and remaining tokens, and any ban or override
    Peek(control::Target),
    /// Forget a bucket's usage, and lift its ban
    Reset(control::Target),
    /// Add tokens to a bucket; a quota keeps them until its period ends
    Grant(control::Grant),
    /// Block a bucket, let it through or give it another rate, for a while
    Override(control::Override),
    /// List the overrides and bans in force
    Overrides(control::Place),
    /// Copy a server's state file while it runs
    Backup(backup::Backup),
    /// Copy a state file into Valkey or Redis
    Import(store::Import),
    /// Turn an nginx.conf that uses rl-nginx or limit_req into one that runs on this project
    Translate(translate::Translate),
}

/// A mistake in how the command was called, found after its arguments were parsed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(&'static str);

fn main() -> ExitCode {
    let command = match Arguments::try_parse() {
        Ok(arguments) => arguments.command,
        // clap quotes a stray argument, which may be a key.
        Err(error) if error.use_stderr() => {
            error.to_string().lines().for_each(terminal::eprint);
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    let result = match command {
        Command::Keygen(keygen) => keygen.run(),
        Command::Key(source) => keys::describe(&source),
        Command::Serve(serve) => serve.run(),
        Command::Check(check) => check.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Top(top) => top.run(),
        Command::Replay(replay) => replay.run(),
        Command::Peek(target) => target.peek(),
        Command::Reset(target) => target.reset(),
        Command::Grant(grant) => grant.run(),
        Command::Override(change) => change.run(),
        Command::Overrides(place) => control::list(&place),
        Command::Backup(backup) => backup.run(),
        Command::Import(import) => import.run(),
        Command::Translate(translate) => translate.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::eprint(format_args!("error: {error:#}"));
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
    }
}

/// Parses the value of `--protocol`.
fn protocol(text: &str) -> Result<Protocol, &'static str> {
    match text {
        "1" => Ok(Protocol::V1),
        "2" => Ok(Protocol::V2),
        _ => Err("must be 1 or 2"),
    }
}

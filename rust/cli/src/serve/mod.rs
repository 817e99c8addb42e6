//! `serve`. One thread decides, and one saves or watches the store; this one takes signals, logs and serves metrics.

mod http;
mod log;
mod metrics;
mod state_path;
mod storage;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use nix::sys::signal::Signal::SIGXFSZ;
use ratelimitly_config::read_key_file;
use ratelimitly_proto::{ApiKey, Description, Protocol};
use ratelimitly_server::{Clock, Decider, Listener, Saver, Saving, Stats};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

use crate::control::report;
use crate::store::StoreOptions;
use crate::{keys, terminal};
use log::Log;
use storage::Opened;

#[derive(Args)]
pub struct Serve {
    /// The one address to listen on; [::] takes IPv4 too, and port 0 takes any free port
    #[arg(long, value_name = "IP:PORT")]
    listen: SocketAddr,
    /// Answer only this protocol version, 1 or 2 [default: both]
    #[arg(long, value_name = "N", value_parser = crate::protocol)]
    protocol: Option<Protocol>,
    /// The ID in replies, which an SRV target s-<ID> must match
    #[arg(long, value_name = "N", default_value_t = 1)]
    server_id: u64,
    /// Take the key in this file instead of RATELIMITLY_AUTH_KEY; may be repeated, and SIGHUP reads them again
    #[arg(long = "key-file", value_name = "FILE")]
    key_files: Vec<PathBuf>,
    /// Keep the counts in this file across restarts; `none` keeps nothing [default: PORT.state in
    /// $STATE_DIRECTORY, or else in $XDG_STATE_HOME/ratelimitly or ~/.local/state/ratelimitly]
    #[arg(long, value_name = "FILE|none", conflicts_with = "store")]
    state: Option<PathBuf>,
    #[command(flatten)]
    store: StoreOptions,
    /// Serve /metrics and /healthz over HTTP
    #[arg(long, value_name = "IP:PORT")]
    metrics: Option<SocketAddr>,
}

struct Service {
    decider: Arc<Decider>,
    clock: Clock,
    saver: Option<Saver>,
    /// Whether the latest SIGHUP found a bad file.
    has_stale_keys: bool,
}

/// What the log and the metrics tell.
#[derive(Debug)]
struct Status {
    stats: Stats,
    description: Description,
    saving: Option<Saving>,
    has_stale_keys: bool,
}

struct Signals {
    hangup: Signal,
    terminate: Signal,
    interrupt: Signal,
}

impl Serve {
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(&self) -> Result<()> {
        // A key may come through a pipe, and a signal must be able to end that wait.
        let (keys, settings) = (self.keys()?, self.store.settings()?);
        let signals = Signals::take()?;
        let cannot_listen = |address| format!("cannot listen on {address}");
        let listener = Listener::bind(self.listen).with_context(|| cannot_listen(self.listen))?;
        let opened = match settings {
            Some(settings) => Opened::store(settings)?,
            None => Opened::file(self.state.as_deref(), self.listen.port())?,
        };
        let protocols = match self.protocol {
            Some(only) => format!("protocol {}", only as u8),
            None => "protocols 1 and 2".into(),
        };
        let mut ready = format!(
            "listening on {} ({protocols}, server ID {})",
            listener.local_addr(),
            self.server_id
        );
        let (scraper, scrapes) = http::channel();
        if let Some(address) = self.metrics {
            let bound = http::start(address, scraper).with_context(|| cannot_listen(address))?;
            ready += &format!(", metrics on {bound}");
        }
        ready.extend(opened.place.iter().map(|place| format!(", {place}")));

        let Opened { storage, clock, file, .. } = opened;
        let decider = Arc::new(Decider::with_storage(storage, keys, self.protocol, self.server_id));
        let (state, saver) =
            file.map(|(path, file, memory)| (path, Saver::start(file, memory, clock))).unzip();
        let mut service = Service { decider, clock, saver, has_stale_keys: false };
        terminal::print(ready)?;
        if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
            terminal::eprint(format!("systemd: cannot be told that the server is ready: {error}"));
        }
        let result = self.attend(&mut service, listener, signals, scrapes).await;
        let last_save = service.saver.take().map(Saver::finish);
        service.log_controls();
        if let Some((last_save, path)) = last_save.zip(state) {
            let failed = || format!("{}: the last save failed", path.display());
            if let Some(rewritten) = last_save.with_context(failed)? {
                terminal::eprint(log::rewritten(&path, &rewritten));
            }
        }
        result
    }

    fn keys(&self) -> Result<Vec<ApiKey>> {
        if self.key_files.is_empty() {
            return Ok(vec![keys::from_environment()?]);
        }
        self.key_files.iter().map(|path| Ok(read_key_file(path)?)).collect()
    }

    /// Serves until a signal says to stop, or the deciding thread ends.
    async fn attend(
        &self,
        service: &mut Service,
        listener: Listener,
        mut signals: Signals,
        mut scrapes: http::Scrapes,
    ) -> Result<()> {
        let (ended, mut end) = oneshot::channel();
        let (decider, clock) = (service.decider.clone(), service.clock);
        thread::spawn(move || ended.send(listener.serve(&decider, clock)));
        let (mut log, mut seconds) =
            (Log::default(), tokio::time::interval(Duration::from_secs(1)));
        loop {
            tokio::select! {
                _ = signals.terminate.recv() => return Ok(()),
                _ = signals.interrupt.recv() => return Ok(()),
                _ = signals.hangup.recv() => self.read_keys_again(service),
                now = seconds.tick() => {
                    service.log_controls();
                    log.lines(&service.status(), now.into()).iter().for_each(terminal::eprint);
                }
                Some(scrape) = scrapes.recv() => drop(scrape.send(service.status())),
                error = &mut end => {
                    let error = error.context("the deciding thread panicked")?;
                    return Err(anyhow!(error).context("cannot wait for datagrams"));
                }
            }
        }
    }

    fn read_keys_again(&self, service: &mut Service) {
        // Reading a pipe could wait for ever, and with it the signals, the log and the metrics.
        let is_special = |path: &&PathBuf| path.metadata().is_ok_and(|file| !file.is_file());
        let keys = match self.key_files.iter().find(is_special) {
            Some(path) => Err(anyhow!("{}: only a regular file can be read again", path.display())),
            None => self.keys(),
        };
        service.has_stale_keys = keys.is_err();
        match keys {
            Ok(keys) => {
                let ids: Vec<_> = keys.iter().map(|key| key.id.to_string()).collect();
                service.decider.set_keys(keys);
                terminal::eprint(format!("keys: now taking the IDs {}", ids.join(", ")));
            }
            Err(error) => terminal::eprint(format!("keys: keeping the old ones: {error:#}")),
        }
    }
}

impl Service {
    fn log_controls(&self) {
        let controls = self.decider.take_controls();
        controls.iter().map(report::logged).for_each(terminal::eprint_whole);
    }

    fn status(&self) -> Status {
        let stats = self.decider.stats();
        let saving = self.saver.as_ref().map(Saver::saving);
        let description = self.decider.storage().describe();
        Status { stats, description, saving, has_stale_keys: self.has_stale_keys }
    }
}

impl Signals {
    fn take() -> io::Result<Self> {
        // At a limit on the size of files, a save then fails as it does on a full disk.
        let _ = signal(SignalKind::from_raw(SIGXFSZ as i32))?;
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }
}

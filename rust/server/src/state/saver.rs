//! The thread that saves, so that no request waits for the disk.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{StateError, Store};
use crate::{Server, lock};

/// A change is on disk within this and the time of two saves.
const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Saver {
    stop: Sender<()>,
    thread: JoinHandle<Result<(), StateError>>,
    saving: Arc<Mutex<Saving>>,
}

/// How saving is going.
#[derive(Clone, Debug)]
pub struct Saving {
    /// When the latest save succeeded, or else when the server started.
    pub saved: Instant,
    pub failures: u64,
    /// Why the latest save failed, if it did.
    pub error: Option<String>,
}

impl Saver {
    pub fn start(store: Store, server: Arc<Server>) -> Self {
        let (stop, stopped) = mpsc::channel();
        let saving =
            Arc::new(Mutex::new(Saving { saved: Instant::now(), failures: 0, error: None }));
        let shared = saving.clone();
        let thread = thread::spawn(move || run(store, &server, &stopped, &shared));
        Self { stop, thread, saving }
    }

    pub fn saving(&self) -> Saving {
        lock(&self.saving).clone()
    }

    /// Saves for the last time. The server grants nothing after that.
    pub fn finish(self) -> Result<(), StateError> {
        drop(self.stop);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn run(
    mut store: Store,
    server: &Server,
    stopped: &Receiver<()>,
    saving: &Mutex<Saving>,
) -> Result<(), StateError> {
    let mut is_failing = false;
    let pause = |is_failing| if is_failing { PAUSE_AFTER_FAILURE } else { PAUSE };
    while stopped.recv_timeout(pause(is_failing)) == Err(RecvTimeoutError::Timeout) {
        let changes = server.decider().take_changes();
        if changes.is_empty() && !is_failing {
            continue;
        }
        let result = store.save(changes, server.clock.stamp());
        is_failing = result.is_err();
        let mut saving = lock(saving);
        saving.error = result.err().map(|error| error.to_string());
        match is_failing {
            true => saving.failures += 1,
            false => saving.saved = Instant::now(),
        }
    }
    server.decider().set_keys(Vec::new());
    let changes = server.decider().take_changes();
    store.save(changes, server.clock.stamp())
}

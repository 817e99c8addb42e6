//! Our one thread, and the tokio runtime on it.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::mailbox::Mailbox;

/// Slow enough to cost nothing, quick enough that health and counters are fresh.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// Dropping it stops the thread and waits for it.
pub(crate) struct Reactor {
    pub handle: Handle,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Reactor {
    pub fn start(mailbox: Arc<Mailbox>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
        let handle = runtime.handle().clone();
        let (stop, mut stopped) = oneshot::channel();
        let run = move || {
            let beat_until_stopped = async {
                while tokio::time::timeout(HEARTBEAT, &mut stopped).await.is_err() {
                    mailbox.beat();
                }
            };
            // The panic hook has reported a panic already. Dropping the runtime drops each connection's
            // task, which fails its requests; the last ring tells the host that we are gone.
            let _ = catch_unwind(AssertUnwindSafe(|| runtime.block_on(beat_until_stopped)));
            drop((runtime, stopped));
            mailbox.beat();
        };

        // nginx relies on signals interrupting its own thread, so ours is born with all blocked.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = thread::Builder::new().name("ratelimitly".into()).spawn(run);
        mask.thread_set_mask()?;
        Ok(Self { handle, stop: Some(stop), thread: Some(thread?) })
    }

    pub fn is_running(&self) -> bool {
        self.stop.as_ref().is_some_and(|stop| !stop.is_closed())
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.stop = None;
        self.thread.take().map(JoinHandle::join);
    }
}

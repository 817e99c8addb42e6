//! The server's storage in Valkey or Redis, which any number of servers can share.
//!
//! One call of a script decides a whole batch, by the store's clock. The script only changes the
//! records, and returns them as it found them; the replies are then worked out by the rules that
//! every other store follows. A thread of its own finds the primary, so no batch waits for that.

mod address;
mod answers;
mod batch;
mod examine;
mod import;
mod primary;
mod record;
mod script;
mod session;
mod snapshot;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use ratelimitly_proto::Description;
use ratelimitly_server::{Bounds, Job, Now, Storage, lock};

use address::Node;
pub use address::{Address, Settings};
pub use import::import;
use primary::Finder;
pub use script::Error;
use session::Session;

const WATCH_PAUSE: Duration = Duration::from_millis(200);
/// The store does nothing else while it decides a batch.
const BATCH_SIZE: usize = 256;

pub struct Valkey {
    settings: Arc<Settings>,
    view: Mutex<View>,
    session: Mutex<Option<Session>>,
}

/// What is known of the store.
#[derive(Default)]
struct View {
    /// `None` while it is away.
    primary: Option<Node>,
    description: Description,
    bounds: Bounds,
}

impl Valkey {
    /// It fails only if waiting would not help. A store that is away may yet come.
    pub fn open(settings: Settings) -> Result<Arc<Self>, Error> {
        let settings = Arc::new(settings);
        let mut finder = Finder::new(settings.clone());
        let store = Arc::new(Self { settings, view: Mutex::default(), session: Mutex::default() });
        if let Some(error) = store.look(&mut finder).err().filter(Error::is_lasting) {
            return Err(error);
        }
        let watched = Arc::downgrade(&store);
        thread::spawn(move || watch(&watched, finder));
        Ok(store)
    }

    fn look(&self, finder: &mut Finder) -> Result<(), Error> {
        let (primary, description) = finder.find().inspect_err(|error| self.note_away(error))?;
        let mut view = lock(&self.view);
        (view.primary, view.description) = (Some(primary), description);
        Ok(())
    }

    fn note_away(&self, error: &Error) {
        let mut view = lock(&self.view);
        (view.primary, view.description.fault) = (None, Some(error.to_string()));
    }

    fn try_to_decide(&self, jobs: &mut [Job], now: Now) -> Result<(), Error> {
        let (primary, bounds) = {
            let view = lock(&self.view);
            (view.primary.clone(), view.bounds)
        };
        let Some(primary) = primary else { return Ok(()) };
        let mut kept = lock(&self.session);
        let mut session = match kept.take().filter(|session| *session.node() == primary) {
            Some(session) => session,
            None => Session::open(&self.settings, primary)?,
        };
        session.decide(jobs, now, bounds)?;
        *kept = Some(session);
        Ok(())
    }
}

impl Storage for Valkey {
    fn decide(&self, jobs: &mut [Job], now: Now) {
        // The store remembers what it has done, so a batch whose answer was lost can be sent again.
        let decided = match self.try_to_decide(jobs, now) {
            Err(Error::Dropped(_)) => self.try_to_decide(jobs, now),
            decided => decided,
        };
        if let Err(error) = decided {
            self.note_away(&error);
        }
    }

    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    fn set_bounds(&self, bounds: Bounds) {
        lock(&self.view).bounds = bounds;
    }

    fn describe(&self) -> Description {
        lock(&self.view).description.clone()
    }
}

fn watch(store: &Weak<Valkey>, mut finder: Finder) {
    loop {
        thread::sleep(WATCH_PAUSE);
        let Some(store) = store.upgrade() else { return };
        let _ = store.look(&mut finder);
    }
}

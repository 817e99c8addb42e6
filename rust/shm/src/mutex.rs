//! A mutex that processes share, and that the kernel releases when its holder dies.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::time::{Duration, SystemTime};

/// Most holders are done sooner than a sleep and a wake-up would take.
const SPINS: usize = 100;
/// A waiter that is killed just after it was woken passes the wake-up to nobody, so none sleeps longer.
const NAP: Duration = Duration::from_millis(10);

/// It lives in shared memory, and is [initialized](Self::init) there before any other use.
#[repr(transparent)]
pub(crate) struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

impl RobustMutex {
    /// # Safety
    ///
    /// No thread of any process may be using it.
    pub unsafe fn init(&self) {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the first call initializes the attributes, and the caller has the mutex to itself.
        let errors = unsafe {
            [
                libc::pthread_mutexattr_init(attributes),
                libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED),
                libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST),
                libc::pthread_mutex_init(self.0.get(), attributes),
            ]
        };
        assert_eq!(errors, [0; 4], "this system has no robust mutexes");
    }

    pub fn lock(&self) {
        for _ in 0..SPINS {
            if self.try_lock() {
                return;
            }
            std::hint::spin_loop();
        }
        loop {
            let wake = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + NAP;
            let wake =
                libc::timespec { tv_sec: wake.as_secs() as _, tv_nsec: wake.subsec_nanos().into() };
            // SAFETY: it has been initialized.
            match unsafe { libc::pthread_mutex_timedlock(self.0.get(), &wake) } {
                result if self.is_taken(result) => return,
                result => assert_eq!(result, libc::ETIMEDOUT, "a shared mutex failed"),
            }
        }
    }

    /// Fails only while a living thread holds it.
    pub fn try_lock(&self) -> bool {
        // SAFETY: it has been initialized.
        self.is_taken(unsafe { libc::pthread_mutex_trylock(self.0.get()) })
    }

    /// # Safety
    ///
    /// This thread must hold it.
    pub unsafe fn unlock(&self) {
        // SAFETY: the caller holds it.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }

    /// Takes the result of locking it. Callers find a dead holder's traces in what the mutex guards.
    fn is_taken(&self, result: libc::c_int) -> bool {
        if result == libc::EOWNERDEAD {
            // SAFETY: with that result, this thread holds it.
            unsafe { libc::pthread_mutex_consistent(self.0.get()) };
        }
        matches!(result, 0 | libc::EOWNERDEAD)
    }
}

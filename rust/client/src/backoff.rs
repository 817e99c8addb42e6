//! The pause before trying again: 1, 2 and 4 seconds, then 5.

use std::time::Duration;

#[derive(Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    pub const LONGEST: Duration = Duration::from_secs(5);

    pub fn next(&mut self) -> Duration {
        let pause = Duration::from_secs(1 << self.failures).min(Self::LONGEST);
        self.failures = (self.failures + 1).min(3);
        pause
    }

    /// Starts over. Returns whether there had been a failure.
    pub fn reset(&mut self) -> bool {
        std::mem::take(&mut self.failures) > 0
    }
}

#[test]
fn doubles_up_to_five_seconds_and_starts_over() {
    let mut backoff = Backoff::default();
    assert_eq!([(); 6].map(|()| backoff.next().as_secs()), [1, 2, 4, 5, 5, 5]);
    assert!(backoff.reset());
    assert_eq!(backoff.next().as_secs(), 1);
}

//! What a full table forgets.

/// With nine tenths of a table spent, one choice in a thousand then falls on a spent bucket.
const CANDIDATES: usize = 64;

/// Chooses, of a random sample, the entry that has used the least of its rate. So newcomers are
/// served, a spent bucket outlasts a flood of fresh ones, and no zone can lock out another.
///
/// `sample` gives entries in no order, each with the share that it has used.
pub fn least_used<T>(sample: impl Iterator<Item = (T, f64)>) -> Option<(T, f64)> {
    let mut least: Option<(T, f64)> = None;
    for (entry, share) in sample.take(CANDIDATES) {
        if share <= 0.0 {
            return Some((entry, share));
        } else if least.as_ref().is_none_or(|least| share < least.1) {
            least = Some((entry, share));
        }
    }
    least
}

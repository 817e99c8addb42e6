//! Charging several buckets at once, all or nothing.

use ratelimitly_proto::{Resource, Usage};

use crate::bucket::Bucket;
use crate::entry::{Count, Entry};
use crate::tables::Tables;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charged {
    /// Every resource fits, and was charged if that was allowed.
    Fits,
    Lacks,
    /// A quota is new, and there is no room for it.
    Full,
}

/// What one resource is told.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub usage: Usage,
    /// As the request leaves it.
    entry: Entry,
    /// Its own tokens, and those of the earlier resources that name its bucket and fit.
    wanted: u32,
}

impl Answer {
    /// The bucket whose refill decides, as the request leaves it.
    pub fn bucket(&self) -> Option<Bucket> {
        self.entry.bucket()
    }
}

/// Charges every resource or none, and replaces the contents of `answers`. Unless it `may_grant`,
/// nothing is charged even if all fit. A bucket that is named twice pays twice, and one that lacks
/// tokens is banned if its terms say so.
pub fn charge(
    tables: &mut impl Tables,
    asked: &[Resource],
    may_grant: bool,
    answers: &mut Vec<Answer>,
) -> Charged {
    let (mut charged, mut room) = (Charged::Fits, tables.room_for_quotas());
    answers.clear();
    for resource in asked {
        let earlier = || answers.iter().filter(|answer| answer.usage.id == resource.id);
        let mut entry = Entry::load(tables, resource);
        if entry.is_new_quota() && earlier().next().is_none() {
            match room.checked_sub(1) {
                Some(left) => room = left,
                None => (entry.count, charged) = (Count::None, Charged::Full),
            }
        }
        let taken = earlier().rfind(|answer| answer.usage.deficit == 0).map_or(0, |it| it.wanted);
        let wanted = taken.saturating_add(resource.tokens);
        let margin = tables.margin(resource, earlier().count() as u32);
        let deficit = entry.deficit(wanted.saturating_add(margin));
        if deficit > 0 && charged == Charged::Fits {
            charged = Charged::Lacks;
        }
        answers.push(Answer { usage: resource.answer(0, deficit), entry, wanted });
    }

    for (index, resource) in asked.iter().enumerate() {
        let (answer, later) = answers[index..].split_first_mut().expect("one for each resource");
        let Answer { usage, entry, wanted } = answer;
        let again = later.iter().rfind(|other| other.usage.id == resource.id);
        let has_changed = if charged == Charged::Fits && may_grant {
            entry.spend(again.map_or(*wanted, |last| last.wanted));
            *wanted > 0 && again.is_none()
        } else {
            // The margin is for requests in progress, which may yet cost nothing.
            resource.ban_ms() > 0
                && entry.deficit((*wanted).max(1)) > 0
                && entry.ban(resource.ban_ms())
        };
        if has_changed {
            entry.save(tables, resource.id);
        }
        *usage = entry.usage(resource, (*wanted).max(1), usage.deficit, tables.unix_ms());
    }
    charged
}

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rand::SeedableRng;
use rand::rngs::StdRng;
use ratelimitly_proto::{Action, Effect, Period, Periods, Rate, Resource};
use ratelimitly_store::{apply, charge};
use redb::BackendError;

use super::*;
use crate::memory::counts::Counts;
use crate::state::Changes;

const HOURLY: Rate = Rate { limit: 1000, window_ms: 3_600_000 };
const REDB_VERSION_BYTES: [usize; 2] = [64, 192];

/// A file in memory that keeps what it held after each write, and halfway through each.
#[derive(Clone, Debug, Default)]
struct Disk(Arc<Mutex<Images>>);

#[derive(Debug, Default)]
struct Images {
    latest: Vec<u8>,
    /// `None` while none are kept.
    earlier: Option<Vec<Vec<u8>>>,
}

impl Disk {
    fn change(&self, change: impl FnOnce(&mut Vec<u8>)) {
        let Images { latest, earlier } = &mut *self.0.lock().unwrap();
        change(latest);
        earlier.iter_mut().for_each(|images| images.push(latest.clone()));
    }

    fn file(&self) -> Vec<u8> {
        self.0.lock().unwrap().latest.clone()
    }

    /// What a crash at any point of `work` would leave.
    fn crashes(&self, work: impl FnOnce()) -> Vec<Vec<u8>> {
        self.0.lock().unwrap().earlier = Some(Vec::new());
        work();
        self.0.lock().unwrap().earlier.take().unwrap()
    }
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.lock().unwrap().latest.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        out.copy_from_slice(&self.0.lock().unwrap().latest[offset as usize..][..out.len()]);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.change(|file| file.resize(len as usize, 0));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        // A disk writes whole sectors.
        for part in [&data[..data.len() / 1024 * 512], data] {
            self.change(|file| file[offset as usize..][..part.len()].copy_from_slice(part));
        }
        Ok(())
    }
}

/// A table of buckets, its file, and what the file should hold.
struct Rig {
    counts: Counts,
    disk: Disk,
    database: Database,
    used: BTreeMap<Id, u32>,
}

impl Rig {
    fn new() -> Self {
        let (mut counts, disk) = (Counts::new(StdRng::seed_from_u64(1)), Disk::default());
        counts.bound = 1 << 20;
        counts
            .records
            .tables_mut()
            .into_iter()
            .for_each(|table| table.continue_from(Sweep::default()));
        let database = builder().create_with_backend(disk.clone()).unwrap();
        let mut rig = Self { counts, disk, database, used: BTreeMap::new() };
        rig.save([]);
        rig
    }

    /// Takes a token of each bucket first.
    fn save(&mut self, names: impl IntoIterator<Item = u32>) {
        for name in names {
            let resource = Resource::new(&name.to_le_bytes(), HOURLY, 1);
            charge(&mut self.counts, &[resource], true, &mut Vec::new());
            *self.used.entry(resource.id).or_default() += 1;
        }
        let changes = Changes(self.counts.records.tables_mut().map(|table| table.take_changes()));
        write(&self.database, |kind| changes.of(kind), Stamp::default()).unwrap();
    }

    fn rows(&self) -> usize {
        self.database
            .begin_read()
            .unwrap()
            .open_table(rows_of(Kind::Buckets))
            .unwrap()
            .iter()
            .unwrap()
            .count()
    }
}

fn read(file: Vec<u8>) -> Result<Saved, StateError> {
    super::read(Disk(Arc::new(Mutex::new(Images { latest: file, earlier: None }))))
}

fn used(file: Vec<u8>) -> Result<BTreeMap<Id, u32>, StateError> {
    Ok(read(file)?.records.buckets.after(None).map(|(id, bucket)| (*id, bucket.used())).collect())
}

/// A real server wrote these. They must load in every later release, so never make them anew.
#[test]
fn the_samples_of_version_1_load_whole() {
    let id = |name: &str, limit, window_ms| {
        Resource::new(name.as_bytes(), Rate { limit, window_ms }, 1).id
    };
    let expected =
        BTreeMap::from([(id("ann", 1000, 2_592_000_000), 700), (id("bob", 5, 3_600_000), 5)]);
    for file in
        [&include_bytes!("samples/1-killed.state")[..], include_bytes!("samples/1-stopped.state")]
    {
        assert_eq!(used(file.into()).unwrap(), expected);
        let Saved { stamp, records, .. } = read(file.into()).unwrap();
        assert_eq!(stamp.latest_unix_ms / 1_000_000, 1_798_319);
        assert!(
            records
                .buckets
                .after(None)
                .all(|(_, bucket)| stamp.monotonic_ms - bucket.parts().2 < 2000)
        );
    }
}

/// The same holds of these.
#[test]
fn the_samples_of_version_2_load_whole() {
    let id = |name: &str, limit| {
        Resource::new(name.as_bytes(), Rate { limit, window_ms: 3_600_000_000 }, 1).id
    };
    // December 2026.
    let period = Period { start_s: 1_796_083_200, end_s: 1_798_761_600 };
    let ann = Resource::quota(b"ann", 2_629_746, 1000, Periods::only(period), 0).id;
    for file in
        [&include_bytes!("samples/2-killed.state")[..], include_bytes!("samples/2-stopped.state")]
    {
        assert_eq!(
            used(file.into()).unwrap(),
            BTreeMap::from([(id("bob", 5), 5), (id("eve", 100), 3)])
        );
        let Saved { stamp, records, .. } = read(file.into()).unwrap();
        let hours_until = |ms: u64| (ms - stamp.monotonic_ms).div_ceil(3_600_000);
        let quota = records.quotas.get(ann).unwrap();
        assert_eq!((quota.period, quota.limit, quota.used, quota.top_up), (period, 1000, 700, 50));
        assert_eq!(hours_until(records.marks.get(id("bob", 5)).unwrap().banned_until_ms), 700);
        let (slowed, note) = records.overrides.get(id("eve", 100)).unwrap();
        assert_eq!(slowed.effect, Effect::Rate(Rate { limit: 10, window_ms: 3_600_000_000 }));
        assert_eq!(
            (hours_until(slowed.until_ms), slowed.bucket.unwrap().used(), &**note),
            (8760, 3, "ticket 7")
        );
        assert_eq!((records.charges.len(), records.operations.len()), (6, 3));
    }
}

#[test]
fn a_file_of_version_1_takes_quotas_and_keeps_its_buckets() {
    let (mut rig, old) = (Rig::new(), include_bytes!("samples/1-killed.state"));
    let Saved { records, sweeps, stamp } = read(old.into()).unwrap();
    rig.counts.records = records;
    rig.counts
        .records
        .tables_mut()
        .into_iter()
        .zip(sweeps)
        .for_each(|(table, at)| table.continue_from(at));
    let disk = Disk(Arc::new(Mutex::new(Images { latest: old.into(), earlier: None })));
    let quota = Resource::quota(b"ann", 60, 9, Periods::only(Period { start_s: 0, end_s: 60 }), 4);
    charge(&mut rig.counts, &[quota], true, &mut Vec::new());
    let changes = Changes(rig.counts.records.tables_mut().map(|table| table.take_changes()));
    write(&builder().create_with_backend(disk.clone()).unwrap(), |kind| changes.of(kind), stamp)
        .unwrap();
    assert_eq!(used(disk.file()).unwrap(), used(old.into()).unwrap());
    assert_eq!(read(disk.file()).unwrap().records.quotas.get(quota.id).unwrap().used, 4);
}

#[test]
fn what_was_reset_or_cleared_and_then_expired_does_not_come_back_with_the_file() {
    let (mut rig, resource) = (Rig::new(), Resource::new(&0u32.to_le_bytes(), HOURLY, 0));
    let block = Action::Override { effect: Effect::Block, for_ms: 9000, note: String::new() };
    rig.save([0]);
    for actions in [&[block][..], &[Action::Reset, Action::ClearOverride]] {
        assert!(actions.iter().all(|action| apply(&mut rig.counts, action, &resource).has_changed));
        rig.counts.expire(0, 10);
        rig.save([]);
    }
    assert_eq!(read(rig.disk.file()).unwrap().sizes(), [0; 3]);
}

#[test]
fn a_crash_at_any_point_of_a_save_leaves_that_save_or_the_one_before() {
    let mut rig = Rig::new();
    for names in [0..600, 0..3, 500..1500, 7..8, 0..1500] {
        let (before, disk) = (rig.used.clone(), rig.disk.clone());
        let crashes = disk.crashes(|| rig.save(names));
        let left: Vec<_> = crashes.into_iter().map(|file| used(file).unwrap()).collect();
        let commit = left.iter().position(|used| *used != before).unwrap();
        assert!(commit > 0 && left[commit..].iter().all(|used| *used == rig.used));
    }
}

#[test]
fn damage_is_refused_unless_it_spares_every_count() {
    let mut rig = Rig::new();
    rig.save(0..500);
    rig.save(0..5);
    let running = rig.disk.file();
    drop(rig.database);
    for file in [running, rig.disk.file()] {
        let places = (0..320).chain((320..file.len()).filter(|&at| file[at] != 0).step_by(211));
        let flipped = places.map(|at| {
            let mut file = file.clone();
            file[at] ^= 0x10;
            (at, file)
        });
        let cut = [0, 1, 320, 4096, file.len() / 2].map(|at| (at, file[..at].to_vec()));
        let mut refused = 0;
        for (at, damaged) in flipped.chain(cut) {
            match used(damaged) {
                Ok(used) => assert!(used == rig.used, "damage at {at} changed the counts"),
                Err(StateError::Damaged(_)) => refused += 1,
                Err(StateError::OtherRedbFormat(_)) if REDB_VERSION_BYTES.contains(&at) => {}
                Err(other) => panic!("at {at}: {other}"),
            }
        }
        assert!(refused > 50, "{refused}");
    }
}

#[test]
fn a_newer_version_is_told_from_damage() {
    let rig = Rig::new();
    let transaction = rig.database.begin_write().unwrap();
    transaction.open_table(FORMAT).unwrap().insert((), VERSION + 1).unwrap();
    transaction.commit().unwrap();
    assert!(matches!(read(rig.disk.file()), Err(StateError::Newer(3))));
}

#[test]
fn another_programs_database_is_told_from_damage() {
    let disk = Disk::default();
    drop(builder().create_with_backend(disk.clone()).unwrap());
    assert!(matches!(read(disk.file()), Err(StateError::Foreign)));
}

#[test]
fn a_bucket_that_was_forgotten_for_room_does_not_come_back_with_the_file() {
    let mut rig = Rig::new();
    rig.counts.bound = 100;
    (0..10).for_each(|save| rig.save(50 * save..50 * (save + 1)));
    let held: BTreeMap<_, _> =
        rig.counts.records.buckets.after(None).map(|(&id, bucket)| (id, bucket.used())).collect();
    assert_eq!((held.len(), used(rig.disk.file()).unwrap()), (100, held));
}

#[test]
fn old_saves_are_dropped_but_no_bucket_that_only_they_held() {
    let mut rig = Rig::new();
    rig.save(0..2000);
    for save in 0..300 {
        rig.save([save % 7, 2000 + save]);
        assert!(rig.rows() < 90);
    }
    assert!(used(rig.disk.file()).unwrap() == rig.used);
}

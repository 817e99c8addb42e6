//! Real processes, killed at random while they write.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use ratelimitly_shm::{Region, SeatId};

const ACCOUNTS: usize = 200;
/// The words in which writers say that they are inside a transaction, and count those that they ended.
const INSIDE: usize = 0;
const COMMITS: usize = 1;

struct Child(libc::pid_t);

impl Child {
    /// `work` must not allocate, since another test's thread may hold the allocator's lock.
    fn start(work: impl FnOnce()) -> Self {
        // SAFETY: the child runs `work` and ends.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0);
        if pid == 0 {
            work();
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(1) };
        }
        Self(pid)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: it is our own child, and `waitpid` takes a null pointer.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, std::ptr::null_mut(), 0);
        }
    }
}

fn region() -> Arc<Region> {
    Arc::new(Region::new(1 << 20, 8, 1).unwrap())
}

/// Takes one from every account but the first, which gets them all, so the sum stays 0.
fn transfer_for_ever(region: &Region) {
    loop {
        let mut transaction = region.lock();
        region.words()[INSIDE].store(std::process::id().into(), Ordering::Relaxed);
        for account in 1..ACCOUNTS {
            *transaction.get_mut::<i64>(8 * account) -= 1;
            *transaction.get_mut::<i64>(0) += 1;
        }
        region.words()[INSIDE].store(0, Ordering::Relaxed);
        drop(transaction);
        region.words()[COMMITS].fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn writers_that_are_killed_leave_whole_transactions_and_stop_nobody() {
    const KILLS: u64 = 300;
    let (region, mut rng) = (region(), StdRng::seed_from_u64(1));
    let start = || Child::start(|| transfer_for_ever(&region));
    let (mut writers, mut killed_inside) = ([start(), start(), start()], 0);
    for _ in 0..KILLS {
        std::thread::sleep(Duration::from_micros(rng.random_range(0..2000)));
        let victim = &mut writers[rng.random_range(0..3)];
        killed_inside +=
            u32::from(region.words()[INSIDE].load(Ordering::Relaxed) == victim.0 as u64);
        *victim = start();

        let transaction = region.lock();
        let balance = |account: usize| *transaction.get::<i64>(8 * account);
        assert!((2..ACCOUNTS).all(|account| balance(account) == balance(1)));
        assert_eq!((0..ACCOUNTS).map(balance).sum::<i64>(), 0);
    }
    drop(writers);
    let (kept, counted) =
        (-*region.lock().get::<i64>(8) as u64, region.words()[COMMITS].load(Ordering::Relaxed));
    assert!((counted..=counted + KILLS + 3).contains(&kept), "{kept} kept of {counted}");
    assert!(killed_inside > 10, "only {killed_inside} were killed while they wrote");
}

#[test]
fn a_panic_undoes_its_transaction() {
    let region = region();
    *region.lock().get_mut::<u64>(0) = 1;
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        let mut transaction = region.lock();
        *transaction.get_mut::<u64>(0) = 2;
        transaction.get::<u64>(usize::MAX);
    }));
    assert_eq!((panicked.is_err(), *region.lock().get::<u64>(0)), (true, 1));
}

#[test]
fn a_seat_is_cleared_once_and_only_after_its_holder_has_died() {
    let region = region();
    let own = region.take_seat().unwrap();
    let child = Child::start(|| {
        let seat = region.take_seat();
        let id = seat.as_ref().map_or(0, |seat| bytemuck::cast::<_, u32>(seat.id()));
        region.words()[0].store(id.into(), Ordering::Relaxed);
        std::thread::sleep(Duration::from_secs(60));
    });
    while region.words()[0].load(Ordering::Relaxed) == 0 {
        std::thread::yield_now();
    }
    let id: SeatId = bytemuck::cast(region.words()[0].load(Ordering::Relaxed) as u32);
    let cleared = || {
        let mut cleared = Vec::new();
        region.clear_seats(|id, _| cleared.push(id));
        cleared
    };
    assert_eq!((cleared(), region.is_seated(id)), (vec![], true));
    drop(child);
    assert_eq!([cleared(), cleared()], [vec![id], vec![]]);

    let successor = region.take_seat().unwrap();
    let seated = [id, own.id(), successor.id(), SeatId::default()].map(|id| region.is_seated(id));
    assert_eq!(seated, [false, true, true, false]);
}

#[test]
fn only_shared_memory_of_the_same_version_is_adopted() {
    let private = vec![0u8; 1 << 20];
    let end = private.as_ptr_range().end.addr() & !4095;
    assert!(Region::adopt(end, 1 << 19, 8, 1).is_err());

    let lender = Region::new(2 << 20, 0, 1).unwrap();
    let end = lender.words().as_ptr().expose_provenance() + lender.guarded_size();
    let adopt = |version| Region::adopt(end, 1 << 20, 8, version);
    *adopt(1).unwrap().lock().get_mut::<u64>(0) = 7;
    assert_eq!(*adopt(1).unwrap().lock().get::<u64>(0), 7);
    assert_eq!(adopt(2).err().unwrap().to_string(), "another version has laid it out");
}

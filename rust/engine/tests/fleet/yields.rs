//! What accounts cost in exactness and save in waiting, behind a round trip of 10 ms.

use rand::SeedableRng;
use rand::rngs::StdRng;
use ratelimitly_engine::Mode;
use ratelimitly_proto::{Request, Verdict};

use crate::fleet::{CLEAN, Fleet, goes_on};
use crate::server::{REFILLS, Refill, Server};
use crate::traffic::*;

#[derive(Debug)]
struct Yield {
    /// Of the requests that the same server would admit if it stood in each worker.
    admitted: f64,
    waited: f64,
    requests_per_datagram: f64,
}

fn measure(
    refill: Refill,
    mode: Mode,
    (workers, skewed): (usize, bool),
    offered: u64,
    limit: u32,
) -> Yield {
    let traffic =
        Traffic { shape: Shape::Steady, per_second: offered, seconds: 6, workers, skewed };
    let item = zone("site", limit, mode);
    let arrivals = traffic.arrivals(&mut StdRng::seed_from_u64(1), |_| vec![item.clone()]);

    let (mut exact, mut request) = (Server::new(refill), Request::default());
    request.blocks.resources.extend(item.resource());
    let verdicts = arrivals.iter().map(|arrival| exact.decide(&request, arrival.at_us).verdict());
    let exactly = verdicts.filter(|&verdict| verdict == Verdict::Granted).count();

    let mut fleet = Fleet::new(workers, refill, CLEAN, 1);
    fleet.serve(arrivals);
    let requests = fleet.ended.len() as f64;
    let measured = Yield {
        admitted: fleet.ended.iter().filter(|(plan, _)| goes_on(plan)).count() as f64
            / exactly as f64,
        waited: fleet.ended.iter().filter(|(_, waited)| *waited).count() as f64 / requests,
        requests_per_datagram: requests / fleet.datagrams as f64,
    };
    println!("{refill:?} {mode:?}, {workers} workers, {offered} of {limit}: {measured:.3?}");
    measured
}

#[test]
fn within_the_limit_a_lease_refuses_nothing_and_hardly_waits() {
    for refill in REFILLS {
        for (workers, per_datagram) in [((2, false), 25.0), ((8, true), 10.0), ((64, false), 2.0)] {
            let measured = measure(refill, LEASE, workers, 8000, 10_000);
            assert_eq!(measured.admitted, 1.0);
            assert!(measured.waited < 0.03 && measured.requests_per_datagram > per_datagram);
        }
    }
}

#[test]
fn a_hot_bucket_with_credit_too_gets_a_lease() {
    let measured =
        measure(Refill::Continuous, Mode { credit: 5, ..LEASE }, (2, false), 8000, 10_000);
    assert!(measured.waited < 0.03 && measured.requests_per_datagram > 30.0);
}

#[test]
fn over_the_limit_nearly_all_of_it_is_admitted() {
    for refill in REFILLS {
        for mode in [CACHE, LEASE, CREDIT] {
            for (workers, limit) in [((2, false), 1000), ((8, true), 1000), ((2, false), 50)] {
                let measured = measure(refill, mode, workers, 3 * u64::from(limit), limit);
                assert!(measured.admitted >= 0.95);
            }
        }
    }
}

#[test]
fn over_the_limit_a_hot_lease_still_hardly_waits() {
    let measured = measure(Refill::Continuous, LEASE, (8, true), 9000, 3000);
    assert!(
        measured.admitted > 0.98 && measured.waited < 0.1 && measured.requests_per_datagram > 10.0
    );
}

#[test]
fn a_flood_under_cache_costs_few_datagrams() {
    for refill in REFILLS {
        assert!(measure(refill, CACHE, (2, false), 20_000, 20).requests_per_datagram > 100.0);
    }
}

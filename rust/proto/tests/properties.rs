//! Seeded properties of the codec, of judging, and of policies.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratelimitly_proto::*;

fn envelope(aes: bool, secret: u8) -> Envelope {
    let text = ApiKey::spell_local(if aes { Auth::Aes } else { Auth::Cookie }, 1, &[secret; 32]);
    Envelope::new(&ApiKey::parse(text.as_bytes()).unwrap())
}

prop_compose! {
    /// Few distinct names, so that IDs repeat.
    fn any_request()(
        v1: bool,
        resources in vec((0..4u8, any::<u16>()), 0..16),
        guards in vec((0..3u8, any::<u32>()), 0..8),
        label in vec(any::<u8>(), 0..=256),
    ) -> (Protocol, Request) {
        let settings = TrackerSettings { ttl_ms: 1, max_samples: 2, buffer_size: v1.then_some(3), min_samples: 4 };
        let rate = Rate { limit: 5, window_ms: 6 };
        let blocks = Blocks {
            resources: resources.iter().map(|&(name, tokens)| Resource::new(&[name], rate, tokens.into())).collect(),
            guards: guards.iter().map(|&(name, ms)| Guard::new(Tracker::new(&[name], settings), ms)).collect(),
        };
        (if v1 { Protocol::V1 } else { Protocol::V2 }, Request { blocks, label, operation: None })
    }
}

const HEADER: Header =
    Header { sender: 1, request_id: RequestId([2; 16]), unix_ms: 3, keep_port: true };

fn sealed(envelope: &Envelope, request: &Request) -> Vec<u8> {
    let mut datagram = Vec::new();
    envelope.seal(&HEADER, &[4; 12], &mut datagram, |out| Pdu::write_request(request, 60, out));
    datagram
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_request_survives_the_wire_at_its_stated_size((protocol, request) in any_request(), aes: bool) {
        let envelope = envelope(aes, 1);
        let mut datagram = sealed(&envelope, &request);
        let room = if aes { Auth::Aes } else { Auth::Cookie }.max_pdu();
        prop_assert_eq!(MAX_DATAGRAM - datagram.len(), room - request.size());

        let (header, pdu) = envelope.open(&mut datagram).unwrap();
        let mut read = Request::default();
        pdu.read_request(protocol, &mut read).unwrap();
        prop_assert_eq!((header, read), (HEADER, request));
        prop_assert!(pdu.read_response(protocol, &mut Response::default()).is_err(), "a reflected request");
    }

    #[test]
    fn a_short_datagram_or_another_key_never_opens((_, request) in any_request(), aes: bool, cut: prop::sample::Index) {
        let mut datagram = sealed(&envelope(aes, 1), &request);
        prop_assert_eq!(envelope(aes, 2).open(&mut datagram.clone()).unwrap_err(), WireError::Unauthentic);
        prop_assert!(envelope(!aes, 1).open(&mut datagram.clone()).is_err());
        datagram.truncate(cut.index(datagram.len()));
        prop_assert!(envelope(aes, 1).open(&mut datagram).is_err());
    }

    #[test]
    fn aes_notices_any_flipped_bit((_, request) in any_request(), at: prop::sample::Index, bit in 0..8) {
        let mut datagram = sealed(&envelope(true, 1), &request);
        *at.get_mut(&mut datagram) ^= 1u8 << bit;
        prop_assert!(envelope(true, 1).open(&mut datagram).is_err());
    }

    #[test]
    fn judging_restores_the_order_and_refuses_other_blocks((_, request) in any_request(), victim: prop::sample::Index) {
        let asked = request.blocks;
        // A stable sort moves blocks about, and keeps the order of those that share an ID.
        let usages = asked.resources.iter().map(|resource| resource.answer(0, resource.tokens));
        let in_order = Response::new(asked.guards.clone(), usages.collect());
        let mut answer = in_order.clone();
        answer.usages.sort_by_key(|usage| usage.id);
        answer.guards.sort_by_key(|guard| guard.tracker.id);
        prop_assert_eq!(answer.judge(&Request::new(asked.guards.clone(), asked.resources.clone())), Ok(in_order.verdict()));
        prop_assert_eq!(&answer, &in_order);

        prop_assume!(!asked.resources.is_empty());
        victim.get_mut(&mut answer.usages).id.0[0] ^= 1;
        prop_assert_eq!(answer.judge(&Request::new(asked.guards.clone(), asked.resources.clone())), Err(Mismatch));
        answer.usages = in_order.usages[1..].to_vec();
        prop_assert_eq!(answer.judge(&Request::new(asked.guards.clone(), asked.resources.clone())), Err(Mismatch));
    }

    #[test]
    fn a_large_cost_travels_as_repeated_blocks_and_gets_one_answer(tokens in 65_536..1_000_000u32, used in 0..1_000_000u32) {
        let large = Resource::new(b"large", Rate { limit: 1_000_000, window_ms: 1 }, tokens);
        let small = Resource::new(b"small", large.rate, 1);
        let request = Request { blocks: Blocks { guards: vec![], resources: vec![large, small] }, label: vec![], operation: None };
        let (mut bytes, mut read) = (Vec::new(), Request::default());
        Pdu::write_request(&request, 1, &mut bytes);
        prop_assert_eq!(bytes.len(), request.size());
        Pdu::parse(&bytes).unwrap().read_request(Protocol::V2, &mut read).unwrap();
        let blocks = read.blocks.resources;
        prop_assert_eq!(blocks.iter().map(|block| block.tokens).sum::<u32>(), tokens + 1);

        // Only the first block is denied, if the bucket lacks anything.
        let missing = (used + tokens).saturating_sub(1_000_000);
        let mut usages: Vec<_> = blocks.iter().map(|block| block.answer(used, 0)).collect();
        usages[0].deficit = missing.min(1);
        let mut response = Response::new(vec![], usages);
        response.judge(&request).unwrap();
        prop_assert_eq!(response.usages, [large.answer(used, missing), small.answer(used, 0)]);
    }

    #[test]
    fn a_generated_key_parses_and_one_wrong_character_does_not(id: u64, secret: [u8; 32], at: prop::sample::Index) {
        let mut text = ApiKey::spell_local(Auth::Aes, id, &secret).as_bytes().to_vec();
        let key = ApiKey::parse(&text).unwrap();
        prop_assert_eq!((key.id, key.secret()), (id, &secret));
        let character = at.get_mut(&mut text);
        *character = if *character == b'q' { b'p' } else { b'q' };
        prop_assert!(ApiKey::parse(&text).is_err());
    }
}

#[test]
fn a_longer_header_and_bytes_after_the_blocks_are_skipped() {
    let (envelope, mut datagram) = (envelope(false, 1), Vec::new());
    let usage = Resource::new(b"a", Rate { limit: 1, window_ms: 1 }, 1).answer(1, 0);
    let response = Response::new(vec![], vec![usage]);
    envelope.seal(&HEADER, &[0; 12], &mut datagram, |out| Pdu::write_response(&response, out));
    datagram.extend([9; 8]);
    datagram[40 + 36 + 2] += 8;
    datagram.splice(40..40, [9; 4]);
    datagram[2] += 4;

    let (header, pdu) = envelope.open(&mut datagram).unwrap();
    let mut read = Response::default();
    pdu.read_response(Protocol::V2, &mut read).unwrap();
    assert_eq!((header, read), (HEADER, response));
}

//! Every known answer in `t/vectors.json`.

use ratelimitly_proto::*;
use serde_json::{Value, json};

fn entries(section: &str) -> Vec<Value> {
    let vectors: Value = serde_json::from_str(include_str!("../../../t/vectors.json")).unwrap();
    let entries = vectors[section].as_array().unwrap().clone();
    assert!(!entries.is_empty());
    entries
}

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn number<T: TryFrom<u64>>(value: &Value) -> T {
    T::try_from(value.as_u64().unwrap()).ok().unwrap()
}

fn list<T>(value: &Value, read: impl Fn(&Value) -> T) -> Vec<T> {
    value.as_array().unwrap().iter().map(read).collect()
}

fn key(entry: &Value) -> Result<ApiKey, KeyError> {
    ApiKey::parse(entry["key"].as_str().unwrap().as_bytes())
}

fn protocol(entry: &Value) -> Protocol {
    if entry["protocol"] == 1 { Protocol::V1 } else { Protocol::V2 }
}

fn resource(entry: &Value) -> Resource {
    let rate = Rate { limit: number(&entry["rate"]), window_ms: number(&entry["window_ms"]) };
    Resource::new(&bytes(&entry["bucket_hex"]), rate, entry.get("tokens").map_or(1, number))
}

fn tracker(entry: &Value) -> Tracker {
    let settings = TrackerSettings {
        ttl_ms: number(&entry["ttl_ms"]),
        max_samples: number(&entry["max_samples"]),
        buffer_size: entry.get("buffer_size").map(number),
        min_samples: number(&entry["min_sample_threshold"]),
    };
    Tracker::new(&bytes(&entry["service_hex"]), settings)
}

fn client_header(entry: &Value) -> Header {
    Header {
        sender: key(entry).unwrap().id,
        request_id: RequestId(bytes(&entry["request_id_hex"]).try_into().unwrap()),
        unix_ms: number(&entry["timestamp_ms"]),
        keep_port: false,
    }
}

/// Checks that `write` seals to the entry's `field`, and hands `read` what that opens to.
fn both_ways(
    entry: &Value,
    field: &str,
    header: Header,
    write: impl FnOnce(&mut Vec<u8>),
    read: impl FnOnce(Pdu),
) {
    let envelope = Envelope::new(&key(entry).unwrap());
    let mut datagram = bytes(&entry[field]);
    let mut sealed = Vec::new();
    envelope.seal(&header, datagram[44..56].try_into().unwrap(), &mut sealed, write);
    assert_eq!(hex::encode(sealed), entry[field]);

    let (opened, pdu) = envelope.open(&mut datagram).unwrap();
    assert_eq!(opened, header);
    read(pdu);
}

#[test]
fn keys() {
    for entry in entries("keys") {
        let key = key(&entry).unwrap();
        let decoded = json!({
            "key": entry["key"],
            "auth": key.auth.name(),
            "format": key.format,
            "key_id": key.id.to_string(),
            "secret_hex": hex::encode(key.secret()),
            "quotas": {
                "rate_buckets_max": key.quotas.buckets,
                "latency_services_max": key.quotas.services,
                "metrics_labels_max": key.quotas.labels,
                "latency_buffer_size_max": key.quotas.buffer_size,
                "dedup_ttl_ms_max": key.quotas.horizon_ms,
                "rate_window_size_ms_max": key.quotas.window_ms,
            },
        });
        assert_eq!(decoded, entry);
        assert_eq!(format!("{key:?}"), format!("ApiKey {{ id: {}, .. }}", key.id));
    }
}

#[test]
fn invalid_keys() {
    for entry in entries("invalid_keys") {
        let expected = match entry["why"].as_str().unwrap() {
            "checksum" | "Bech32m checksum" => KeyError::Checksum,
            "mixed case" => KeyError::Encoding,
            "unknown prefix" => KeyError::Prefix,
            "payload length" => KeyError::Length,
            "format byte 0" | "format byte 3" => KeyError::Format,
            _ => KeyError::KeyQuotas,
        };
        assert_eq!(key(&entry).unwrap_err(), expected, "{entry}");
    }
}

#[test]
fn ids() {
    for entry in entries("bucket_ids") {
        assert_eq!(resource(&entry).id.to_string(), entry["id_hex"]);
    }
    for entry in entries("tracker_ids") {
        assert_eq!(tracker(&entry).id.to_string(), entry["id_hex"]);
    }
}

#[test]
fn exchanges() {
    for entry in entries("exchanges") {
        let asked = Blocks {
            guards: list(&entry["guards"], |g| Guard::new(tracker(g), number(&g["threshold_ms"]))),
            resources: list(&entry["resources"], resource),
        };
        let request =
            Request { blocks: asked.clone(), label: bytes(&entry["label_hex"]), operation: None };
        let ttl = number(&entry["dedup_ttl_ms"]);
        let write = |out: &mut _| Pdu::write_request(&request, ttl, out);
        both_ways(&entry, "request_hex", client_header(&entry), write, |pdu| {
            let mut read = Request::default();
            pdu.read_request(protocol(&entry), &mut read).unwrap();
            assert_eq!((&read, pdu.dedup_ttl_ms), (&request, ttl));
        });

        let response = &entry["response"];
        let usages = asked.resources.iter().enumerate().map(|(i, resource)| {
            resource.answer(number(&response["actual_rates"][i]), number(&response["deficits"][i]))
        });
        let mut answer = Response::new(asked.guards.clone(), usages.collect());
        for (i, block) in answer.guards.iter_mut().enumerate() {
            block.latency_ms = number(&response["current_latencies_ms"][i]);
        }
        let header = Header {
            sender: response["server_id"].as_str().unwrap().parse().unwrap(),
            keep_port: response["keep_port"] == true,
            ..client_header(&entry)
        };
        let write = |out: &mut _| Pdu::write_response(&answer, out);
        both_ways(&entry, "response_hex", header, write, |pdu| {
            let mut read = Response::default();
            pdu.read_response(protocol(&entry), &mut read).unwrap();
            assert_eq!(
                read.judge(&Request::new(asked.guards.clone(), asked.resources.clone())).unwrap()
                    == Verdict::Granted,
                response["granted"]
            );
            assert_eq!(read, answer);
        });
    }
}

#[test]
fn reports() {
    for entry in entries("reports") {
        let sample =
            |s: &Value| Sample { tracker: tracker(s), observed_ms: number(&s["observed_ms"]) };
        let samples = list(&entry["samples"], sample);
        let write = |out: &mut _| Pdu::write_report(&samples, out);
        both_ways(&entry, "datagram_hex", client_header(&entry), write, |pdu| {
            let mut read = Vec::new();
            pdu.read_report(protocol(&entry), &mut read).unwrap();
            assert_eq!(read, samples);
        });
    }
}

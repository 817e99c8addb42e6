//! What a primary says of itself.

use std::collections::HashMap;

use ratelimitly_proto::{Description, Id};
use ratelimitly_server::unix_ms;
use redis::{Connection, InfoDict, Value, from_redis_value_ref};

use crate::address::Node;

const NOTABLE_SKEW_S: u64 = 5;

/// Which process it is, and how it could lose counts.
pub(crate) fn describe(connection: &mut Connection, store_ms: u64) -> Description {
    let skew_s = unix_ms().abs_diff(store_ms) / 1000;
    let mut warnings = Vec::from_iter((skew_s >= NOTABLE_SKEW_S).then(|| {
        format!("the store's clock, which says when a period ends, is {skew_s} s off the server's")
    }));
    let Ok(info) = redis::cmd("INFO").query::<InfoDict>(connection) else {
        warnings.push(
            "the store refuses INFO, so it may evict keys or keep nothing on disk unnoticed".into(),
        );
        return Description { warnings, ..Description::default() };
    };
    let policy = info.get::<String>("maxmemory_policy").unwrap_or_default();
    if policy != "noeviction" && info.get("maxmemory") != Some(0u64) {
        warnings.push(format!(
            "the store may evict keys when it is full ({policy}), which forgets quotas; set maxmemory-policy noeviction"
        ));
    }
    if info.get("aof_enabled") == Some(0) {
        let settings = redis::cmd("CONFIG")
            .arg("GET")
            .arg("save")
            .query::<HashMap<String, String>>(connection);
        let loss = match settings.is_ok_and(|it| it.values().all(String::is_empty)) {
            true => "keeps nothing on disk, so its restart resets every count",
            false => {
                "keeps at most snapshots on disk, so a crash loses all that was counted since the last"
            }
        };
        warnings.push(format!("the store {loss}; set appendonly yes"));
    }
    let primary = info.get::<String>("run_id").map(|run_id| Id::of(&run_id));
    Description { primary, warnings, ..Description::default() }
}

/// The nodes that serve its Cluster's slots, with their replicas. Empty if it is in none.
pub(crate) fn cluster_nodes(connection: &mut Connection, asked: &Node) -> Vec<Node> {
    let ranges: Vec<Vec<Value>> =
        redis::cmd("CLUSTER").arg("SLOTS").query(connection).unwrap_or_default();
    let read = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        Some(asked.peer(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?))
    };
    let mut nodes: Vec<_> = ranges.iter().flatten().filter_map(read).collect();
    nodes.sort();
    nodes.dedup();
    nodes
}

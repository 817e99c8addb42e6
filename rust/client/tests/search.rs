//! The search list, against a name server on loopback.

use std::net::{Ipv4Addr, UdpSocket};
use std::thread;

use hickory_resolver::proto::op::{Message, ResponseCode};
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use ratelimitly_client::{Discovery, ServerList};
use ratelimitly_common::Servers;

/// Looks up `rl.x` through a name server that has it under `.good.test`, and answers `code` otherwise.
async fn look_up(code: ResponseCode, names: &[&str]) -> Result<String, String> {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let resolvers = vec![socket.local_addr().unwrap()];
    thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((size, client)) = socket.recv_from(&mut buffer) {
            let mut message = Message::from_vec(&buffer[..size]).unwrap().into_response();
            let query = message.queries[0].clone();
            if !query.name().to_lowercase().to_ascii().ends_with(".good.test.") {
                message.metadata.response_code = code;
            } else if query.query_type() == RecordType::A {
                let address = RData::A(Ipv4Addr::new(127, 0, 0, 2).into());
                message.add_answer(Record::from_rdata(query.name().clone(), 60, address));
            }
            socket.send_to(&message.to_vec().unwrap(), client).unwrap();
        }
    });
    let names = names.iter().map(|name| name.to_string()).collect();
    let servers = Servers::Named { host: "rl.x".into(), port: 7080, names, resolvers };
    let found = Discovery::new(&servers)?.look_up(&ServerList::default()).await?;
    Ok(found.servers.to_string())
}

#[tokio::test]
async fn servfail_and_no_such_name_lead_on_to_the_next_domain() {
    for code in [ResponseCode::ServFail, ResponseCode::NXDomain] {
        let found = look_up(code, &["rl.x.bad.test.", "rl.x.good.test.", "rl.x."]).await;
        assert_eq!(found.as_deref(), Ok("127.0.0.2:7080"));
    }
}

#[tokio::test]
async fn another_failure_ends_the_search_unless_it_is_of_the_name_as_written() {
    let refused = |names| look_up(ResponseCode::Refused, names);
    assert!(refused(&["rl.x.bad.test.", "rl.x.good.test."]).await.unwrap_err().contains("Refused"));
    assert_eq!(refused(&["rl.x.", "rl.x.good.test."]).await.as_deref(), Ok("127.0.0.2:7080"));
}

//! The official Rust client, as an independent peer, finds the server through dnsmasq and uses it.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ratelimitly::{Client, Decision, LatencyTracker, RequestPolicy, Resource};
use ratelimitly_proto::{
    Action, ApiKey, Auth, Effect, Envelope, Header, Id, Operation, Pdu, Rate, Request, RequestId,
};
use ratelimitly_server::{Clock, Decider, Listener, Stamp};

struct Dnsmasq(Child, SocketAddr);

impl Dnsmasq {
    /// `None` if something else took the port first.
    fn start(server: SocketAddr) -> Option<Self> {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let child = Command::new("dnsmasq")
            .env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()))
            .args([
                "--no-daemon",
                "--conf-file=/dev/null",
                "--no-resolv",
                "--no-hosts",
                "--bind-interfaces",
            ])
            .args([
                "--listen-address=127.0.0.1",
                "--local=/test/",
                "--host-record=s-7.rl.test,127.0.0.1",
            ])
            .arg(format!("--port={}", address.port()))
            .arg(format!("--srv-host=_ratelimitly._udp.rl.test,s-7.rl.test,{}", server.port()))
            .stderr(Stdio::piped())
            .spawn();
        let mut dnsmasq = Self(child.expect("dnsmasq must be installed"), address);
        let mut lines = BufReader::new(dnsmasq.0.stderr.as_mut().unwrap()).lines();
        lines.any(|line| line.unwrap().contains("started")).then_some(dnsmasq)
    }
}

impl Drop for Dnsmasq {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn put_override(key: &str, server: SocketAddr, effect: Effect) {
    let action = Action::Override { effect, for_ms: 60_000, note: String::new() };
    let bucket =
        ratelimitly_proto::Resource::new(b"checkout", Rate { limit: 5, window_ms: 3_600_000 }, 0);
    let id = Id::of(&format!("{effect:?}"));
    let request =
        Request { operation: Some(Operation { id, action }), ..Request::new(vec![], vec![bucket]) };
    let unix_ms = Clock::resume(Stamp::default()).now().unix_ms;
    let header = Header { sender: 42, request_id: RequestId(id.0), unix_ms, keep_port: false };
    let (envelope, mut datagram) =
        (Envelope::new(&ApiKey::parse(key.as_bytes()).unwrap()), Vec::new());
    envelope.seal(&header, &[0; 12], &mut datagram, |out| Pdu::write_request(&request, 0, out));
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    socket.send_to(&datagram, server).and_then(|_| socket.recv(&mut [0; 1200])).unwrap();
}

async fn limits_and_sheds(auth: Auth) {
    let key = ApiKey::spell_local(auth, 42, &[5; 32]);
    let decider = Decider::new(vec![ApiKey::parse(key.as_bytes()).unwrap()], None, 7);
    let listener = Listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = listener.local_addr();
    let dns = (0..5).find_map(|_| Dnsmasq::start(address)).expect("dnsmasq did not start");
    std::thread::spawn(move || listener.serve(&decider, Clock::resume(Stamp::default())));

    let policy = RequestPolicy::builder().unit(Duration::from_millis(600)).build().unwrap();
    let builder = Client::builder(key.parse().unwrap()).service_domain("rl.test").unwrap();
    let client = builder.dns_server(dns.1).request_policy(policy).build().await.unwrap();

    let checkout = Resource::new("checkout", Duration::from_secs(3600), 5).unwrap();
    for (decision, used, deficit) in
        [(Decision::Granted, 2, 0), (Decision::Granted, 4, 0), (Decision::Rejected, 4, 1)]
    {
        let request =
            client.request().metrics_label("label").unwrap().consume(&checkout, 2).unwrap();
        let response = request.send().await.unwrap();
        let result = &response.resource_results()[0];
        assert_eq!(
            (response.decision(), result.actual_rate(), result.tokens_deficit()),
            (decision, used, deficit)
        );
        assert_eq!(response.selected_server_id(), Some(7));
    }

    // Under a control, the reply has a trailer.
    for (effect, decision) in
        [(Effect::Block, Decision::Rejected), (Effect::Allow, Decision::Granted)]
    {
        put_override(&key, address, effect);
        let response = client.request().consume(&checkout, 1).unwrap().send().await.unwrap();
        assert_eq!(response.decision(), decision);
    }

    let inventory = LatencyTracker::builder("inventory").sample_ttl(Duration::from_secs(60));
    let inventory = inventory.max_samples(8).min_samples(1).build().unwrap();
    client.report_latency(&inventory, Duration::from_millis(250)).await.unwrap();
    for (threshold, decision) in [(250, Decision::Rejected), (251, Decision::Granted)] {
        let request = client.request().guard(&inventory, Duration::from_millis(threshold)).unwrap();
        let response = request.send().await.unwrap();
        assert_eq!(response.decision(), decision);
        assert_eq!(response.guard_results()[0].current_latency(), Duration::from_millis(250));
    }
}

#[tokio::test]
async fn with_an_aes_key() {
    limits_and_sheds(Auth::Aes).await;
}

#[tokio::test]
async fn with_a_cookie_key() {
    limits_and_sheds(Auth::Cookie).await;
}

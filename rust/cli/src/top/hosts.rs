//! Asking each host for its lists.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use ratelimitly_host::{Busiest, Memory, Moment};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use crate::Usage;
use crate::input::Input;
use crate::nginx::{self, Nginx};

const PATIENCE: Duration = Duration::from_secs(2);

pub struct Hosts {
    local: Option<(String, Nginx)>,
    urls: Vec<Uri>,
    agent: Agent,
}

#[derive(Default)]
pub struct Answers {
    /// The sum of those that have answered.
    pub busiest: Busiest,
    pub answered: usize,
    /// A line for each of the others.
    pub failures: Vec<String>,
}

impl Hosts {
    pub fn new(names: &[String], prefix: Option<PathBuf>) -> Result<Self> {
        let (mut local, mut urls) = (None, Vec::new());
        for name in IndexSet::<_>::from_iter(names) {
            if name.contains("://") {
                let url = name.parse().ok();
                let url =
                    url.filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
                urls.push(url.ok_or(Usage("a URL must be like http://10.0.0.5:8081/top"))?);
            } else {
                let input = Input { file: name.into(), prefix: prefix.clone() };
                // Root goes on as the user of the first.
                ensure!(local.is_none(), Usage("give one FILE, and a URL for each other nginx"));
                local = Some((name.clone(), Nginx::of(&input)?));
            }
        }
        #[allow(
            deprecated,
            reason = "the store's TLS uses ring too, which needs only a C compiler"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder().timeout_global(Some(PATIENCE)).proxy(None);
        Ok(Self { local, urls, agent: config.tls_config(tls.build()).build().into() })
    }

    /// nginx is looked for each time, since it may have been restarted.
    pub fn ask(&self) -> Answers {
        let mut answers = Answers::default();
        if let Some((name, nginx)) = &self.local {
            let read = |memory: Memory| nginx::without_signals(|| memory.busiest(Moment::now()));
            answers.add(name, nginx.memory().and_then(read));
        }
        thread::scope(|scope| {
            let agent = &self.agent;
            let asked: Vec<_> =
                self.urls.iter().map(|url| (url, scope.spawn(move || fetch(agent, url)))).collect();
            for (url, asking) in asked {
                answers.add(&without_secrets(url), asking.join().expect("asking does not panic"));
            }
        });
        answers
    }
}

impl Answers {
    fn add(&mut self, host: &str, answer: Result<Busiest>) {
        match answer {
            Ok(busiest) => {
                self.busiest.merge(busiest);
                self.answered += 1;
            }
            Err(error) => self.failures.push(format!("{host} does not answer: {error:#}")),
        }
    }
}

fn fetch(agent: &Agent, url: &Uri) -> Result<Busiest> {
    let body = agent.get(url).call()?.body_mut().read_to_vec()?;
    // serde's message could quote the body.
    serde_json::from_slice(&body).ok().context("what it serves there is not top()")
}

/// With neither its password nor its query.
fn without_secrets(url: &Uri) -> String {
    let host = url.authority().and_then(|all| all.as_str().rsplit('@').next());
    format!("{}{}", host.unwrap_or_default(), url.path())
}

//! Exchanges with the servers for a command, which can simply wait.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use rand::RngExt;
use rand::rngs::StdRng;
use ratelimitly_client::{Connection, Transport};
use ratelimitly_common::{Cause, ConnectionConfig};
use ratelimitly_proto::{Action, Id, Operation, Progress, Request, Resource, Response};

use crate::{dns, terminal};

/// A read charges nothing and an operation takes effect once, so either can simply be sent again.
const TRIES_TO_READ: usize = 3;
const TRIES_TO_CHANGE: usize = 8;
const PAUSE: Duration = Duration::from_millis(50);
const SAVED_WITHIN: Duration = Duration::from_secs(5);
/// A server that has just started waits until this host's clock has passed its start.
const TAKEN_WITHIN: Duration = Duration::from_secs(35);

pub struct Servers {
    transport: Transport,
    connection: Connection,
}

impl Servers {
    pub fn find(config: &Arc<ConnectionConfig>) -> Result<Self> {
        let servers = dns::look_up(&config.servers)?.servers;
        Ok(Self {
            transport: Transport::default(),
            connection: Connection::new(config.clone(), servers, None),
        })
    }

    pub fn read(&mut self, resource: Resource) -> Result<Response> {
        let resources = vec![Resource { tokens: 1, ..resource }, Resource::never_granted()];
        self.ask(&Request::new(Vec::new(), resources), TRIES_TO_READ)
            .map_err(|cause| anyhow!(explain(cause)))
    }

    /// Returns once any effect is in the state file.
    pub fn operate(&mut self, action: Action, resource: Option<Resource>) -> Result<Response> {
        let (began, has_effect) = (Instant::now(), action.has_effect());
        let operation = Some(Operation { id: Id(rand::make_rng::<StdRng>().random()), action });
        let request =
            Request { operation, ..Request::new(Vec::new(), resource.into_iter().collect()) };
        // Later answers show the bucket as it is by then.
        let mut first = None;
        loop {
            let response = match self
                .ask(&request, if has_effect { TRIES_TO_CHANGE } else { TRIES_TO_READ })
            {
                Ok(response) => response,
                Err(cause) if has_effect => bail!(
                    "{}. It may have taken effect, so peek before you repeat it",
                    explain(cause)
                ),
                Err(cause) => bail!(explain(cause)),
            };
            match response.progress {
                Progress::Later if began.elapsed() > TAKEN_WITHIN => {
                    bail!("nothing was changed, because the server is too busy")
                }
                Progress::Unsaved if began.elapsed() > SAVED_WITHIN => {
                    terminal::eprint(
                        "warning: it has taken effect, but the server has not saved it yet; see its log",
                    );
                    return Ok(first.unwrap_or(response));
                }
                Progress::Unsaved => first = first.or(Some(response)),
                Progress::Later => {}
                _ => return Ok(first.unwrap_or(response)),
            }
            sleep(PAUSE);
        }
    }

    fn ask(&mut self, request: &Request, tries: usize) -> Result<Response, Cause> {
        (1..tries)
            .fold(self.ask_once(request), |answer, _| answer.or_else(|_| self.ask_once(request)))
    }

    fn ask_once(&mut self, request: &Request) -> Result<Response, Cause> {
        let mut call = self.transport.new_call();
        call.request.clone_from(request);
        self.transport.submit(&self.connection, call)?;
        self.transport.flush();
        let mut answer = None;
        loop {
            self.transport
                .collect(|call| answer = Some(call.outcome.map(|_| call.response.clone())));
            match answer {
                Some(answer) => return answer,
                None if !self.transport.is_running() => return Err(Cause::NotRunning),
                None => sleep(Duration::from_millis(1)),
            }
        }
    }
}

fn explain(cause: Cause) -> String {
    format!("{}: {}", cause.name(), cause.text())
}

//! Where a control goes: to the servers, or into the memory of a running nginx.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use jiff::Timestamp;
use ratelimitly_host::{Host, Moment};
use ratelimitly_proto::{Action, Progress, Resource, Response, Status};
use ratelimitly_store::{apply, in_force};

use super::servers::Servers;
use crate::input::{Input, Loaded, NO_KEY};
use crate::nginx::{self, Nginx};

#[derive(Args)]
pub struct Place {
    #[command(flatten)]
    pub input: Input,
    /// For embedded counts: the pid file of an nginx that has not loaded FILE, such as a gateway
    #[arg(long, value_name = "PATH")]
    pid_file: Option<PathBuf>,
}

pub enum Store {
    Embedded(Box<Host>),
    Servers { servers: Box<Servers>, is_our_own: bool },
}

impl Store {
    pub fn open(Place { input, pid_file }: &Place, loaded: &Loaded) -> Result<Self> {
        let store = loaded.config.store.as_ref().context(NO_KEY)?;
        Ok(match store.connection() {
            Some(_) if pid_file.is_some() => {
                bail!("--pid-file is for embedded counts, and those of this file are on a server")
            }
            Some(config) => Self::Servers {
                servers: Servers::find(config)?.into(),
                is_our_own: store.is_our_own(),
            },
            None => {
                let named = pid_file.clone().map(Nginx::PidFile);
                let host = Host::join(&named.map_or_else(|| Nginx::of(input), Ok)?.memory()?);
                host.note_leaving();
                Self::Embedded(host.into())
            }
        })
    }

    /// A plain bucket is read in the vendor's way first, which any server answers.
    pub fn read(&mut self, resource: Resource) -> Result<Response> {
        if let Self::Servers { servers, is_our_own } = self
            && resource.terms.is_none()
            && resource.rate.limit > 0
        {
            let response = servers.read(resource)?;
            if !*is_our_own || response.usages[0].status.is_none() {
                return Ok(response);
            }
        }
        self.operate(Action::Read, Some(resource))
    }

    /// A mistyped `period_start` would name a count of its own, which a control would put in place of the real one.
    pub fn check_period(&mut self, resource: Resource) -> Result<()> {
        let Some(periods) = resource.periods() else { return Ok(()) };
        let stored = self.send(Action::Read, Some(Resource::by_id(resource.id, 0)))?;
        let status = stored.usages[0].status.filter(|status| status.is_quota());
        let Some(Status { end_s, .. }) = status else { return Ok(()) };
        ensure!(
            periods.ending_at(end_s).end_s == end_s,
            "this quota is being counted until {}, but the period_start that was given has no period \
             that ends then; correct it, or name the quota with --id {}",
            Timestamp::from_second(end_s.into())?,
            resource.id
        );
        Ok(())
    }

    pub fn operate(&mut self, action: Action, resource: Option<Resource>) -> Result<Response> {
        let response = self.send(action, resource)?;
        match response.progress {
            Progress::Full => {
                bail!("nothing was changed, because there is no room for another quota or override")
            }
            Progress::Unknown => {
                bail!(
                    "nothing is counted under this ID now, so its size is unknown; name a zone's bucket with --zone"
                )
            }
            _ => Ok(response),
        }
    }

    fn send(&mut self, action: Action, resource: Option<Resource>) -> Result<Response> {
        Ok(match self {
            Self::Embedded(host) => nginx::without_signals(|| in_memory(host, &action, resource))?,
            Self::Servers { servers, is_our_own } => {
                ensure!(
                    *is_our_own,
                    "the RateLimitly service can only be read, with --zone or --bucket; controls need server to be \
                     embedded, or the address of a `ratelimitly serve`"
                );
                servers.operate(action, resource)?
            }
        })
    }
}

fn in_memory(host: &Host, action: &Action, resource: Option<Resource>) -> Response {
    let (mut response, now) = (Response::default(), Moment::now());
    if let Some(resource) = resource {
        let memory = &mut host.lock(now);
        let applied = apply(memory, action, &resource);
        (response.progress, response.usages) = (applied.progress, vec![applied.usage]);
        response.in_force.extend(in_force(memory, resource.id));
    } else if *action == (Action::List { after: None }) {
        host.controlled_buckets(now)
            .into_iter()
            .for_each(|id| response.in_force.extend(in_force(&host.lock(now), id)));
    }
    response
}

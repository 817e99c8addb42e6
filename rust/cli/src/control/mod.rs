//! `peek`, `reset`, `grant`, `override` and `overrides`: looking at one client's count, and changing it.

mod bucket;
pub mod report;
mod servers;
mod store;

use anyhow::{Result, ensure};
use clap::Args;
use ratelimitly_config::parse_long_duration;
use ratelimitly_proto::{Action, Effect, Resource, Response};

use crate::{Usage, terminal};
use bucket::{Bucket, Needs};
pub use store::Place;
use store::Store;

/// The `FILE BUCKET` of each command.
#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    bucket: Bucket,
}

#[derive(Args)]
pub struct Grant {
    #[command(flatten)]
    target: Target,
    /// How many tokens to add
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
}

#[derive(Args)]
#[command(mut_arg("rate", |rate| rate.help(
    "Hold it to this rate in place of its own; with --bucket, the first --rate is the bucket's own"
)))]
pub struct Override {
    #[command(flatten)]
    target: Target,
    /// Refuse all its requests
    #[arg(long)]
    block: bool,
    /// Refuse none of its requests
    #[arg(long)]
    allow: bool,
    /// End its override now
    #[arg(long, conflicts_with_all = ["duration", "note"])]
    clear: bool,
    /// How long the override lasts, such as 30m or 7d
    #[arg(long = "for", value_name = "DURATION", required_unless_present = "clear")]
    #[arg(value_parser = |text: &str| parse_long_duration(text.as_bytes()).map_err(|it| format!("must be {it}")))]
    duration: Option<u64>,
    /// Why, in up to 200 bytes, for the server's log and the list of overrides
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    note: Option<String>,
}

impl Target {
    pub fn peek(&self) -> Result<()> {
        let (mut store, resource) = self.open(Needs::Size)?;
        self.report(resource, &store.read(resource)?)
    }

    pub fn reset(&self) -> Result<()> {
        self.control(Action::Reset, Needs::Name, 0)
    }

    fn control(&self, action: Action, needs: Needs, tokens: u32) -> Result<()> {
        let (mut store, resource) = self.open(needs)?;
        self.report(resource, &store.operate(action, Some(Resource { tokens, ..resource }))?)
    }

    fn open(&self, needs: Needs) -> Result<(Store, Resource)> {
        self.bucket.validate()?;
        let loaded = self.place.input.load(false)?;
        let resource = self.bucket.resource(&loaded.config, needs)?;
        let mut store = Store::open(&self.place, &loaded)?;
        store.check_period(resource)?;
        Ok((store, resource))
    }

    fn report(&self, resource: Resource, response: &Response) -> Result<()> {
        let id = self.bucket.is_a_zones().then(|| format!("id        {}", resource.id));
        Ok(report::bucket(resource, response)
            .into_iter()
            .chain(id)
            .try_for_each(terminal::print)?)
    }
}

impl Grant {
    pub fn run(&self) -> Result<()> {
        self.target.control(Action::Grant, Needs::Size, self.tokens)
    }
}

impl Override {
    pub fn run(mut self) -> Result<()> {
        let rate = self.target.bucket.take_other_rate();
        let chosen = [self.block, self.allow, rate.is_some(), self.clear];
        ensure!(
            chosen.iter().filter(|&&is_given| is_given).count() == 1,
            Usage(
                "give one of --block, --allow, --rate and --clear; --bucket takes a --rate of its own first"
            )
        );
        let note = self.note.unwrap_or_default();
        ensure!(note.len() <= Action::MAX_NOTE, Usage("--note may have at most 200 bytes"));
        let effect =
            rate.map_or(if self.block { Effect::Block } else { Effect::Allow }, Effect::Rate);
        let action = self.duration.map_or(Action::ClearOverride, |for_ms| Action::Override {
            effect,
            for_ms,
            note,
        });
        self.target.control(action, Needs::Name, 0)
    }
}

pub fn list(place: &Place) -> Result<()> {
    let mut store = Store::open(place, &place.input.load(false)?)?;
    let mut after = None;
    loop {
        let page = store.operate(Action::List { after }, None)?.in_force;
        let Some(last) = page.last() else { break };
        after = Some(last.bucket);
        page.iter().try_for_each(|each| terminal::print(report::listed(each)))?;
    }
    if after.is_none() {
        terminal::eprint("no override or ban is in force");
    }
    Ok(())
}

//! From a scope and a request's variables to a plan.

use ratelimitly_config::{Config, Renderer, Variable, Variables};
use ratelimitly_engine::{Ask, Plan, State};
use ratelimitly_proto::{Guard, Rate, Request, Resource, Tracker};

use crate::support::*;

type Values<'a> = &'a [(&'a str, &'a str)];

struct Named<'a>(&'a Config, Values<'a>);

impl Variables for Named<'_> {
    fn append(&mut self, slot: usize, out: &mut Vec<u8>) {
        let name = match &self.0.variables[slot] {
            Variable::Named(name) => name.clone(),
            Variable::Capture(number) => format!("capture {number}"),
        };
        out.extend(self.1.iter().filter(|value| value.0 == name).flat_map(|value| value.1.bytes()));
    }
}

fn plan(config: &Config, values: Values) -> Plan {
    let mut plan = Plan::default();
    let mut renderer =
        Renderer { config, variables: Named(config, values), scratch: &mut Default::default() };
    // The second time, the scratch space and the plan are stale.
    renderer.plan(&config.scopes[0], &mut plan);
    renderer.plan(&config.scopes[0], &mut plan);
    plan
}

/// The first scope's request and the numbers of its items; or whether to deny, and why.
fn render(config: &Config, values: Values) -> Result<(Request, Vec<usize>), (bool, String)> {
    let plan = plan(config, values);
    let unusable = plan.items().iter().filter_map(|item| match &item.ask {
        Ask::Unusable { deny, why } => Some((*deny, why.clone())),
        _ => None,
    });
    if let Some(worst) = unusable.max() {
        return Err(worst);
    }
    let mut request = Request { label: plan.label.clone(), ..Request::default() };
    for item in plan.items() {
        match item.ask {
            Ask::Tokens { resource, .. } => request.blocks.resources.push(resource),
            Ask::Latency(guard) => request.blocks.guards.push(guard),
            _ => {}
        }
    }
    let open = (0..plan.items().len()).filter(|&item| plan.items()[item].state() == State::Open);
    Ok((request, open.collect()))
}

fn assert_bucket(template: &str, values: Values, expected: &str) {
    let text = format!(
        "ratelimitly_zone z 'bucket={template}' rate=1r/s; scope s {{ ratelimitly zone=z; }}"
    );
    let (request, _) = render(&file(&format!("{}{text}", BASE.0)).unwrap(), values).unwrap();
    let resource = Resource::new(expected.as_bytes(), Rate { limit: 1, window_ms: 1000 }, 1);
    assert_eq!(request.blocks.resources, [resource], "{template} with {values:?}");
}

#[test]
fn templates_keep_every_byte() {
    let values = [("a", "x\0y"), ("a_1", "$a"), ("capture 1", "one"), ("capture 9", "nine")];
    for (template, expected) in [
        ("\0$a\0", "\0x\0y\0"),
        ("$A|${A}_1|$a_1", "x\0y|x\0y_1|$a"),
        ("$12$9a", "one2ninea"),
        ("[$unset$2]", "[]"),
        ("{é} $a}", "{é} x\0y}"),
    ] {
        assert_bucket(template, &values, expected);
    }
}

#[test]
fn the_client_is_an_ipv4_address_or_an_ipv6_network() {
    for (address, client) in [
        ("192.0.2.1", "192.0.2.1"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("64:ff9b::c000:201", "192.0.2.1"),
        ("64:ff9b:1::c000:201", "64:ff9b:1::c000:201"),
        ("::1", "::/64"),
        ("2001:db8:1:2:3:4:5:6", "2001:db8:1:2::/64"),
        ("2001:db8:1:2::9", "2001:db8:1:2::/64"),
        ("2001:db8:1:3::9", "2001:db8:1:3::/64"),
        ("unix:", "unix:"),
    ] {
        assert_bucket(
            "a:$ratelimitly_client|$remote_addr",
            &[("remote_addr", address)],
            &format!("a:{client}|{address}"),
        );
    }
}

/// Item 0 is a zone and item 2 a guard, made wholly of variables; items 1 and 3 are fixed.
fn dynamic(zone: &str, scope: &str) -> Config {
    let text = format!(
        "ratelimitly_zone z bucket=$bucket$more rate=$rate cost=$cost local_rate=$local {zone};
         ratelimitly_tracker u service=$service; ratelimitly_guard i tracker=u threshold=$threshold;
         scope s {{ ratelimitly zone=z guard=i; ratelimitly zone=a guard=g; ratelimitly_label $label; {scope} }}"
    );
    file(&format!("{}{text}", BASE.0)).unwrap()
}

/// Usable values for [`dynamic`], but for `changes`.
fn values<'a>(changes: Values<'a>) -> Vec<(&'a str, &'a str)> {
    let usable = [
        ("bucket", "b"),
        ("more", "c"),
        ("rate", "5r/30s"),
        ("cost", "3"),
        ("service", "s\0"),
        ("threshold", "2"),
        ("label", "l\0"),
    ];
    usable
        .into_iter()
        .filter(|value| changes.iter().all(|change| change.0 != value.0))
        .chain(changes.iter().copied())
        .collect()
}

#[test]
fn renders_each_value_for_the_request() {
    let config = dynamic("", "");
    let (request, items) = render(&config, &values(&[])).unwrap();
    assert_eq!((&items[..], &request.label[..]), (&[0, 1, 2, 3][..], &b"l\0"[..]));
    assert_eq!(
        request.blocks.resources[0],
        Resource::new(b"bc", Rate { limit: 5, window_ms: 30_000 }, 3)
    );
    assert_eq!(
        request.blocks.guards[0],
        Guard::new(Tracker::new(b"s\0", config.trackers[1].settings), 2000)
    );
    assert_eq!(config.slots(&config.scopes[0]).len(), 8);

    let long = "x".repeat(1024);
    render(
        &config,
        &values(&[("bucket", &long[1..]), ("service", &long), ("label", &long[..256])]),
    )
    .unwrap();
    assert_eq!(render(&config, &values(&[("label", "")])).unwrap().0.label, b"");
}

#[test]
fn invalid_says_what_an_unusable_value_does() {
    let long = "x".repeat(1025);
    #[rustfmt::skip]
    let cases: [(Values, &[usize], &str); 9] = [
        (&[("bucket", &long[1..])], &[1, 2, 3], "the bucket of zone \"z\" is 1025 bytes; the limit is 1024"),
        (&[("bucket", ""), ("more", "")], &[1, 2, 3], "the bucket of zone \"z\""),
        (&[("rate", "5r/s\n")], &[1, 2, 3], "the rate of zone \"z\" is \"5r/s\\n\", not a rate"),
        (&[("cost", "0")], &[1, 2, 3], "the cost of zone \"z\" is \"0\""),
        (&[("cost", "1.5")], &[1, 2, 3], "the cost of zone \"z\" is \"1.5\""),
        (&[("service", "")], &[0, 1, 3], "the service of tracker \"u\" is empty"),
        (&[("service", &long)], &[0, 1, 3], "the service of tracker \"u\" is 1025 bytes"),
        (&[("threshold", "0ms")], &[0, 1, 3], "the threshold of guard \"i\" is \"0ms\""),
        (&[("label", &long[..257])], &[0, 1, 2, 3], "the label of scope \"s\" is 257 bytes; the limit is 256"),
    ];
    for (changes, kept, why) in cases {
        let render = |invalid| {
            render(&dynamic("", &format!("ratelimitly_invalid {invalid};")), &values(changes))
        };
        for (invalid, denies) in [("fail", false), ("deny", true)] {
            let (deny, message) = render(invalid).unwrap_err();
            assert_eq!(deny, denies);
            says(&message, why, "");
        }
        let (request, items) = render("skip").unwrap();
        assert_eq!(items, kept);
        assert_eq!(request.blocks.resources.len() + request.blocks.guards.len(), kept.len());
        assert_eq!(request.label.is_empty(), changes[0].0 == "label");
    }
}

#[test]
fn an_empty_variable_spoils_a_bucket_only_under_deny_or_skip_and_the_zone_has_the_last_word() {
    let render = |zone, scope| {
        render(&dynamic(zone, scope), &values(&[("more", "")])).map(|(_, items)| items)
    };
    assert_eq!(render("", ""), Ok(vec![0, 1, 2, 3]));
    assert_eq!(render("invalid=fail", "ratelimitly_invalid deny;"), Ok(vec![0, 1, 2, 3]));
    assert_eq!(render("invalid=skip", "ratelimitly_invalid deny;"), Ok(vec![1, 2, 3]));
    assert_eq!(
        render("invalid=deny", ""),
        Err((true, "the bucket of zone \"z\" holds an empty variable".into()))
    );
}

#[test]
fn a_denial_outranks_a_failure_before_or_after_it() {
    let values = values(&[("rate", ""), ("service", "")]);
    for config in
        [dynamic("invalid=deny", ""), dynamic("invalid=fail", "ratelimitly_invalid deny;")]
    {
        assert!(render(&config, &values).unwrap_err().0);
    }
}

#[test]
fn a_local_rate_that_is_absent_or_unusable_gives_way_to_the_rate() {
    let local_limits = |local| {
        let plan = plan(&dynamic("", ""), &values(&[("local", local)]));
        let limits = plan.items().iter().filter_map(|item| match item.ask {
            Ask::Tokens { local_rate, resource } => {
                Some(local_rate.map_or(resource.rate, |rate| rate.bucket).limit)
            }
            _ => None,
        });
        limits.collect::<Vec<_>>()
    };
    assert_eq!(local_limits("7r/s"), [7, 1]);
    assert_eq!(local_limits("0r/s"), [0, 1]);
    assert_eq!(local_limits("soon"), [5, 1]);
}

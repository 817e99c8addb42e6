//! Which name servers discovery asks, and under which names.

use std::net::{Ipv4Addr, SocketAddr};

use bstr::ByteSlice;
use resolv_conf::{ParseError, ScopedIp};

use crate::grammar;
use crate::problem::Problem;
use crate::value::Field;

const RESOLV_CONF: &str = "/etc/resolv.conf";
const MAX_SYSTEM_ENTRIES: usize = 16;

/// Name servers, and a warning for each entry that was passed over.
#[derive(Debug, Default)]
pub(crate) struct Resolvers {
    pub addresses: Vec<SocketAddr>,
    pub skipped: Vec<Problem>,
    /// Only the system's name servers come with one.
    pub search: Search,
}

/// `search` and `ndots` of `resolv.conf`, by which Kubernetes completes a service's name.
#[derive(Debug, Default)]
pub(crate) struct Search {
    domains: Vec<String>,
    ndots: usize,
}

impl Resolvers {
    /// Reads the arguments of nginx's `resolver`, whose host names we have no way to look up.
    pub fn read(field: &Field) -> Result<Self, Problem> {
        const OPTIONS: [&str; 4] = ["valid=", "ipv4=", "ipv6=", "status_zone="];
        let mut resolvers = Self::default();
        for item in field.items()? {
            let text = item.text()?;
            if !OPTIONS.iter().any(|option| text.starts_with_str(option)) {
                resolvers.add(item.parse(grammar::name_server));
            }
        }
        Ok(resolvers)
    }

    /// Like [`Self::read`], for our own setting, where every entry must be usable.
    pub fn read_strictly(field: &Field) -> Result<Self, Problem> {
        let resolvers = Self::read(field)?;
        match resolvers.skipped.first() {
            Some(problem) => Err(problem.clone()),
            None if resolvers.addresses.is_empty() => {
                Err(field.problem("needs at least one address"))
            }
            None => Ok(resolvers),
        }
    }

    /// The system's name servers, if there are none here.
    pub fn or_system(mut self) -> Self {
        if !self.addresses.is_empty() {
            return self;
        }
        // A host without the file has no usable entry, which has its own rule.
        let mut system = Self::from_resolv_conf(&std::fs::read(RESOLV_CONF).unwrap_or_default());
        self.skipped.append(&mut system.skipped);
        Self { skipped: self.skipped, ..system }
    }

    fn from_resolv_conf(text: &[u8]) -> Self {
        let (config, errors) =
            resolv_conf::Config::parse_with_errors(text.to_str_lossy().as_bytes());
        let domains = config.get_last_search_or_domain().map(|domain| domain.trim_matches('.'));
        let domains = domains.filter(|domain| !domain.is_empty()).map(String::from).collect();
        let search = Search { domains, ndots: config.ndots as usize };

        let mut resolvers = Self { search, ..Self::default() };
        for error in errors {
            if let ParseError::InvalidIp(index, _) = error {
                let place = format_args!("{RESOLV_CONF}:{}", index + 1);
                resolvers.skipped.push(Problem::new(place, "is not an IPv4 or IPv6 address"));
            }
        }
        for server in config.nameservers.into_iter().take(MAX_SYSTEM_ENTRIES) {
            resolvers.add(match server {
                ScopedIp::V6(_, Some(_)) => Err(Problem::new(
                    RESOLV_CONF,
                    format!("nameserver {server} names an interface"),
                )),
                plain => Ok(SocketAddr::new(plain.into(), 53)),
            });
        }
        if resolvers.addresses.is_empty() {
            resolvers.addresses.push((Ipv4Addr::LOCALHOST, 53).into());
        }
        resolvers
    }

    fn add(&mut self, entry: Result<SocketAddr, Problem>) {
        match entry {
            Ok(address) => self.addresses.push(address),
            Err(problem) => self.skipped.push(problem),
        }
    }
}

impl Search {
    /// The whole names that `host` may stand for, in the order in which the C library tries them.
    pub fn names_of(&self, host: &str) -> Vec<String> {
        if host.ends_with('.') {
            return vec![host.into()];
        }
        let mut names: Vec<_> =
            self.domains.iter().map(|domain| format!("{host}.{domain}.")).collect();
        let place = if host.matches('.').count() >= self.ndots { 0 } else { names.len() };
        names.insert(place, format!("{host}."));
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> (Vec<String>, Vec<String>) {
        let Resolvers { addresses, skipped, .. } = Resolvers::from_resolv_conf(text.as_bytes());
        (
            addresses.iter().map(|a| a.to_string()).collect(),
            skipped.iter().map(|p| p.to_string()).collect(),
        )
    }

    #[test]
    fn takes_both_families_in_file_order() {
        let text =
            "# nameserver 127.0.0.9\r\nsearch a\nnameserver\t::1 # six\r\n  nameserver 127.0.0.2";
        assert_eq!(read(text), (vec!["[::1]:53".into(), "127.0.0.2:53".into()], vec![]));
    }

    #[test]
    fn a_short_name_is_completed_as_the_c_library_would() {
        let names =
            |text: &str, host| Resolvers::from_resolv_conf(text.as_bytes()).search.names_of(host);
        let pod = "search shop.svc.test svc.test.\r\nnameserver junk\r\noptions ndots:5";
        assert_eq!(names(pod, "rl.dev"), ["rl.dev.shop.svc.test.", "rl.dev.svc.test.", "rl.dev."]);
        assert_eq!(names(pod, "rl.dev."), ["rl.dev."]);
        assert_eq!(names("domain a.test", "rl"), ["rl.a.test.", "rl."]);
        assert_eq!(names("domain a.test", "rl.b"), ["rl.b.", "rl.b.a.test."]);
        assert_eq!(names("search .", "rl"), ["rl."]);
    }

    #[test]
    fn takes_the_first_sixteen_addresses_and_warns_of_what_is_none() {
        let good: String = (1..=20).map(|n| format!("nameserver 127.0.0.{n}\n")).collect();
        let (addresses, skipped) = read(&format!("\nnameserver junk\n{good}"));
        assert_eq!((addresses.len(), &addresses[15][..]), (16, "127.0.0.16:53"));
        assert_eq!(skipped, ["/etc/resolv.conf:2: is not an IPv4 or IPv6 address"]);
    }

    #[test]
    fn a_comment_in_another_encoding_costs_no_line() {
        let resolvers =
            Resolvers::from_resolv_conf(b"search a.test # caf\xe9\nnameserver ::1 ;\xe9");
        assert_eq!(resolvers.search.names_of("rl"), ["rl.a.test.", "rl."]);
        assert_eq!(resolvers.addresses, ["[::1]:53".parse().unwrap()]);
    }

    #[test]
    fn skips_a_scoped_address_with_a_warning_and_falls_back_to_loopback() {
        let warning = "/etc/resolv.conf: nameserver fe80::1%eth0 names an interface";
        assert_eq!(
            read("\nnameserver fe80::1%eth0\n"),
            (vec!["127.0.0.1:53".into()], vec![warning.into()])
        );
        assert_eq!(read(""), (vec!["127.0.0.1:53".into()], vec![]));
    }
}

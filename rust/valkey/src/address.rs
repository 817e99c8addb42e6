//! Where the store is, and how to connect to one of its nodes.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use ratelimitly_proto::Id;
use redis::io::tcp::TcpSettings;
use redis::{
    Client, Connection, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, RedisResult,
    TlsCertificates,
};
use zeroize::Zeroizing;

/// A node that takes longer to connect or to answer is away.
const PATIENCE: Duration = Duration::from_secs(1);
const FORMS: &str = "must be redis://[USER@]HOST[:PORT][/DB] or \
    redis+sentinel://[USER@]HOST[:PORT],.../NAME[/DB], with rediss in place of redis for TLS";
const NO_PASSWORD: &str = "must hold no password, since anyone can read a process's arguments; \
    use --store-password-file or RATELIMITLY_STORE_PASSWORD";

pub struct Settings {
    pub address: Address,
    /// It has no braces, since it is a Cluster's hash tag.
    pub prefix: String,
    pub password: Option<Zeroizing<String>>,
    /// In PEM, in place of the system's.
    pub authorities: Option<Vec<u8>>,
}

/// A store's URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The Sentinels, or one primary, or some nodes of a Cluster.
    pub(crate) nodes: Vec<Node>,
    /// By which the Sentinels know the primary.
    pub(crate) name: Option<String>,
    pub is_tls: bool,
    pub user: Option<String>,
    database: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Node {
    pub host: String,
    pub port: u16,
}

impl Settings {
    pub(crate) fn key(&self, name: impl fmt::Display) -> String {
        format!("{{{}}}:{name}", self.prefix)
    }

    pub(crate) fn record_key(&self, id: Id) -> String {
        self.key(format_args!("b:{id}"))
    }

    pub(crate) fn connect(&self, node: &Node) -> RedisResult<Connection> {
        self.connect_with(node, self.credentials().set_db(self.address.database.into()))
    }

    /// Sentinels often have no password, although their primary has one.
    pub(crate) fn connect_to_sentinel(&self, node: &Node) -> RedisResult<Connection> {
        let mut connection = self.connect_with(node, RedisConnectionInfo::default())?;
        match redis::cmd("PING").exec(&mut connection) {
            Err(error) if error.code() == Some("NOAUTH") => {
                self.connect_with(node, self.credentials())
            }
            answer => answer.map(|()| connection),
        }
    }

    fn credentials(&self) -> RedisConnectionInfo {
        let user = self
            .address
            .user
            .iter()
            .fold(RedisConnectionInfo::default(), RedisConnectionInfo::set_username);
        self.password.iter().fold(user, |user, password| user.set_password(&**password))
    }

    fn connect_with(&self, node: &Node, login: RedisConnectionInfo) -> RedisResult<Connection> {
        let Node { host, port } = node.clone();
        let address = match self.address.is_tls {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        };
        let info = address
            .into_connection_info()?
            .set_redis_settings(login.set_skip_set_lib_name())
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = match self.authorities.clone() {
            Some(pem) => Client::build_with_tls(
                info,
                TlsCertificates { client_tls: None, root_cert: Some(pem) },
            ),
            None => Client::open(info),
        };
        let connection = client?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        connection.set_write_timeout(Some(PATIENCE))?;
        Ok(connection)
    }
}

/// No error repeats the text, which may hold a password.
impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.split_once("://").ok_or(FORMS)?;
        let (user, rest) =
            rest.rsplit_once('@').map_or((None, rest), |(user, rest)| (Some(user), rest));
        if user.is_some_and(|user| user.contains(':')) {
            return Err(NO_PASSWORD);
        }
        let (scheme, has_sentinels) =
            scheme.strip_suffix("+sentinel").map_or((scheme, false), |it| (it, true));
        let read = || {
            let decode = |text| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
            let mut parts = rest.trim_end_matches('/').split('/');
            let default_port = if has_sentinels { 26379 } else { 6379 };
            let address = Self {
                is_tls: ["redis", "rediss"].iter().position(|it| *it == scheme)? == 1,
                nodes: parts
                    .next()?
                    .split(',')
                    .map(|it| Node::parse(it, default_port))
                    .collect::<Option<_>>()?,
                name: if has_sentinels { Some(decode(parts.next()?)?) } else { None },
                database: parts.next().unwrap_or("0").parse().ok()?,
                user: user.map_or(Some(None), |user| decode(user).map(Some))?,
            };
            (parts.next().is_none() && !rest.contains(['?', '#'])).then_some(address)
        };
        read().ok_or(FORMS)
    }
}

/// Without the user, which may be a password that was put in its place.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.nodes.iter().map(Node::to_string).collect::<Vec<_>>().join(",");
        match &self.name {
            Some(name) => write!(f, "{name} of the Sentinels {nodes}"),
            None => f.write_str(&nodes),
        }
    }
}

impl Node {
    pub fn parse(text: &str, default_port: u16) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, default_port),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        let is_host = host.chars().all(|it| it.is_ascii_alphanumeric() || ".-_:".contains(it));
        (is_host && !host.is_empty() && port > 0).then(|| Self { host: host.into(), port })
    }

    /// A Cluster leaves out the host of a node that is on this one's.
    pub fn peer(&self, host: &str, port: u16) -> Self {
        Self { host: if host.is_empty() { &self.host } else { host }.into(), port }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[test]
fn a_url_is_read_or_refused() {
    let read = |text: &str| {
        let it = text.parse::<Address>()?;
        Ok(format!("{it} {} {:?} {}", it.is_tls, it.user, it.database))
    };
    for (text, expected) in [
        ("redis://a", Ok("a:6379 false None 0")),
        ("rediss://me%40x@[::1]:7/3", Ok("[::1]:7 true Some(\"me@x\") 3")),
        ("redis://[::1],b:1/", Ok("[::1]:6379,b:1 false None 0")),
        ("rediss+sentinel://a,b:1/main/2", Ok("main of the Sentinels a:26379,b:1 true None 2")),
        ("redis://:se/cret@a", Err(NO_PASSWORD)),
        ("redis://me:se@cret@a", Err(NO_PASSWORD)),
        ("redis://a?password=secret", Err(FORMS)),
        ("redis+sentinel://a", Err(FORMS)),
        ("redis://a/main", Err(FORMS)),
        ("redis://a:0", Err(FORMS)),
        ("http://a", Err(FORMS)),
        ("a:6379", Err(FORMS)),
    ] {
        assert_eq!(read(text), expected.map(String::from), "{text}");
    }
}

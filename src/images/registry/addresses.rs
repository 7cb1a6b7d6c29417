//! Which addresses may be called. A request chooses the registry, and the registry chooses the rest.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use url::Url;

/// Starts every refusal of an address.
pub(super) const REFUSED: &str = "kubegate does not call";

/// A host and port that may speak plain HTTP, and that a registry may send us to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct InsecureRegistry(String);

impl FromStr for InsecureRegistry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.rsplit_once(':').map(|(_, port)| port.parse::<u16>());
        match (port, Url::parse(&format!("http://{text}"))) {
            (Some(Ok(_)), Ok(url)) if !text.contains(['/', '\\', '@', '?', '#', '*']) => {
                Ok(Self(host_and_port(&url)))
            }
            _ => Err("expected HOST:PORT, such as registry.example:5000".to_owned()),
        }
    }
}

impl fmt::Display for InsecureRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl InsecureRegistry {
    pub(super) fn names(&self, url: &Url) -> bool {
        self.0 == host_and_port(url)
    }
}

pub(super) fn host_and_port(url: &Url) -> String {
    let (host, port) = (url.host_str(), url.port_or_known_default());
    format!("{}:{}", host.unwrap_or_default(), port.unwrap_or_default())
}

/// How far inside an address lies. Leave to call one scope covers those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Scope {
    Public,
    Private,
    Loopback,
}

impl Scope {
    /// `None` for link-local addresses, the clouds' metadata services, and what is not unicast.
    fn of(address: IpAddr) -> Option<Self> {
        let address = match address {
            IpAddr::V4(address) => return Self::of_v4(address),
            IpAddr::V6(address) => address,
        };
        let embedded = |high, low| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
        match address.segments() {
            [0, 0, 0, 0, 0, 0, 0, 1] => Some(Self::Loopback),
            // Mapped, compatible, NAT64 and 6to4 addresses lead to the IPv4 address inside.
            [0, 0, 0, 0, 0, 0 | 0xffff, high, low]
            | [0x64, 0xff9b, .., high, low]
            | [0x2002, high, low, ..] => Self::of_v4(embedded(high, low)),
            [0xfe80..=0xfebf | 0xff00.., ..] | [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => None,
            [0x2000..=0x3fff, ..] => Some(Self::Public),
            _ => Some(Self::Private),
        }
    }

    fn of_v4(address: Ipv4Addr) -> Option<Self> {
        match address.octets() {
            [0 | 224..=239 | 255, ..] | [169, 254, ..] => None,
            [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, 192] => None,
            [127, ..] => Some(Self::Loopback),
            [10 | 240.., ..] | [172, 16..=31, ..] | [192, 168, ..] => Some(Self::Private),
            [100, 64..=127, ..] | [198, 18 | 19, ..] => Some(Self::Private),
            _ => Some(Self::Public),
        }
    }

    /// The scope of `address`, which `host` stands for, if it is within this one.
    pub(super) fn admit(self, address: IpAddr, host: &str) -> Result<Self, String> {
        match Self::of(address) {
            Some(scope) if scope <= self => Ok(scope),
            Some(_) => Err(format!(
                "{REFUSED} a private address at a registry's word: allow it with --insecure-registry {host}"
            )),
            None => Err(format!(
                "{REFUSED} a link-local, metadata or multicast address"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_its_scope_however_it_is_spelled() {
        let barred = "169.254.169.254 2852039166 0xa9.254.1.1 [::ffff:169.254.169.254] [::a9fe:1] \
            [64:ff9b::a9fe:a9fe] [2002:a9fe:1::] [fe80::1] [fd00:ec2::254] 100.100.100.200 0.0.0.0 \
            [::] 224.0.0.1 [ff02::1] 255.255.255.255";
        let private = "10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 [fd12::1] [::ffff:10.0.0.1]";
        for (hosts, expected) in [
            (barred, None),
            ("127.1 [::1] [::ffff:127.0.0.1]", Some(Scope::Loopback)),
            (private, Some(Scope::Private)),
            ("192.0.2.1 172.32.0.1 [2001:db8::1]", Some(Scope::Public)),
        ] {
            for host in hosts.split(' ') {
                let url = Url::parse(&format!("https://{host}")).unwrap();
                let address = crate::net::address(&url).unwrap();
                for leave in [Scope::Public, Scope::Private, Scope::Loopback] {
                    let admitted = expected.filter(|scope| *scope <= leave);
                    assert_eq!(leave.admit(address, host).ok(), admitted, "{host}");
                }
            }
        }
    }

    #[test]
    fn the_flag_names_one_host_and_port() {
        let flag: InsecureRegistry = "Reg.example:80".parse().unwrap();
        assert!(flag.names(&"http://reg.example/v2/".parse().unwrap()));
        assert!(!flag.names(&"http://reg.example:81".parse().unwrap()));
        for text in ["reg", "http://reg:1", "reg:1/a", "u@reg:1", "*:1", "[::1]"] {
            assert!(text.parse::<InsecureRegistry>().is_err(), "{text}");
        }
    }
}

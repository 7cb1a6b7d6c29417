//! Listeners, TLS, limits on clients, and outbound HTTP connections.

pub(crate) mod connector;
pub(crate) mod limits;
mod no_proxy;
pub(crate) mod pool;
pub(crate) mod proxy_url;
pub(crate) mod server;
pub(crate) mod shards;
pub(crate) mod tls;

use url::{Host, Url};

/// The message of the innermost error. The outer ones only name libraries.
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// Whether `url` names this machine.
pub(crate) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        _ => address(url).is_some_and(|address| address.is_loopback()),
    }
}

/// The host, if it is an IP address.
pub(crate) fn address(url: &Url) -> Option<std::net::IpAddr> {
    match url.host()? {
        Host::Domain(_) => None,
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.to_canonical()),
    }
}

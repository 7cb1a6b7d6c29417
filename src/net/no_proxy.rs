//! `NO_PROXY`, as Go and so kubectl read it.
//!
//! hyper-util's matcher follows curl, which has no ports and lets `.example.com` cover
//! `example.com`.

use std::net::IpAddr;

use ipnet::IpNet;
use url::Url;

/// Whether `server` is to be reached directly. `list` is the variable's value.
pub(super) fn exempts(list: &str, server: &Url) -> bool {
    let mut entries = list.split(',').map(|entry| entry.trim().to_lowercase());
    super::is_loopback(server) || entries.any(|entry| covers(&entry, server))
}

fn covers(entry: &str, server: &Url) -> bool {
    let address = super::address(server);
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let (host, port) = match entry.rsplit_once(':') {
        // A bare IPv6 address has colons of its own.
        Some((host, port)) if entry.parse::<IpAddr>().is_err() => (host, port),
        _ => (entry, ""),
    };
    if !port.is_empty() && port.parse().ok() != server.port_or_known_default() {
        return false;
    }
    if let Ok(listed) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
        return address == Some(listed.to_canonical());
    }
    entry == "*" || server.domain().is_some_and(|name| is_within(name, host))
}

/// `example.com` covers itself and its subdomains; `.example.com` and `*.example.com` only those.
fn is_within(name: &str, pattern: &str) -> bool {
    let subdomains_of = pattern.strip_prefix("*.").or(pattern.strip_prefix('.'));
    match name.strip_suffix(subdomains_of.unwrap_or(pattern)) {
        Some("") => subdomains_of.is_none(),
        Some(rest) => !pattern.is_empty() && rest.ends_with('.'),
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_is_read_as_go_reads_it() {
        for (list, server, expected) in [
            ("", "api.example", false),
            (",", "api.example.", false),
            ("", "localhost:6443", true),
            ("", "127.8.0.1", true),
            ("", "[::1]:6443", true),
            ("*", "api.example", true),
            ("a, *", "192.0.2.1", true),
            ("example", "api.example", true),
            ("other, API.Example ", "api.EXAMPLE:6443", true),
            ("pi.example", "api.example", false),
            (".example", "api.example", true),
            (".api.example", "api.example", false),
            ("*.example", "a.b.example", true),
            ("*.api.example", "api.example", false),
            ("*example", "api.example", false),
            ("example:6443", "api.example:6443", true),
            ("example:6443", "api.example", false),
            ("example:443", "api.example", true),
            ("192.0.2.1", "192.0.2.1:6443", true),
            ("192.0.2.1:443", "192.0.2.1:6443", false),
            ("2.1", "192.0.2.1", false),
            ("192.0.2.7/24", "192.0.2.1:6443", true),
            ("192.0.2.128/25", "192.0.2.1", false),
            ("192.0.2.0/24", "api.example", false),
            ("2001:db8::/32", "[2001:db8::1]", true),
            ("2001:db8::1", "[2001:db8:0::1]:6443", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("[2001:db8::1]:443", "[2001:db8::1]:6443", false),
        ] {
            let url = Url::parse(&format!("https://{server}")).unwrap();
            assert_eq!(exempts(list, &url), expected, "{list:?} and {server}");
        }
    }
}

//! Whether a URL points outside the machine and its private networks.

use std::net::{IpAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use url::{Host, Url};

use super::{Function, refusal};
use crate::expr::{Budget, EvalError};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// Leaves a rule fewer than twenty lookups.
const LOOKUP_STEPS: u64 = 250_000;

pub(super) const FUNCTIONS: &[Function] = &[Function::new("is_external_url", 1, |call| {
    Ok(is_external_url(call.string(0)?, |name| resolve(name, call.budget))?.into())
})];

fn is_external_url(
    url: &str,
    resolve: impl FnOnce(String) -> Result<Vec<IpAddr>, EvalError>,
) -> Result<bool, EvalError> {
    // The host is read again because only the web's own schemes get theirs read as an address.
    let host = Url::parse(url)
        .ok()
        .and_then(|url| Host::parse(url.host_str()?).ok());
    let addresses = match host.ok_or_else(|| refusal("the string is not a URL with a host"))? {
        Host::Ipv4(address) => vec![address.into()],
        Host::Ipv6(address) => vec![address.into()],
        Host::Domain(name) if name == "localhost" => return Ok(false),
        Host::Domain(name) => resolve(name)?,
    };
    Ok(!addresses.into_iter().any(is_internal))
}

fn is_internal(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_loopback() || address.is_private(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unique_local(),
    }
}

/// The system's resolver has no deadline of its own, so it runs on a thread that can be left behind.
fn resolve(name: String, budget: &Budget) -> Result<Vec<IpAddr>, EvalError> {
    budget.spend(LOOKUP_STEPS)?;
    let (sender, receiver) = mpsc::channel();
    let lookup =
        thread::Builder::new().spawn(move || sender.send((name, 0).to_socket_addrs()).is_ok());
    match lookup
        .ok()
        .and_then(|_| receiver.recv_timeout(LOOKUP_TIMEOUT).ok())
    {
        Some(Ok(found)) => Ok(found.map(|socket| socket.ip()).collect()),
        Some(Err(_)) => Err(refusal("the host name does not resolve")),
        None => Err(EvalError::Limit(format!(
            "is_external_url got no answer from DNS within {LOOKUP_TIMEOUT:?}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_judged_without_a_lookup() {
        for (url, external) in [
            ("http://127.0.0.1:8080/x", false),
            ("http://0x7f.1", false),
            ("redis://10.1.2.3", false),
            ("https://user@172.31.0.1", false),
            ("https://[::ffff:192.168.0.1]", false),
            ("https://[fd00::1]", false),
            ("http://LOCALHOST", false),
            ("https://203.0.113.7", true),
            ("https://[2001:db8::1]", true),
        ] {
            assert_eq!(
                is_external_url(url, |name| panic!("looked up {name}")),
                Ok(external),
                "{url}"
            );
        }
        for url in [
            "",
            "example.test/path",
            "file:///etc",
            "mailto:a@example.test",
        ] {
            assert!(
                is_external_url(url, |name| panic!("looked up {name}")).is_err(),
                "{url}"
            );
        }
    }

    #[test]
    fn one_internal_address_makes_a_name_internal() {
        let judge = |addresses: &[[u8; 4]]| {
            is_external_url("https://app.example.test", |name| {
                assert_eq!(name, "app.example.test");
                Ok(addresses.iter().copied().map(IpAddr::from).collect())
            })
        };
        assert_eq!(judge(&[[203, 0, 113, 7]]), Ok(true));
        assert_eq!(judge(&[[203, 0, 113, 7], [10, 0, 0, 1]]), Ok(false));
    }
}

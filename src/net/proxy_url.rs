//! A forward proxy, from a kubeconfig's `proxy-url` or from the environment.

use std::str::FromStr;

use http::Uri;
use percent_encoding::percent_decode_str;
use url::{Host, Url};

use super::no_proxy;

const SOCKS_PORT: u16 = 1080;

#[derive(Clone)]
pub(crate) struct ProxyUrl {
    /// With a port, and without the credentials.
    pub(super) address: Uri,
    /// A user name and a password.
    pub(super) credentials: Option<(String, String)>,
}

/// It never quotes the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("expected http://, https:// or socks5://[USER:PASSWORD@]HOST[:PORT]")]
pub(crate) struct ProxyUrlError;

impl FromStr for ProxyUrl {
    type Err = ProxyUrlError;

    fn from_str(text: &str) -> Result<Self, ProxyUrlError> {
        let url = Url::parse(text).map_err(|_| ProxyUrlError)?;
        let (scheme @ ("http" | "https" | "socks5" | "socks5h"), Some(host)) =
            (url.scheme(), url.host_str())
        else {
            return Err(ProxyUrlError);
        };
        let port = url.port_or_known_default().unwrap_or(SOCKS_PORT);
        let address = Uri::try_from(format!("{scheme}://{host}:{port}"));
        let decoded = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let (user, password) = (url.username(), url.password().unwrap_or_default());
        Ok(Self {
            address: address.map_err(|_| ProxyUrlError)?,
            credentials: (!user.is_empty() || !password.is_empty())
                .then(|| (decoded(user), decoded(password))),
        })
    }
}

impl std::fmt::Display for ProxyUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.address.to_string().trim_end_matches('/'))
    }
}

impl ProxyUrl {
    /// The one that kubectl would take to `server`.
    pub(crate) fn from_environment(server: &Url) -> Result<Option<Self>, String> {
        Self::from_variables(server, variable)
    }

    fn from_variables(
        server: &Url,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, String> {
        let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_lowercase()));
        let name = format!("{}_PROXY", server.scheme().to_uppercase());
        let is_exempt = no_proxy::exempts(&either_case("NO_PROXY").unwrap_or_default(), server);
        let Some(value) = either_case(&name).filter(|_| !is_exempt) else {
            return Ok(None);
        };
        let parsed = match value.contains("://") {
            true => value.parse(),
            false => format!("http://{value}").parse(),
        };
        parsed.map(Some).map_err(|error| format!("{name}: {error}"))
    }

    pub(super) fn is_socks(&self) -> bool {
        matches!(self.address.scheme_str(), Some("socks5" | "socks5h"))
    }
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The variables with which another program reaches `host` directly, and the rest as before.
/// Go never sends loopback through a proxy, but curl, Python and Node do.
pub(crate) fn variables_exempting(host: &Host) -> Vec<(&'static str, String)> {
    let proxies = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
    if !proxies.into_iter().any(|name| variable(name).is_some()) {
        return Vec::new();
    }
    let extended = |(name, other)| match variable(name).or_else(|| variable(other)) {
        // Some programs take `*` for everything only when it stands alone.
        Some(list) if list == "*" => (name, list),
        Some(list) => (name, format!("{list},{host}")),
        None => (name, host.to_string()),
    };
    [("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")]
        .map(extended)
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, variables: &str) -> Result<String, String> {
        let variable = |name: &str| {
            let mut settings = variables.split(' ').filter_map(|pair| pair.split_once('='));
            Some(settings.find(|(key, _)| *key == name)?.1.to_owned())
        };
        let proxy = ProxyUrl::from_variables(&server.parse().unwrap(), variable)?;
        Ok(proxy.map_or("direct".to_owned(), |proxy| proxy.to_string()))
    }

    #[test]
    fn the_environment_is_read_as_go_reads_it() {
        for (variables, expected) in [
            ("HTTP_PROXY=a ALL_PROXY=a", "direct"),
            ("https_proxy=a:3128", "http://a:3128"),
            ("HTTPS_PROXY=https://a https_proxy=b", "https://a:443"),
            ("HTTPS_PROXY=socks5://u:p@[::1]/", "socks5://[::1]:1080"),
            ("HTTPS_PROXY=a no_proxy=example", "direct"),
            ("HTTPS_PROXY=a NO_PROXY=b no_proxy=example", "http://a:80"),
            ("HTTPS_PROXY=ftp://a NO_PROXY=*", "direct"),
        ] {
            let found = chosen("https://api.example", variables);
            assert_eq!(found.unwrap(), expected, "{variables}");
        }
        let plain = chosen("http://api.example", "HTTPS_PROXY=a http_proxy=b");
        assert_eq!(plain.unwrap(), "http://b:80");
    }

    #[test]
    fn a_password_is_decoded_and_never_shown() {
        let proxy: ProxyUrl = "http://me%40corp:p%3Aw@d@a:1".parse().unwrap();
        assert_eq!(proxy.to_string(), "http://a:1");
        let expected = ("me@corp".to_owned(), "p:w@d".to_owned());
        assert_eq!(proxy.credentials, Some(expected));
        let error = chosen("https://api.example", "HTTPS_PROXY=ftp://me:hush@a").unwrap_err();
        assert!(error.starts_with("HTTPS_PROXY: expected") && !error.contains("hush"));
    }
}

//! A context's server: its URL, the forward proxy to it, and the CAs to verify it with.

use std::sync::Arc;

use rustls::pki_types::ServerName;
use serde_json::Value;
use url::Url;

use super::Context;
use super::fields::{field, pem};
use crate::net::connector::{ClientTls, Connector};
use crate::net::proxy_url::ProxyUrl;
use crate::net::tls::outbound::{ClientIdentity, Trust};

const INSECURE: &str = "insecure-skip-tls-verify";

pub(super) struct ServerEndpoint {
    pub(super) url: Url,
    proxy: Option<ProxyUrl>,
    trust: Arc<Trust>,
    name: Option<ServerName<'static>>,
}

impl Context {
    pub(super) fn server(&self) -> Result<ServerEndpoint, String> {
        let url = self.server_url()?;
        // A `proxy-url` holds for loopback too, and whatever `NO_PROXY` says.
        let proxy = match field::<String>(&self.cluster, "proxy-url")? {
            Some(text) => Some(text.parse().map_err(|e| format!("proxy-url: {e}"))?),
            None => ProxyUrl::from_environment(&url)?,
        };
        let authority = pem(&self.cluster, "certificate-authority")?;
        let trust = match (authority, field(&self.cluster, INSECURE)?) {
            (Some(_), Some(true)) => {
                return Err(format!("{INSECURE} cannot go with a certificate-authority"));
            }
            (Some(pem), _) => {
                Trust::bundle(&pem).map_err(|cause| format!("certificate-authority: {cause}"))?
            }
            (None, Some(true)) => Arc::new(Trust::Anybody),
            (None, _) => Trust::system(),
        };
        let name = field::<String>(&self.cluster, "tls-server-name")?;
        let name = name.map(ServerName::try_from).transpose();
        Ok(ServerEndpoint {
            url,
            proxy,
            trust,
            name: name.map_err(|_| "tls-server-name is not a host name or an IP address")?,
        })
    }

    /// An address with no scheme is `https` if the context has any TLS setting, as in client-go.
    pub(super) fn server_url(&self) -> Result<Url, String> {
        let text: String = field(&self.cluster, "server")?.ok_or("its cluster has no server")?;
        let has = |entry: &Value, name: &str| {
            entry
                .get(name)
                .or(entry.get(format!("{name}-data")))
                .is_some()
        };
        let has_tls = has(&self.cluster, "certificate-authority")
            || has(&self.user, "client-certificate")
            || field(&self.cluster, INSECURE)? == Some(true);
        let parsed = match (text.contains("://"), has_tls) {
            (true, _) => Url::parse(&text),
            (false, true) => Url::parse(&format!("https://{text}")),
            (false, false) => Url::parse(&format!("http://{text}")),
        };
        let is_http = |url: &Url| matches!(url.scheme(), "http" | "https");
        let url = parsed.ok().filter(is_http);
        url.ok_or_else(|| "server: expected https://HOST[:PORT][/PATH]".to_owned())
    }
}

impl ServerEndpoint {
    /// A connector that presents `identity`, and one that presents no certificate.
    pub(super) fn connectors(
        self,
        identity: Option<ClientIdentity>,
    ) -> Result<[Connector; 2], String> {
        let tls = ClientTls {
            config: self.trust.config(identity)?,
            server_name: self.name,
        };
        let authenticated = Connector::new(&self.url, tls, self.proxy)?;
        // A config of its own, or it could resume a TLS session that had our certificate.
        let anonymous = authenticated.with_config(self.trust.config(None)?);
        Ok([authenticated, anonymous])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn url(cluster: Value) -> Result<String, String> {
        let context = Context {
            cluster,
            ..Context::default()
        };
        context.server_url().map(String::from)
    }

    #[test]
    fn a_missing_scheme_follows_from_the_tls_settings() {
        for (cluster, expected) in [
            (json!({"server": "a:8001"}), "http://a:8001/"),
            (json!({"server": "a:1", INSECURE: true}), "https://a:1/"),
            (
                json!({"server": "[::1]:1", "certificate-authority": "f"}),
                "https://[::1]:1/",
            ),
            (json!({"server": "HTTPS://A/k8s/"}), "https://a/k8s/"),
        ] {
            assert_eq!(url(cluster).unwrap(), expected);
        }
        for server in [
            json!("ftp://a"),
            json!("https://"),
            json!("a b"),
            json!(":1"),
            json!(1),
        ] {
            assert!(
                url(json!({"server": server}))
                    .unwrap_err()
                    .starts_with("server")
            );
        }
    }
}

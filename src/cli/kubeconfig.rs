//! `kubegate kubeconfig`.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tower::BoxError;

use super::cluster_access::ContextArgs;
use super::console::{self, CommandResult};
use super::flags::namespace;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::cluster::kubeconfig::Context;
use crate::cluster::kubeconfig::proxy_context::{ProxyAddress, ProxyContext};
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::k8s::yaml;
use crate::net::tls::pem;

const CA_CONFIG_MAP: &str = "kubegate-ca";
const EXAMPLES: &str = "\
Examples:
  kubegate kubeconfig --server https://kubegate.example.com --use
  kubegate kubeconfig --context prod --server https://localhost:8443 --ca-file ca.crt
  kubegate kubeconfig --print-ca > kubegate-ca.crt

Exit code: 0 when done, 2 otherwise.";

/// Add a context that sends your requests through the proxy
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Kubeconfig {
    /// The proxy's address
    #[arg(long, value_name = "URL", required_unless_present = "print_ca", value_parser = server)]
    server: Option<String>,
    /// The new context's name [default: CONTEXT-kubegate]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Make it the current context
    #[arg(long = "use", conflicts_with_all = ["print", "print_ca"])]
    make_current: bool,
    /// Print the new entries and write nothing
    #[arg(long, conflicts_with = "print_ca")]
    print: bool,
    /// Print only the proxy's certificate authority, in PEM
    #[arg(long)]
    print_ca: bool,
    /// The authority that signed the proxy's certificate [default: the one it publishes]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Trust the system's authorities instead
    #[arg(long, conflicts_with_all = ["ca_file", "print_ca"])]
    system_ca: bool,
    /// The name in the proxy's certificate, if it is not the address's
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// kubegate's own namespace, where it publishes its authority
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = namespace)]
    namespace: String,
    #[command(flatten)]
    source: ContextArgs,
}

fn server(text: &str) -> Result<String, &'static str> {
    let whole = match text.contains("://") {
        true => text.to_owned(),
        false => format!("https://{text}"),
    };
    let is_plain = |url: &url::Url| {
        url.scheme() == "https"
            && !url.authority().contains('@')
            && url.query().or(url.fragment()).is_none()
    };
    match url::Url::parse(&whole).ok().filter(is_plain) {
        Some(url) => Ok(url.as_str().trim_end_matches('/').to_owned()),
        None => Err("expected https://HOST[:PORT]"),
    }
}

impl Kubeconfig {
    pub(super) async fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        let files = self.source.files()?;
        let (direct, proxied) = files.direct_and_proxied(self.source.context.as_deref())?;
        let authority = self.authority(&direct).await?;
        let Some(server) = self.server.as_deref().filter(|_| !self.print_ca) else {
            console::print(&authority.unwrap_or_default())?;
            return Ok(true);
        };
        let address = ProxyAddress {
            server,
            authority: authority.map(|pem| BASE64_STANDARD.encode(pem)),
            server_name: self.tls_server_name.as_deref(),
        };
        let name = self.name.clone().or(proxied.map(|context| context.name));
        let name = name.unwrap_or_else(|| format!("{}-kubegate", direct.name));
        let added = files.proxy_context(name, &direct, &address)?;
        if self.print {
            console::print(&yaml::to_string(&added.as_kubeconfig()))?;
            return Ok(true);
        }
        let name = &added.name;
        let mut report = String::new();
        for file in files.add(&added, self.make_current)? {
            report += &format!("wrote {}\n", file.display());
        }
        report += &match self.make_current {
            true => format!("the current context is {name}, which goes through {server}\n"),
            false => format!("to go through {server}, run: kubectl config use-context {name}\n"),
        };
        console::print(&report)?;
        let trouble = check_reachable(&added).await.err();
        notes.extend(trouble.map(|cause| format!("{server} cannot be reached yet: {cause}")));
        Ok(true)
    }

    async fn authority(&self, direct: &Context) -> Result<Option<String>, InputError> {
        if self.system_ca {
            return Ok(None);
        }
        if let Some(file) = &self.ca_file {
            let read = || certificates_in(&std::fs::read(file)?);
            let failed = |cause| InputError(format!("--ca-file {}: {cause}", file.display()));
            return read().map(Some).map_err(failed);
        }
        let path = CONFIG_MAPS.within(&self.namespace).item(CA_CONFIG_MAP);
        let published = Api::new(direct.connect().await?).get::<Value>(&path).await;
        let certificates = published
            .map_err(BoxError::from)
            .and_then(|published| certificates_in(text(&published, "/data/ca.crt").as_bytes()));
        match certificates {
            Ok(authority) => Ok(Some(authority)),
            Err(cause) => Err(InputError(format!(
                "cannot read the proxy's authority from the ConfigMap {}/{CA_CONFIG_MAP}: {cause}\n\
                 check --namespace, or give --ca-file or --system-ca",
                self.namespace
            ))),
        }
    }
}

/// Keeps only the certificates, since a PEM file may also hold a key.
fn certificates_in(bytes: &[u8]) -> Result<String, BoxError> {
    Ok(pem::encode(&pem::certificates(bytes)?))
}

/// Sends no credential: the address may be mistyped.
async fn check_reachable(added: &ProxyContext) -> Result<(), InputError> {
    let sessions = added.anonymous().connect().await?;
    match Api::new(sessions).get::<Value>("/version").await {
        Err(ApiError::Unreachable(cause)) => Err(InputError(cause)),
        _ => Ok(()),
    }
}

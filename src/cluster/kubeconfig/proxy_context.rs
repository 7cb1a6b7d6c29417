//! The context that `kubegate kubeconfig` adds: the same user, at the proxy's address.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::file::{File, StagedFile};
use super::{CLUSTERS, CONTEXTS, Context, Files, NamedList, extension, plugin};
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::net::is_loopback;

/// Marks the entries that we may replace, and names the context that they were made from.
const MARK: &str = "kubegate.io/proxy";

/// A proxy's address, and how to verify its certificate.
pub(crate) struct ProxyAddress<'a> {
    pub(crate) server: &'a str,
    /// PEM in base64. Without it the system's authorities count.
    pub(crate) authority: Option<String>,
    pub(crate) server_name: Option<&'a str>,
}

/// A cluster and a context of one name.
pub(crate) struct ProxyContext {
    pub(crate) name: String,
    direct: String,
    cluster: Value,
    context: Value,
}

impl ProxyContext {
    /// A kubeconfig with no user, to list in `KUBECONFIG` beside the one that has it.
    pub(crate) fn as_kubeconfig(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": self.name, "cluster": self.cluster}],
            "contexts": [{"name": self.name, "context": self.context}],
        })
    }

    /// A context for the proxy with no credentials.
    pub(crate) fn anonymous(&self) -> Context {
        Context {
            name: self.name.clone(),
            cluster: self.cluster.clone(),
            ..Context::default()
        }
    }
}

/// Whether `server` likely needs the API server's `proxy-url` too. A loopback address is taken to
/// be a local port-forward, unless the API server is also on loopback, behind a bastion.
fn shares_forward_proxy(server: &str, direct: &Context) -> bool {
    !server.parse().is_ok_and(|url| is_loopback(&url))
        || direct.server_url().is_ok_and(|url| is_loopback(&url))
}

impl Files {
    /// The context that goes straight to the API server and, if `name` is one of ours, that too.
    pub(crate) fn direct_and_proxied(
        &self,
        name: Option<&str>,
    ) -> Result<(Context, Option<Context>), InputError> {
        let named = self.context(name)?;
        match extension(self.require(CONTEXTS, &named.name)?.1, MARK) {
            Some(mark) => Ok((self.context(Some(text(mark, "/context")))?, Some(named))),
            None => Ok((named, None)),
        }
    }

    /// Builds the entries. If they exist, what the user has added to them, such as a namespace, stays.
    pub(crate) fn proxy_context(
        &self,
        name: String,
        direct: &Context,
        address: &ProxyAddress<'_>,
    ) -> Result<ProxyContext, InputError> {
        let (_, source) = self.require(CONTEXTS, &direct.name)?;
        let mark = json!({"name": MARK, "extension": {"context": direct.name}});
        let for_plugin = extension(&direct.cluster, plugin::EXTENSION)
            .map(|settings| json!({"name": plugin::EXTENSION, "extension": settings}));
        let mut cluster = self.marked(CLUSTERS, &name, [Some(mark.clone()), for_plugin])?;
        if text(&cluster, "/server") != address.server {
            let inherited = direct.cluster.get("proxy-url");
            let own = cluster.get("proxy-url").filter(|it| Some(*it) != inherited);
            let proxy_url =
                own.or(inherited.filter(|_| shares_forward_proxy(address.server, direct)));
            let way = json!({"proxy-url": proxy_url});
            json_patch::merge(&mut cluster, &way);
        }
        let place = json!({
            "server": address.server,
            "certificate-authority-data": address.authority,
            "tls-server-name": address.server_name,
            // kubectl refuses either beside the data.
            "certificate-authority": null,
            "insecure-skip-tls-verify": null,
        });
        json_patch::merge(&mut cluster, &place);
        let mut context = self.marked(CONTEXTS, &name, [Some(mark), None])?;
        let namespace = context.get("namespace").or(source.get("namespace"));
        let names = json!({"cluster": name, "user": source.get("user"), "namespace": namespace});
        json_patch::merge(&mut context, &names);
        Ok(ProxyContext {
            name,
            direct: direct.name.clone(),
            cluster,
            context,
        })
    }

    /// Our entry so far, or a new one, with these extensions in it.
    fn marked(
        &self,
        section: NamedList,
        name: &str,
        wanted: [Option<Value>; 2],
    ) -> Result<Value, InputError> {
        let mut settings = match self.find(section, name) {
            None => json!({}),
            Some((_, settings)) if extension(settings, MARK).is_some() => settings.clone(),
            Some(_) => {
                return Err(InputError(format!(
                    "the {} {name:?} exists, and kubegate did not add it; choose another --name",
                    section.body
                )));
            }
        };
        let present = settings.get("extensions").and_then(Value::as_array);
        let mut extensions = present.cloned().unwrap_or_default();
        for wanted in wanted.into_iter().flatten() {
            let name = wanted.get("name");
            match extensions.iter_mut().find(|it| it.get("name") == name) {
                Some(entry) => *entry = wanted,
                None => extensions.push(wanted),
            }
        }
        json_patch::merge(&mut settings, &json!({"extensions": extensions}));
        Ok(settings)
    }

    /// Writes new entries beside the direct context. Gives the files that changed.
    pub(crate) fn add(
        mut self,
        added: &ProxyContext,
        make_current: bool,
    ) -> Result<Vec<PathBuf>, InputError> {
        let (home, _) = self.require(CONTEXTS, &added.direct)?;
        for (section, settings) in [(CLUSTERS, &added.cluster), (CONTEXTS, &added.context)] {
            let index = self.find(section, &added.name).map_or(home, |it| it.0);
            if let Some(file) = self.0.get_mut(index) {
                file.put(section, &added.name, settings.clone());
            }
        }
        let index = self.current().map_or(home, |(index, _)| index);
        if let Some(file) = self.0.get_mut(index).filter(|_| make_current) {
            file.set("current-context", &added.name);
        }
        // Every file is staged before any is replaced, so that a failure changes none.
        let staged: Vec<_> = self.0.iter().map(File::stage).collect::<Result<_, _>>()?;
        staged
            .into_iter()
            .flatten()
            .map(StagedFile::commit)
            .collect()
    }
}

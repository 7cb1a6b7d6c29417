//! The context that `kubegate kubeconfig` adds: the same user, at the proxy's address.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{CLUSTERS, CONTEXTS, Context, Files, Section, extension, plugin};
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::net::is_loopback;

/// Marks the entries that we may replace, and names the context that they were made from.
const MARK: &str = "kubegate.io/proxy";

/// Where a proxy is, and how to know it.
pub(crate) struct Address<'a> {
    pub(crate) server: &'a str,
    /// PEM in base64. Without it the system's authorities count.
    pub(crate) authority: Option<String>,
    pub(crate) server_name: Option<&'a str>,
}

/// A cluster and a context of one name.
pub(crate) struct Entries {
    pub(crate) name: String,
    direct: String,
    cluster: Value,
    context: Value,
}

impl Entries {
    /// A kubeconfig with no user, to list in `KUBECONFIG` beside the one that has it.
    pub(crate) fn alone(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": self.name, "cluster": self.cluster}],
            "contexts": [{"name": self.name, "context": self.context}],
        })
    }

    /// Reaches the proxy as nobody.
    pub(crate) fn anonymous(&self) -> Context {
        Context {
            name: self.name.clone(),
            cluster: self.cluster.clone(),
            ..Context::default()
        }
    }
}

/// Whether the way to the API server is likely the way to `server` too. Loopback is the near end
/// of a port-forward, unless the API server itself is reached as the bastion's loopback.
fn is_beside(server: &str, direct: &Context) -> bool {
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

    /// What has been added to our entries since, such as a namespace, stays.
    pub(crate) fn entries(
        &self,
        name: String,
        direct: &Context,
        address: &Address<'_>,
    ) -> Result<Entries, InputError> {
        let (_, source) = self.require(CONTEXTS, &direct.name)?;
        let mark = json!({"name": MARK, "extension": {"context": direct.name}});
        let for_plugin = extension(&direct.cluster, plugin::EXTENSION)
            .map(|settings| json!({"name": plugin::EXTENSION, "extension": settings}));
        let mut cluster = self.marked(CLUSTERS, &name, [Some(mark.clone()), for_plugin])?;
        if text(&cluster, "/server") != address.server {
            let inherited = direct.cluster.get("proxy-url");
            let own = cluster
                .get("proxy-url")
                .filter(|own| Some(*own) != inherited);
            let proxy_url = own.or(inherited.filter(|_| is_beside(address.server, direct)));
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
        Ok(Entries {
            name,
            direct: direct.name.clone(),
            cluster,
            context,
        })
    }

    /// Our entry so far, or a new one, with these extensions in it.
    fn marked(
        &self,
        section: Section,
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
            match extensions
                .iter_mut()
                .find(|entry| entry.get("name") == wanted.get("name"))
            {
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
        entries: &Entries,
        make_current: bool,
    ) -> Result<Vec<PathBuf>, InputError> {
        let (home, _) = self.require(CONTEXTS, &entries.direct)?;
        for (section, settings) in [(CLUSTERS, &entries.cluster), (CONTEXTS, &entries.context)] {
            let index = self
                .find(section, &entries.name)
                .map_or(home, |(index, _)| index);
            if let Some(file) = self.0.get_mut(index) {
                file.put(section, &entries.name, settings.clone());
            }
        }
        let index = self.current().map_or(home, |(index, _)| index);
        if let Some(file) = self.0.get_mut(index).filter(|_| make_current) {
            file.set("current-context", &entries.name);
        }
        let staged: Vec<_> = self
            .0
            .iter()
            .map(|file| file.stage())
            .collect::<Result<_, _>>()?;
        staged
            .into_iter()
            .flatten()
            .map(|file| file.commit())
            .collect()
    }
}

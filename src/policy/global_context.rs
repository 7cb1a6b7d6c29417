//! A GlobalContextEntry: where its data comes from, and its projections.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use super::reader::{LoadedFrom, Node, PolicyReader};
use super::{Diagnostic, Key, Options, PolicyKind};
use crate::expr::Budget;
use crate::expr::jmespath::Expression;
use crate::k8s::allowed_calls::{ServiceCall, check_call};
use crate::k8s::collection::Collection;
use crate::k8s::names::{is_dns_label, is_dns_subdomain};
use crate::k8s::pointer::text;
use crate::k8s::{credential, duration};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(600);
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const DEFAULT_ATTEMPTS: u64 = 3;

pub(crate) struct GlobalEntry {
    pub(crate) source: GlobalSource,
    /// For a call.
    pub(crate) refresh_interval: Duration,
    pub(crate) attempts: u64,
    projections: BTreeMap<String, Expression>,
    pub(crate) warnings: Vec<String>,
}

/// A call with a body is a POST.
#[derive(Clone)]
pub(crate) enum GlobalSource {
    /// The path of a collection to watch.
    Resource(String),
    ApiServer {
        path: String,
        body: Option<Value>,
    },
    Service(ServiceCall),
}

impl GlobalEntry {
    pub(crate) const KIND: &str = "GlobalContextEntry";
    /// The version is that of our own definition.
    pub(crate) const ALL: Collection<'static> =
        Collection::new("kyverno.io", "v2", "globalcontextentries");

    pub(crate) fn is_served_as(group: &str, resource: &str) -> bool {
        (group, resource) == (Self::ALL.group, Self::ALL.resource)
    }

    pub(crate) fn is_kind_of(document: &Value) -> bool {
        text(document, "/kind") == Self::KIND
            && text(document, "/apiVersion").starts_with("kyverno.io/")
    }

    /// Fails with every problem, each with its place.
    pub(crate) fn compile(document: &Value, options: &Options) -> Result<Self, Vec<String>> {
        let key = Key::of(PolicyKind::ClusterPolicy, document);
        let mut reader = PolicyReader::new(key, LoadedFrom::Cluster, options.clone());
        let spec = reader.required(&Node::root(document), "spec");
        let entry = spec.and_then(|spec| reader.as_global_entry(&spec));
        let lines = |all: &[Diagnostic]| {
            Vec::from_iter((all.iter()).map(|it| format!("{} (at {})", it.message, it.field)))
        };
        let warnings = lines(&reader.warnings);
        (entry.filter(|_| reader.problems.is_empty()))
            .map(|entry| Self { warnings, ..entry })
            .ok_or_else(|| lines(&reader.problems))
    }

    pub(crate) fn is_polled(&self) -> bool {
        !matches!(self.source, GlobalSource::Resource(_))
    }

    /// Whether its source is known to serve credentials.
    pub(crate) fn reads_credentials(&self) -> bool {
        match &self.source {
            GlobalSource::Resource(path) | GlobalSource::ApiServer { path, .. } => {
                credential::at_path(path)
            }
            GlobalSource::Service(_) => false,
        }
    }

    pub(crate) fn projections(&self) -> impl Iterator<Item = &str> {
        self.projections.keys().map(String::as_str)
    }

    /// `None` if there is no such projection. An error may quote `data`.
    pub(crate) fn project(&self, name: &str, data: &Value) -> Option<Result<Value, String>> {
        let path = self.projections.get(name)?;
        let found = Budget::apart(|| path.search(data, &Budget::default()));
        Some((found.map(|it| it.into_value())).map_err(|error| error.to_string()))
    }
}

impl PolicyReader {
    fn as_global_entry(&mut self, spec: &Node) -> Option<GlobalEntry> {
        self.fields(spec, &["kubernetesResource", "apiCall", "projections"]);
        let mut projections = BTreeMap::new();
        self.each(spec, "projections", |reader, node| {
            reader.fields(node, &["name", "jmesPath"]);
            let name = reader.required_text(node, "name");
            let path = reader.required_text(node, "jmesPath")?;
            let path = reader.parsed(&node.path_to("jmesPath"), Expression::parse(path))?;
            let name = name?;
            if name == reader.key.name || projections.insert(name.to_owned(), path).is_some() {
                let message = format!("`{name}` is the name of the entry or of another projection");
                reader.broken(&node.path_to("name"), message);
            }
            Some(())
        });
        let (mut refresh_interval, mut attempts) = (DEFAULT_INTERVAL, DEFAULT_ATTEMPTS);
        let source = match (spec.get("kubernetesResource"), spec.get("apiCall")) {
            (Some(resource), None) => self.as_watched(&resource),
            (None, Some(call)) => {
                if let Some(node) = call.get("refreshInterval") {
                    let nanos = self.as_text(&node).and_then(duration::parse);
                    match nanos.filter(|it| *it > 0).map(i64::unsigned_abs) {
                        Some(nanos) => refresh_interval = Duration::from_nanos(nanos),
                        None => self.broken(&node.path, "write a duration above 0, such as 10m"),
                    }
                }
                if let Some(node) = call.get("retryLimit") {
                    match node.value.as_u64().filter(|it| *it > 0) {
                        Some(limit) => attempts = limit,
                        None => self.broken(&node.path, "write a whole number, 1 or more"),
                    }
                }
                self.as_polled(&call)
            }
            _ => self.invalid(
                spec,
                "an entry needs exactly one of `kubernetesResource` and `apiCall`",
            ),
        }?;
        Some(GlobalEntry {
            source,
            refresh_interval: refresh_interval.max(MIN_INTERVAL),
            attempts,
            projections,
            warnings: Vec::new(),
        })
    }

    fn as_watched(&mut self, node: &Node) -> Option<GlobalSource> {
        self.fields(node, &["group", "version", "resource", "namespace"]);
        let [group, namespace] = ["group", "namespace"].map(|key| self.text(node, key));
        let [version, resource] = ["version", "resource"].map(|key| self.required_text(node, key));
        for (key, is_valid) in [
            ("group", group.is_none_or(is_dns_subdomain)),
            ("version", version.is_none_or(is_dns_label)),
            ("resource", resource.is_none_or(is_dns_label)),
            ("namespace", namespace.is_none_or(is_dns_label)),
        ] {
            if !is_valid {
                let message =
                    "write it as in an API path, like /apis/apps/v1/namespaces/a/deployments";
                self.broken(&node.path_to(key), message);
            }
        }
        if group.is_none() && version? != "v1" {
            let message = "`group` is required, except for the core API, v1";
            self.broken(&node.path_to("group"), message);
        }
        let all = Collection::new(group.unwrap_or_default(), version?, resource?);
        let path = all.within(namespace.unwrap_or_default()).path();
        Some(GlobalSource::Resource(path))
    }

    fn as_polled(&mut self, node: &Node) -> Option<GlobalSource> {
        let known = ["urlPath", "service", "method", "data"];
        let schedule = ["refreshInterval", "retryLimit"];
        self.fields(node, &[known.as_slice(), &schedule].concat());
        let is_post = self.choice(node, "method", &[("GET", false), ("POST", true)]) == Some(true);
        let data = self.each(node, "data", |reader, pair| {
            reader.fields(pair, &["key", "value"]);
            let value = pair.value.get("value").cloned().unwrap_or_default();
            Some((reader.required_text(pair, "key")?, value))
        });
        if !is_post && !data.is_empty() {
            self.broken(&node.path_to("data"), "`data` needs `method: POST`");
        }
        let body = is_post.then(|| Value::from_iter(data));
        match (node.filled("urlPath"), node.filled("service")) {
            (Some(written), None) => {
                let path = self.as_text(&written)?.to_owned();
                if let Err(barred) = check_call(&path, is_post, &self.options.allowed_calls) {
                    self.warn(&written.path, format!("this call will fail: {barred}"));
                }
                Some(GlobalSource::ApiServer { path, body })
            }
            (None, Some(service)) => {
                self.fields(&service, &["url", "caBundle", "headers"]);
                let headers = self.each(&service, "headers", |reader, header| {
                    reader.fields(header, &["key", "value"]);
                    let [key, value] = ["key", "value"].map(|it| reader.required_text(header, it));
                    Some((key?.to_owned(), value?.to_owned()))
                });
                Some(GlobalSource::Service(ServiceCall {
                    ca_bundle: self.text(&service, "caBundle").map(str::to_owned),
                    url: self.required_text(&service, "url")?.to_owned(),
                    headers,
                    body,
                }))
            }
            _ => self.invalid(
                node,
                "an apiCall needs exactly one of `urlPath` and `service`",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::yaml;

    fn compile(spec: &str) -> Result<GlobalEntry, Vec<String>> {
        let document = yaml::parse(&format!("{{metadata: {{name: e}}, spec: {{{spec}}}}}"));
        GlobalEntry::compile(&document.unwrap(), &Options::default())
    }

    #[test]
    fn each_problem_is_named_with_its_place() {
        const CASES: &str = "\
            projections: [] ; exactly one of `kubernetesResource` and `apiCall` (at spec)
            apiCall: {urlPath: /a}, kubernetesResource: {version: v1, resource: pods} ; exactly one
            kubernetesResource: {version: v1} ; `resource` is required
            kubernetesResource: {version: v2, resource: pods} ; at spec.kubernetesResource.group
            kubernetesResource: {version: v1, resource: pods/exec} ; at spec.kubernetesResource.resource
            apiCall: {urlPath: /a, service: {url: 'https://a'}} ; exactly one of `urlPath` and `service`
            apiCall: {urlPath: /a, refreshInterval: 0s} ; above 0
            apiCall: {urlPath: /a, refreshIntervall: 1s} ; did you mean `refreshInterval`
            apiCall: {urlPath: /a, retryLimit: 0} ; at spec.apiCall.retryLimit
            apiCall: {urlPath: /a, data: [{key: a, value: b}]} ; needs `method: POST`
            apiCall: {urlPath: /a}, projections: [{name: p, jmesPath: '['}] ; at spec.projections[0].jmesPath
            apiCall: {urlPath: /a}, projections: [{name: e, jmesPath: a}] ; name of the entry";
        for (spec, expected) in CASES.lines().map(|it| it.split_once(" ; ").unwrap()) {
            let problems = compile(spec).err().unwrap_or_default().join("\n");
            assert!(problems.contains(expected), "{spec}: {problems}");
        }
    }

    #[test]
    fn a_call_has_defaults_and_a_barred_one_is_only_warned_of() {
        let entry = compile("apiCall: {urlPath: /api/v1/namespaces/a/secrets, method: POST}");
        let entry = entry.unwrap();
        assert_eq!((entry.refresh_interval.as_secs(), entry.attempts), (600, 3));
        assert!(entry.reads_credentials() && entry.warnings[0].contains("--allow-api-call"));
    }
}

//! `context` entries and `imageExtractors`: the variables that a rule defines for itself.

use serde_json::Value;

use super::images::SecretName;
use super::reader::{Node, PolicyReader};
use super::variables::{BUILT_IN, Input, Query, Sources, Text, Tree};
use crate::k8s::pointer::items;

pub(crate) struct ContextEntry {
    pub(crate) name: String,
    pub(crate) source: EntrySource,
}

pub(crate) enum EntrySource {
    Variable(Variable),
    ConfigMap {
        name: Text,
        namespace: Option<Text>,
    },
    ApiCall(ApiCall),
    ImageRegistry {
        reference: Text,
        query: Option<Query>,
        secrets: Vec<SecretName>,
    },
    /// A GlobalContextEntry, named as `<entry>` or `<entry>.<projection>`.
    Global {
        name: Text,
        query: Option<Query>,
    },
}

pub(crate) struct Variable {
    pub(crate) value: Option<Tree>,
    /// Runs on `value`, or without one on all the variables.
    pub(crate) query: Option<Query>,
    pub(crate) default: Option<Tree>,
}

impl Variable {
    pub(crate) fn reads(&self) -> impl Iterator<Item = &Sources> {
        let trees = self
            .value
            .iter()
            .chain(&self.default)
            .map(|tree| &tree.reads);
        trees.chain(self.query.iter().map(Query::reads))
    }
}

pub(crate) struct ApiCall {
    pub(crate) endpoint: Endpoint,
    /// The map that a POST sends. `None` for a GET.
    pub(crate) body: Option<Tree>,
    pub(crate) query: Option<Query>,
    pub(crate) default: Option<Tree>,
}

pub(crate) enum Endpoint {
    ApiServer(Text),
    Service {
        url: Text,
        ca_bundle: Option<Text>,
        headers: Vec<(String, Text)>,
    },
}

/// Says where a kind keeps image references.
pub(crate) struct ImageExtractor {
    pub(crate) kind: String,
    /// The group under `images`.
    pub(crate) group: String,
    /// Leads to the maps that hold an image; `*` is every element or field.
    pub(crate) path: Vec<String>,
    pub(crate) image_field: String,
    /// The field that names the image in its group. Without one, its JSON pointer does.
    pub(crate) key_field: Option<String>,
    pub(crate) query: Option<Query>,
}

/// The names of all the context entries in a rule, at any depth of `foreach`.
pub(super) fn declared_names(value: &Value, names: &mut Vec<String>) {
    let declared = items(value, "/context")
        .iter()
        .filter_map(|entry| entry.get("name")?.as_str());
    names.extend(declared.map(str::to_owned));
    let bodies = ["validate", "mutate", "generate"].map(|key| value.get(key));
    let listed = items(value, "/foreach")
        .iter()
        .chain(items(value, "/targets"));
    for inner in bodies.into_iter().flatten().chain(listed) {
        declared_names(inner, names);
    }
}

impl PolicyReader {
    pub(super) fn context(&mut self, parent: &Node) -> Vec<ContextEntry> {
        self.each(parent, "context", Self::as_entry)
    }

    fn as_entry(&mut self, node: &Node) -> Option<ContextEntry> {
        const FIELDS: [&str; 6] = [
            "name",
            "variable",
            "configMap",
            "apiCall",
            "imageRegistry",
            "globalReference",
        ];
        self.fields(node, &FIELDS);
        let name = self.required_text(node, "name");
        let is_reserved =
            |name: &&str| BUILT_IN.contains(name) || ["element", "elementIndex"].contains(name);
        if let Some(name) = name.filter(is_reserved) {
            let message = format!("`{name}` is a built-in variable; give the entry another name");
            self.broken(&node.path_to("name"), message);
        }
        let sources: Vec<_> = (FIELDS.iter().skip(1))
            .filter_map(|key| Some((*key, node.get(key)?)))
            .collect();
        let source = match sources.as_slice() {
            [("variable", found)] => EntrySource::Variable(self.as_variable(found)),
            [("configMap", found)] => self.as_config_map(found)?,
            [("apiCall", found)] => EntrySource::ApiCall(self.as_api_call(found)?),
            [("globalReference", found)] if self.key.namespace.is_some() => {
                let message = "`globalReference` is not available in a namespaced policy, since an entry can hold data of any namespace";
                return self.invalid(found, message);
            }
            [("globalReference", found)] => {
                self.fields(found, &["name", "jmesPath"]);
                EntrySource::Global {
                    name: self.required_template(found, "name")?,
                    query: self.query(found, Input::Value),
                }
            }
            [("imageRegistry", found)] => {
                let credentials = "imageRegistryCredentials";
                self.fields(found, &["reference", "jmesPath", credentials]);
                EntrySource::ImageRegistry {
                    query: self.query(found, Input::Value),
                    secrets: self.registry_credentials(found, credentials),
                    reference: self.required_template(found, "reference")?,
                }
            }
            _ => {
                let message = "a context entry needs exactly one of variable, configMap, apiCall, imageRegistry and globalReference";
                return self.invalid(node, message);
            }
        };
        let name = name?.to_owned();
        Some(ContextEntry { name, source })
    }

    fn as_variable(&mut self, node: &Node) -> Variable {
        self.fields(node, &["value", "jmesPath", "default"]);
        let input = match (node.get("value"), node.filled("jmesPath")) {
            (Some(_), _) => Input::Value,
            (None, Some(_)) => Input::Variables,
            (None, None) => {
                self.broken(&node.path, "a variable needs `value` or `jmesPath`");
                Input::Variables
            }
        };
        Variable {
            value: self.tree(node, "value"),
            query: self.query(node, input),
            default: self.tree(node, "default"),
        }
    }

    fn as_config_map(&mut self, node: &Node) -> Option<EntrySource> {
        self.fields(node, &["name", "namespace"]);
        let namespace = self.optional_template(node, "namespace");
        let name = self.required_template(node, "name")?;
        Some(EntrySource::ConfigMap { name, namespace })
    }

    fn as_api_call(&mut self, node: &Node) -> Option<ApiCall> {
        self.fields(
            node,
            &[
                "urlPath", "service", "method", "data", "jmesPath", "default",
            ],
        );
        let is_post = self.choice(node, "method", &[("GET", false), ("POST", true)]) == Some(true);
        let pairs = self.each(node, "data", |reader, pair| {
            reader.fields(pair, &["key", "value"]);
            let value = pair.value.get("value").cloned().unwrap_or_default();
            Some((reader.required_text(pair, "key")?, value))
        });
        let body = self.as_tree(&node.child("data", &pairs.into_iter().collect()));
        let query = self.query(node, Input::Value);
        let default = self.tree(node, "default");
        let endpoint = match (node.filled("urlPath"), node.filled("service")) {
            (Some(path), None) => {
                let text = self.as_template(&path)?;
                let barred = self.check_url_path(&path.path, &text.template, is_post);
                if default.is_none() && self.rule.barred_call.is_none() {
                    self.rule.barred_call = barred;
                }
                Endpoint::ApiServer(text)
            }
            (None, Some(service)) => self.as_service(&service)?,
            _ => {
                return self.invalid(
                    node,
                    "an apiCall needs exactly one of `urlPath` and `service`",
                );
            }
        };
        if let Some(data) = node.filled("data").filter(|_| !is_post) {
            self.warn(&data.path, "`data` is sent only with `method: POST`");
        }
        let body = body.filter(|_| is_post);
        Some(ApiCall {
            endpoint,
            body,
            query,
            default,
        })
    }

    fn as_service(&mut self, node: &Node) -> Option<Endpoint> {
        self.fields(node, &["url", "caBundle", "headers"]);
        let headers = self.each(node, "headers", |reader, header| {
            reader.fields(header, &["key", "value"]);
            let value = reader.required_template(header, "value");
            Some((reader.required_text(header, "key")?.to_owned(), value?))
        });
        let ca_bundle = self.optional_template(node, "caBundle");
        let url = self.required_template(node, "url")?;
        Some(Endpoint::Service {
            url,
            ca_bundle,
            headers,
        })
    }

    pub(super) fn image_extractors(&mut self, rule: &Node) -> Vec<ImageExtractor> {
        let mut extractors = Vec::new();
        for (kind, list) in self.entries(rule, "imageExtractors") {
            for item in self.as_list(&list) {
                extractors.extend(self.as_extractor(kind, &item));
            }
        }
        extractors
    }

    fn as_extractor(&mut self, kind: &str, node: &Node) -> Option<ImageExtractor> {
        self.fields(node, &["path", "value", "name", "key", "jmesPath"]);
        let segments = self.required_text(node, "path")?.split('/').map(str::trim);
        let mut path = Vec::from_iter(segments.filter(|s| !s.is_empty()).map(str::to_owned));
        let value = self.text(node, "value").map(str::to_owned);
        let Some(image_field) = value.or_else(|| path.pop()) else {
            let message = "the path names no field; write one like /spec/image";
            return self.invalid(&node.get("path")?, message);
        };
        Some(ImageExtractor {
            kind: kind.to_owned(),
            group: self.text(node, "name").unwrap_or("custom").to_owned(),
            path,
            image_field,
            key_field: self.text(node, "key").map(str::to_owned),
            query: self.query(node, Input::Value),
        })
    }

    fn tree(&mut self, node: &Node, key: &str) -> Option<Tree> {
        self.as_tree(&node.get(key)?)
    }

    fn query(&mut self, node: &Node, input: Input) -> Option<Query> {
        self.as_query(&node.filled("jmesPath")?, input)
    }

    pub(super) fn optional_template(&mut self, node: &Node, key: &str) -> Option<Text> {
        self.as_template(&node.filled(key)?)
    }

    pub(super) fn required_template(&mut self, node: &Node, key: &str) -> Option<Text> {
        let found = self.required(node, key)?;
        self.as_template(&found)
    }
}

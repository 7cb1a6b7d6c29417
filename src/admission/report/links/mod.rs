//! Ties an object that a controller makes (the product) to the one that asked for it (the source),
//! where no ownerReference does.

mod prediction;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};
use tracing::debug;

use crate::admission::judge::{Judge, RequestScope};
use crate::engine::{Lookups, Request, RequestParts};
use crate::expr::Budget;
use crate::expr::template::{Template, ValueTemplate};
use crate::k8s::attributes::{
    Gvk, Operation, Target, UserInfo, service_account, service_account_groups,
};
use crate::k8s::documents::{self, Document};
use crate::k8s::kinds::group_version;
use crate::k8s::names::is_dns_label;
use crate::k8s::pointer::text;
pub(crate) use prediction::Prediction;

const BUILT_IN: &str = include_str!("built_in.yaml");
const MAX_NAME: usize = 253;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map with `source` and `product`")]
struct Row {
    source: SourceRow,
    product: ProductRow,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map with `resource` and `name`")]
struct SourceRow {
    #[serde(default)]
    group: String,
    resource: String,
    name: String,
    namespace: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map with `resource` and `object`")]
struct ProductRow {
    resource: String,
    #[serde(default)]
    writer: String,
    object: Value,
}

struct Link {
    source_group: String,
    source_resource: String,
    source_name: Template,
    /// Without one, the source is beside the product.
    source_namespace: Option<Template>,
    product_kind: Gvk,
    product_resource: String,
    product: ValueTemplate,
    writer: UserInfo,
}

/// Where a product says that its source is. The product's writer chose the names.
#[derive(Debug, PartialEq)]
pub(crate) struct Source {
    pub(crate) group: String,
    pub(crate) resource: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
}

pub(crate) struct Links(Vec<Link>);

impl Links {
    /// The rows of `files`, and the built-in ones for other sources.
    pub(crate) fn load(files: &[PathBuf]) -> Result<Self, String> {
        let read = |documents: Result<Vec<Document>, documents::ReadError>| {
            let documents = documents.map_err(|error| error.to_string())?;
            let link = |Document { value, origin }| {
                Link::parse(value).map_err(|cause| format!("{origin}: {cause}"))
            };
            documents
                .into_iter()
                .map(link)
                .collect::<Result<Vec<Link>, String>>()
        };
        let mut links = Self(read(documents::read(files))?);
        let mut built_in = read(documents::parse("built-in links", BUILT_IN.as_bytes()))?;
        built_in.retain(|link| !links.is_source(&link.source_group, &link.source_resource));
        links.0.extend(built_in);
        Ok(links)
    }

    /// The group and resource of each source. Their creation must be seen even if no rule matches.
    pub(crate) fn sources(&self) -> impl Iterator<Item = (&str, &str)> {
        (self.0.iter()).map(|link| (link.source_group.as_str(), link.source_resource.as_str()))
    }

    pub(crate) fn is_source(&self, group: &str, resource: &str) -> bool {
        self.sources().any(|source| source == (group, resource))
    }

    pub(super) fn sources_of(&self, target: &Target, product: &Value) -> Vec<Source> {
        let links = self.0.iter().filter(|link| {
            link.product_kind.group == target.group && link.product_resource == target.resource
        });
        links
            .filter_map(|link| link.source_of(target, product))
            .collect()
    }

    /// Warnings for the creator of a source whose product the policies would deny.
    pub(crate) fn warnings(&self, judge: Judge<'_>, request: &Request) -> Vec<String> {
        if !self.is_source(&request.target().group, &request.target().resource) {
            return Vec::new();
        }
        let denials = judge.evaluate(|lookups| self.denials(judge.scope, request, lookups));
        denials.unwrap_or_else(|error| {
            vec![format!(
                "what this object asks for was not checked: {error}"
            )]
        })
    }

    fn denials(
        &self,
        scope: RequestScope<'_>,
        request: &Request,
        lookups: &dyn Lookups,
    ) -> Vec<String> {
        (self.products_of(request).into_iter())
            .filter_map(|product| Prediction::of(product, scope.set, scope.exclusions, lookups))
            .flat_map(|prediction| prediction.warnings(&request.target().kind))
            .collect()
    }

    /// The creations that a controller is expected to attempt after `request`.
    fn products_of(&self, request: &Request) -> Vec<Request> {
        let target = request.target();
        if target.operation != Operation::Create || !target.subresource.is_empty() {
            return Vec::new();
        }
        self.products_for(&target.group, &target.resource, request.object())
            .collect()
    }

    /// The same for a source that is stored.
    pub(crate) fn products_for(
        &self,
        group: &str,
        resource: &str,
        source: &Value,
    ) -> impl Iterator<Item = Request> {
        (self.0.iter())
            .filter(move |link| link.source_group == group && link.source_resource == resource)
            .filter_map(|link| link.product_of(source))
    }
}

impl Link {
    fn parse(document: Value) -> Result<Self, String> {
        let Row { source, product } =
            serde_json::from_value(document).map_err(|error| error.to_string())?;
        for (field, resource) in [("source", &source.resource), ("product", &product.resource)] {
            if !is_dns_label(resource) {
                return Err(format!(
                    "{field}.resource: expected a lower-case plural such as `namespaces`, not `{resource}`"
                ));
            }
        }
        let template = |field: &str, source: &str| {
            let template = Template::parse(source).map_err(|e| format!("{field}: {e}"))?;
            reads_only(field, "product", &template.root_paths()).map(|()| template)
        };
        let object = ValueTemplate::parse(&product.object).map_err(|problems| {
            let line = |(path, error)| format!("product.object: {path}: {error}");
            let lines: Vec<String> = problems.into_iter().map(line).collect();
            lines.join("; ")
        })?;
        reads_only("product.object", "source", &object.root_paths())?;
        let (api_version, kind) = (
            text(&product.object, "/apiVersion"),
            text(&product.object, "/kind"),
        );
        if api_version.is_empty() || kind.is_empty() {
            return Err("product.object: expected a manifest with apiVersion and kind".to_owned());
        }
        let (group, version) = group_version(api_version);
        let namespace = source.namespace.as_deref();
        Ok(Self {
            source_name: template("source.name", &source.name)?,
            source_namespace: (namespace.map(|text| template("source.namespace", text)))
                .transpose()?,
            source_group: source.group,
            source_resource: source.resource,
            product_kind: Gvk {
                group: group.to_owned(),
                version: version.to_owned(),
                kind: kind.to_owned(),
            },
            product_resource: product.resource,
            product: object,
            writer: writer(product.writer),
        })
    }

    /// `None` for an object that does not bear the marks of a product.
    fn source_of(&self, target: &Target, product: &Value) -> Option<Source> {
        let variables = json!({"product": {"metadata": product.get("metadata")}});
        let name = |template: &Template| {
            let value = template.evaluate(&variables, &Budget::default()).ok()?;
            let name = value.as_str().filter(|name| name.len() <= MAX_NAME)?;
            Some(name.to_owned())
        };
        Some(Source {
            group: self.source_group.clone(),
            resource: self.source_resource.clone(),
            name: name(&self.source_name)?,
            namespace: match &self.source_namespace {
                Some(template) => name(template)?,
                None => target.object_namespace().to_owned(),
            },
        })
    }

    fn product_of(&self, source: &Value) -> Option<Request> {
        let variables = json!({ "source": source });
        let object = self
            .product
            .evaluate(&variables, &Budget::default())
            .inspect_err(|_| debug!(self.source_resource, "a link does not fit this object"))
            .ok()?
            .into_owned();
        let name = text(&object, "/metadata/name").to_owned();
        let target = Target {
            group: self.product_kind.group.clone(),
            version: self.product_kind.version.clone(),
            kind: self.product_kind.kind.clone(),
            resource: self.product_resource.clone(),
            subresource: String::new(),
            namespace: String::new(),
            operation: Operation::Create,
        };
        let target = target.at(text(&object, "/metadata/namespace"), &name);
        Some(Request::new(RequestParts {
            name,
            user: Some(self.writer.clone()),
            ..RequestParts::of(target, object)
        }))
    }
}

/// A misspelt variable would otherwise make a row that never applies.
fn reads_only(field: &str, variable: &str, paths: &[Vec<String>]) -> Result<(), String> {
    for path in paths {
        let is_metadata = path.get(1).is_none_or(|key| key == "metadata");
        match path.first() {
            Some(root) if root != variable => {
                return Err(format!(
                    "{field}: unknown variable `{root}`; use `{variable}`"
                ));
            }
            Some(root) if root == "product" && !is_metadata => {
                return Err(format!("{field}: only `product.metadata` can be read"));
            }
            _ => {}
        }
    }
    Ok(())
}

/// With the groups that the server gives such a user.
fn writer(username: String) -> UserInfo {
    let mut groups = vec!["system:authenticated".to_owned()];
    if let Some((namespace, _)) = service_account(&username) {
        groups.extend(service_account_groups(namespace));
    }
    UserInfo {
        username,
        groups,
        ..UserInfo::default()
    }
}

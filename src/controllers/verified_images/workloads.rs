//! Finds the digests that workloads and their rollback history name.

use std::collections::HashSet;

use serde_json::Value;

use crate::admission::backstop::images::list::Use;
use crate::cluster::api::{Api, ApiError};
use crate::engine::native::verified_images::references;
use crate::k8s::collection::Collection;
use crate::k8s::pod_controllers::POD_CONTROLLERS;
use crate::k8s::pointer::text;

/// About 40 MB.
const MAX_NAMED: usize = 100_000;
const PAGE_SIZE: usize = 250;

#[derive(Default)]
pub(super) struct Named {
    /// As written. What is running comes before what is only history.
    pub(super) images: Vec<(String, Use)>,
    /// Why some are missing, if they are.
    pub(super) gap: Option<String>,
}

pub(super) async fn read(api: &Api) -> Result<Named, ApiError> {
    let controllers = POD_CONTROLLERS.iter();
    let mut kinds = vec![("", "pods", &[][..])];
    kinds.extend(controllers.map(|it| (it.group, it.resource, it.template)));
    kinds.sort_by_key(|(_, resource, _)| *resource == "replicasets");
    kinds.push(("apps", "controllerrevisions", &["data", "spec", "template"]));
    let (mut named, mut seen) = (Named::default(), HashSet::new());
    for (group, resource, template) in kinds {
        let pointer = String::from_iter(template.iter().flat_map(|step| ["/", step])) + "/spec";
        let mut pages = api.pages(Collection::new(group, "v1", resource).path());
        pages.limit = PAGE_SIZE;
        loop {
            let page = match pages.next().await {
                Ok(Some(page)) => page,
                Ok(None) => break,
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => {
                    named.gap.get_or_insert(error.to_string());
                    break;
                }
            };
            for object in &page {
                let spec = object.pointer(&pointer).unwrap_or(&Value::Null);
                for image in references(spec).filter(|it| it.contains('@') && it.len() < 1024) {
                    let by = Use::of(text(object, "/metadata/namespace"), spec);
                    if seen.len() >= MAX_NAMED {
                        named.gap = Some(format!("workloads name over {MAX_NAMED} digests"));
                    } else if seen.insert((image.to_owned(), by.clone())) {
                        named.images.push((image.to_owned(), by));
                    }
                }
            }
        }
    }
    Ok(named)
}

//! Asks the server, by dry runs, whether it would take a workload's next Pod and its next update.

use http::Method;
use serde::Serialize;
use serde_json::{Value, json};

use crate::admission::judge::pod_of;
use crate::cli::objects::within;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::ApiResource;
use crate::engine::OFFENDERS_HEADING;
use crate::k8s::collection::Collection;
use crate::k8s::credential::{self, WITHHELD};
use crate::k8s::pod_controllers::pod_path;
use crate::k8s::pointer::text;
use crate::k8s::refusal::is_by_rbac;

const PODS: Collection<'static> = Collection::new("", "v1", "pods");

#[derive(Serialize)]
pub(super) struct Trial {
    pub(super) of: &'static str,
    pub(super) refusal: Option<String>,
}

impl Trial {
    /// The first that the server refuses, or else the first. `None` if the user may not make that.
    pub(super) async fn of(
        api: &Api,
        served: &ApiResource,
        object: &Value,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>, ApiError> {
        let namespace = text(object, "/metadata/namespace");
        let mut of_pod = None;
        if let Some(pod) = pod_of(object) {
            let path = format!("{}?dryRun=All", PODS.within(namespace).path());
            let reply = api.post(&path, &pod).await;
            let Some(mut trial) = Self::read("a new Pod from its template", reply, notes)? else {
                return Ok(None);
            };
            if let Some(refusal) = &mut trial.refusal {
                *refusal = in_template(refusal, &served.kind);
                return Ok(Some(trial));
            }
            of_pod = Some(trial);
        }
        // The patch is empty, so that nothing is lost if an aggregated API ignores the dry run.
        let item = within(served, namespace).item(text(object, "/metadata/name"));
        let (path, patch) = (format!("{item}?dryRun=All"), json!({}));
        let reply = api.send(Method::PATCH, &path, Some(&patch)).await;
        let mut update = Self::read("an update of it", reply, notes)?;
        match update.as_mut().and_then(|it| it.refusal.as_mut()) {
            Some(refusal) if credential::in_kind(&served.kind) => WITHHELD.clone_into(refusal),
            Some(_) => {}
            None => return Ok(of_pod.or(update)),
        }
        Ok(update)
    }

    fn read(
        of: &'static str,
        reply: Result<Value, ApiError>,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>, ApiError> {
        let refusal = match reply {
            // A name that is taken is found only after admission.
            Ok(_) | Err(ApiError::Refused { code: 409, .. }) => None,
            Err(ApiError::Refused { code, message }) if code != 401 => {
                if code == 405 || code == 403 && is_by_rbac(&message) {
                    notes.push(format!("could not try {of} in a dry run: {message}"));
                    return Ok(None);
                }
                Some(message)
            }
            Err(error) => return Err(error),
        };
        Ok(Some(Self { of, refusal }))
    }
}

/// The denial of a Pod, with its offenders at the paths that they have in the workload.
fn in_template(denial: &str, kind: &str) -> String {
    let Some((verdict, offenders)) = denial.rsplit_once(OFFENDERS_HEADING) else {
        return denial.to_owned();
    };
    let lines = offenders.lines().map(|line| moved(line, kind) + "\n");
    format!("{verdict}{OFFENDERS_HEADING}{}", String::from_iter(lines))
}

/// One offender of a Pod, as one of the workload's template.
pub(super) fn moved(offender: &str, kind: &str) -> String {
    let template = pod_path(kind).unwrap_or_default().join("/");
    let starts = [" /spec/", " /metadata/"].map(|start| format!(" {offender}").find(start));
    match (starts.into_iter().flatten().min()).and_then(|at| offender.split_at_checked(at)) {
        Some((before, path)) => format!("{before}/{template}{path}"),
        None => offender.to_owned(),
    }
}

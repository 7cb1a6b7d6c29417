//! Answers one admission request, with the proxy's rules and messages.

use std::sync::Arc;
use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;

use super::canary;
use super::handover::{Proof, is_preview};
use super::route::{CANARY, CHECK_POLICY, LINKS, MUTATE, TRIGGERS, VALIDATE};
use crate::admission::backstop::Backstop;
use crate::admission::backstop::images::requests::Wanted;
use crate::admission::judge::{Attributes, Judge, JudgeError, Judged, RequestScope};
use crate::admission::metrics::Metrics;
use crate::admission::pause::PauseSwitch;
use crate::admission::policies::{Policies, Snapshot};
use crate::admission::report::{
    Decision, DenialId, DeniedRequest, EnforcementPath, Outcome, Recorder, worded_denial,
};
use crate::admission::rights::Rights;
use crate::admission::triggers::Triggers;
use crate::cluster::Cluster;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::engine::Exclusions;
use crate::k8s::attributes::{Operation, UserInfo};
use crate::k8s::collection::Collection;
use crate::net::limits::{BusyError, Held};

const OBSERVING: &str = "kubegate only observes, and does not judge writes at its webhook";

/// What the webhook judges with.
pub(crate) struct Reviewer {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) policies: Arc<Policies>,
    pub(crate) exclusions: Arc<Exclusions>,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) pause: Arc<PauseSwitch>,
    /// `None` in an observer.
    pub(crate) rights: Option<Arc<Rights>>,
    pub(crate) triggers: Option<Arc<Triggers>>,
    pub(crate) backstop: Option<Arc<Backstop>>,
    pub(crate) observes: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct AdmissionRequest {
    resource: GroupVersionResource,
    /// What the writer addressed, if the server has converted it to `resource`.
    request_resource: Option<GroupVersionResource>,
    operation: String,
    #[serde(default)]
    sub_resource: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    user_info: UserInfo,
    #[serde(default)]
    object: Value,
    #[serde(default)]
    old_object: Value,
    #[serde(default)]
    options: Value,
    #[serde(default)]
    dry_run: Option<bool>,
}

#[derive(Deserialize)]
struct GroupVersionResource {
    #[serde(default)]
    group: String,
    version: String,
    resource: String,
}

#[derive(Default)]
pub(super) struct AdmissionResponse {
    /// A `Status`.
    denial: Option<Value>,
    warnings: Vec<String>,
    patch: json_patch::Patch,
}

impl AdmissionResponse {
    /// A denial that is no rule's. `cause` is for the log, where the message may not go.
    pub(super) fn refuse(cause: &str, request: Option<&AdmissionRequest>, message: String) -> Self {
        let id = DenialId::new();
        info!(
            user = request.map(|it| it.user_info.username.as_str()),
            resource = request.map(|it| it.resource.resource.as_str()),
            namespace = request.map(|it| it.namespace.as_str()),
            name = request.map(|it| it.name.as_str()),
            cause,
            outcome = Outcome::Denied.as_str(),
            path = EnforcementPath::Webhook.as_str(),
            id = id.map(tracing::field::display),
            "refused"
        );
        Self::deny(DenialId::append(id, message))
    }

    fn deny(message: String) -> Self {
        Self {
            denial: Some(
                json!({"status": "Failure", "code": 403, "reason": "Forbidden", "message": message}),
            ),
            ..Self::default()
        }
    }

    pub(super) fn busy(error: &BusyError) -> Self {
        let status = json!({
            "status": "Failure", "code": 429, "reason": "TooManyRequests",
            "message": error.to_string(), "details": {"retryAfterSeconds": 1},
        });
        Self {
            denial: Some(status),
            ..Self::default()
        }
    }

    fn allow(warnings: Vec<String>) -> Self {
        Self {
            warnings,
            ..Self::default()
        }
    }

    pub(super) fn render(self, uid: &str) -> Value {
        // The server would drop what is over its budget, and tell nobody.
        let warnings = crate::k8s::warnings::merge(&[], &self.warnings);
        let patch =
            (!self.patch.is_empty()).then(|| STANDARD.encode(json!(self.patch).to_string()));
        let mut response = json!({"uid": uid, "allowed": self.denial.is_none()});
        let optional = json!({
            "status": self.denial,
            "warnings": (!warnings.is_empty()).then_some(warnings),
            "patchType": patch.is_some().then_some("JSONPatch"),
            "patch": patch,
        });
        json_patch::merge(&mut response, &optional);
        response
    }
}

/// The answer to every review while this replica enforces nothing.
pub(super) fn unenforced(reviewer: &Reviewer, route: &str) -> Option<AdmissionResponse> {
    let warning = match reviewer.pause.current() {
        _ if route == CANARY => return None,
        _ if reviewer.observes => OBSERVING.to_owned(),
        pause => pause?.warning(),
    };
    if route == VALIDATE && !reviewer.observes {
        reviewer.metrics.passed_paused(EnforcementPath::Webhook);
    }
    Some(AdmissionResponse::allow(vec![warning]))
}

/// When the API server stops listening, and the review's turn to be judged.
type Limits = (Instant, Option<Held>);

/// An error means that nothing was judged, and leaves the write to its policies' `failurePolicy`.
pub(super) async fn answer(
    reviewer: &Reviewer,
    route: &str,
    request: AdmissionRequest,
    limits: Limits,
) -> Result<AdmissionResponse, String> {
    match route {
        CANARY => Ok(AdmissionResponse::deny(canary::REPLY.to_owned())),
        CHECK_POLICY => Ok(match review_policy(reviewer, &request).await {
            Ok(warnings) => AdmissionResponse::allow(warnings),
            Err(message) => {
                AdmissionResponse::refuse("the policy is invalid", Some(&request), message)
            }
        }),
        _ => {
            let snapshot = reviewer
                .policies
                .current()
                .ok_or("kubegate has not loaded its policies yet")?;
            judge(reviewer, &snapshot, route, request, limits).await
        }
    }
}

async fn review_policy(
    reviewer: &Reviewer,
    request: &AdmissionRequest,
) -> Result<Vec<String>, String> {
    let (document, old) = (&request.object, &request.old_object);
    let mut warnings = reviewer.policies.review(document, old)?;
    if let Some(rights) = &reviewer.rights {
        let writer = Arc::new(request.user_info.clone());
        warnings.extend(rights.review(document, old, &writer).await?);
        if request.dry_run != Some(true) && !rights.is_own_write(&writer, &request.options).await {
            warnings.extend(rights.record(document, old, &writer).await);
        }
    }
    Ok(warnings)
}

async fn judge(
    reviewer: &Reviewer,
    snapshot: &Snapshot,
    route: &str,
    request: AdmissionRequest,
    (deadline, turn): Limits,
) -> Result<AdmissionResponse, String> {
    let started = Instant::now();
    let Some(operation) = Operation::parse(&request.operation) else {
        let cause = "the operation is not CREATE, UPDATE, DELETE or CONNECT";
        return Ok(AdmissionResponse::refuse(
            cause,
            Some(&request),
            cause.to_owned(),
        ));
    };
    let GroupVersionResource {
        group,
        version,
        resource,
    } = &request.resource;
    let collection = match (group.as_str(), resource.as_str()) {
        ("", "namespaces") => Collection::new(group, version, resource),
        _ => Collection::new(group, version, resource).within(&request.namespace),
    };
    let found = reviewer.cluster.discovery.resource(collection).await;
    let found = found.map_err(|error| format!("kubegate cannot discover {resource}: {error}"))?;
    let found =
        found.ok_or_else(|| format!("the API server does not serve {}", collection.path()))?;
    let requested = (request.request_resource.as_ref()).filter(|it| it.group == *group);
    let scope = RequestScope {
        request_version: requested.map_or(version, |it| &it.version),
        subresource: &request.sub_resource,
        name: Some(request.name.as_str()).filter(|name| !name.is_empty()),
        ..RequestScope::new(
            &reviewer.cluster,
            &reviewer.exclusions,
            &snapshot.set,
            collection,
            &found,
        )
    };
    // The API server authorizes a write before it calls a webhook.
    let mut lookups = LookupScope::new(&reviewer.cluster.lookups, Authorization::Confirmed);
    // A timeout would hand every rule to `failurePolicy`, and not only the one that waits.
    lookups.images_until = deadline.checked_sub(std::time::Duration::from_millis(250));
    turn.into_iter().for_each(|it| lookups.hold(it));
    let judge = Judge {
        scope,
        lookups: &lookups,
        user: &request.user_info,
    };
    let is_previewed = is_preview(&request.options);
    let attributes = Attributes {
        operation,
        object: request.object,
        old_object: request.old_object,
        hides_old_object: false,
        options: request.options,
        dry_run: request.dry_run.unwrap_or_default(),
    };
    if route == TRIGGERS {
        super::triggers::note(reviewer, judge, attributes).await;
        return Ok(AdmissionResponse::default());
    }
    if route == LINKS {
        let (links, request) = (&reviewer.recorder.links, judge.request(version, attributes));
        let mut warnings = links.warnings(judge, &request);
        if let Some(pause) = snapshot
            .pause
            .as_ref()
            .filter(|_| scope.is_paused(operation))
        {
            reviewer.metrics.passed_paused(EnforcementPath::Webhook);
            warnings.push(pause.warning());
        }
        return Ok(AdmissionResponse::allow(warnings));
    }
    let mutates = route == MUTATE;
    let (judged, before) = if mutates {
        let before = attributes.object.clone();
        (judge.mutate(attributes), Some(before))
    } else {
        (judge.validate(attributes, Vec::new()).await, None)
    };
    let judged = match judged {
        Ok(judged) => judged,
        // Not an error, which `failurePolicy: Ignore` would turn into a way past the rules.
        Err(JudgeError::Busy(error)) => return Ok(AdmissionResponse::busy(&error)),
        Err(error) => return Err(error.to_string()),
    };
    let patch = (before.map(|before| json_patch::diff(&before, judged.request.object())))
        .unwrap_or_default();
    Ok(match (judged.denial(), mutates && is_previewed) {
        (Some(_), true) => AdmissionResponse::allow(vec![Proof::Declined.warning()]),
        (None, true) => AdmissionResponse {
            patch,
            ..AdmissionResponse::allow(vec![Proof::Ran(snapshot.digest.clone()).warning()])
        },
        (Some(message), false) => {
            let decision = decision(&judged, Outcome::Denied, started);
            let id = reviewer.recorder.record_denial(&decision);
            reviewer.recorder.audit(&DeniedRequest::of(&decision, id));
            let (message, warnings) = worded_denial(&judged, message, id);
            AdmissionResponse {
                warnings,
                ..AdmissionResponse::deny(message)
            }
        }
        (None, false) => {
            if let Some(backstop) =
                (reviewer.backstop.as_ref()).filter(|_| !judged.request.dry_run())
            {
                let wanted = backstop.outstanding(snapshot, Wanted::of(&judged));
                backstop.ask_aside(&reviewer.cluster.api, wanted);
            }
            let decision = decision(&judged, Outcome::Allowed, started);
            // Registration is coarser than matching, so many calls meet no rule at all.
            if !judged.results.is_empty() {
                reviewer.recorder.record(&decision);
            } else if !mutates {
                reviewer.recorder.record_unmatched(&decision);
            }
            let mut warnings = judged.warnings();
            // A controller that writes a workload for its owner shows no warning to anybody.
            let object = judged.request.object();
            if !mutates
                && request.sub_resource.is_empty()
                && object.pointer("/metadata/ownerReferences").is_none()
            {
                warnings.extend(scope.pod_warnings(object, &judged.results));
            }
            AdmissionResponse {
                patch,
                ..AdmissionResponse::allow(warnings)
            }
        }
    })
}

fn decision(judged: &Judged, outcome: Outcome, started: Instant) -> Decision<'_> {
    Decision {
        path: EnforcementPath::Webhook,
        request: &judged.request,
        results: &judged.results,
        outcome,
        elapsed: started.elapsed(),
    }
}

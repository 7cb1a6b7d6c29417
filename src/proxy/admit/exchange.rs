//! One judged request, and the steps that every kind of write shares.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use http::header::ACCEPT;
use serde_json::{Value, json};

use super::body::{self, ManagedFields};
use super::created;
use super::sender::{Sender, UpstreamMessage};
use crate::admission::judge::{Attributes, Judge, Judged, RequestScope, VersionedRules};
use crate::admission::policies::Snapshot;
use crate::admission::report::{
    Created, Decision, DeniedRequest, EnforcementPath, Outcome, publishable, worded_denial,
};
use crate::cluster::discovery::ResourceOrigin;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::cluster::owned::CLUSTER_ROLES;
use crate::engine::{self, Request, RuleResult};
use crate::k8s::attributes::Operation;
use crate::k8s::rbac::Permission;
use crate::policy::{PolicyKind, ttl};
use crate::proxy::Parts;
use crate::proxy::authenticate::Caller;
use crate::proxy::classify::{Action, Route};
use crate::proxy::headers::{JSON, add_warnings};
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;

/// How often a write is judged anew while others keep changing its object.
pub(super) const ATTEMPTS: u32 = 20;

pub(super) struct Exchange<'a> {
    pub(super) sender: Sender<'a>,
    pub(super) route: &'a Route,
    pub(super) scope: RequestScope<'a>,
    /// The rules of the operations that the request may turn out to be, which many steps ask for.
    pub(super) selected: Vec<(Operation, VersionedRules<'a>)>,
    pub(super) lookups: LookupScope<'a>,
    /// Set when the object written is itself a policy or an exception.
    pub(super) policy_kind: Option<PolicyKind>,
    /// Whether it is one of those or a GlobalContextEntry, and so is checked before it is stored.
    pub(super) is_reviewed: bool,
    /// Whether it may fire a rule that needs the request, and the webhook will not see to that.
    pub(super) is_trigger: bool,
    pub(super) snapshot: &'a Snapshot,
    pub(super) started: Instant,
}

impl<'a> Exchange<'a> {
    pub(super) fn parts(&self) -> &'a Parts {
        &self.sender.shared.parts
    }

    /// An aggregated API may ignore `dryRun` and carry the request out.
    pub(super) fn is_aggregated(&self) -> bool {
        self.scope.resource.origin == ResourceOrigin::Aggregated
    }

    pub(super) fn rules(&self, operation: Operation) -> Cow<'_, VersionedRules<'a>> {
        match self.selected.iter().find(|(of, _)| *of == operation) {
            Some((_, rules)) => Cow::Borrowed(rules),
            None => {
                Cow::Owned((self.scope).rules(operation, self.scope.name, Some(&self.sender.user)))
            }
        }
    }

    pub(super) fn judge(&self) -> Judge<'_> {
        Judge {
            scope: self.scope,
            user: &self.sender.user,
            lookups: &self.lookups,
        }
    }

    /// `message` must be a dry run. One that succeeds shows that RBAC allows the write.
    pub(super) async fn dry_run(&self, message: UpstreamMessage) -> Result<Reply, Refusal> {
        let sender = &self.sender;
        let mut request = sender.request(message)?;
        request.headers_mut().insert(ACCEPT, JSON);
        self.parts().metrics.previewed();
        let reply = sender.shared.upstream.ask(request, &sender.caller).await?;
        if reply.code.is_success() {
            self.lookups.authorize(Authorization::Confirmed);
        }
        Ok(reply)
    }

    /// Lets RBAC speak by an access review, where no dry run does.
    pub(super) async fn authorize(&self) -> Result<(), Refusal> {
        self.sender.require_access().await?;
        self.lookups.authorize(Authorization::Confirmed);
        Ok(())
    }

    /// Like `authorize`, for a write whose operation is known. An update or a patch that creates
    /// its object needs the right to create too.
    pub(super) async fn authorize_as(&self, operation: Operation) -> Result<(), Refusal> {
        self.sender.require_access().await?;
        if operation == Operation::Create && self.route.action != Action::Create {
            self.sender.require_on("create", &self.route.name).await?;
        }
        self.lookups.authorize(Authorization::Confirmed);
        Ok(())
    }

    /// Fails with the denial, if there is one.
    pub(super) async fn validate(
        &self,
        attributes: Attributes,
        mutations: Vec<RuleResult>,
    ) -> Result<Judged, Refusal> {
        let judged = self.evaluate(attributes, mutations).await?;
        self.enforce(&judged)?;
        Ok(judged)
    }

    /// Validates, and neither enforces nor records.
    pub(super) async fn evaluate(
        &self,
        attributes: Attributes,
        mutations: Vec<RuleResult>,
    ) -> Result<Judged, Refusal> {
        // The same author's mutate rule may have changed what a role grants, or added the TTL label.
        if let (Caller::Background(writer), Some(rights)) =
            (&self.sender.caller, &self.parts().rights)
            && let Some(authors) = &writer.authors
        {
            let (route, object) = (self.route, &attributes.object);
            let check = async {
                if attributes.operation == Operation::Update && ttl::label(object).is_some() {
                    let namespace = route.collection().namespace;
                    let delete =
                        Permission::new("delete", &route.group, &route.resource, namespace);
                    rights.require(authors, &delete.named(&route.name)).await?;
                }
                match route.group == CLUSTER_ROLES.group
                    && attributes.operation != Operation::Delete
                {
                    true => {
                        rights
                            .require_grantable(authors, &route.resource, object)
                            .await
                    }
                    false => Ok(()),
                }
            };
            Box::pin(check)
                .await
                .map_err(|error| Refusal::Forbidden(error.to_string()))?;
        }
        Ok(self.judge().validate(attributes, mutations).await?)
    }

    /// Ends the request if a rule blocks it.
    pub(super) fn enforce(&self, judged: &Judged) -> Result<(), Refusal> {
        match judged.denial() {
            Some(message) => Err(self.deny(judged, message)),
            None => Ok(()),
        }
    }

    pub(super) fn deny(&self, judged: &Judged, message: String) -> Refusal {
        let parts = self.parts();
        // An observer records its verdict once it has the server's answer.
        if parts.observes {
            return Refusal::Denied(message);
        }
        let decision = self.decision(judged, Outcome::Denied);
        let id = parts.recorder.record_denial(&decision);
        if parts.recorder.denials.is_some() {
            self.sender.audit(DeniedRequest::of(&decision, id));
        }
        // The denial of a background write goes on to a policy's status, Events and reports.
        let message = match self.sender.is_background() {
            true => {
                let fit = judged
                    .results
                    .iter()
                    .map(|it| publishable(it, judged.request.target()));
                engine::denial(&judged.request, &Vec::from_iter(fit)).unwrap_or(message)
            }
            false => message,
        };
        let (message, warnings) = worded_denial(judged, message, id);
        if warnings.is_empty() {
            Refusal::Denied(message)
        } else {
            Refusal::MatchCondition { message, warnings }
        }
    }

    pub(super) fn record(&self, judged: &Judged, outcome: Outcome) {
        self.parts()
            .recorder
            .record(&self.decision(judged, outcome));
    }

    fn decision<'j>(&self, judged: &'j Judged, outcome: Outcome) -> Decision<'j> {
        (self.parts().probe.as_deref()).inspect(|probe| probe.decided(&judged.results));
        Decision {
            path: EnforcementPath::Proxy,
            request: &judged.request,
            results: &judged.results,
            outcome,
            elapsed: self.started.elapsed(),
        }
    }

    /// Records an allowed write, and adds the rules' warnings to its reply.
    pub(super) fn conclude(&self, judged: &Judged, reply: &mut Reply) {
        let decision = self.decision(judged, Outcome::of_commit(reply.code));
        (self.parts().recorder).record_committed(&decision, || created::read(&reply.body));
        self.warn(judged, reply);
        if self.is_trigger && reply.code.is_success() {
            self.fire(self.trigger(judged, self.committed(judged, reply)));
        }
    }

    pub(super) fn warn(&self, judged: &Judged, reply: &mut Reply) {
        let mut warnings = judged.warnings();
        if reply.code.is_success() && self.route.subresource.is_empty() {
            let object = judged.request.object();
            warnings.extend(self.scope.pod_warnings(object, &judged.results));
        }
        add_warnings(&mut reply.headers, &warnings);
    }

    /// The request that was `judged`, with `object` in it, if it is one to take.
    pub(super) fn trigger(&self, judged: &Judged, object: Value) -> Option<Request> {
        let attributes = || Attributes {
            object,
            ..Attributes::of(&judged.request)
        };
        self.judge().as_trigger(&self.is_trigger.then(attributes)?)
    }

    /// For a request that the server has carried out.
    pub(super) fn fire(&self, trigger: Option<Request>) {
        if let Some((triggers, request)) = self.parts().triggers.as_ref().zip(trigger) {
            triggers.offer(request, &self.snapshot.set, None);
        }
    }

    /// The object that a successful write has stored, with the name and uid that it really got.
    pub(super) fn committed(&self, judged: &Judged, reply: &Reply) -> Value {
        let object = judged.request.object();
        // The reply for a subresource can be a token, or a Status.
        if object.is_null() || !self.route.subresource.is_empty() {
            return object.clone();
        }
        let is_whole = |stored: &Value| stored.get("kind") == object.get("kind");
        let stored = body::of_reply(reply, ManagedFields::Needed);
        stored.filter(is_whole).unwrap_or_else(|| {
            let mut object = object.clone();
            if let Some(Created { name, uid }) = created::read(&reply.body) {
                json_patch::merge(
                    &mut object,
                    &json!({"metadata": {"name": name, "uid": uid}}),
                );
            }
            object
        })
    }

    /// Holds the reply back until a written policy is in force here.
    pub(super) async fn settle(&self, name: Option<&str>, reply: &mut Reply) {
        let (parts, collection) = (self.parts(), self.route.collection());
        if let Some(kind) = self.policy_kind.filter(|_| reply.code.is_success())
            && !parts
                .policies
                .settle(&parts.cluster.api, kind, collection, name)
                .await
        {
            let warning = "the change is stored, but kubegate has not been able to load it yet";
            add_warnings(&mut reply.headers, &[warning.to_owned()]);
        }
    }
}

/// Waits a little longer after each lost race, and unevenly, so that racers drift apart.
pub(super) async fn back_off(attempt: u32) {
    if attempt > 1 {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(
            ..u64::from(attempt) * 4,
        )))
        .await;
    }
}

pub(super) fn too_many_conflicts() -> Refusal {
    Refusal::Conflict(format!(
        "the object has been modified each of the {ATTEMPTS} times that kubegate judged this write; please try again"
    ))
}

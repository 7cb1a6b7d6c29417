//! Tries one manifest on three paths, and says where they differ. Nothing is stored.

pub(crate) mod command;
mod differences;
mod dry_run;
pub(crate) mod policies;
mod preview;
mod render;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};

use super::offline;
use crate::admission::judge::{Facts, Judge, JudgeError, Judged, Scope};
use crate::admission::policies::Policies;
use crate::admission::probe::Probe;
use crate::cluster::Cluster;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::Served;
use crate::cluster::discovery::{Discovery, Origin, Resource};
use crate::engine::{Exclusions, Explanation, RuleResult};
use crate::expr::glob::Glob;
use crate::k8s::attributes::{Operation, UserInfo};
use crate::k8s::collection::{Collection, api_version};
use crate::k8s::credential::{self, WITHHELD};
use crate::k8s::diff::drop_bookkeeping;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::k8s::support::is_dns_label;
use crate::proxy::Parts;
use differences::{Field, Objects};
use dry_run::DryRun;

const OWN_REVIEW: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Allowed,
    /// By a policy.
    Denied,
    /// By the server, for a reason of its own.
    Refused,
    Error,
}

/// What one path made of a manifest.
#[derive(Serialize)]
struct Answer {
    verdict: Verdict,
    message: String,
    milliseconds: f64,
    /// What would be stored, or null.
    #[serde(skip)]
    object: Value,
}

impl Answer {
    fn new(verdict: Verdict, message: String, object: Value, took: Duration) -> Self {
        Self {
            verdict,
            message,
            milliseconds: took.as_micros() as f64 / 1000.0,
            object,
        }
    }
}

#[derive(Serialize)]
struct Paths<T> {
    proxy: T,
    server: T,
    offline: T,
}

impl<T> Paths<T> {
    fn named(&self) -> [(&'static str, &T); 3] {
        [
            ("proxy", &self.proxy),
            ("server", &self.server),
            ("offline", &self.offline),
        ]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Agree,
    Disagree,
    Skipped,
}

#[derive(Serialize)]
pub(crate) struct Comparison {
    pub(crate) object: String,
    origin: String,
    pub(crate) outcome: Outcome,
    /// Why it was skipped.
    pub(crate) reason: Option<String>,
    operation: Option<&'static str>,
    paths: Option<Paths<Answer>>,
    fields: Vec<Field>,
    /// By path: that of the engine, and that of a temporary proxy.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    explanations: BTreeMap<&'static str, Vec<Explanation>>,
}

/// Why there is no comparison.
enum Stop {
    Skip(String),
    Abort(ApiError),
}

impl From<ApiError> for Stop {
    fn from(error: ApiError) -> Self {
        Self::Abort(error)
    }
}

impl From<JudgeError> for Stop {
    fn from(error: JudgeError) -> Self {
        match error {
            JudgeError::Busy(error) => Self::Skip(error.to_string()),
            JudgeError::Stored(error) => Self::Abort(error),
        }
    }
}

pub(crate) struct Comparer {
    cluster: Arc<Cluster>,
    policies: Arc<Policies>,
    exclusions: Arc<Exclusions>,
    probe: Option<Arc<Probe>>,
    proxy: Api,
    /// Whether the proxy is a temporary one, which judges with these.
    is_own_proxy: bool,
    /// The proxy's context may lead to another cluster.
    behind_proxy: Discovery,
    catalog: Vec<Served>,
    user: UserInfo,
    ignored: Vec<Glob>,
}

impl Comparer {
    /// `parts` are those of a temporary proxy, whether or not that is started.
    pub(crate) async fn new(
        parts: &Parts,
        (proxy, is_own_proxy): (Api, bool),
        catalog: Vec<Served>,
        ignored: Vec<Glob>,
    ) -> Result<Self, ApiError> {
        let review = parts.cluster.api.post(OWN_REVIEW, &json!({})).await?;
        let user = review
            .pointer("/status/userInfo")
            .cloned()
            .unwrap_or_default();
        Ok(Self {
            behind_proxy: Discovery::new(proxy.clone()),
            user: serde_json::from_value(user).unwrap_or_default(),
            cluster: Arc::clone(&parts.cluster),
            policies: Arc::clone(&parts.policies),
            exclusions: Arc::clone(&parts.exclusions),
            probe: parts.probe.clone(),
            proxy,
            is_own_proxy,
            catalog,
            ignored,
        })
    }

    /// `namespace` is for a manifest that names none.
    pub(crate) async fn compare(
        &self,
        manifest: &offline::Resource,
        namespace: &str,
    ) -> Result<Comparison, InputError> {
        let mut manifest = manifest.clone();
        let served = self.place(&mut manifest, namespace);
        let mut comparison = Comparison {
            object: manifest.to_string(),
            origin: manifest.origin.to_string(),
            outcome: Outcome::Skipped,
            reason: None,
            operation: None,
            paths: None,
            fields: Vec::new(),
            explanations: BTreeMap::new(),
        };
        let tried = async {
            self.try_paths(served?, manifest.object, &mut comparison)
                .await
        };
        match tried.await {
            Ok(()) => {}
            Err(Stop::Skip(reason)) => comparison.reason = Some(reason),
            Err(Stop::Abort(error)) => {
                return Err(InputError(format!("{}: {error}", comparison.object)));
            }
        }
        Ok(comparison)
    }

    /// Gives the manifest the namespace that its kind needs, and drops what an export leaves in it.
    fn place(&self, manifest: &mut offline::Resource, namespace: &str) -> Result<&Served, Stop> {
        let mut object = manifest.as_written(manifest.object.clone());
        let (version, kind) = (text(&object, "/apiVersion"), text(&object, "/kind"));
        let served = self.catalog.iter().find(|served| {
            served.kind == kind
                && served.subresource.is_empty()
                && api_version(&served.group, &served.version) == version
                && served.verbs.iter().any(|verb| verb == "create")
        });
        let served =
            served.ok_or_else(|| Stop::Skip(format!("the server takes no {kind} in {version}")))?;
        let own = Some(text(&object, "/metadata/namespace")).filter(|own| !own.is_empty());
        let namespace = served
            .namespaced
            .then(|| own.unwrap_or(namespace).to_owned());
        let is_addressable = namespace.as_deref().is_none_or(is_dns_label)
            && !matches!(text(&object, "/metadata/name"), "." | "..");
        json_patch::merge(&mut object, &json!({"metadata": {"namespace": namespace}}));
        drop_bookkeeping(&mut object);
        manifest.object = object;
        match is_addressable {
            true => Ok(served),
            false => Err(Stop::Skip("its name or namespace is not valid".to_owned())),
        }
    }

    async fn safe_resource(&self, collection: Collection<'_>) -> Result<Arc<Resource>, Stop> {
        let checked = |found: Option<Arc<Resource>>| match found {
            Some(resource) if resource.origin != Origin::Aggregated => Ok(resource),
            Some(_) => Err(Stop::Skip(
                "an aggregated API may ignore a dry run and store it".to_owned(),
            )),
            None => Err(Stop::Skip("its kind is not served".to_owned())),
        };
        checked(self.behind_proxy.resource(collection).await?)?;
        checked(self.cluster.discovery.resource(collection).await?)
    }

    async fn stored(&self, all: Collection<'_>, manifest: &Value) -> Result<Option<Value>, Stop> {
        Ok(match text(manifest, "/metadata/name") {
            "" => None,
            name => match self.cluster.api.find(&all.item(name)).await {
                // If it does exist, the creation is refused and says so.
                Err(error) if matches!(error.code(), Some(400 | 403 | 405)) => None,
                found => found?,
            },
        })
    }

    /// Whom the rules see.
    fn user(&self) -> &UserInfo {
        let given = self
            .probe
            .as_deref()
            .and_then(|probe| probe.user.as_deref());
        given.unwrap_or(&self.user)
    }

    async fn try_paths(
        &self,
        served: &Served,
        manifest: Value,
        comparison: &mut Comparison,
    ) -> Result<(), Stop> {
        let server = &self.cluster.api;
        let collection = Collection::new(&served.group, &served.version, &served.resource)
            .within(text(&manifest, "/metadata/namespace"));
        let resource = self.safe_resource(collection).await?;
        let stored = self.stored(collection, &manifest).await?;
        let stored = stored.as_ref();
        let dry_run = DryRun { collection, stored };
        let (sent, target) = (dry_run.sent(&manifest), dry_run.target(served, &manifest));
        let probe = self.probe.as_deref();
        let mut explain = |path, answer: &Answer| {
            if let Some(probe) = probe {
                let (account, _) = self.account(probe, &target, &manifest, answer);
                comparison.explanations.insert(path, account.explanations);
            }
        };
        probe.inspect(|probe| probe.reset());
        let proxy = dry_run.send(&self.proxy, &manifest).await?;
        if self.is_own_proxy {
            explain("proxy", &proxy);
        }
        let direct = dry_run.send(server, &manifest).await?;
        probe.inspect(|probe| probe.reset());
        let (offline, judged) = self.judge(&dry_run, &resource, &sent).await?;
        explain("offline", &offline);
        let mut paths = Paths {
            proxy,
            server: direct,
            offline,
        };
        let is_secret = is_near_credential(&served.kind, &judged.results);
        if is_secret {
            withhold(&mut paths, &judged, collection.namespace);
        }
        let mut objects = Objects::new(sent, &paths);
        if objects.is_in_doubt() {
            let mut mutated = paths.offline.object.clone();
            drop_bookkeeping(&mut mutated);
            objects.normalized = dry_run.send(server, &mutated).await?.object;
        }
        comparison.fields = objects.fields(&self.ignored, is_secret);
        comparison.operation = Some(judged.request.target().operation.as_str());
        let [proxy, direct, offline] = paths.named().map(|(_, answer)| answer.verdict);
        if [proxy, direct] == [Verdict::Refused; 2] {
            comparison.reason = Some(format!("the server refuses it: {}", paths.server.message));
        } else if proxy == direct
            && direct == offline
            && comparison.fields.iter().all(|field| field.agrees)
        {
            comparison.outcome = Outcome::Agree;
        } else {
            comparison.outcome = Outcome::Disagree;
        }
        comparison.paths = Some(paths);
        Ok(())
    }

    /// The engine alone: no default is filled in.
    async fn judge(
        &self,
        write: &DryRun<'_>,
        resource: &Resource,
        sent: &Value,
    ) -> Result<(Answer, Judged), Stop> {
        let started = Instant::now();
        let snapshot = self.policies.current();
        let snapshot = snapshot.ok_or_else(|| Stop::Skip("no policies are loaded".to_owned()))?;
        let scope = Scope::new(
            &self.cluster,
            &self.exclusions,
            &snapshot.set,
            write.collection,
            resource,
        );
        let judge = Judge {
            scope,
            user: self.user(),
        };
        let (operation, options) = match write.stored {
            Some(_) => (Operation::Update, "UpdateOptions"),
            None => (Operation::Create, "CreateOptions"),
        };
        let facts = |object: &Value| Facts {
            operation,
            object: object.clone(),
            old_object: write.stored.cloned().unwrap_or_default(),
            hides_old_object: false,
            options: json!({"apiVersion": "meta.k8s.io/v1", "kind": options, "dryRun": ["All"]}),
            dry_run: true,
        };
        let mut judged = judge.mutate(facts(sent)).map_err(JudgeError::from)?;
        if judged.denial().is_none() {
            judged = judge
                .validate(facts(judged.request.object()), judged.results)
                .await?;
        }
        self.probe
            .as_deref()
            .inspect(|probe| probe.decided(&judged.results));
        let (verdict, message, object) = match judged.denial() {
            Some(message) => (Verdict::Denied, message, Value::Null),
            None => (
                Verdict::Allowed,
                String::new(),
                judged.request.object().clone(),
            ),
        };
        Ok((
            Answer::new(verdict, message, object, started.elapsed()),
            judged,
        ))
    }
}

fn is_near_credential(kind: &str, results: &[RuleResult]) -> bool {
    credential::in_kind(kind) || results.iter().any(|result| result.saw_credential)
}

fn no_namespace(name: &str) -> String {
    format!("namespaces {name:?} not found")
}

/// Any message may quote the object, so only the names of policies that it mentions are kept.
fn withhold(paths: &mut Paths<Answer>, judged: &Judged, namespace: &str) {
    let harmless = no_namespace(namespace);
    let blocking = judged.results.iter().filter(|result| result.blocks);
    let mut names: Vec<&str> = blocking
        .map(|result| result.policy.key().name.as_str())
        .collect();
    names.dedup();
    for answer in [&mut paths.proxy, &mut paths.server, &mut paths.offline] {
        if answer.verdict != Verdict::Allowed && answer.message != harmless {
            let mentioned = names.iter().filter(|name| answer.message.contains(**name));
            let prefix: String = mentioned.map(|name| format!("{name}: ")).collect();
            answer.message = prefix + WITHHELD;
        }
    }
}

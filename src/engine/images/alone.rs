//! Runs a rule on one image, with no request: its `match`, preconditions and exceptions play no part.

use std::sync::Arc;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::entries::{is_named, is_skipped, is_skipped_by_tag, judge};
use super::{Refusal, Registry, ResolvedAttestor, Settings, of_pod};
use crate::engine::cel;
use crate::engine::lookups::{Facts, Lookups, NoLookups};
use crate::engine::request::{Request, RequestParts};
use crate::engine::result::Status;
use crate::engine::run::Run;
use crate::engine::scope::Frame;
use crate::expr::jmespath::Expression;
use crate::k8s::attributes::Target;
use crate::k8s::image::Image;
use crate::policy::{ImageEntry, ImageVerification, PerImage, Policy, Rule, Selected};

/// A rule that verifies images.
#[derive(Clone, Copy)]
pub(crate) struct ImageRule<'s> {
    pub(crate) policy: &'s Arc<Policy>,
    rule: &'s Rule,
    verification: &'s ImageVerification,
}

/// Stands for all that a rule trusts now.
pub(crate) struct ResolvedTrust {
    pub(crate) fingerprint: String,
    /// False if a part could not be read, which may pass.
    pub(crate) is_certain: bool,
}

impl<'s> ImageRule<'s> {
    pub(crate) fn of(Selected { policy, rule, .. }: Selected<'s>) -> Option<Self> {
        Self::new(policy, rule)
    }

    pub(crate) fn new(policy: &'s Arc<Policy>, rule: &'s Rule) -> Option<Self> {
        Some(Self {
            policy,
            rule,
            verification: rule.body.image_verification()?,
        })
    }

    /// Why it cannot be run on an image alone, if it cannot.
    pub(crate) fn dependence(self) -> Option<&'static str> {
        self.rule.per_image()?.err()
    }

    fn per_image(self) -> Option<&'s PerImage> {
        self.rule.per_image()?.ok()
    }

    /// Whether it has anything to say of the image.
    pub(crate) fn names(self, written: &str) -> bool {
        self.names_where(written, |entry, image| !is_skipped_by_tag(entry, image))
    }

    fn names_where(self, written: &str, counts: fn(&ImageEntry, &Image) -> bool) -> bool {
        match self.verification {
            ImageVerification::Entries(all) => Image::parse(written).is_ok_and(|image| {
                all.iter()
                    .any(|it| is_named(it, &image) && counts(it, &image))
            }),
            ImageVerification::Cel(policy) => self.on(written, "", &[], &NoLookups, |run| {
                cel::names_image(policy, run, written)
            }),
        }
    }

    /// How a list spells the image, if it is pinned and the rule has a verdict to give on it.
    pub(crate) fn entry(self, written: &str) -> Option<String> {
        let counts =
            |entry: &ImageEntry, image: &Image| entry.verifies() && !is_skipped(entry, image);
        self.spelling(written)
            .filter(|_| self.names_where(written, counts))
    }

    /// The same, whether or not the rule names it. `native/image_text.rs` spells it alike.
    pub(crate) fn spelling(self, written: &str) -> Option<String> {
        let per_image = self.per_image().filter(|it| !it.lists.is_empty())?;
        let (image, (named, digest)) = (Image::parse(written).ok()?, written.split_once('@')?);
        let repository = match self.verification {
            ImageVerification::Entries(_) => &format!("{}/{}", image.registry, image.path),
            ImageVerification::Cel(_) => {
                (named.strip_suffix(&format!(":{}", image.tag))).unwrap_or(named)
            }
        };
        Some(match per_image.reads_tag && !image.tag.is_empty() {
            true => format!("{repository}:{}@{digest}", image.tag),
            false => format!("{repository}@{digest}"),
        })
    }

    /// With the digest that its tag names now.
    pub(crate) fn pin(
        self,
        written: &str,
        namespace: &str,
        pull_secrets: &[String],
        lookups: &dyn Lookups,
    ) -> Result<String, String> {
        let image = Image::parse(written).map_err(|error| error.to_string())?;
        if !image.digest.is_empty() {
            return Ok(written.to_owned());
        }
        let secrets = match self.verification {
            ImageVerification::Entries(all) => {
                let named = all.iter().filter(|it| is_named(it, &image));
                named.flat_map(|it| it.secrets.clone()).collect()
            }
            ImageVerification::Cel(policy) => policy.secrets.clone(),
        };
        let resolve = |run: &Run| {
            Registry::new(run, &secrets)
                .with_pull_secrets()
                .resolve(&image)
        };
        match self.on(written, namespace, pull_secrets, lookups, resolve) {
            Ok(resolved) => Ok(format!("{written}@{}", resolved.digest)),
            Err(refusal) => Err(format!("cannot resolve {written}: {}", refusal.text())),
        }
    }

    /// `entry` is spelt as in a list. Only a pass is `Ok`: a skip is not.
    pub(crate) fn verify(
        self,
        entry: &str,
        namespace: &str,
        pull_secrets: &[String],
        lookups: &dyn Lookups,
    ) -> Result<(), (Status, String)> {
        let unnamed = || (Status::Skip, format!("the rule does not verify {entry}"));
        let image = Image::parse(entry)
            .ok()
            .filter(|_| self.spelling(entry).is_some());
        let image = image.ok_or_else(unnamed)?;
        let responses = |run: &Run| {
            let (found, frame) = (of_pod(run.request.object(), &[""; 0]), Frame::root(run));
            let (all, first) = match (self.verification, found.first()) {
                (_, None) => return Vec::new(),
                (ImageVerification::Cel(policy), _) => {
                    return vec![cel::judge_images(policy, run, &found)];
                }
                (ImageVerification::Entries(all), Some(first)) => (all, first),
            };
            let verifying = Vec::from_iter(all.iter().filter(|it| it.verifies()));
            // The only one may have named it by a tag that the list leaves out.
            let named = verifying
                .iter()
                .filter(|it| verifying.len() == 1 || is_named(it, &image));
            let response = |own: &&ImageEntry| {
                let registry = Registry::new(run, &own.secrets).with_pull_secrets();
                judge(own, first, &image, &registry, &frame)
                    .unwrap_or_else(|refusal| refusal.response(own.digests, Some(&image)))
            };
            named.map(response).collect()
        };
        let work = |run: &Run| (responses(run), run.lacks_login.get());
        let (responses, lacks_login) = self.on(entry, namespace, pull_secrets, lookups, work);
        let of_status = |status| responses.iter().find(|it| it.status == status);
        match of_status(Status::Fail).or(of_status(Status::Error)) {
            // An expired pull secret says nothing against a digest.
            Some(refusal) if lacks_login => Err((Status::Error, refusal.message.to_string())),
            Some(refusal) => Err((refusal.status, refusal.message.to_string())),
            None => of_status(Status::Pass).map(drop).ok_or_else(unnamed),
        }
    }

    /// It covers the rule's text, its keys wherever they are kept, the ConfigMaps that it reads, and
    /// the operator's trusted root.
    pub(crate) fn trust(self, lookups: &dyn Lookups) -> ResolvedTrust {
        let mut parts = self.on("", "", &[], lookups, |run| match self.verification {
            ImageVerification::Cel(policy) => cel::attestor_fingerprints(policy, run),
            ImageVerification::Entries(all) => {
                let frame = Frame::root(run);
                let view = frame.all();
                let attestors = all.iter().flat_map(ImageEntry::all_attestors);
                let resolved =
                    attestors.map(|it| Ok(ResolvedAttestor::new(it, &view, run)?.fingerprint()));
                let types = all.iter().flat_map(|it| &it.attestations);
                let types =
                    types.map(|it| Ok(Settings::text(&view, &it.predicate_type)?.into_owned()));
                let data = |name: &String| {
                    let query = Expression::parse(&format!("{}.data", json!(name)));
                    let query = query.map_err(|error| Refusal::Failed(error.to_string()))?;
                    Ok(query
                        .evaluate(&view, &run.budget)?
                        .to_text(&run.budget)?
                        .to_string())
                };
                let names = self.per_image().into_iter().flat_map(|it| &it.config_maps);
                resolved.chain(types).chain(names.map(data)).collect()
            }
        });
        let root = lookups
            .images()
            .map(|it| it.registries().root_fingerprint());
        parts.extend([
            root.map_err(Refusal::from),
            Ok(self.rule.image_source.to_string()),
        ]);
        let texts = Vec::from_iter(parts.iter().map(|it| it.as_deref().ok()));
        ResolvedTrust {
            fingerprint: hex::encode(Sha256::digest(json!(texts).to_string()).split_at(6).0),
            is_certain: !parts
                .iter()
                .any(|it| matches!(it, Err(Refusal::Unknown(_)))),
        }
    }

    /// Runs `work` for a Pod that has only this image, in each list that the rule verifies.
    fn on<T>(
        self,
        image: &str,
        namespace: &str,
        pull_secrets: &[String],
        lookups: &dyn Lookups,
        work: impl FnOnce(&Run) -> T,
    ) -> T {
        let secrets = Value::from_iter(pull_secrets.iter().map(|name| json!({"name": name})));
        let lists = self.per_image().into_iter().flat_map(|it| &it.lists);
        let lists = lists.map(|list| (*list, json!([{"name": list, "image": image}])));
        let spec = Value::from_iter(lists.chain([("imagePullSecrets", secrets)]));
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace}, "spec": spec});
        let request = Request::new(RequestParts::of(Target::pod(namespace), pod));
        work(&Run::new(
            &request,
            &Facts::new(lookups),
            self.policy,
            self.rule,
        ))
    }
}

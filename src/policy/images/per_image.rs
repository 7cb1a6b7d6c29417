//! Whether a rule judges each image by itself, whatever the request. Only then can a verdict on a
//! digest stand for later writes.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Attestor, ImageEntry, ImageVerification, Setting};
use crate::expr::cel::{Access, Environment, Fold, Global, Node};
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::policy::cel::{ImagePolicy, ImageReference};
use crate::policy::context::{ContextEntry, Endpoint, EntrySource};
use crate::policy::kind::RuleBody;
use crate::policy::rule::Rule;
use crate::policy::variables::{BUILT_IN, Query, Sources};

/// These give the same answer whatever tag stands before the digest.
const BY_DIGEST: [&str; 3] = [
    "verifyImageSignatures",
    "verifyAttestationSignatures",
    "extractPayload",
];
const NOT_FOR_ALL: &str = "a validation of it is not a plain test of each image in `images`";

/// Completes "because".
type Reason = &'static str;

#[derive(Default)]
pub(crate) struct PerImage {
    /// The lists of containers whose images are verified. Empty if only a digest is demanded.
    pub(crate) lists: Vec<&'static str>,
    /// Whether one digest may pass with one tag and fail with another.
    pub(crate) reads_tag: bool,
    /// The context entries that it reads and that are ConfigMaps.
    pub(crate) config_maps: BTreeSet<String>,
}

/// Changes with whatever, in a rule or in a CEL policy's `spec`, bears on the verdict on an image.
pub(in crate::policy) fn source_digest(body: &RuleBody, source: &Value) -> Box<str> {
    if body.image_verification().is_none() {
        return Box::default();
    }
    let keys = "verifyImages context validations variables attestors attestations credentials validationConfigurations";
    let parts = Vec::from_iter(keys.split(' ').map(|key| source.get(key)));
    hex::encode(Sha256::digest(serde_json::json!(parts).to_string())).into()
}

impl ImageEntry {
    pub(crate) fn verifies(&self) -> bool {
        !(self.attestors.is_empty() && self.attestations.is_empty())
    }

    pub(crate) fn all_attestors(&self) -> Vec<&Attestor> {
        let sets = self.attestations.iter().flat_map(|it| &it.attestors);
        (self
            .attestors
            .iter()
            .chain(sets)
            .flat_map(|it| it.attestors()))
        .collect()
    }
}

impl Rule {
    /// `None` unless it verifies images. The error says what else its verdict depends on.
    pub(crate) fn per_image(&self) -> Option<Result<&PerImage, Reason>> {
        let verification = self.body.image_verification()?;
        let found = self.per_image.get_or_init(|| match verification {
            _ if !self.image_extractors.is_empty() => Err("it has `imageExtractors`"),
            ImageVerification::Entries(entries) => of_entries(entries, &self.context).map(Box::new),
            ImageVerification::Cel(policy) => of_cel(policy).map(Box::new),
        });
        Some(found.as_deref().map_err(|it| *it))
    }
}

fn of_entries(entries: &[ImageEntry], context: &[ContextEntry]) -> Result<PerImage, Reason> {
    let verifying = Vec::from_iter(entries.iter().filter(|it| it.verifies()));
    let mut found = PerImage::default();
    found
        .lists
        .extend(CONTAINER_LISTS.iter().filter(|_| !verifying.is_empty()));
    let (mut sources, mut of_conditions) = (Vec::new(), Vec::new());
    for entry in &verifying {
        let settings = entry
            .all_attestors()
            .into_iter()
            .flat_map(Attestor::settings);
        let types = entry.attestations.iter().map(|it| &it.predicate_type);
        sources.extend(settings.chain(types).filter_map(|it| match it {
            Setting::Template(text) => Some(&text.reads),
            Setting::Literal(_) | Setting::Cel(_) => None,
        }));
        let blocks = entry.attestations.iter().flat_map(|it| &it.conditions);
        let blocks = blocks.chain(entry.deny.iter().map(|(it, _)| it));
        let conditions = blocks.flat_map(|it| it.any.iter().chain(&it.all));
        of_conditions.extend(conditions.flat_map(|it| [&it.key.reads, &it.value.reads]));
        // With several, the references decide which of them judge an image.
        found.reads_tag |= verifying.len() > 1
            && (entry.references.iter()).any(|it| may_match_by_tag(it.as_str()));
    }
    follow(sources, context, false, &mut found)?;
    follow(of_conditions, context, true, &mut found)?;
    Ok(found)
}

/// An attestor's values are part of the rule's trust. Of what a condition reads, only ConfigMaps are.
fn follow<'e>(
    mut sources: Vec<&'e Sources>,
    context: &'e [ContextEntry],
    is_condition: bool,
    found: &mut PerImage,
) -> Result<(), Reason> {
    let mut seen = BTreeSet::new();
    while let Some(Sources { paths, .. }) = sources.pop() {
        for path in paths {
            let root = path.first().filter(|it| !BUILT_IN.contains(&it.as_str()));
            let root = root.ok_or("its verdict on an image depends on the request")?;
            let is_of_digest =
                |it: &String| ["registry", "path", "name", "digest", "reference"].contains(&&**it);
            found.reads_tag |= root == "image" && !path.get(1).is_some_and(is_of_digest);
            if seen.insert(root) {
                for entry in context.iter().filter(|it| it.name == *root) {
                    if is_condition
                        && matches!(
                            entry.source,
                            EntrySource::ApiCall(_) | EntrySource::Global { .. }
                        )
                    {
                        return Err("its verdict on an image depends on a lookup");
                    }
                    sources.extend(inputs_of(entry, found)?);
                }
            }
        }
    }
    Ok(())
}

fn inputs_of<'e>(
    entry: &'e ContextEntry,
    found: &mut PerImage,
) -> Result<Vec<&'e Sources>, Reason> {
    const LOOKS_UP: Reason = "its verdict on an image depends on a service or on another image";
    let (mut all, query) = match &entry.source {
        EntrySource::Variable(variable) => (variable.reads().collect(), None),
        EntrySource::ConfigMap { name, namespace } => {
            found.config_maps.insert(entry.name.clone());
            let texts = namespace.iter().chain([name]);
            (texts.map(|it| &it.reads).collect(), None)
        }
        EntrySource::ApiCall(call) => match (&call.endpoint, &call.body) {
            (Endpoint::ApiServer(path), None) => {
                let default = call.default.iter().map(|it| &it.reads);
                (default.chain([&path.reads]).collect(), call.query.as_ref())
            }
            _ => return Err(LOOKS_UP),
        },
        EntrySource::Global { name, query } => (vec![&name.reads], query.as_ref()),
        EntrySource::ImageRegistry { .. } => return Err(LOOKS_UP),
    };
    all.extend(query.map(Query::reads));
    Ok(all)
}

/// False for such as `registry/team/*` and `registry/app:*`.
pub(crate) fn may_match_by_tag(glob: &str) -> bool {
    let last = glob.rsplit('/').next().unwrap_or(glob);
    let start = last
        .strip_suffix('*')
        .map(|it| it.strip_suffix([':', '@']).unwrap_or(it));
    start.is_none_or(|it| it.contains(['*', '?', ':', '@', '[', ']', '{', '}', '\\']))
}

fn of_cel(policy: &ImagePolicy) -> Result<PerImage, Reason> {
    if !policy.extractors.is_empty() {
        return Err("it finds images with expressions of its own");
    }
    let mut reader = CelReader {
        environment: &policy.check.program.environment,
        tests: BTreeMap::new(),
        reads_tag: false,
        checks_signatures: false,
        pure_variables: BTreeSet::new(),
        budget: 500,
    };
    for validation in &policy.check.validations {
        reader.for_all(validation.expression.tree(), Fold::All)?;
    }
    let (reads_tag, checks_signatures) = (reader.reads_tag, reader.checks_signatures);
    for reference in &policy.references {
        if let ImageReference::Expression(expression) = reference {
            reader.check_pure(expression.tree(), &[])?;
        }
    }
    for setting in policy.attestors.iter().flat_map(Attestor::settings) {
        if let Setting::Cel(expression) = setting {
            // What these give is part of the rule's trust.
            let allowed = ["resource.Get", "resource.List", "globalContext.Get"];
            reader.check_pure(expression.tree(), &allowed)?;
        }
    }
    if BTreeSet::from_iter(reader.tests.values()).len() > 1 {
        return Err("it tests the lists of containers in different ways");
    }
    if policy.digests.required && !checks_signatures {
        return Err("it requires a signature check, and leaves that to other policies");
    }
    Ok(PerImage {
        lists: reader.tests.into_keys().collect(),
        reads_tag,
        config_maps: BTreeSet::new(),
    })
}

struct CelReader<'p> {
    environment: &'p Environment,
    /// What is demanded of each image of each list, as text.
    tests: BTreeMap<&'static str, BTreeSet<String>>,
    reads_tag: bool,
    checks_signatures: bool,
    pure_variables: BTreeSet<(usize, bool)>,
    /// In steps. Variables that each add the last to itself would take for ever.
    budget: u32,
}

/// The images of some lists, after the same `map` and `filter` steps.
struct Images {
    lists: Vec<&'static str>,
    steps: String,
    is_mapped: bool,
}

impl<'p> CelReader<'p> {
    fn resolved(&self, mut node: &'p Node) -> &'p Node {
        while let Node::Variable(position) = node
            && let Some(value) = self.environment.variable(*position)
        {
            node = value;
        }
        node
    }

    /// `fold` is `All`, or under a negation `Exists`.
    fn for_all(&mut self, node: &'p Node, fold: Fold) -> Result<(), Reason> {
        self.budget = self.budget.checked_sub(1).ok_or(NOT_FOR_ALL)?;
        let is_negated = fold == Fold::Exists;
        match self.resolved(node) {
            Node::Logic { decisive, operands } if *decisive == is_negated => {
                (operands.iter()).try_for_each(|it| self.for_all(it, fold))
            }
            Node::Call(call) if call.name == "!_" => {
                let opposite = if is_negated { Fold::All } else { Fold::Exists };
                (call.arguments.iter()).try_for_each(|it| self.for_all(it, opposite))
            }
            found @ Node::Loop(each) if each.fold == fold => {
                let Images { lists, steps, .. } = self.step(found)?;
                for list in lists {
                    self.tests.entry(list).or_default().insert(steps.clone());
                }
                Ok(())
            }
            _ => Err(NOT_FOR_ALL),
        }
    }

    fn images(&mut self, node: &'p Node) -> Result<Images, Reason> {
        self.budget = self.budget.checked_sub(1).ok_or(NOT_FOR_ALL)?;
        match self.resolved(node) {
            Node::Select(holder, name, Access::Required)
                if matches!(self.resolved(holder), Node::Global(Global::Images)) =>
            {
                let list = CONTAINER_LISTS.into_iter().find(|it| **it == **name);
                Ok(Images {
                    lists: vec![list.ok_or(NOT_FOR_ALL)?],
                    steps: String::new(),
                    is_mapped: false,
                })
            }
            Node::Call(call) if call.name == "_+_" => {
                let [first, second] = call.arguments.as_slice() else {
                    return Err(NOT_FOR_ALL);
                };
                let (mut own, other) = (self.images(first)?, self.images(second)?);
                own.lists.extend(other.lists);
                (own.steps == other.steps).then_some(own).ok_or(NOT_FOR_ALL)
            }
            found @ Node::Loop(each) if matches!(each.fold, Fold::List | Fold::Filter) => {
                self.step(found)
            }
            _ => Err(NOT_FOR_ALL),
        }
    }

    fn step(&mut self, node: &'p Node) -> Result<Images, Reason> {
        let Node::Loop(each) = node else {
            return Err(NOT_FOR_ALL);
        };
        let mut images = self.images(&each.range)?;
        for body in each.filter.iter().chain([&each.step]) {
            self.check_pure(body, &[])?;
            self.reads_tag |= !images.is_mapped && may_read_tag(body);
        }
        images.steps += &format!("{:?} {:?} {:?}", each.fold, each.filter, each.step);
        images.is_mapped |= each.fold == Fold::List;
        (!each.pairs).then_some(images).ok_or(NOT_FOR_ALL)
    }

    /// Fails if `node` reads the request, or makes another lookup than those `allowed`.
    fn check_pure(&mut self, node: &'p Node, allowed: &[&str]) -> Result<(), Reason> {
        match node {
            Node::Global(Global::Ref) => {}
            Node::Global(Global::Images) => return Err(NOT_FOR_ALL),
            Node::Global(_) => return Err("its verdict on an image depends on the request"),
            Node::Variable(position)
                if self.pure_variables.insert((*position, allowed.is_empty())) =>
            {
                let value = self.environment.variable(*position).ok_or(NOT_FOR_ALL)?;
                self.check_pure(value, allowed)?;
            }
            Node::Call(call) => {
                let mut lookups = ["resource.", "http.", "globalContext."].into_iter();
                if lookups.any(|it| call.name.starts_with(it)) && !allowed.contains(&call.name) {
                    return Err("its verdict on an image depends on a lookup");
                }
                self.checks_signatures |= call.name.starts_with("verify");
            }
            _ => {}
        }
        (node.operands().into_iter()).try_for_each(|it| self.check_pure(it, allowed))
    }
}

/// Whether a loop's variable is used for more than to name the image that is verified.
fn may_read_tag(node: &Node) -> bool {
    match node {
        Node::Local(_) => true,
        Node::Call(call) if BY_DIGEST.contains(&call.name) => match call.arguments.split_first() {
            Some((Node::Local(_), others)) => others.iter().any(may_read_tag),
            _ => true,
        },
        _ => node.operands().into_iter().any(may_read_tag),
    }
}

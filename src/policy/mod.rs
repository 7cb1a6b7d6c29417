//! Policy documents, compiled once into rules.
//!
//! The compiled form is plain data. `engine` evaluates it, and other code may inspect it.

mod action;
mod api_calls;
mod assertion;
mod autogen;
mod background;
mod cel;
mod checks;
mod cleanup;
mod condition;
mod context;
mod definition;
mod diagnostic;
mod exception;
mod exception_review;
mod filter;
mod foreach;
mod generate;
mod generate_review;
mod global_context;
mod images;
mod json_patch;
mod key;
mod kind;
mod lints;
mod load;
mod mutate_existing;
mod mutation;
mod pattern;
mod pause;
pub(crate) mod pod_security;
mod reader;
mod reads;
mod references;
mod rule;
mod scalar;
mod schedule;
mod selector;
mod set;
mod target;
#[cfg(test)]
mod tests;
pub(crate) mod ttl;
pub(crate) mod typos;
mod validation;
mod variables;

use std::sync::Arc;

use serde_json::{Value, json};

pub(crate) use self::action::{Action, FailurePolicy, Override};
pub(crate) use self::assertion::AssertionTree;
pub(crate) use self::autogen::{
    AutogenController, is_in_pod_template, is_same_rule, names_rule, written_name,
};
pub(crate) use self::background::BackgroundAccess;
pub(crate) use self::cel::{
    AttestationType, CelCheck, CelEntry, CelGeneration, CelMutation, CelTargets, CelTemplate,
    CelValidation, Exemption, ImagePolicy, ImageReference, MatchCondition, Params, PatchType,
    Program,
};
pub(crate) use self::cleanup::{Cleanup, CleanupConditions};
pub(crate) use self::condition::{Condition, ConditionUse, Conditions, Operator};
pub(crate) use self::context::{
    ApiCall, ContextEntry, Endpoint, EntrySource, ImageExtractor, Variable,
};
pub(crate) use self::definition::Policy;
pub(crate) use self::diagnostic::Diagnostic;
pub(crate) use self::exception::Exception;
pub(crate) use self::exception_review::no_such_policy;
pub(crate) use self::filter::{Filter, FilterRole, Filters, Subject};
pub(crate) use self::foreach::{ForEach, MAX_DEPTH as MAX_FOREACH_DEPTH};
pub(crate) use self::generate::{
    Content, Downstreams, GeneratePattern, Generation, GenerationBody, split_kind,
};
pub(crate) use self::generate_review::{KindScope, check_scopes, check_update};
pub(crate) use self::global_context::{GlobalEntry, GlobalSource};
pub(crate) use self::images::{
    Attestation, Attestor, AttestorEntry, AttestorSet, Comparison, DigestChecks, Expected,
    ImageEntry, ImageVerification, PerImage, SecretName, Setting, SignedManifest, SignerSpec,
    may_match_by_tag,
};
pub(crate) use self::json_patch::{JsonPatch, PatchOperation, PointerPart};
pub(crate) use self::key::{Key, PolicyKind};
pub(crate) use self::kind::{Enforcement, Phase, RuleBody};
pub(crate) use self::load::{compile_documents, refuse_global_entries};
pub(crate) use self::mutate_existing::{ExistingMutation, TargetSelector};
pub(crate) use self::mutation::{Fill, Mutation, MutationLoop, PatchKey, PatchTemplate};
pub(crate) use self::pattern::{Anchor, FieldName, Keys, Pattern, PatternField, PatternShape};
pub(crate) use self::pause::{PauseScope, Paused};
use self::reader::{LoadedFrom, Node, PolicyReader};
pub(crate) use self::reads::{Footprint, RulePart};
pub(crate) use self::rule::Rule;
pub(crate) use self::scalar::{Operand, Relation, Scalar, ScalarTerm};
pub(crate) use self::schedule::Schedule;
pub(crate) use self::selector::{Requirement, Selector, has_pairs};
pub(crate) use self::set::{PolicySet, Selected, Selection};
pub(crate) use self::target::KindSelector;
pub(crate) use self::validation::{Check, CheckLoop, Validation};
pub(crate) use self::variables::{
    BUILT_IN, Query, RuleMessage, Sources, Text, Tree, element_depth,
};
use crate::k8s::allowed_calls::CalledResource;

/// The operator's settings that bear on compiling.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// Kinds beyond the built-in ones for which rules on Pods are copied.
    pub(crate) controllers: Vec<AutogenController>,
    /// What a policy may POST or connect to, beyond reviews.
    pub(crate) allowed_calls: Vec<CalledResource>,
}

/// A compiled document.
#[derive(Clone)]
pub(crate) enum Compiled {
    Policy(Arc<Policy>),
    Exception(Arc<Exception>),
}

impl Compiled {
    pub(crate) fn key(&self) -> &Key {
        match self {
            Self::Policy(policy) => policy.key(),
            Self::Exception(exception) => &exception.key,
        }
    }

    /// With any of these, the document is refused when written and not Ready when found stored.
    pub(crate) fn problems(&self) -> &[Diagnostic] {
        match self {
            Self::Policy(policy) => &policy.problems,
            Self::Exception(exception) => &exception.problems,
        }
    }

    pub(crate) fn warnings(&self) -> &[Diagnostic] {
        match self {
            Self::Policy(policy) => &policy.warnings,
            Self::Exception(exception) => &exception.warnings,
        }
    }
}

/// Compiles a document from a cluster. Its problems are carried in the result, and the rules
/// that they do not touch still run.
pub(crate) fn compile(document: &Value, options: &Options) -> Compiled {
    compile_from(document, options, LoadedFrom::Cluster)
}

fn compile_from(document: &Value, options: &Options, source: LoadedFrom) -> Compiled {
    let known = PolicyKind::of(document);
    let kind = known.unwrap_or(PolicyKind::ClusterPolicy);
    let mut reader = PolicyReader::new(Key::of(kind, document), source, options.clone());
    if known.is_none() {
        reader.broken(
            "kind",
            "expected a policy or exception of kyverno.io or policies.kyverno.io",
        );
    }
    let emptied = reader.without_excess_cel(document);
    let (root, nothing) = (Node::root(emptied.as_ref().unwrap_or(document)), json!({}));
    let spec = (reader.spec(&root)).unwrap_or_else(|| root.child("spec", &nothing));
    if kind.is_exception() {
        Compiled::Exception(Arc::new(Exception::compile(reader, &root, &spec)))
    } else if kind.deletes() {
        Compiled::Policy(Arc::new(Policy::compile_cleanup(reader, &root, &spec)))
    } else if kind.is_cel() {
        Compiled::Policy(Arc::new(Policy::compile_cel(reader, &root, &spec)))
    } else {
        Compiled::Policy(Arc::new(Policy::compile(reader, &root, &spec)))
    }
}

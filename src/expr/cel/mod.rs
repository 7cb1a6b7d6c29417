//! The Common Expression Language, as Kubernetes and Kyverno configure it.
//!
//! The `cel` crate only parses. Its tree is lowered at load to one with names, functions and
//! literal regexes resolved, which is evaluated over borrowed JSON under a [`Budget`](super::Budget).

mod compare;
mod evaluate;
mod json;
mod library;
mod lower;
mod macros;
mod parse;
mod reads;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod types;
mod value;

use serde_json::Value;

use super::{EvalError, re2};
use crate::k8s::allowed_calls::ServiceCall;
pub(crate) use evaluate::{Evaluator, Reading, Reason};
pub(crate) use parse::CompileError;
pub(crate) use reads::move_into_template;
pub(crate) use tree::{Access, Call, Fold, Loop, Node};
pub(crate) use types::Type;

/// Which variables and libraries an expression may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// That of a ValidatingAdmissionPolicy, with `params` and `authorizer`.
    Kubernetes,
    /// That of Kyverno's CEL policies, with `exceptions` and Kyverno's libraries.
    Kyverno,
    /// The same, where `resource` calls take no namespace and `http` is refused.
    KyvernoNamespaced,
}

/// The variables that the caller supplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Global {
    Object,
    OldObject,
    Request,
    NamespaceObject,
    Params,
    Exceptions,
    /// These two are an ImageValidatingPolicy's.
    Images,
    Ref,
}

impl Global {
    fn name(self) -> &'static str {
        match self {
            Self::Object => "object",
            Self::OldObject => "oldObject",
            Self::Request => "request",
            Self::NamespaceObject => "namespaceObject",
            Self::Params => "params",
            Self::Exceptions => "exceptions",
            Self::Images => "images",
            Self::Ref => "ref",
        }
    }
}

/// A call of `resource.Get`, `resource.List` or `resource.Post`.
#[derive(Debug, Default)]
pub(crate) struct ResourceCall<'a> {
    pub(crate) api_version: &'a str,
    pub(crate) resource: &'a str,
    /// `None` when the call has no such argument.
    pub(crate) namespace: Option<&'a str>,
    pub(crate) name: Option<&'a str>,
    pub(crate) labels: Vec<(String, String)>,
    pub(crate) body: Option<Value>,
}

/// A question about one image. Attestors and attestations go by their names.
#[derive(Debug)]
pub(crate) enum ImageCall<'a> {
    Metadata,
    /// How many of `attestors` signed it, or that attestation of it.
    Verify {
        attestation: Option<&'a str>,
        attestors: Vec<String>,
    },
    Payload {
        attestation: &'a str,
    },
}

/// Everything outside an expression. The implementor bounds the time and size of each lookup.
pub(crate) trait Host {
    /// May load on first use. An absent value is null.
    fn global(&self, name: Global) -> Result<&Value, EvalError>;

    /// Holds on to a value that was looked up or parsed, so that it can be borrowed like the rest.
    fn keep(&self, value: Value) -> &Value;

    fn resource(&self, call: &ResourceCall<'_>) -> Result<Value, EvalError>;

    fn http(&self, call: ServiceCall) -> Result<Value, EvalError>;

    /// Null for an entry that does not exist.
    fn global_context(&self, name: &str, projection: &str) -> Result<&Value, EvalError>;

    /// The status of a SubjectAccessReview with this spec.
    fn authorize(&self, spec: &Value) -> Result<Value, EvalError>;

    fn image(&self, _image: &str, _call: ImageCall<'_>) -> Result<&Value, EvalError> {
        Err(value::error("no registry can be asked here"))
    }

    /// Takes a list of objects that are to exist. The namespace is empty where none is given.
    fn generate(&self, _namespace: &str, _objects: Value) -> Result<(), EvalError> {
        Err(value::error("nothing can be generated here"))
    }
}

/// A dialect and the `variables` declared so far.
#[derive(Debug)]
pub(crate) struct Environment {
    dialect: Dialect,
    regexes: re2::RegexBudget,
    has_generator: bool,
    offered: Option<Global>,
    constants: Vec<(&'static str, Value)>,
    variables: Vec<(String, tree::Typed)>,
}

impl Environment {
    pub(crate) fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            regexes: re2::RegexBudget::default(),
            has_generator: false,
            offered: None,
            constants: Vec::new(),
            variables: Vec::new(),
        }
    }

    /// Shares a limit with the other environments of a policy.
    pub(crate) fn with_regexes(self, regexes: re2::RegexBudget) -> Self {
        Self { regexes, ..self }
    }

    /// Lets the expressions that are compiled from now on call `generator`.
    pub(crate) fn allow_generator(&mut self) {
        self.has_generator = true;
    }

    /// Gives the expressions that are compiled from now on one more variable, in place of the last.
    /// With `images` come the functions that verify them.
    pub(crate) fn offer(&mut self, global: Global) {
        self.offered = Some(global);
    }

    pub(crate) fn define(&mut self, name: &'static str, value: Value) {
        self.constants.push((name, value));
    }

    /// Adds `variables.<name>`. A broken one is still declared, so its users add no second error.
    pub(crate) fn declare(&mut self, name: &str, source: &str) -> Result<(), CompileError> {
        let (variable, outcome) = match lower::lower(self, source, Type::Dyn) {
            Ok(variable) => (variable, Ok(())),
            Err(error) => (tree::Typed::broken(), Err(error)),
        };
        self.variables.push((name.to_owned(), variable));
        outcome
    }

    pub(crate) fn variable(&self, position: usize) -> Option<&Node> {
        Some(&self.variables.get(position)?.1.node)
    }

    /// Refuses an expression whose type is known and is not `result`.
    pub(crate) fn compile(&self, source: &str, result: Type) -> Result<Expression, CompileError> {
        Ok(Expression {
            root: lower::lower(self, source, result)?.node,
            source: source.to_owned(),
        })
    }
}

/// A compiled expression, to be evaluated with the [`Environment`] that compiled it.
#[derive(Debug)]
pub(crate) struct Expression {
    source: String,
    root: tree::Node,
}

impl Expression {
    pub(crate) fn tree(&self) -> &Node {
        &self.root
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.source
    }
}

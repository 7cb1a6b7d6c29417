//! The functions, as tables of overloads.

mod authorizer;
mod conversions;
mod encodings;
mod formats;
mod generator;
mod image;
mod lists;
mod lookups;
mod math;
mod network;
mod operators;
mod ordered;
mod printf;
mod regexes;
mod registry;
mod strings;
mod time;
mod url;

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::types::Type;
use super::value::{List, Map, Val, ValResult, error};
use super::{Dialect, Host};
use crate::expr::{Budget, EvalError};
use crate::k8s::image::Image;
use crate::k8s::quantity::Quantity;
pub(super) use conversions::to_text;
pub(super) use regexes::CompiledRegex;

/// CEL's own, and the extensions of cel-go and Kubernetes.
const COMMON: &[&[Function]] = &[
    operators::FUNCTIONS,
    conversions::FUNCTIONS,
    strings::FUNCTIONS,
    regexes::FUNCTIONS,
    lists::FUNCTIONS,
    math::FUNCTIONS,
    time::FUNCTIONS,
    encodings::FUNCTIONS,
    ordered::FUNCTIONS,
    network::FUNCTIONS,
    url::FUNCTIONS,
    formats::FUNCTIONS,
];
const KUBERNETES: &[&[Function]] = &[authorizer::FUNCTIONS];
const KYVERNO: &[&[Function]] = &[
    image::FUNCTIONS,
    registry::METADATA,
    registry::VERIFYING,
    encodings::KYVERNO,
    lists::KYVERNO,
    math::KYVERNO,
    regexes::KYVERNO,
    strings::KYVERNO,
    time::KYVERNO,
];
const CLUSTER_WIDE: &[&[Function]] = &[
    lookups::RESOURCE,
    lookups::HTTP,
    lookups::GLOBAL_CONTEXT,
    generator::ANY_NAMESPACE,
];
const NAMESPACED: &[&[Function]] = &[lookups::OWN_RESOURCE, generator::OWN_NAMESPACE];

/// Other spellings, which differ between Kyverno's versions.
const ALIASES: &[(&str, &str)] = &[
    ("generator.apply", "generator.Apply"),
    ("globalContext.get", "globalContext.Get"),
    ("hash.md5", "md5"),
    ("hash.sha1", "sha1"),
    ("hash.sha256", "sha256"),
    ("http.client", "http.Client"),
    ("http.get", "http.Get"),
    ("http.post", "http.Post"),
    ("image.getMetadata", "image.GetMetadata"),
    ("get", "Get"),
    ("post", "Post"),
    ("parseImageReference", "image"),
    ("random.random", "random"),
    ("resource.get", "resource.Get"),
    ("resource.list", "resource.List"),
    ("resource.post", "resource.Post"),
    ("transform.listObjToMap", "listObjToMap"),
    ("user.parseServiceAccount", "parseServiceAccount"),
];

type Implementation = for<'a> fn(&Arguments<'_, 'a>) -> ValResult<'a>;

/// One overload.
#[derive(Debug)]
pub(super) struct Function {
    pub(super) name: &'static str,
    /// Called as `a.name(b)`, with `a` as the first parameter.
    pub(super) method: bool,
    parameters: &'static [Type],
    pub(super) result: Type,
    /// Which argument is a regex.
    pub(super) pattern: Option<usize>,
    /// Steps for the call, and for each 16 bytes of text in its arguments.
    cost: usize,
    body: Implementation,
}

const fn global(
    name: &'static str,
    parameters: &'static [Type],
    result: Type,
    body: Implementation,
) -> Function {
    Function {
        name,
        method: false,
        parameters,
        result,
        pattern: None,
        cost: 2,
        body,
    }
}

const fn method(
    name: &'static str,
    parameters: &'static [Type],
    result: Type,
    body: Implementation,
) -> Function {
    Function {
        method: true,
        ..global(name, parameters, result, body)
    }
}

impl Function {
    const fn costing(self, cost: usize) -> Self {
        Self { cost, ..self }
    }

    const fn with_pattern_at(self, position: usize) -> Self {
        let pattern = Some(position);
        Self { pattern, ..self }
    }

    pub(super) fn accepts(&self, types: impl ExactSizeIterator<Item = Type>) -> bool {
        types.len() == self.parameters.len()
            && types
                .zip(self.parameters)
                .all(|(kind, wanted)| kind.fits(*wanted))
    }

    /// Pays for one pass over the arguments' text. The body pays for whatever more it does.
    pub(super) fn call<'a>(&self, arguments: &Arguments<'_, 'a>) -> ValResult<'a> {
        let bytes: usize = arguments.values.iter().map(Val::byte_length).sum();
        (arguments.budget).spend_bytes((bytes + 16).saturating_mul(self.cost))?;
        (self.body)(arguments)
    }
}

fn functions(dialect: Dialect) -> impl Iterator<Item = &'static Function> {
    let tables: [&[&[Function]]; 3] = match dialect {
        Dialect::Kubernetes => [COMMON, KUBERNETES, &[]],
        Dialect::Kyverno => [COMMON, KYVERNO, CLUSTER_WIDE],
        Dialect::KyvernoNamespaced => [COMMON, KYVERNO, NAMESPACED],
    };
    tables.into_iter().flatten().copied().flatten()
}

pub(super) fn names(dialect: Dialect) -> impl Iterator<Item = &'static str> {
    functions(dialect).map(|function| function.name)
}

pub(super) fn overloads(name: &str, dialect: Dialect) -> impl Iterator<Item = &'static Function> {
    let alias = ALIASES.iter().find(|(alias, _)| *alias == name);
    let name = alias.map_or(name, |(_, name)| name);
    functions(dialect).filter(move |function| function.name == name)
}

fn has(dialect: Dialect, name: &str) -> bool {
    overloads(name, dialect).next().is_some()
}

/// Whether any dialect has such a function.
pub(super) fn is_known(name: &str) -> bool {
    has(Dialect::Kyverno, name) || has(Dialect::Kubernetes, name)
}

pub(super) fn verifies(name: &str) -> bool {
    registry::VERIFYING.iter().any(|it| it.name == name)
}

/// Why a known function cannot be used in `dialect`.
pub(super) fn refusal(name: &str, dialect: Dialect) -> Option<String> {
    let reason = match dialect {
        _ if has(dialect, name) || !is_known(name) => return None,
        Dialect::Kubernetes => "available only in a ValidatingPolicy or MutatingPolicy",
        _ if has(Dialect::Kyverno, name) => "not available in a namespaced policy",
        _ => "available only in validate.cel",
    };
    Some(format!("'{name}' is {reason}"))
}

/// The values of the libraries' own types.
#[derive(Debug, PartialEq)]
pub(super) enum Opaque {
    Quantity(Quantity),
    Semver(semver::Version),
    Url(url::Url),
    Ip(IpAddr),
    Cidr(IpNet),
    Format(formats::Format),
    Image(Image),
    /// The CA bundle.
    HttpClient(String),
    /// A stage of an access check, and the SubjectAccessReview's spec so far.
    AccessCheck(Type, authorizer::AccessCheck),
    /// A SubjectAccessReview's status.
    Decision(Value),
}

impl Opaque {
    pub(super) fn kind(&self) -> Type {
        match self {
            Self::Quantity(_) => Type::Quantity,
            Self::Semver(_) => Type::Semver,
            Self::Url(_) => Type::Url,
            Self::Ip(_) => Type::Ip,
            Self::Cidr(_) => Type::Cidr,
            Self::Format(_) => Type::Format,
            Self::Image(_) => Type::Image,
            Self::HttpClient(_) => Type::HttpClient,
            Self::AccessCheck(stage, _) => *stage,
            Self::Decision(_) => Type::Decision,
        }
    }

    /// The text held inside, which a call may read or copy.
    pub(super) fn byte_length(&self) -> usize {
        match self {
            Self::Semver(version) => version.pre.len(),
            Self::Url(url) => url.byte_length(),
            Self::Image(image) => image.registry.len() + image.path.len(),
            Self::HttpClient(bundle) => bundle.len(),
            Self::AccessCheck(_, check) => check.byte_length(),
            Self::Decision(_) => 256,
            Self::Quantity(_) | Self::Ip(_) | Self::Cidr(_) | Self::Format(_) => 0,
        }
    }
}

/// A call's arguments, whose types already fit the overload.
pub(super) struct Arguments<'c, 'a> {
    pub(super) values: &'c [Val<'a>],
    pub(super) pattern: Option<&'c CompiledRegex>,
    pub(super) budget: &'c Budget,
    pub(super) host: &'a dyn Host,
}

/// Defines a method of [`Arguments`] that reads one argument as one type.
macro_rules! accessor {
    ($name:ident -> $result:ty, $kind:ident, $pattern:pat => $value:expr) => {
        fn $name(&self, position: usize) -> Result<$result, EvalError> {
            match self.value(position) {
                $pattern => Ok($value),
                other => Err(other.is_not(Type::$kind)),
            }
        }
    };
}

/// The same for one of the libraries' own types.
macro_rules! opaque_accessor {
    ($name:ident -> $result:ty, $kind:ident) => {
        fn $name(&self, position: usize) -> Result<&'c $result, EvalError> {
            match self.opaque(position)? {
                Opaque::$kind(value) => Ok(value),
                _ => Err(self.value(position).is_not(Type::$kind)),
            }
        }
    };
}

impl<'c, 'a> Arguments<'c, 'a> {
    fn value(&self, position: usize) -> &'c Val<'a> {
        self.values.get(position).unwrap_or(&Val::Null)
    }

    accessor!(text -> &'c str, String, Val::String(text) => text);
    accessor!(bytes -> &'c [u8], Bytes, Val::Bytes(bytes) => bytes);
    accessor!(int -> i64, Int, Val::Int(number) => *number);
    accessor!(uint -> u64, Uint, Val::Uint(number) => *number);
    accessor!(double -> f64, Double, Val::Double(number) => *number);
    accessor!(duration -> i64, Duration, Val::Duration(length) => *length);
    accessor!(list -> &'c List<'a>, List, Val::List(items) => items);
    accessor!(map -> &'c Map<'a>, Map, Val::Map(entries) => entries);
    accessor!(opaque -> &'c Opaque, Dyn, Val::Opaque(opaque) => opaque);
    opaque_accessor!(quantity -> Quantity, Quantity);
    opaque_accessor!(semver -> semver::Version, Semver);
    opaque_accessor!(url -> url::Url, Url);
    opaque_accessor!(ip -> IpAddr, Ip);
    opaque_accessor!(cidr -> IpNet, Cidr);
    opaque_accessor!(format -> formats::Format, Format);
    opaque_accessor!(image -> Image, Image);
    opaque_accessor!(decision -> Value, Decision);

    /// An argument that only the longer overloads have.
    fn optional_int(&self, position: usize) -> Option<i64> {
        self.values
            .get(position)
            .and_then(|_| self.int(position).ok())
    }

    /// Pays for the memory of a value from outside, which stays until evaluation ends.
    fn adopt(&self, value: Value) -> ValResult<'a> {
        self.budget.spend_copy(&value)?;
        Ok(Val::from(self.host.keep(value)))
    }

    /// A list of copies of `pieces`.
    fn texts<'t>(&self, pieces: impl IntoIterator<Item = &'t str>) -> ValResult<'a> {
        let copy =
            |piece: &str| (self.budget.spend_bytes(64 + piece.len())).map(|()| Val::text(piece));
        Val::collect(pieces.into_iter().map(copy), self.budget)
    }
}

fn overflow() -> EvalError {
    error("integer overflow")
}

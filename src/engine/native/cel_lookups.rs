//! What a CEL expression may ask the cluster natively: a ConfigMap by name, and the `authorizer`.

use super::Untranslatable;
use super::code::{Code, call, code};
use super::inputs::{Input, NamespaceAccess};
use super::logic::{FALSE, TRUE, Test};
use super::scope::Scope;
use super::term::Term;
use super::value::{STRING, Value};
use crate::k8s::names::is_dns_label;

/// The methods of `authorizer` that Kubernetes 1.30 has, and whose answer is the engine's.
#[rustfmt::skip]
const AUTHORIZER: [&str; 8] =
    ["path", "group", "resource", "subresource", "namespace", "name", "check", "allowed"];

/// `None` for any other function.
pub(super) fn call(
    scope: &Scope,
    name: &str,
    arguments: &[Term],
    is_in_loop: bool,
) -> Option<Result<Term, Untranslatable>> {
    // A check takes a third of what one expression may cost. In a policy it is a variable, with a
    // limit of its own. A webhook's match condition has no variables.
    let may_check = matches!(scope.host.namespace, NamespaceAccess::Object)
        && scope.own_namespace.is_none()
        && !is_in_loop;
    Some(match (name, arguments) {
        ("resource.Get", _) => config_map(scope, arguments)?,
        ("@authorizer" | "@requestResource" | "check", _) if !may_check => {
            Err("it asks the `authorizer` in a loop, or in a namespaced policy".into())
        }
        ("@authorizer", _) => Ok(Term::typed(&"authorizer", FALSE)),
        ("@requestResource", _) => Ok(Term::typed(&"authorizer.requestResource", FALSE)),
        (_, [receiver, rest @ ..]) if AUTHORIZER.contains(&name) => {
            Ok(narrowed(name, receiver, rest))
        }
        _ => return None,
    })
}

fn narrowed(method: &str, receiver: &Term, rest: &[Term]) -> Term {
    let is_refused = |Term { value, errs, .. }: &Term| {
        let is_blank = Test::from(matches!(method, "path" | "resource"))
            & call!("({}.trim() == '')", value.code);
        errs.clone() | !value.is(STRING) | is_blank
    };
    let errs = receiver.errs.clone() | Test::any(rest.iter().map(is_refused));
    let rest = Code::join(rest.iter().map(|it| it.value.code.clone()), ", ");
    let code = code!("dyn({}.{method}({rest}))", receiver.value.code);
    match method {
        "allowed" => Term::new(code.variable(), errs),
        _ => Term::new(code, errs),
    }
}

/// `None` for another kind, or one that the request names.
fn config_map(scope: &Scope, arguments: &[Term]) -> Option<Result<Term, Untranslatable>> {
    let texts = arguments.iter().map(|it| it.constant.as_deref()?.as_str());
    let (namespace, name) = match *texts.collect::<Option<Vec<_>>>()? {
        ["v1", "configmaps", namespace, name] => (namespace, name),
        ["v1", "configmaps", name] => (scope.own_namespace?, name),
        _ => return None,
    };
    if name.is_empty()
        || !is_dns_label(namespace)
        || scope.own_namespace.is_some_and(|own| own != namespace)
    {
        return Some(Err("it names a ConfigMap that it may not read".into()));
    }
    let found = (scope.host.inputs).get(&Input::new("v1", "ConfigMap", namespace, name));
    Some(found.map(|found| match found.first() {
        Some(found) => Term::new(Value::literal(found).code.part(), FALSE),
        None => Term::new(code!("dyn({{}}).missing"), TRUE),
    }))
}

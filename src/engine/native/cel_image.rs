//! Kyverno's `image()`. An image is the map of its parts here.

use super::code::{Code, code};
use super::images::{NAMES_REGISTRY, is_valid};
use super::term::Term;
use super::value::{MAP, STRING, Value};

/// `None` for a function of another library.
pub(super) fn call(name: &str, arguments: &[Term]) -> Option<Term> {
    let [Term { value, errs, .. }] = arguments else {
        return None;
    };
    let part = |key: &str| code!("{}.{key}", value.code);
    let code = match name {
        "image" => {
            let is_valid = value.bind(|it| it.is(STRING) & is_valid(&it.text()));
            // The patch of a MutatingPolicy is not guarded by `errs`.
            let image = is_valid.pick(value.then(parse).code, code!("dyn({{}}).invalid"));
            return Some(Term::new(image.part(), errs.clone() | !is_valid));
        }
        "isImage" => {
            let is_valid = value.bind(|it| is_valid(&it.text()));
            return Some(Term::typed(&is_valid, errs.clone() | !value.is(STRING)));
        }
        "registry" | "repository" | "tag" | "digest" => part(name),
        "containsDigest" => code!("{} != ''", part("digest")),
        "identifier" => {
            let identifier = |it: &Value| code!("{0}.digest == '' ? {0}.tag : {0}.digest", it.code);
            value.then(|it| Value::typed(&identifier(it), STRING)).code
        }
        _ => return None,
    };
    Some(Term::typed(&code, errs.clone()))
}

fn parse(reference: &Value) -> Value {
    let text = &reference.code;
    let first = code!("{text}.find({})", Code::string(NAMES_REGISTRY));
    Value::typed(&first, STRING).then(|first| {
        let first = &first.code;
        let is_hub = first.is("in", "['', 'docker.io/', 'index.docker.io/']");
        let registry = is_hub.pick(
            code!("'index.docker.io'"),
            code!("{first}.replace('/', '')"),
        );
        let named = code!("{text}.substring(size({first})).find('^[^@]*').split(':')");
        Value::typed(&named, STRING).then(|named| {
            let named = &named.code;
            let library = code!("({is_hub} && !{named}[0].contains('/') ? 'library/' : '')");
            let tag =
                code!("size({named}) > 1 ? {named}[1] : {text}.contains('@') ? '' : 'latest'");
            let parts = code!(
                "{{'registry': dyn({registry}), 'repository': dyn({library} + {named}[0]), \
                 'tag': dyn({tag}), 'digest': dyn({text}.find('@.*').replace('@', ''))}}"
            );
            Value::typed(&parts, MAP)
        })
    })
}

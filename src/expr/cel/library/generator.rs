//! Kyverno's `generator`, which hands objects to the host.

use super::{Arguments, Function, global};
use crate::expr::cel::json::to_json;
use crate::expr::cel::types::Type::{Bool, List, String as Text};
use crate::expr::cel::value::{Val, ValResult};

#[rustfmt::skip]
pub(super) const ANY_NAMESPACE: &[Function] = &[
    global("generator.Apply", &[Text, List], Bool, |a| apply(a, a.text(0)?, 1)),
];

#[rustfmt::skip]
pub(super) const OWN_NAMESPACE: &[Function] = &[
    global("generator.Apply", &[List], Bool, |a| apply(a, "", 0)),
];

fn apply<'a>(a: &Arguments<'_, 'a>, namespace: &str, objects: usize) -> ValResult<'a> {
    let objects = to_json(a.value(objects), a.budget)?;
    a.host.generate(namespace, objects)?;
    Ok(Val::Bool(true))
}

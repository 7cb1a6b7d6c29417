//! The functions that ask a registry, by way of the host.

use super::{Arguments, Function, global};
use crate::expr::EvalError;
use crate::expr::cel::ImageCall;
use crate::expr::cel::json::to_json;
use crate::expr::cel::types::Type::{Dyn, Int, List, String as Text};
use crate::expr::cel::value::{Val, ValResult, error};

/// Less than another lookup costs, since most answers are cached and the host limits the wait.
const STEPS: u64 = 2_000;

pub(super) const METADATA: &[Function] = &[global("image.GetMetadata", &[Text], Dyn, metadata)];

#[rustfmt::skip]
pub(super) const VERIFYING: &[Function] = &[
    global("getImageData", &[Text], Dyn, metadata),
    global("verifyImageSignatures", &[Text, List], Int, |a| verify(a, None, 1)),
    global("verifyAttestationSignatures", &[Text, Dyn, List], Int, |a| verify(a, Some(&name(a, a.value(1))?), 2)),
    global("extractPayload", &[Text, Dyn], Dyn, |a| ask(a, ImageCall::Payload { attestation: &name(a, a.value(1))? })),
];

fn ask<'a>(a: &Arguments<'_, 'a>, call: ImageCall<'_>) -> ValResult<'a> {
    a.budget.spend(STEPS)?;
    Ok(Val::from(a.host.image(a.text(0)?, call)?))
}

fn metadata<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    ask(a, ImageCall::Metadata)
}

fn verify<'a>(a: &Arguments<'_, 'a>, attestation: Option<&str>, last: usize) -> ValResult<'a> {
    let names = a.list(last)?.iter().map(|each| name(a, &each));
    let attestors = names.collect::<Result<_, _>>()?;
    ask(
        a,
        ImageCall::Verify {
            attestation,
            attestors,
        },
    )
}

fn name(a: &Arguments<'_, '_>, named: &Val<'_>) -> Result<String, EvalError> {
    let value = to_json(named, a.budget)?;
    let name = value.get("name").and_then(|it| it.as_str());
    name.map(str::to_owned)
        .ok_or_else(|| error("expected a member of `attestors` or `attestations`"))
}

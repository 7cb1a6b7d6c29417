//! Tells from the message of a `Status` who refused a request. Nothing else in it says so.

pub(crate) fn is_by_rbac(message: &str) -> bool {
    message.contains(" is forbidden: User \"") && message.contains("\" cannot ")
}

/// The name of the webhook or ValidatingAdmissionPolicy that denied it.
pub(crate) fn denier(message: &str) -> Option<&str> {
    let named = |before: &str, quote: char, verdict: &str| {
        let (name, rest) = message.split_once(before)?.1.split_once(quote)?;
        rest.contains(verdict).then_some(name)
    };
    named("admission webhook \"", '"', " denied the request")
        .or_else(|| named("ValidatingAdmissionPolicy '", '\'', " denied request"))
        // RBAC quotes the object's name, which may be anything.
        .filter(|_| !is_by_rbac(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_objects_name_does_not_pass_for_a_denial() {
        let native = "ValidatingAdmissionPolicy 'p' with binding 'b' denied request: no";
        assert_eq!(
            denier(&format!("pods \"a\" is forbidden: {native}")),
            Some("p")
        );
        assert_eq!(
            denier("admission webhook \"w\" denied the request: no"),
            Some("w")
        );
        let refusal = format!(
            "roles \"{native}\" is forbidden: User \"ann\" cannot patch resource \"roles\""
        );
        assert!(is_by_rbac(&refusal));
        assert_eq!(denier(&refusal), None);
    }
}

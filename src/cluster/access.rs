//! Asks the server's authorizers about a user, under our own identity.

use serde::Serialize;
use serde_json::{Value, json};

use super::api::{Api, ApiError};
use crate::k8s::attributes::UserInfo;

const REVIEW: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";

pub(crate) async fn allows(
    api: &Api,
    user: &UserInfo,
    attributes: &impl Serialize,
) -> Result<bool, ApiError> {
    let review = json!({"spec": {
        "user": user.username,
        "uid": user.uid,
        "groups": user.groups,
        "extra": user.extra,
        "resourceAttributes": attributes,
    }});
    Ok(is_allowed(&api.post(REVIEW, &review).await?))
}

/// Reads the answer to any access review.
pub(crate) fn is_allowed(review: &Value) -> bool {
    review.pointer("/status/allowed") == Some(&Value::Bool(true))
}

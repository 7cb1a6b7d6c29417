//! Asks the server who we are, and what we or another user may do.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{Api, ApiError};
use crate::k8s::attributes::UserInfo;

const REVIEW: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
pub(crate) const SELF_REVIEW: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
pub(crate) const SELF_ACCESS_REVIEW: &str =
    "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

/// Whom the server takes us for.
pub(crate) async fn own_user(api: &Api) -> Result<UserInfo, ApiError> {
    let review = api.post(SELF_REVIEW, &json!({})).await?;
    let user = review.pointer("/status/userInfo").unwrap_or(&Value::Null);
    UserInfo::deserialize(user).map_err(|error| ApiError::Unreadable {
        path: SELF_REVIEW.to_owned(),
        cause: error.to_string(),
    })
}

pub(crate) async fn allows_us(api: &Api, attributes: &impl Serialize) -> Result<bool, ApiError> {
    let review = json!({"spec": {"resourceAttributes": attributes}});
    Ok(is_allowed(&api.post(SELF_ACCESS_REVIEW, &review).await?))
}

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

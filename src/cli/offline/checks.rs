//! A test file's `checks`: assertion trees over each rule's result.

use serde_json::{Value, json};

use super::fields::Fields;
use crate::expr::{Budget, EvalError, assertion::Tree};
use crate::k8s::documents::InputError;

/// Picks results by their resource, policy and rule, and says what must and must not hold of them.
pub(super) struct ResultCheck {
    /// Over `{resource, policy, rule}`.
    selects: Tree,
    must_hold: Option<Tree>,
    must_not_hold: Option<Tree>,
}

impl ResultCheck {
    pub(super) fn read(fields: &Fields<'_>) -> Result<Self, InputError> {
        let tree = |name, value| {
            Tree::parse(value, &[]).map_err(|error| fields.error(name, error.to_string()))
        };
        let body = |name| {
            let given = fields.get(name).filter(|value| **value != json!({}));
            given.map(|value| tree(name, value)).transpose()
        };
        fields.child("match", &["resource", "policy", "rule"])?;
        let everything = json!({});
        let check = Self {
            selects: tree("match", fields.get("match").unwrap_or(&everything))?,
            must_hold: body("assert")?,
            must_not_hold: body("error")?,
        };
        if check.must_hold.is_none() && check.must_not_hold.is_none() {
            return Err(fields.error("assert", "a check needs `assert` or `error`"));
        }
        Ok(check)
    }

    /// `None` if the check does not select this result; else what is wrong with it, if anything.
    pub(super) fn judge(
        &self,
        resource: &Value,
        policy: &Value,
        rule: &Value,
    ) -> Option<Result<(), String>> {
        let budget = Budget::default();
        let judge = || -> Result<_, EvalError> {
            let subject = json!({"resource": resource, "policy": policy, "rule": rule});
            if self
                .selects
                .mismatch(&subject, &Value::Null, &budget)?
                .is_some()
            {
                return Ok(None);
            }
            if let Some(tree) = &self.must_hold
                && let Some(mismatch) = tree.mismatch(rule, &Value::Null, &budget)?
            {
                return Ok(Some(Err(format!("assert{} does not hold", mismatch.path))));
            }
            Ok(Some(match &self.must_not_hold {
                Some(tree) if tree.mismatch(rule, &Value::Null, &budget)?.is_none() => {
                    Err("the tree under `error` holds".to_owned())
                }
                _ => Ok(()),
            }))
        };
        judge().unwrap_or_else(|error| Some(Err(error.to_string())))
    }
}

//! Warns at compile time of API calls that the operator's flags do not allow.

use serde_json::Value;

use super::reader::PolicyReader;
use crate::expr::cel::Node;
use crate::expr::template::{Form, Part, Template};
use crate::k8s::allowed_calls::{VARIABLE, check_call};

impl PolicyReader {
    /// Warns of a `urlPath` that will be barred, unless variables decide that.
    pub(super) fn check_url_path(
        &mut self,
        field: &str,
        path: &Template,
        posts: bool,
    ) -> Option<String> {
        let outline = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Variable(_) => VARIABLE.to_owned(),
        };
        let path = match path.form() {
            Form::Joined(parts) => parts.iter().map(outline).collect(),
            _ => path.as_literal()?.to_owned(),
        };
        self.warn_if_barred(field, &path, posts)
    }

    /// The same for each `resource.Post` in a CEL expression.
    pub(super) fn check_cel_posts(&mut self, field: &str, expression: &Node) {
        let mut unseen = vec![expression];
        while let Some(node) = unseen.pop() {
            unseen.extend(node.operands());
            if let Node::Call(call) = node
                && call.name == "resource.Post"
                && let [
                    Node::Constant(Value::String(api_version)),
                    Node::Constant(Value::String(resource)),
                    ..,
                ] = call.arguments.as_slice()
            {
                let root = if api_version.contains('/') {
                    "apis"
                } else {
                    "api"
                };
                let path = format!("/{root}/{api_version}/{resource}");
                let barred = self.warn_if_barred(field, &path, true);
                self.rule.barred_call = self.rule.barred_call.take().or(barred);
            }
        }
    }

    /// Only a warning, since the kubegate that runs the policy may have other flags.
    fn warn_if_barred(&mut self, field: &str, path: &str, posts: bool) -> Option<String> {
        let barred = check_call(path, posts, &self.options.allowed_calls).err()?;
        let reason = Some(barred.to_string()).filter(|reason| !reason.contains(VARIABLE))?;
        self.warn(field, format!("this call will fail: {reason}"));
        Some(reason)
    }
}

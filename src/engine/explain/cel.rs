//! The steps of whatever is written in CEL.

use serde_json::Value;

use super::{StepWriter, TraceStep};
use crate::expr::EvalError;
use crate::expr::cel::{Evaluator, Expression, Reading};

impl StepWriter<'_> {
    /// `kind` is `matchCondition` or `validation`.
    pub(in crate::engine) fn expression<'e>(
        self,
        (kind, name): (&'static str, &str),
        evaluator: &Evaluator<'e>,
        expression: &'e Expression,
        holds: &Result<bool, EvalError>,
    ) {
        self.variables(evaluator);
        let step = TraceStep::new(kind, name, expression.as_str());
        self.write(step.holding(holds.as_ref().ok().copied()));
        if *holds != Ok(false) {
            return;
        }
        for reason in evaluator.reasons(expression) {
            self.write(
                TraceStep::new("part", "", &reason.text)
                    .holding(reason.holds)
                    .nested(),
            );
            for Reading { path, keys, value } in reason.readings {
                let step = match value {
                    Some(value) => {
                        TraceStep::new("path", path, "").with("actual", &value, self.shows(&keys))
                    }
                    None => TraceStep::new("path", path, "absent"),
                };
                self.write(step.nested().nested());
            }
        }
    }

    pub(in crate::engine) fn cel_patch(
        self,
        evaluator: &Evaluator,
        expression: &Expression,
        patch: &Value,
    ) {
        self.variables(evaluator);
        let step = TraceStep::new("mutation", "", expression.as_str());
        self.write(step.with("value", patch, self.sees_no_secret()));
    }

    /// Those that have been evaluated by now.
    fn variables(self, evaluator: &Evaluator) {
        let is_public = self.sees_no_secret();
        for (name, value) in evaluator.known_variables() {
            self.write_once(match value {
                Ok(value) => TraceStep::new("variable", name, "").with("value", &value, is_public),
                Err(error) => TraceStep::new("variable", name, &self.cause(&error)),
            });
        }
    }

    /// `keys` start with the name of a variable.
    fn shows(self, keys: &[String]) -> bool {
        let keys: Vec<&str> = keys.iter().map(String::as_str).collect();
        let visibility = self.visibility();
        match keys.as_slice() {
            _ if self.sees_no_secret() => true,
            ["object" | "oldObject", rest @ ..] => visibility.shows(rest),
            ["request", rest @ ..] => visibility.shows_of_request(rest),
            ["namespaceObject", ..] => true,
            _ => false,
        }
    }
}

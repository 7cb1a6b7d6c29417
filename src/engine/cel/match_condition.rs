//! Evaluates a match condition of somebody else's webhook or native policy, with no lookups.

use serde_json::Value;
use typed_arena::Arena;

use crate::engine::Request;
use crate::expr::cel::{Evaluator, Global, Host, ResourceCall};
use crate::expr::{Budget, EvalError};
use crate::k8s::allowed_calls::ServiceCall;
use crate::policy::MatchCondition;

/// It runs on a thread that serves connections. A condition that needs more is taken to hold.
const MAX_STEPS: u64 = 20_000;

/// Whether the condition is surely false, so that the server skips its owner.
pub(crate) fn rules_out(condition: &MatchCondition, request: &Request) -> bool {
    let program = &condition.program;
    let is_false = || {
        let (kept, budget) = (Arena::new(), Budget::default());
        let host = RequestOnly { request, kept };
        let evaluator = Evaluator::new(&program.environment, &host, &budget);
        (program.conditions.iter()).any(|(_, it)| matches!(evaluator.holds(it), Ok(false)))
    };
    Budget::within(MAX_STEPS, is_false) == Some(true)
}

struct RequestOnly<'a> {
    request: &'a Request,
    kept: Arena<Value>,
}

fn unknown<T>() -> Result<T, EvalError> {
    Err(EvalError::Other("only the request is known".to_owned()))
}

impl Host for RequestOnly<'_> {
    fn global(&self, name: Global) -> Result<&Value, EvalError> {
        match name {
            Global::Object => Ok(self.request.object()),
            Global::OldObject => Ok(self.request.old_object()),
            Global::Request => Ok(self.request.as_value()),
            _ => unknown(),
        }
    }

    fn keep(&self, value: Value) -> &Value {
        self.kept.alloc(value)
    }

    fn resource(&self, _: &ResourceCall<'_>) -> Result<Value, EvalError> {
        unknown()
    }

    fn http(&self, _: ServiceCall) -> Result<Value, EvalError> {
        unknown()
    }

    fn global_context(&self, _: &str, _: &str) -> Result<&Value, EvalError> {
        unknown()
    }

    fn authorize(&self, _: &Value) -> Result<Value, EvalError> {
        unknown()
    }
}

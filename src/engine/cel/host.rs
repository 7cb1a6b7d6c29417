//! The variables and lookups of CEL expressions.

use std::cell::OnceCell;
use std::sync::Arc;

use serde_json::{Value, json};
use typed_arena::Arena;

use crate::engine::lookups::{Confined, ServiceCall};
use crate::engine::run::Run;
use crate::expr::EvalError;
use crate::expr::cel::{Evaluator, Global, Host, HttpCall, ResourceCall};
use crate::policy::{Exception, Exemption, Program};

pub(super) struct RuleHost<'a> {
    pub(super) run: &'a Run<'a>,
    pub(super) lookups: Confined<'a>,
    pub(super) params: &'a Value,
    exceptions: &'a [&'a Exception],
    allowed: OnceCell<Value>,
    /// Made on first use, since an empty arena already allocates.
    kept: OnceCell<Arena<Value>>,
    shared: OnceCell<Arena<Arc<Value>>>,
}

impl<'a> RuleHost<'a> {
    pub(super) fn new(run: &'a Run<'a>, exceptions: &'a [&'a Exception]) -> Self {
        Self {
            exceptions,
            ..Self::confined_to(run.policy.key().namespace.as_deref(), run)
        }
    }

    pub(super) fn confined_to(namespace: Option<&'a str>, run: &'a Run<'a>) -> Self {
        Self {
            run,
            lookups: Confined::to(namespace, run),
            params: &Value::Null,
            exceptions: &[],
            allowed: OnceCell::new(),
            kept: OnceCell::new(),
            shared: OnceCell::new(),
        }
    }

    pub(super) fn evaluator<'e>(&'e self, program: &'e Program) -> Evaluator<'e> {
        Evaluator::new(&program.environment, self, &self.run.budget)
    }

    fn allowed(&self) -> Value {
        let all = |list: fn(&Exemption) -> &Vec<String>| -> Vec<&String> {
            let exemptions = self
                .exceptions
                .iter()
                .filter_map(|exception| exception.exemption.as_ref());
            exemptions.flat_map(list).collect()
        };
        json!({
            "allowedImages": all(|exemption| &exemption.images),
            "allowedValues": all(|exemption| &exemption.values),
        })
    }
}

impl Host for RuleHost<'_> {
    fn global(&self, name: Global) -> Result<&Value, EvalError> {
        let request = self.run.request;
        Ok(match name {
            Global::Object => request.object(),
            Global::OldObject => request.old_object(),
            Global::Request => request.as_value(),
            Global::NamespaceObject => self
                .run
                .facts
                .namespace(request)
                .map_err(EvalError::Other)?,
            Global::Params => self.params,
            Global::Exceptions => self.allowed.get_or_init(|| self.allowed()),
        })
    }

    fn keep(&self, value: Value) -> &Value {
        self.kept.get_or_init(Arena::new).alloc(value)
    }

    fn resource(&self, call: &ResourceCall<'_>) -> Result<Value, EvalError> {
        Ok(self.lookups.resource(call)?)
    }

    fn http(&self, call: HttpCall) -> Result<Value, EvalError> {
        Ok(self.lookups.http(&ServiceCall {
            url: call.url,
            ca_bundle: call.ca_bundle,
            headers: call.headers,
            body: call.body,
        })?)
    }

    fn global_context(&self, name: &str, projection: &str) -> Result<&Value, EvalError> {
        Ok(match self.lookups.global_context(name, projection)? {
            Some(data) => self.shared.get_or_init(Arena::new).alloc(data),
            None => &Value::Null,
        })
    }

    fn authorize(&self, spec: &Value) -> Result<Value, EvalError> {
        Ok(self.lookups.access_review(spec)?)
    }
}

//! The variables and lookups of CEL expressions.

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use serde_json::{Value, json};
use typed_arena::Arena;

use crate::engine::effect::Downstream;
use crate::engine::images::{self, Registry};
use crate::engine::lookups::{Confined, LookupError, ServiceCall};
use crate::engine::request::Request;
use crate::engine::run::Run;
use crate::expr::EvalError;
use crate::expr::cel::{Evaluator, Global, Host, ImageCall, ResourceCall};
use crate::policy::{Exception, Exemption, Program};

pub(super) struct RuleHost<'a> {
    pub(super) run: &'a Run<'a>,
    pub(super) lookups: Confined<'a>,
    pub(super) params: &'a Value,
    /// The variable `images` or `ref`.
    pub(super) offered: &'a Value,
    /// The variable `request`, which is the trigger's where the rule runs on a target.
    pub(super) request: &'a Request,
    pub(super) generated: RefCell<Vec<Downstream>>,
    /// The first failure of a lookup or of `generator`, which an expression may have passed over.
    pub(super) failure: RefCell<Option<EvalError>>,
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
            offered: &Value::Null,
            request: run.request,
            generated: RefCell::default(),
            failure: RefCell::default(),
            exceptions: &[],
            allowed: OnceCell::new(),
            kept: OnceCell::new(),
            shared: OnceCell::new(),
        }
    }

    pub(super) fn evaluator<'e>(&'e self, program: &'e Program) -> Evaluator<'e> {
        Evaluator::new(&program.environment, self, &self.run.budget)
    }

    fn noted<T>(&self, answer: Result<T, impl Into<EvalError>>) -> Result<T, EvalError> {
        answer.map_err(Into::into).inspect_err(|error| {
            self.failure
                .borrow_mut()
                .get_or_insert_with(|| error.clone());
        })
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
            Global::Request => self.request.as_value(),
            Global::NamespaceObject => {
                self.noted(self.run.facts.namespace(request).map_err(EvalError::Other))?
            }
            Global::Params => self.params,
            Global::Images | Global::Ref => self.offered,
            Global::Exceptions => self.allowed.get_or_init(|| self.allowed()),
        })
    }

    fn keep(&self, value: Value) -> &Value {
        self.kept.get_or_init(Arena::new).alloc(value)
    }

    fn resource(&self, call: &ResourceCall<'_>) -> Result<Value, EvalError> {
        match self.lookups.resource(call) {
            // That an object does not exist is an answer.
            Err(absent @ LookupError::NotFound(_)) => Err(absent.into()),
            answer => self.noted(answer),
        }
    }

    fn http(&self, call: ServiceCall) -> Result<Value, EvalError> {
        self.noted(self.lookups.http(&call))
    }

    fn global_context(&self, name: &str, projection: &str) -> Result<&Value, EvalError> {
        Ok(
            match self.noted(self.lookups.global_context(name, projection))? {
                Some(data) => self.shared.get_or_init(Arena::new).alloc(data),
                None => &Value::Null,
            },
        )
    }

    /// Only an ImageValidatingPolicy compiles with the other calls.
    fn image(&self, image: &str, _: ImageCall<'_>) -> Result<&Value, EvalError> {
        let data = self.noted(images::for_cel(&Registry::new(self.run, &[]), image))?;
        self.run.budget.spend_copy(&data)?;
        Ok(self.keep(data))
    }

    fn generate(&self, namespace: &str, objects: Value) -> Result<(), EvalError> {
        self.noted(self.collect(Some(namespace), objects))
    }

    fn authorize(&self, spec: &Value) -> Result<Value, EvalError> {
        Ok(self.lookups.access_review(spec)?)
    }
}

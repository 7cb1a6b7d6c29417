//! CEL validations: a rule's `validate.cel`, or those of a ValidatingPolicy.

use super::Program;
use crate::expr::cel::{Dialect, Expression, Type};
use crate::policy::reader::{Node, PolicyReader};
use crate::policy::selector::Selector;

pub(crate) struct CelCheck {
    pub(crate) program: Program,
    pub(crate) validations: Vec<CelValidation>,
    /// `auditAnnotations`, which become a result's properties.
    pub(crate) annotations: Vec<(String, Expression)>,
    pub(crate) params: Option<Params>,
}

pub(crate) struct CelValidation {
    pub(crate) expression: Expression,
    /// Where the author wrote none, the default for this kind of policy.
    pub(crate) message: String,
    pub(crate) message_expression: Option<Expression>,
}

/// The objects that stand in turn for `params`.
pub(crate) struct Params {
    pub(crate) api_version: String,
    pub(crate) kind: String,
    /// Without one, objects of a namespaced kind come from the request's namespace.
    pub(crate) namespace: Option<String>,
    /// Exactly one of `name` and `selector` is set.
    pub(crate) name: Option<String>,
    pub(crate) selector: Option<Selector>,
    /// `parameterNotFoundAction: Deny`.
    pub(crate) are_required: bool,
}

impl PolicyReader {
    pub(in crate::policy) fn cel_rule(
        &mut self,
        rule: &Node,
        validate: &Node,
        cel: &Node,
    ) -> CelCheck {
        const FIELDS: [&str; 6] = [
            "expressions",
            "variables",
            "auditAnnotations",
            "paramKind",
            "paramRef",
            "generate",
        ];
        self.fields(cel, &FIELDS);
        let mut program = self.program(Dialect::Kubernetes);
        self.cel_variables(&mut program, cel);
        self.cel_conditions(&mut program, rule, "celPreconditions");
        let inherited = self.text(validate, "message");
        let validations = self.validations(&program, cel, "expressions", |_, source| {
            inherited.map_or_else(
                || format!("failed expression: {}", source.trim()),
                str::to_owned,
            )
        });
        CelCheck {
            validations,
            annotations: self.annotations(&program, cel),
            params: self.params(cel),
            program,
        }
    }

    pub(super) fn validating_policy(&mut self, spec: &Node) -> CelCheck {
        let mut program = self.kyverno_program();
        self.cel_conditions(&mut program, spec, "matchConditions");
        self.check_in(program, spec)
    }

    /// `program` has the policy's match conditions.
    pub(super) fn check_in(&mut self, mut program: Program, spec: &Node) -> CelCheck {
        self.cel_variables(&mut program, spec);
        let validations = self.validations(&program, spec, "validations", |index, _| {
            format!("CEL expression validation failed at index {index}")
        });
        CelCheck {
            validations,
            annotations: self.annotations(&program, spec),
            params: None,
            program,
        }
    }

    fn validations(
        &mut self,
        program: &Program,
        parent: &Node,
        key: &str,
        default_message: impl Fn(usize, &str) -> String,
    ) -> Vec<CelValidation> {
        if parent.filled(key).is_none() && parent.filled("auditAnnotations").is_none() {
            let message = format!("nothing is checked; add `{key}`");
            self.warn(&parent.path_to(key), message);
        }
        let mut indexes = 0..;
        self.each(parent, key, |reader, item| {
            let index = indexes.next()?;
            reader.fields(
                item,
                &["expression", "message", "messageExpression", "reason"],
            );
            reader.required(item, "expression");
            let expression = reader.cel(program, item, "expression", Type::Bool);
            let message_expression = reader.cel(program, item, "messageExpression", Type::String);
            let (message, expression) = (reader.text(item, "message"), expression?);
            let default = || default_message(index, expression.as_str());
            let message = message.map_or_else(default, str::to_owned);
            Some(CelValidation {
                message: message.trim().to_owned(),
                expression,
                message_expression,
            })
        })
    }

    pub(super) fn annotations(
        &mut self,
        program: &Program,
        parent: &Node,
    ) -> Vec<(String, Expression)> {
        self.each(parent, "auditAnnotations", |reader, item| {
            reader.fields(item, &["key", "valueExpression"]);
            let key = reader.required_text(item, "key");
            reader.required(item, "valueExpression");
            let value = reader.cel(program, item, "valueExpression", Type::String)?;
            Some((key?.to_owned(), value))
        })
    }

    fn params(&mut self, cel: &Node) -> Option<Params> {
        cel.filled("paramKind").or_else(|| cel.filled("paramRef"))?;
        let [kind, reference] = ["paramKind", "paramRef"].map(|key| self.required(cel, key));
        let (kind, reference) = (kind?, reference?);
        self.fields(&kind, &["apiVersion", "kind"]);
        self.fields(
            &reference,
            &["name", "namespace", "selector", "parameterNotFoundAction"],
        );
        let name = self.text(&reference, "name").map(str::to_owned);
        let selector = self.selector(&reference, "selector");
        if name.is_some() == selector.is_some() {
            self.broken(
                &reference.path,
                "exactly one of `name` and `selector` must be set",
            );
        }
        let namespace = self.text(&reference, "namespace").map(str::to_owned);
        if self.key.namespace.is_some() && namespace.is_some() && namespace != self.key.namespace {
            let message = "a Policy may read only its own namespace; remove this field";
            self.broken(&reference.path_to("namespace"), message);
        }
        let actions = [("Allow", false), ("Deny", true)];
        let are_required = self.choice(&reference, "parameterNotFoundAction", &actions);
        Some(Params {
            are_required: are_required.unwrap_or(true),
            api_version: self.required_text(&kind, "apiVersion")?.to_owned(),
            kind: self.required_text(&kind, "kind")?.to_owned(),
            namespace,
            name,
            selector,
        })
    }
}

//! What a rule reads to match, and to validate.

use super::tracer::{Flow, Tracer};
use super::variables::Analysis;
use super::{Footprint, KindFamily, cel};
use crate::expr::assertion::{Branch, Projection, Tree};
use crate::expr::glob::Glob;
use crate::policy::selector::Requirement;
use crate::policy::{
    Anchor, Check, CheckLoop, ConditionUse, Exception, Exemption, FieldName, Filter, Filters,
    Mutation, Pattern, PatternField, PatternShape, Rule, RuleBody, Scalar, Selected, Selector,
    Validation,
};

pub(super) fn footprint(selected: Selected, family: KindFamily) -> Footprint {
    let mut analysis = Analysis::new(selected.rule, Tracer::new(family));
    if let Some(program) = selected.policy.match_conditions() {
        cel::program(&mut analysis.tracer, program, []);
    }
    analysis.filters();
    analysis.rule();
    for exception in selected.exceptions {
        analysis.exception(exception);
    }
    analysis.tracer.finish()
}

impl<'a> Analysis<'a> {
    pub(super) fn filters(&mut self) {
        self.tracer.filters(&self.rule.matches);
        self.tracer.filters(&self.rule.excludes);
    }

    /// All but the filters. Leaves the rule's context in scope, for its exceptions.
    pub(super) fn rule(&mut self) {
        let Rule {
            name: _,
            original: _,
            phase: _,
            matches: _,
            excludes: _,
            // Overrides test the Namespace that holds the object.
            actions: _,
            context,
            // These two are read where the Pod or its images are.
            image_extractors: _,
            pod_template: _,
            preconditions,
            body,
            background: _,
            report_properties,
            reads_roles,
            reads_user: _,
            barred_call: _,
            pass_message: _,
            image_source: _,
            per_image: _,
        } = self.rule;
        self.tracer.looks_up |= reads_roles;
        self.context(context);
        for (_, message) in report_properties {
            self.message(message);
        }
        if let Some(usage) = body.precondition_use() {
            self.conditions(preconditions, usage);
        }
        match body {
            RuleBody::Validate(Validation {
                message: _,
                allows_existing_violations: _,
                check,
            }) => self.check(check, &Flow::object()),
            RuleBody::Mutate {
                mutation,
                expanded_first,
            } => {
                if let Some(tree) = expanded_first {
                    self.tree(tree);
                }
                if !matches!(mutation, Mutation::Cel(_)) {
                    // The message says what was mutated.
                    self.tracer.subject_name();
                }
                self.mutation(mutation);
            }
            RuleBody::VerifyImages(verification) | RuleBody::PinImages(verification) => {
                self.image_verification(verification);
            }
            // They bear on no verdict.
            RuleBody::Generate(_) | RuleBody::MutateExisting(_) | RuleBody::Cleanup(_) => {}
            // It reads the name to let a write to its own policy through.
            RuleBody::Unrunnable { .. } => {
                if self.tracer.family == KindFamily::Other {
                    self.tracer.subject_name();
                }
            }
        }
    }

    pub(super) fn exception(&mut self, exception: &Exception) {
        let Exception {
            key: _,
            covered: _,
            matches,
            conditions,
            // These test images, which a `podSecurity` rule reads anyway.
            pod_security: _,
            background: _,
            reads_roles,
            exemption,
            expires: _,
            problems: _,
            warnings: _,
        } = exception;
        self.tracer.looks_up |= reads_roles;
        self.tracer.filters(matches);
        self.conditions(conditions, ConditionUse::Exempt);
        if let Some(Exemption {
            policies: _,
            program,
            images: _,
            values: _,
            is_for_payloads: _,
            counts_as_pass: _,
            properties: _,
        }) = exemption
        {
            cel::program(&mut self.tracer, program, []);
        }
    }

    /// Patterns apply to `subject`.
    fn check(&mut self, check: &'a Check, subject: &Flow) {
        match check {
            Check::PodSecurity(standard) => return self.pod_security(standard),
            Check::Cel(check) => return cel::check(&mut self.tracer, check),
            Check::Manifests(manifest) => {
                self.attestors(&manifest.attestors);
                self.tracer.whole(subject);
            }
            Check::ForEach(loops) => {
                return loops.iter().for_each(|it| self.check_loop(it, subject));
            }
            Check::Deny(conditions) => self.conditions(conditions, ConditionUse::Restrict),
            Check::Assert(assert) => self.assertion(&assert.tree, &Flow::request()),
            Check::Pattern(pattern) => self.pattern(pattern, subject),
            Check::AnyPattern(patterns) => patterns.iter().for_each(|it| self.pattern(it, subject)),
        }
        // The message sees the variables of whichever check fails.
        let validation = self.rule.body.validation();
        if let Some(message) = validation.and_then(|it| it.message.as_ref()) {
            self.message(message);
        }
    }

    fn check_loop(&mut self, entry: &'a CheckLoop, enclosing: &Flow) {
        let CheckLoop {
            each,
            element_scope,
            check,
        } = entry;
        self.for_each(each, ConditionUse::Restrict, |analysis, element| {
            let subject = match element_scope {
                Some(true) => element,
                Some(false) => analysis.tracer.copy(enclosing),
                None => analysis.tracer.copy(enclosing).or(element),
            };
            analysis.check(check, &subject);
        });
    }

    fn assertion(&mut self, tree: &'a Tree, subject: &Flow) {
        match tree {
            Tree::Map(branches) => branches.iter().for_each(|it| self.branch(it, subject)),
            Tree::List(trees) => {
                let item = self.tracer.items(subject);
                trees.iter().for_each(|tree| self.assertion(tree, &item));
            }
            Tree::Computed(expression) => {
                let wanted = self.expression(expression, Some(subject));
                self.tracer.whole(&wanted);
                self.tracer.whole(subject);
            }
            Tree::Scalar(_) => {}
        }
    }

    fn branch(&mut self, branch: &'a Branch, subject: &Flow) {
        let Branch {
            projection,
            each,
            binding,
            tree,
        } = branch;
        let value = match projection {
            Projection::Field(name) => self.tracer.field(subject, name),
            Projection::Expression(expression) => self.expression(expression, Some(subject)),
        };
        let beneath = match each {
            Some(_) => self.tracer.members(&value),
            None => self.tracer.copy(&value),
        };
        self.with_binding(binding.as_deref(), value, |it| {
            it.with_binding(each.as_deref(), Flow::default(), |it| {
                it.assertion(tree, &beneath)
            });
        });
    }

    fn pattern(&mut self, Pattern { root, variables }: &Pattern, subject: &Flow) {
        variables.iter().for_each(|text| self.text(text));
        self.tracer.shape(root, subject);
    }
}

impl Tracer {
    pub(super) fn shape(&mut self, shape: &PatternShape, value: &Flow) {
        match shape {
            PatternShape::Nothing => {}
            PatternShape::Map(fields) => fields.iter().for_each(|it| self.shaped_field(it, value)),
            PatternShape::Each(shape) => {
                let item = self.items(value);
                self.shape(shape, &item);
            }
            PatternShape::Positions(shapes) | PatternShape::Exists(shapes) => {
                let item = self.items(value);
                shapes.iter().for_each(|shape| self.shape(shape, &item));
            }
            // Of a list, each item is tested.
            PatternShape::Scalar(_) => drop(self.items(value)),
            PatternShape::Variable(_) => self.whole(value),
        }
    }

    fn shaped_field(&mut self, field: &PatternField, map: &Flow) {
        let PatternField {
            anchor,
            name,
            shape,
        } = field;
        let value = match name {
            FieldName::Literal(name) => self.field(map, name),
            FieldName::Glob(_) | FieldName::Variable { .. } => self.members(map),
        };
        // These two ask only whether the key is there.
        match (anchor, shape) {
            (Some(Anchor::Negation), _) => {}
            (None, PatternShape::Scalar(Scalar::Text { source, .. })) if source == "*" => {}
            _ => self.shape(shape, &value),
        }
    }

    fn subject_name(&mut self) {
        self.metadata("name");
        if self.may_lack_name {
            self.metadata("generateName");
        }
    }

    pub(super) fn metadata(&mut self, field: &str) -> Flow {
        self.path(&Flow::object(), &["metadata", field])
    }

    fn filters(
        &mut self,
        Filters {
            needs_all: _,
            filters,
        }: &Filters,
    ) {
        filters.iter().for_each(|filter| self.filter(filter));
    }

    fn filter(&mut self, filter: &Filter) {
        let Filter {
            kinds: _,
            operations: _,
            namespaces,
            names,
            annotations,
            selector,
            namespace_selector,
            subjects: _,
            roles,
            cluster_roles,
            is_namespaced: _,
            is_resource_rule,
            is_exact: _,
        } = filter;
        let is_namespace = self.family == KindFamily::Namespace;
        if !names.is_empty() || is_namespace && !namespaces.is_empty() {
            self.subject_name();
        }
        self.pairs("annotations", annotations);
        let of_itself = namespace_selector.iter().filter(|_| is_namespace);
        for selector in selector.iter().chain(of_itself) {
            self.selector(selector);
        }
        // Either object may satisfy the selector of a resource rule.
        if *is_resource_rule && selector.is_some() {
            self.path(&Flow::old_object(), &["metadata", "labels"]);
        }
        self.looks_up |= !roles.is_empty() || !cluster_roles.is_empty();
    }

    fn selector(&mut self, selector: &Selector) {
        let Selector {
            labels,
            requirements,
        } = selector;
        self.pairs("labels", labels);
        let labels = self.metadata("labels");
        for Requirement {
            key,
            values: _,
            is_negated: _,
        } in requirements
        {
            self.field(&labels, key);
        }
    }

    fn pairs(&mut self, field: &str, pairs: &[(Glob, Glob)]) {
        for (key, _) in pairs {
            let map = self.metadata(field);
            if key.is_literal() {
                self.field(&map, key.as_str());
            } else {
                self.members(&map);
            }
        }
    }
}

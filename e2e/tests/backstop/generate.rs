//! Seeded policies and objects, drawn from one small vocabulary so that they often meet.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::pod_templates;

/// Usually `s` and `t` hold scalars, `m` a map, `l` a list of maps and `v` a list of scalars.
const KEYS: [&str; 5] = ["s", "t", "m", "l", "v"];
#[rustfmt::skip]
pub(super) const TEXTS: [&str; 34] = [
    "a", "a", "a", "b", "b", "ab", "A", "", "*", "a*", "?", "0", "1", "5", "-1", "1.0", "1000m", "5m", "300s",
    "1Gi", "1024Mi", "Mi", "1e3", "true", "null", "1-10", "[\"a\"]", "é", "a\nb", "it's", "a\\b", "a.b",
    "<nil>", " a",
];
#[rustfmt::skip]
pub(super) const LEAVES: [&str; 30] = [
    "a", "a*", "*b", "*", "?*", "?", "!a", "!*b", "a | b", "!a & !b", "a?", "*.*", "", ">0", "<=5", "1-10", "1!-4",
    ">=1Gi", "<5m", "300s", "!0", "1", "true", "false", "it's", "a\\*", "!1000m", "1.5", ">a", "5 | a*",
];
#[rustfmt::skip]
const OPERATORS: [&str; 16] = [
    "Equals", "Equals", "NotEquals", "NotEquals", "AnyIn", "AnyIn", "AllIn", "AnyNotIn", "AnyNotIn", "AllNotIn",
    "In", "NotIn", "GreaterThan", "LessThanOrEquals", "DurationGreaterThan", "DurationLessThanOrEquals",
];
/// `$` is the root: the object's `spec`, the old one's, or an element.
#[rustfmt::skip]
const EXPRESSIONS: [&str; 50] = [
    "$.s", "$.s", "$.t", "$.v", "$.m.s", "$.m", "$.s || ''", "$.t || 'a'", "$.v || `[]`", "$.v[]", "$.v[0]",
    "$.v[-1]", "$.l[].s", "$.l[*].t", "$.l[].v[]", "$.l[].l[].s || `[]`", "$.[l, m.l][].s", "$.[s, t]",
    "$.l[?s == 'a'].t", "$.l[?s].v[]", "$.l[?!t] | length(@)", "$.l[?s != t && t].s", "$.l[?s > `1`].s",
    "$.[l[].s, v][]", "$.l[0].s", "$.m.*", "$.m.keys(@)", "keys($.m)[?contains(@, 's')]", "$.l[].keys(@)[]",
    "values($.m)", "length($.v)", "length($.l[].v[] || `[]`)", "$.s | length(@)", "contains($.v, 'a')",
    "contains($.s || '', 'a')", "starts_with($.s, 'a')", "ends_with($.t || '', 'b')", "to_upper($.s)",
    "$.v[].to_lower(@)", "regex_match('^[a-z]+$', $.s)", "regex_match('^\\d', '{{ $.t || '' }}')",
    "pattern_match('a*', $.t)", "split($.s || 'a', '.')", "to_string($.s)", "to_array($.s)",
    "not_null($.s, $.t)", "sort($.v || `[]`)", "$.s && $.t", "$.s == $.t", "replace_all($.s, 'a', 'b')",
];
#[rustfmt::skip]
const REQUEST: [&str; 7] = [
    "request.operation", "request.namespace", "request.userInfo.username", "request.userInfo.groups",
    "serviceAccountName", "request.object.metadata.labels.tier", "request.object.metadata.labels.tier || ''",
];
const LISTS: [&str; 9] = [
    "$.l",
    "$.l",
    "$.l[]",
    "$.v",
    "$.m",
    "$.[l, m.l][]",
    "$.l[].v[]",
    "$.l[?s]",
    "keys($.m)",
];
#[rustfmt::skip]
const CEL: [&str; 24] = [
    "$.s == 'a'", "$.s != $.t", "has($.s)", "!has($.m.s)", "$.?s.orValue('a') == 'a'", "$.?m.?t.hasValue()",
    "$.m.?s.orValue('') != 'b'", "size($.v) < 2", "$.s.startsWith('a')", "$.s > 1", "'a' in $.v", "'s' in $.m",
    "$.m['t'] != 'a'", "$.v[0] != 'a'", "$.l.all(e, e.s != 'a')", "$.l.exists(e, has(e.t) && e.t == e.s)",
    "$.?l.orValue([]).all(e, e.?s.orValue('') in ['a', 'b', ''])", "$.l.filter(e, has(e.s)).size() == 1",
    "$.l.map(e, e.s).exists_one(s, s == 'a')", "$.s.matches('^[a-z]*$')", "variables.items.all(e, has(e.s))",
    "!isQuantity($.s) || quantity($.s).isLessThan(quantity('2'))", "$.m.all(k, k != 'l')",
    "request.operation == 'CREATE'",
];

/// With whether its rules speak of a Pod's fields.
pub(super) struct Generator(pub(super) Rng, pub(super) bool);

impl Generator {
    /// `KUBEGATE_TEST_SEED` picks other cases.
    pub(super) fn seeded() -> Self {
        let seed = std::env::var("KUBEGATE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
        Self(Rng::with_seed(seed), false)
    }

    pub(super) fn one_in(&mut self, odds: usize) -> bool {
        self.0.usize(..odds) == 0
    }

    pub(super) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    pub(super) fn several(
        &mut self,
        counts: std::ops::Range<usize>,
        mut make: impl FnMut(&mut Self) -> Value,
    ) -> Value {
        (0..self.0.usize(counts)).map(|_| make(self)).collect()
    }

    fn scalar(&mut self) -> Value {
        match self.0.usize(..10) {
            0 => json!(self.0.bool()),
            1 | 2 => json!(self.pick(&[0, 1, 1, 2, 5, 300, -1])),
            3 if self.one_in(2) => self.pick(&[json!(1.5), Value::Null]),
            _ => json!(self.pick(&TEXTS)),
        }
    }

    fn map(&mut self, depth: usize) -> Value {
        let mut map = Map::new();
        for key in KEYS {
            let usual = if self.one_in(12) {
                self.pick(&KEYS)
            } else {
                key
            };
            let value = match usual {
                _ if self.one_in(5) => continue,
                "m" | "l" if depth == 0 => continue,
                "m" => self.map(depth - 1),
                "l" => self.several(0..3, |this| this.map(depth - 1)),
                "v" => self.several(0..3, Self::scalar),
                _ => self.scalar(),
            };
            map.insert(key.to_owned(), value);
        }
        map.into()
    }

    /// What varies from one object to the next.
    pub(super) fn content(&mut self) -> Value {
        let mut tags = || {
            let keys = ["tier", "team", "x.io/app"].into_iter();
            let tags = keys.filter_map(|key| {
                self.one_in(2).then_some(())?;
                Some((key, self.pick(&["a", "b", "ab", "1"])))
            });
            tags.collect::<Value>()
        };
        json!({"metadata": {"labels": tags(), "annotations": tags()}, "spec": self.map(2)})
    }

    fn leaf(&mut self, root: &str) -> Value {
        match self.0.usize(..14) {
            0 => self.pick(&[json!(true), json!(1), json!(1.5), Value::Null]),
            1 => json!(format!(
                "{{{{ {root}.{} }}}}",
                self.pick(&["s", "t || 'a'"])
            )),
            _ => json!(self.pick(&LEAVES)),
        }
    }

    pub(super) fn anchored(&mut self, key: &str) -> String {
        match self.pick(&["", "", "", "=", "=", "=", "(", "(", "<", "X", "^"]) {
            "^" if key != "l" => key.to_owned(),
            "" => key.to_owned(),
            mark => format!("{}({key})", mark.trim_matches('(')),
        }
    }

    fn shape(&mut self, depth: usize, root: &str) -> Value {
        let field = |this: &mut Self| {
            let key = this.pick(if depth == 0 {
                &["s", "t", "v"][..]
            } else {
                &KEYS
            });
            let shape = match key {
                "m" => this.shape(depth - 1, root),
                "l" => json!([this.shape(depth - 1, root)]),
                "v" if this.one_in(2) => json!([this.leaf(root)]),
                _ => this.leaf(root),
            };
            (this.anchored(key), shape)
        };
        (0..self.0.usize(1..4)).map(|_| field(self)).collect()
    }

    fn pattern(&mut self, root: &str) -> Value {
        if self.1 && !self.one_in(8) {
            return self.pod_pattern(root);
        }
        if root == "element" {
            return self.shape(1, root);
        }
        if self.one_in(5) {
            let key = self.pick(&["tier", "t*", "*/app"]);
            let labels = json!({self.anchored(key): self.pick(&LEAVES)});
            return json!({"metadata": {self.anchored("labels"): labels}});
        }
        json!({"spec": self.shape(2, root)})
    }

    /// One of the first `count`.
    fn expression(&mut self, root: &str, count: usize) -> String {
        let choices = match (self.1, root) {
            (true, "element") => &pod_templates::OF_ELEMENT,
            (true, _) => &pod_templates::OF_SPEC[..],
            (false, _) => &EXPRESSIONS,
        };
        rooted(self.pick(&choices[..count.min(choices.len())]), root)
    }

    fn variable(&mut self, root: &str) -> Value {
        let expression = match self.0.usize(..16) {
            0 => self.pick(&REQUEST).to_owned(),
            1 => "kept".to_owned(),
            2 if root == "element" => root.to_owned(),
            3 => self.expression("request.oldObject.spec", EXPRESSIONS.len()),
            _ => self.expression(root, EXPRESSIONS.len()),
        };
        let tail = if self.one_in(15) {
            self.pick(&["*", "b"])
        } else {
            ""
        };
        json!(format!("{{{{ {expression} }}}}{tail}"))
    }

    fn constant(&mut self) -> Value {
        match self.one_in(2) {
            true => self.scalar(),
            false => self.several(0..4, Self::scalar),
        }
    }

    fn conditions(&mut self, root: &str) -> Value {
        let condition = |this: &mut Self| {
            let (key, value) = match this.0.usize(..8) {
                0 => (this.constant(), this.variable(root)),
                1 => (this.variable(root), this.variable(root)),
                2 => (
                    this.variable(root),
                    json!([this.scalar(), this.variable(root)]),
                ),
                _ => (this.variable(root), this.constant()),
            };
            json!({"key": key, "operator": this.pick(&OPERATORS), "value": value})
        };
        match self.0.usize(..5) {
            0 => {
                json!({"any": self.several(1..3, condition), "all": self.several(1..2, condition)})
            }
            1 | 2 => json!({"any": self.several(1..3, condition)}),
            _ => json!({"all": self.several(1..3, condition)}),
        }
    }

    fn check(&mut self, root: &str, depth: usize) -> Value {
        match self.0.usize(..if depth == 0 { 7 } else { 9 }) {
            0..3 => json!({"deny": {"conditions": self.conditions(root)}}),
            3..6 => json!({"pattern": self.pattern(root)}),
            6 => json!({"anyPattern": self.several(2..4, |this| this.pattern(root))}),
            _ => json!({"foreach": self.several(1..3, |this| {
                let mut entry = this.check("element", depth - 1);
                let lists = if this.1 { &pod_templates::LISTS[..] } else { &LISTS };
                entry["list"] = rooted(this.pick(lists), root).into();
                if this.one_in(4) {
                    entry["preconditions"] = this.conditions("element");
                }
                if this.one_in(10) {
                    entry["elementScope"] = this.0.bool().into();
                }
                entry
            })}),
        }
    }

    fn cel(&mut self, depth: usize) -> String {
        match self.0.usize(..if depth == 0 { 1 } else { 6 }) {
            0 | 1 => rooted(self.pick(&CEL), "object.spec"),
            2 => format!("!({})", self.cel(depth - 1)),
            3 => format!("({}) && ({})", self.cel(depth - 1), self.cel(depth - 1)),
            4 => format!("({}) || ({})", self.cel(depth - 1), self.cel(depth - 1)),
            _ => format!(
                "({}) ? ({}) : ({})",
                self.cel(0),
                self.cel(depth - 1),
                self.cel(0)
            ),
        }
    }

    fn filter(&mut self) -> Value {
        let mut filter = self.pick(&[
            json!({"resources": {"names": ["w*1", "w2"]}}),
            json!({"resources": {"selector": {"matchLabels": {"tier": "a*"}}}}),
            json!({"resources": {"selector": {"matchLabels": {"t*": "b"}}}}),
            json!({"resources": {"selector": {"matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["a", "b"]}]}}}),
            json!({"resources": {"selector": {"matchExpressions": [{"key": "team", "operator": "Exists"}]}}}),
            json!({"resources": {"annotations": {"x.io/*": "?"}}}),
            json!({"resources": {"namespaceSelector": {"matchLabels": {"parity": "0"}}}}),
            json!({"resources": {"operations": ["UPDATE", "DELETE"]}}),
            json!({"subjects": [{"kind": "Group", "name": "de?"}]}),
            json!({"subjects": [{"kind": "User", "name": "admin"}]}),
        ]);
        filter["resources"]["kinds"] = json!(["Widget"]);
        filter
    }

    fn rule(&mut self, name: &str, namespace: &str) -> Value {
        const SPEC: &str = "request.object.spec";
        let mut own = if self.one_in(4) {
            self.filter()
        } else {
            json!({"resources": {"kinds": ["Widget"]}})
        };
        own["resources"]["namespaces"] = json!([namespace]);
        let mut kept = json!({"jmesPath": self.expression(SPEC, 20)});
        if self.one_in(2) {
            kept["default"] = json!("a");
        }
        let mut rule = json!({
            "name": name, "match": {"any": [own]}, "validate": self.check(SPEC, 2),
            "context": [{"name": "kept", "variable": kept}],
        });
        if self.one_in(6) {
            rule["exclude"] = json!({self.pick(&["any", "all"]): self.several(1..3, Self::filter)});
        }
        if self.one_in(6) {
            rule["preconditions"] = self.conditions(SPEC);
        }
        if self.one_in(3) {
            rule["validate"]["allowExistingViolations"] = false.into();
        }
        if self.1 && self.one_in(10) {
            let exclude = json!([{"controlName": "Host Ports", "images": ["app:*"]}]);
            let exclude = self.pick(&[json!([]), exclude]);
            rule["validate"] = json!({"podSecurity": {"level": "baseline", "version": "latest", "exclude": exclude}});
        } else if self.one_in(12) {
            rule["validate"] =
                json!({"cel": {"variables": variables(), "expressions": self.assertions()}});
        }
        rule
    }

    fn assertions(&mut self) -> Value {
        self.several(
            1..3,
            |this| json!({"expression": this.cel(2), "message": "no"}),
        )
    }

    fn validating_policy(&mut self, name: &str, namespace: &str) -> Value {
        let mut spec = json!({
            "failurePolicy": self.pick(&["Fail", "Ignore"]), "variables": variables(), "validations": self.assertions(),
            "matchConstraints": {
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
                "resourceRules": [{"apiGroups": ["*"], "apiVersions": ["v1"], "resources": ["widgets"], "operations": ["*"]}],
            },
        });
        if self.one_in(2) {
            spec["matchConditions"] = json!([{"name": "c", "expression": self.cel(1).replace("variables.items", "object.spec.l")}]);
        }
        if self.one_in(4) {
            spec["matchConstraints"]["objectSelector"] = json!({"matchLabels": {"tier": "a"}});
        }
        json!({"apiVersion": "policies.kyverno.io/v1", "kind": "ValidatingPolicy", "metadata": {"name": name}, "spec": spec})
    }

    /// A policy for the Widgets of `namespace`, at times with an exception.
    pub(super) fn policy(&mut self, name: &str, namespace: &str) -> Vec<Value> {
        if self.one_in(8) {
            return vec![self.validating_policy(name, namespace)];
        }

        let mut spec = json!({
            "validationFailureAction": "Enforce", "background": false, "rules": [self.rule("r0", namespace)],
            "failurePolicy": self.pick(&["Fail", "Ignore"]),
        });
        if self.one_in(6) {
            spec["rules"] = json!([spec["rules"][0], self.rule("r1", namespace)]);
            spec["applyRules"] = self.pick(&["One", "One", "All"]).into();
        }
        if self.one_in(10) {
            let entry = json!({"action": "Audit", "namespaces": ["*1", "*2", "*3"], "namespaceSelector": {"matchLabels": {"parity": "1"}}});
            spec["validationFailureActionOverrides"] = json!([entry]);
        }
        let mut documents = vec![
            json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": name}, "spec": spec}),
        ];
        if self.one_in(6) {
            documents.push(json!({
                "apiVersion": "kyverno.io/v2", "kind": "PolicyException", "metadata": {"name": name, "namespace": "default"},
                "spec": {
                    "background": false, "exceptions": [{"policyName": name, "ruleNames": ["r0"]}],
                    "match": {"any": [self.filter()]}, "conditions": self.conditions("request.object.spec"),
                },
            }));
        }
        documents
    }

    pub(super) fn mutation(&mut self, name: &str, namespace: &str) -> Value {
        let patch = self.pick(&[
            json!({"spec": {"+(s)": "a"}}),
            json!({"spec": {"m": {"t": "a"}}}),
            json!({"spec": {"m": {"other": "a"}}}),
            json!({"metadata": {"labels": {"other": "a"}}}),
            json!({"metadata": {"labels": {"tier": "b"}}}),
        ]);
        let rule = json!({
            "name": "m", "match": {"resources": {"kinds": ["Widget"], "namespaces": [namespace]}},
            "mutate": {"patchStrategicMerge": patch},
        });
        json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": name},
               "spec": {"failurePolicy": "Ignore", "rules": [rule]}})
    }
}

/// The second `orValue` is on a value that is not optional, which only Kyverno allows.
fn variables() -> Value {
    json!([{"name": "items", "expression": "object.spec.?l.orValue([]) + object.spec.m.l.orValue([])"}])
}

/// A `$` that ends a regex is not followed by a dot.
fn rooted(expression: &str, root: &str) -> String {
    expression.replace("$.", &format!("{root}."))
}

//! The generator's vocabulary for a built-in kind, whose schema the translation relies on.

use serde_json::{Value, json};

use super::generate::{Generator, LEAVES, TEXTS};

/// `$` is the Pod's `spec`.
#[rustfmt::skip]
pub(super) const OF_SPEC: [&str; 30] = [
    "$.hostname", "$.hostname || ''", "$.activeDeadlineSeconds", "$.hostIPC", "$.hostIPC || `false`",
    "$.securityContext.runAsUser", "$.securityContext.supplementalGroups", "$.nodeSelector.tier",
    "$.nodeSelector.\"x.io/app\" || 'a'", "$.containers[].workingDir", "$.initContainers[].workingDir",
    "$.initContainers[].args[] || `[]`", "$.[initContainers, containers][].args[]",
    "$.[ephemeralContainers, initContainers, containers][].securityContext.runAsUser",
    "$.[initContainers, containers][].ports[].hostPort", "$.containers[?workingDir == 'a'].name",
    "$.containers[?!args] | length(@)", "$.containers[0].workingDir", "$.containers[].env[?value].name[]",
    "$.containers[].resources.limits.memory", "$.[initContainers, containers][] | length(@)",
    "$.[initContainers, containers][].not_null(workingDir, 'a')", "$.[hostname, subdomain]", "keys($.nodeSelector)",
    "$.nodeSelector.*", "length($.initContainers)", "length($.initContainers || `[]`)", "$.notInTheSchema || 'a'",
    "$.containers.name", "$.hostname && $.hostIPC",
];
/// `$` is a container, or at times something else.
#[rustfmt::skip]
pub(super) const OF_ELEMENT: [&str; 16] = [
    "$.workingDir", "$.workingDir || ''", "$.args", "$.args || `[]`", "$.args[0]", "$.tty", "$.value",
    "$.securityContext.runAsUser", "$.securityContext.runAsNonRoot || `false`", "$.resources.limits.memory || '0'",
    "$.ports[].hostPort", "$.env[].value", "contains($.args || `[]`, 'a')", "starts_with($.workingDir, 'a')",
    "$.ports[?hostPort > `1`] | length(@)", "to_string($.securityContext.runAsUser)",
];
#[rustfmt::skip]
pub(super) const LISTS: [&str; 8] = [
    "$.containers", "$.initContainers", "$.[initContainers, containers][]", "$.[initContainers, containers][]",
    "$.containers[].env[]", "$.containers[?args]", "$.env", "$.securityContext",
];

impl Generator {
    /// Some of the fields of `all`, at every depth.
    fn thinned(&mut self, all: Value) -> Value {
        let Value::Object(fields) = all else {
            return all;
        };
        let kept = fields.into_iter().filter_map(|(key, field)| {
            (!self.one_in(3)).then_some(())?;
            Some((key, self.thinned(field)))
        });
        kept.collect()
    }

    fn any_container(&mut self, name: &str, port: u16) -> Value {
        let all = json!({
            "workingDir": self.pick(&TEXTS), "tty": self.0.bool(),
            "args": self.several(0..3, |this| this.pick(&TEXTS).into()),
            "env": self.several(0..3, |this| json!({"name": "a", "value": this.pick(&TEXTS)})),
            "ports": [{"containerPort": 1, "hostPort": self.pick(&[0, port])}],
            "securityContext": {"runAsUser": self.pick(&[0, 1, 5, 300]), "runAsNonRoot": self.0.bool()},
            "resources": {"limits": {"memory": self.pick(&["1Gi", "5m", "1", "0"])}},
        });
        let mut container = self.thinned(all);
        (container["name"], container["image"]) = (name.into(), "app:1".into());
        container
    }

    pub(super) fn pod_spec(&mut self) -> Value {
        let all = json!({
            "hostname": self.pick(&["a", "b", "ab", "1"]), "hostIPC": self.0.bool(),
            "activeDeadlineSeconds": self.pick(&[1, 5, 300]),
            "nodeSelector": {"tier": self.pick(&["a", "b", ""]), "x.io/app": "ab"},
            "securityContext": {"runAsUser": self.pick(&[0, 1]), "supplementalGroups": [1, self.pick(&[0, 5])]},
            "initContainers": [self.any_container("i", 300)],
        });
        let mut spec = self.thinned(all);
        let containers = [self.any_container("a", 1), self.any_container("b", 5)];
        spec["containers"] = containers[..self.0.usize(1..3)].into();
        spec
    }

    /// A pattern for a few fields of `sample`, which stands for their shapes.
    fn pattern_like(&mut self, sample: &Value, root: &str) -> Value {
        match sample {
            Value::Array(items) => json!([self.pattern_like(&items[0], root)]),
            Value::Object(fields) if !self.one_in(20) => {
                let fields = Vec::from_iter(fields);
                let field = |this: &mut Self| {
                    let (key, sample) = this.pick(&fields);
                    let is_list = sample[0].is_object() && this.one_in(6);
                    let key = if is_list {
                        format!("^({key})")
                    } else {
                        this.anchored(key)
                    };
                    (key, this.pattern_like(sample, root))
                };
                (0..self.0.usize(1..3)).map(|_| field(self)).collect()
            }
            _ if self.one_in(8) => self.pick(&[json!(true), json!(1), Value::Null]),
            _ if self.one_in(14) => json!(format!("{{{{ {root}.workingDir || 'a' }}}}")),
            _ => self.pick(&LEAVES).into(),
        }
    }

    pub(super) fn pod_pattern(&mut self, root: &str) -> Value {
        let container = json!({
            "workingDir": 0, "tty": 0, "args": self.pick(&[json!(0), json!([0])]), "env": [{"value": 0}],
            "ports": [{"hostPort": 0}], "securityContext": {"runAsUser": 0, "runAsNonRoot": 0},
            "resources": {"limits": {"memory": 0}},
        });
        if root == "element" {
            return self.pattern_like(&container, root);
        }
        let spec = json!({
            "hostname": 0, "hostIPC": 0, "activeDeadlineSeconds": 0, "nodeSelector": {"tier": 0, "*/app": 0},
            "securityContext": {"runAsUser": 0, "supplementalGroups": 0},
            "initContainers": [container], "containers": [container],
        });
        json!({"template": {"spec": self.pattern_like(&spec, root)}})
    }

    /// The same as `policy`, for PodTemplates.
    pub(super) fn pod_template_policy(&mut self, name: &str, namespace: &str) -> Vec<Value> {
        self.1 = true;
        let text = Value::from(self.policy(name, namespace)).to_string();
        let text = (text.replace("Widget", "PodTemplate")).replace("widgets", "podtemplates");
        serde_json::from_str(&text.replace("bject.spec", "bject.template.spec")).unwrap()
    }
}
